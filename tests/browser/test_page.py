"""The page in a real browser. The tests that need workers are in this one file, so that one pipeline serves them."""

import json
import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from tests.browser.site import KEY, NAMES, TIMEOUT
from tests.browser.steps import MARKUP, PHONE, assert_fits_a_phone, assert_no_markup, go, is_uncovered, row
from tests.support.batches import ended, numbered_requests, openai_client, request_line, start_batch
from tests.support.cluster import wait_for

GREEDY = {"prompt": "Once upon", "max_tokens": 40, "temperature": 0}
MIDWAY = 24  # a position that is past the prompt and short of the end


def run(page, prompt, max_tokens, temperature, kind="Completion"):
    page.get_by_label("Send as").select_option(label=kind)
    page.get_by_label("Max tokens").fill(str(max_tokens))
    page.get_by_label("Temperature").fill(str(temperature))
    page.get_by_role("textbox", name="Prompt").fill(prompt)
    page.keyboard.press("Control+Enter")


def answer_when(site, page, status):
    expect(page.locator("#answer .badge")).to_have_text(status)
    return site.cluster.job(page.locator("#answer header a").text_content())


def assert_inspected(page, logprobs, index):
    shown = page.get_by_role("table", name="Alternatives")
    values = sorted(logprobs["top_logprobs"][index].values(), reverse=True)
    expect(shown.locator("td:last-child")).to_have_text([f"{value:.3f}" for value in values])
    expect(shown.locator("[aria-current] td:last-child")).to_have_text(f"{logprobs['token_logprobs'][index]:.3f}")


def test_with_keys_on_nothing_is_shown_without_one_and_it_lasts_until_it_is_forgotten(site, visit):
    page = visit(site.cluster, key="wrong")
    expect(page.get_by_text("That key is wrong.")).to_be_visible()
    assert "tiny" not in page.content()
    page.keyboard.type(KEY)
    page.keyboard.press("Enter")
    expect(page.locator(".stage")).to_have_count(2)
    page.reload()
    expect(page.locator(".stage")).to_have_count(2)
    assert (KEY in page.url, page.context.cookies()) == (False, [])
    page.get_by_role("button", name="Forget key").click()
    expect(page.get_by_label("API key")).to_be_visible()
    assert "tiny" not in page.content()


def test_a_stream_is_watched_through_the_death_and_return_of_a_worker(site, visit):
    expected = site.cluster.complete(**GREEDY)
    assert expected["usage"]["total_tokens"] > MIDWAY
    site.trap.hold(MIDWAY)
    page = visit(site.cluster, "#playground", KEY)
    run(page, **GREEDY)
    expect(page.locator(".token").first).to_be_attached()
    answer_when(site, page, "running")

    go(page, "Cluster")
    for worker in site.cluster.view()["workers"]:
        stage, (first, end) = page.locator(".stage").nth(worker["rank"]), worker["layers"]
        expect(stage.locator(".who b")).to_have_text(worker["id"])
        layers = f"{first}\N{EN DASH}{end - 1}" if end - first > 1 else str(first)
        expect(stage.locator("dd")).to_have_text([layers, *map(re.compile, (r"\d [MG]B", r"\d%", r"\d m?s"))])
        expect(stage.locator(".who .muted")).to_have_text(f"cpu, {worker['backend']} backend, float32")
        expect(page.locator(".ring .layers").nth(worker["rank"])).to_have_text(layers)
    expect(page.locator(".stage .slowest")).to_have_count(1)
    expect(page.locator(".pipeline header code")).to_have_text(expected["system_fingerprint"])
    expect(page.get_by_role("img", name=re.compile(r"^Throughput .* at most (?!0 )"))).to_be_visible()
    page.get_by_role("img", name="Queue length").press("ArrowLeft")
    expect(page.locator(".plots .when")).to_have_count(3)
    assert_no_markup(page)

    site.trap.wait_until_sprung()
    site.workers[NAMES[1]].kill()
    site.trap.release()
    expect(page.locator(".incidents")).to_contain_text(NAMES[1])
    assert_no_markup(page)
    site.make_whole()
    expect(page.locator(".pipeline[data-state=ready] .stage")).to_have_count(2)

    go(page, "Playground")
    answer_when(site, page, "finished")
    assert page.locator(".passage").text_content() == expected["choices"][0]["text"]
    expect(page.locator(".token")).to_have_count(expected["usage"]["completion_tokens"])
    page.locator("#answer header a").click()
    expect(page.locator("dialog .fact", has_text="fingerprint")).to_contain_text(expected["system_fingerprint"])


def test_each_workers_backend_and_slow_paths_are_shown_as_text(site, visit):
    reasons = ["Attention runs on the reference backend: <img src=x> failed its check.", "The LM head is not fused."]
    view = site.cluster.view()
    stage, fast = sorted(view["workers"], key=lambda worker: worker["rank"])
    stage |= {"backend": "cuda", "dtype": "bfloat16", "quantization": "int8", "slow_paths": reasons}
    fast["slow_paths"] = []
    view["workers"].append(stage | {"id": "spare", "state": "spare", "slow_paths": reasons[1:]})
    page = visit(site.cluster, "#jobs", KEY)
    page.route("**/cluster", lambda route: route.fulfill(json=view))
    go(page, "Cluster")
    stages = page.locator(".stage")
    expect(stages.first.locator(".who .muted")).to_have_text("cpu, cuda backend, bfloat16, int8")
    expect(stages.first.locator(".slow-paths li")).to_have_text([f"Slow path: {reason}" for reason in reasons])
    expect(stages.last.locator(".slow-paths")).to_have_count(0)
    expect(page.locator(".spares .slow-paths")).to_have_text(f"Slow path: {reasons[1]}")
    assert_no_markup(page)


def test_relayed_edges_name_their_relays_and_the_join_line_is_folded_once_the_pipeline_is_whole(site, visit):
    view = site.cluster.view()
    view["pipelines"][0]["relays"] = [None, MARKUP]
    page = visit(site.cluster, "#jobs", KEY)
    page.route("**/cluster", lambda route: route.fulfill(json=view))
    go(page, "Cluster")
    expect(page.locator(".stage .relayed")).to_have_text([f"The link to 0 goes through the relay {MARKUP}."])
    expect(page.get_by_role("img", name="A ring of 2 stages, with 1 relayed link")).to_be_visible()
    expect(page.locator(".ring .delay")).to_have_text([re.compile(r"s$"), re.compile("s via <script>")])
    expect(page.locator(".ring .link").last.locator(".relay")).to_be_visible()
    assert_no_markup(page)

    expect(page.get_by_label("Layout")).to_be_hidden()
    page.get_by_role("heading", name="Add workers").click()
    expect(page.locator("#join").get_by_label("Served name")).to_have_value("tiny")
    expect(page.locator(".command")).to_have_text("Type the model that the workers should load.")


def test_tokens_show_their_alternatives_to_mouse_and_keyboard_and_a_run_can_be_stopped(site, visit):
    page = visit(site.cluster, "#playground", KEY)
    run(page, **GREEDY)
    logprobs = answer_when(site, page, "finished")["result"]["choices"][0]["logprobs"]
    tokens = page.locator(".token")
    expect(tokens).to_have_count(len(logprobs["tokens"]))
    limits = {"sure": -0.356675, "likely": -1.203973, "unsure": -2.995732, "rare": -9999}
    bands = [next(band for band in limits if value >= limits[band]) for value in logprobs["token_logprobs"]]
    assert tokens.evaluate_all("tokens => tokens.map(token => token.dataset.band)") == bands

    page.locator("#answer header a").focus()
    for key, index in [("Tab", 0), ("ArrowRight", 1), ("End", -1), ("ArrowLeft", -2)]:
        page.keyboard.press(key)
        assert_inspected(page, logprobs, index)
    wide = next(index for index, token in enumerate(logprobs["tokens"]) if token.isalnum())
    tokens.nth(wide).hover()
    assert_inspected(page, logprobs, wide)

    run(page, "Too much", 9999, 0)
    expect(page.locator("#answer").get_by_role("alert")).to_contain_text("512")
    site.trap.hold(MIDWAY)
    run(page, **GREEDY)
    answer_when(site, page, "running")
    page.get_by_role("button", name="Stop").click()
    assert answer_when(site, page, "cancelled")["status"] == "cancelled"


def held_run(site, page):
    """Starts a run that stays midway. Returns its id and its text so far."""
    site.trap.hold(MIDWAY)
    run(page, **GREEDY)
    site.trap.wait_until_sprung()
    expect(page.locator(".token").first).to_be_attached()
    return answer_when(site, page, "running")["id"], page.locator(".passage").text_content()


@pytest.mark.parametrize("mishap", ["no network", "too many tokens", "reload"])
def test_a_run_goes_on_through_a_mishap_and_can_be_stopped(site, visit, mishap):
    page = visit(site.cluster, "#playground", KEY)
    page.get_by_label("Seed").fill(str(2**53 + 1))
    id, text = held_run(site, page)
    alert = page.locator("#answer").get_by_role("alert")
    if mishap == "no network":
        page.context.set_offline(True)
        page.get_by_role("button", name="Run").click()
        expect(alert).to_contain_text("cannot be reached")
        page.context.set_offline(False)
        expect(alert).to_have_count(0)
    elif mishap == "too many tokens":
        run(page, "Too much", 99999, 0)
        expect(alert).to_contain_text("512")
    else:
        page.reload()
        expect(page.get_by_role("textbox", name="Prompt")).to_have_value(GREEDY["prompt"])
        expect(page.get_by_label("Seed")).to_have_value(str(2**53 + 1))
    expect(page.locator(".passage")).to_contain_text(text)
    job = answer_when(site, page, "running")
    assert (job["id"], job["status"]) == (id, "running")
    page.get_by_role("button", name="Stop").click()
    assert answer_when(site, page, "cancelled")["id"] == id


def test_a_new_run_cancels_the_one_before_and_a_lost_answer_leaves_no_job_behind(site, visit):
    page = visit(site.cluster, "#playground", KEY)
    first, _ = held_run(site, page)
    made = []

    def lose_answer(route):
        made.append(route.fetch().json()["id"])
        route.abort()

    page.route("**/jobs", lose_answer, times=1)
    with page.expect_event("requestfailed", lambda request: request.method == "POST"):
        run(page, "Again", 4, 0)
    page.get_by_role("button", name="Run").click()
    expect(page.locator("#answer header a")).to_have_text(made[0])
    assert site.cluster.job(first, wait=100)["status"] == "cancelled"


@pytest.mark.parametrize("then", ["stop", "another run", "reload"])
def test_a_run_whose_answer_was_lost_is_cancelled_when_the_user_moves_on(site, visit, then):
    page = visit(site.cluster, "#playground", KEY)
    made = []

    def lose_answer(route):
        made.append(route.fetch().json()["id"])
        route.abort()

    site.trap.hold(MIDWAY)
    page.route("**/jobs", lose_answer, times=1)
    with page.expect_event("requestfailed", lambda request: request.method == "POST"):
        run(page, **GREEDY)
    with page.expect_response(f"**/jobs/{made[0]}/cancel"):
        if then == "stop":
            page.get_by_role("button", name="Stop").click()
        elif then == "another run":
            run(page, "Another", 4, 0)
        else:
            page.reload()
    assert site.cluster.job(made[0])["status"] == "cancelled"


def test_a_proxys_limit_on_size_is_named(site, visit):
    page = visit(site.cluster, "#playground", KEY)
    page.route("**/jobs", lambda route: route.fulfill(status=413, body="<html>Too large</html>"), times=1)
    run(page, **GREEDY)
    expect(page.locator("#answer").get_by_role("alert")).to_contain_text("client_max_body_size")


def test_a_reset_clears_the_text_and_says_so(site, visit):
    site.trap.hold(0)
    id = site.cluster.submit(prompt="To be reset", max_tokens=2)
    page = visit(site.cluster, "#jobs", KEY)

    def tokens(text):
        return f"event: tokens\nid: {text}\ndata: {json.dumps({'choices': [{'index': 0, 'text': text}]})}\n\n"

    # The connection also breaks after each of these, and the page must not then resume from the text that it dropped.
    replies = [tokens("old"), f"event: reset\ndata: {json.dumps({'id': id})}\n\n", tokens("new")]
    resumed = []

    def reply(route):
        resumed.append(route.request.headers.get("last-event-id"))
        route.fulfill(body=replies.pop(0) if replies else "", content_type="text/event-stream")

    page.route("**/events", reply)
    row(page, id).get_by_role("link").click()
    expect(page.locator("dialog .passage")).to_have_text("new")
    expect(page.locator("dialog .output").get_by_role("status")).to_contain_text("computed again")
    assert resumed[:3] == [None, "old", None]


def test_a_phone_fits_every_view_and_a_tap_shows_the_alternatives(site, visit):
    page = visit(site.cluster, "#playground", KEY, **PHONE)
    run(page, "W" * 60, 24, 0, "Chat")
    content = answer_when(site, page, "finished")["result"]["choices"][0]["logprobs"]["content"]
    index = next(index for index, entry in enumerate(content) if entry["token"].isalnum())
    page.locator(".token").nth(index).tap()
    expect(page.locator(".inspector [aria-current] td:last-child")).to_have_text(f"{content[index]['logprob']:.3f}")
    assert is_uncovered(page.locator(".token.picked"))
    for view, part in [("Playground", ".token"), ("Cluster", ".ring"), ("Jobs", "tr[data-id]")]:
        go(page, view)
        expect(page.locator(part).first).to_be_visible()
        assert_fits_a_phone(page)


def test_jobs_are_paged_filtered_opened_and_cancelled_and_their_text_stays_text(site, visit):
    cluster = site.cluster
    echoed = cluster.submit(prompt=MARKUP, max_tokens=0, echo=True, logprobs=1)
    cluster.result(echoed)
    waiting = [cluster.submit(prompt=f"Waiting {number}", model=MARKUP) for number in range(26)]
    page = visit(cluster, "#jobs", KEY)
    prompts = page.locator("#jobs-view td.main a")
    expect(prompts).to_have_text([f"Waiting {number}" for number in range(25, 0, -1)])
    expect(page.get_by_role("radio", name="all")).to_be_checked()
    expect(row(page, waiting[-1])).to_contain_text(f"Waiting for a worker that serves {MARKUP}")
    page.get_by_role("link", name="Older").click()
    expect(prompts.first).to_have_text("Waiting 0")

    row(page, waiting[0]).get_by_role("button", name="Cancel").click()
    expect(row(page, waiting[0]).locator(".badge")).to_have_text("cancelled")
    assert [cluster.job(id)["status"] for id in waiting[:2]] == ["cancelled", "submitted"]
    page.get_by_role("radio", name="finished").check()
    expect(prompts.first).to_have_text(MARKUP)
    page.get_by_role("searchbox").fill("<SCRIPT>")
    page.wait_for_url(re.compile("search="))
    expect(prompts).to_have_text([MARKUP])

    prompts.press("Enter")
    expect(page.locator("dialog .quote")).to_have_text(MARKUP)
    expect(page.locator("dialog .passage")).to_have_text(MARKUP)
    assert_no_markup(page)
    page.keyboard.press("Escape")
    expect(prompts).to_be_focused()

    # Escape's `close` event can come after the address has moved on to another job.
    prompts.press("Enter")
    expect(page.locator("dialog .quote")).to_have_text(MARKUP)
    page.evaluate(
        """id => {
            const dialog = document.querySelector("dialog");
            dialog.close();
            location.hash = `#jobs?open=${id}`;
            dialog.dispatchEvent(new Event("close"));
        }""",
        waiting[1],
    )
    page.get_by_role("button", name="Cancel job", exact=True).click()
    expect(page.locator("dialog .badge")).to_have_text("cancelled")


def test_updates_leave_focus_selection_and_scroll_alone(site, visit):
    cluster = site.cluster
    first = [cluster.submit(prompt=f"Early {number}", model="absent") for number in range(25)]
    page = visit(cluster, "#jobs", KEY)
    link = row(page, first[10]).get_by_role("link")
    link.focus()
    link.select_text()
    state = "[document.activeElement.textContent, getSelection().toString().trim(), scrollY]"
    before = page.evaluate(state)
    assert before[:2] == ["Early 10", "Early 10"] and before[2] > 0

    late = [cluster.submit(prompt="Late", model="absent") for _ in range(12)]  # enough to push that row off the page
    cluster.post(f"/jobs/{first[9]}/cancel")
    expect(row(page, first[9]).locator(".badge")).to_have_text("cancelled")
    assert page.evaluate(state) == before
    page.get_by_role("button", name="Show the latest").click()
    expect(row(page, late[-1])).to_be_visible()


def test_batches_show_progress_errors_results_and_jobs_and_can_be_cancelled(site, visit):
    client = openai_client(site.cluster)
    done = ended(client, start_batch(client, numbered_requests(3, max_tokens=2) + b"{\n", metadata={"note": MARKUP}))
    site.trap.hold(0)
    held = start_batch(client, numbered_requests(2, max_tokens=2).replace(b"Request", b"Held"))
    page = visit(site.cluster, "#batches", KEY)
    expect(row(page, done.id)).to_contain_text(f"note: {MARKUP}")
    expect(row(page, done.id)).to_contain_text("3 of 4 done, 1 failed")
    page.once("dialog", lambda question: question.accept())
    row(page, held.id).get_by_role("button", name="Cancel").click()
    expect(row(page, held.id).locator(".badge")).to_have_text("cancelled")
    page.get_by_role("radio", name="completed").check()
    expect(page.locator("#batches-view td.main a")).to_have_text([done.id])

    page.get_by_role("link", name=done.id).click()
    with page.expect_download() as download:
        page.get_by_role("button", name="Download results").click()
    lines = download.value.path().read_text().splitlines()
    assert [json.loads(line)["custom_id"] for line in lines] == ["r0", "r1", "r2"]
    assert_no_markup(page)
    page.get_by_role("link", name="Show its jobs").click()
    expect(page.locator("#jobs-view td.main a")).to_have_text([f"Request {number} says" for number in (2, 1, 0)])


def test_a_batch_tells_cancelled_from_failed_and_shows_its_errors(site, visit):
    cluster, client = site.cluster, openai_client(site.cluster)
    cluster.complete(prompt="Not of the batch", max_tokens=1)
    refused = request_line(MARKUP, prompt="Hi", max_tokens=99999) + b"\n"
    short = numbered_requests(8, max_tokens=1)
    long = b"".join(request_line(f"s{n}", prompt=f"{n} on", max_tokens=400, ignore_eos=True) + b"\n" for n in range(22))
    site.trap.hold(100)
    batch = start_batch(client, short + refused + long)
    page = visit(cluster, "#batches", KEY)
    progress, failures = row(page, batch.id).locator(".requests"), page.locator(".failures:visible li")
    expect(progress).to_have_text("8 of 31 done, 1 failed")

    progress.get_by_role("link", name="1 failed").click()
    expect(failures).to_have_text([re.compile(f"Line 9{re.escape(MARKUP)}.*512")])
    assert_no_markup(page)
    page.once("dialog", lambda question: question.accept())
    page.get_by_role("button", name="Cancel batch", exact=True).click()
    expect(page.locator("dialog .badge")).to_have_text("cancelled")
    expect(progress).to_have_text("8 of 31 done, 1 failed, 22 cancelled")
    expect(progress.locator(".error")).to_have_text("1 failed")
    expect(failures).to_have_text([re.compile("Line 9.*512")])

    page.get_by_role("link", name="Show its jobs").click()
    expect(page.locator("#jobs-view .choices .number")).to_have_text(["0", "0", "8", "0", "22"])
    page.get_by_role("radio", name="failed").check()
    expect(page.get_by_text("No job of this batch has failed.")).to_be_visible()
    expect(failures).to_have_text([re.compile("Line 9.*512")])


def test_requests_that_were_cancelled_before_they_became_jobs_have_not_failed(cluster, visit):
    client = openai_client(cluster.start_coordinator())
    batch = start_batch(client, numbered_requests(30))
    ended(client, client.batches.cancel(batch.id))
    page = visit(cluster, f"#batches?open={batch.id}")
    expect(page.locator("dialog .requests")).to_have_text("0 of 30 done, 30 cancelled")
    expect(page.locator(".error:visible, .failures")).to_have_count(0)


def test_incidents_are_still_shown_after_a_restart_of_the_coordinator(cluster, tiny_model, visit):
    [worker] = cluster.start_coordinator().start_pipeline(tiny_model, 1, "--id", "mortal")
    worker.kill()
    wait_for(lambda: any("mortal" in it["message"] for it in cluster.view()["incidents"]), "the loss to be noticed")
    before = [it["message"] for it in cluster.view()["incidents"]]
    cluster.coordinator.kill()
    page = visit(cluster.start_coordinator())
    expect(page.locator(".incidents li")).to_contain_text(before[::-1])


def test_replicas_have_a_ring_each_and_a_model_out_of_turn_is_listed(cluster, tiny_model, visit):
    cluster.start_coordinator()
    second = ["--model", tiny_model, "--served-name", "a", "--served-name", "b"]
    cluster.ready([cluster.start_worker(tiny_model, 1, "--id", "shared", *second)])
    cluster.complete(model="b", prompt="Hi", max_tokens=1)
    page = visit(cluster)
    expect(page.locator(".pipeline h2")).to_have_text(["b"])
    fingerprint = cluster.get("/v1/models/a").json()["system_fingerprint"]
    expect(page.locator(".resting li > div")).to_have_text(
        ["a", f"Fingerprint {fingerprint}", "In host memory on shared"]
    )

    cluster.start_worker(tiny_model, 1, "--id", "own", "--served-name", "b")
    expect(page.locator(".pipeline[data-state=ready] .ring .title")).to_have_text(["p0", "p1"])
    expect(page.locator(".pipeline h2")).to_have_text(["b", "b"])
    expect(page.locator(".who b")).to_have_text(["shared", "own"])


def test_an_empty_cluster_says_what_to_run_and_an_absent_coordinator_is_noticed(cluster, visit):
    page = visit(cluster.start_coordinator())
    expect(page.locator(".command code")).to_contain_text(f"towline worker --coordinator {cluster.url} --model ")
    cluster.submit(prompt="Hi", model="it's; here")
    expect(page.locator(".blockers")).to_have_text("Jobs are waiting for a worker that serves it's; here.")
    expect(page.locator(".command code")).to_contain_text("--model 'it'\\''s; here'")

    cluster.coordinator.kill()
    expect(page.locator("#trouble")).to_contain_text("The coordinator cannot be reached. What you see is from")
    cluster.start_coordinator()
    expect(page.locator("#connection")).to_have_text("Live")
    expect(page.locator("#trouble")).to_be_empty()


@pytest.fixture
def other_origin(tmp_path):
    """The URL of a server for the files in `tmp_path`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_another_origin_can_link_to_the_page_but_neither_submit_nor_read_jobs(cluster, browser, other_origin, tmp_path):
    cluster.start_coordinator().submit(prompt="Private")
    (tmp_path / "index.html").write_text(f'<a href="{cluster.url}/#jobs">Jobs</a>')
    calls = """url => Promise.all([
        fetch(url, {method: "POST", mode: "no-cors", body: '{"prompt": "Planted"}'}),
        fetch(url),
    ].map(call => call.then(response => response.type, error => error.name)))"""
    with browser.new_context() as context:
        context.set_default_timeout(TIMEOUT)
        page = context.new_page()
        page.goto(other_origin)
        assert page.evaluate(calls, f"{cluster.url}/jobs") == ["opaque", "TypeError"]
        assert cluster.view()["jobs"]["submitted"] == 1
        page.get_by_role("link").click()
        expect(page.locator("td.main a")).to_have_text(["Private"])
