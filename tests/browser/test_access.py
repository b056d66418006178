"""Joining workers, naming models and users' keys, on a coordinator that made its own key and certificate."""

import os
import re
import subprocess

import pytest
from playwright.sync_api import expect

from tests.browser.steps import MARKUP, PHONE, assert_fits_a_phone, assert_no_markup, go, row, unlock
from tests.support.cluster import Cluster
from tests.support.users import add_user, bearer, create_batch, upload

CLIPBOARD = ["clipboard-read", "clipboard-write"]


class OwnTls(Cluster):
    def start_coordinator(self):
        options = ["--host", "0.0.0.0", "--port", self.port, "--state", self.state, "--public-url", "127.0.0.1"]
        self.start_command("coordinator", *options).says("towline keys add")
        self.url, self.key = f"https://127.0.0.1:{self.port}", (self.state / "operator-key").read_text().strip()
        self.headers = bearer(self.key)
        return self

    def request(self, *arguments, **options):
        return super().request(*arguments, verify=self.state / "certificate.pem", **options)

    def paste(self, line, *flags):
        invite, arguments = as_a_shell_reads(line)
        return self.start_command(*arguments, "--threads", 1, "--device", "cpu", *flags, env={"TOWLINE_INVITE": invite})


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with OwnTls(tmp_path_factory.mktemp("state")) as cluster:
        yield cluster.start_coordinator()


@pytest.fixture
def visit(visit, cluster):
    """With the operator's key, unless another is given."""

    def trusting(fragment="", key=cluster.key, **options):
        return visit(cluster, fragment, key, ignore_https_errors=True, permissions=CLIPBOARD, **options)

    return trusting


def as_a_shell_reads(line):
    """The invite and the arguments that `towline` would get. A fork then takes them, which starts far sooner."""
    script = 'towline() { printf "%s\\0" "$TOWLINE_INVITE" "$@"; }\n' + line
    printed = subprocess.check_output(["bash", "-c", script], env={"PATH": os.defpath}, text=True)
    invite, *arguments = printed.split("\0")[:-1]
    return invite, arguments


def copy(page):
    page.get_by_role("button", name="Copy").click()
    expect(page.locator(".command [data-done]")).to_be_visible()
    return page.evaluate("navigator.clipboard.readText()")


def answer(page, accept=True):
    """Answers the next confirmation. Returns a list that will hold its text."""
    asked = []
    page.once("dialog", lambda it: (asked.append(it.message), it.accept() if accept else it.dismiss()))
    return asked


def test_the_line_run_twice_makes_one_split_pipeline_and_its_invite_can_be_revoked(
    cluster, visit, tiny_model, tmp_path
):
    (model := tmp_path / "it's $(here) \\ `x`; *").symlink_to(tiny_model)
    before = cluster.get("/invites").json()["data"]
    page = visit()
    join = page.locator("#join")
    join.get_by_label("Model", exact=True).fill(str(model))
    join.get_by_label("Served name").fill(MARKUP)
    expect(join.locator(".command")).to_contain_text("Make an invite")
    assert cluster.get("/invites").json()["data"] == before

    join.get_by_label("URL that workers dial").fill("ftp://x")
    join.get_by_role("button", name="Make an invite").click()
    expect(join.get_by_role("alert")).to_contain_text("Give a URL")
    join.get_by_label("URL that workers dial").clear()
    join.get_by_label("Expires").select_option(label="In an hour")
    join.get_by_role("button", name="Make an invite").click()
    invite, arguments = as_a_shell_reads(line := copy(page))
    assert arguments == ["worker", "--model", str(model), "--served-name", MARKUP, "--stages", "2"]
    [made] = cluster.get("/invites").json()["data"][len(before) :]
    assert made["expires"] - made["created"] == pytest.approx(3600)
    expect(join.locator(".result")).to_contain_text(re.compile(rf"{made['id']} admits workers at \S+ until .*\d:\d"))
    assert invite not in page.evaluate("JSON.stringify([location.href, {...localStorage}, {...sessionStorage}])")

    workers = [cluster.paste(line)]
    expect(page.locator(".spares")).to_be_visible()
    workers.append(cluster.paste(copy(page)))
    expect(page.locator(".pipeline[data-state=ready] .stage")).to_have_count(2)
    expect(page.locator(".pipeline h2")).to_have_text([MARKUP])
    for layout, ending in [("Whole copies", [MARKUP, "--stages", "1"]), ("Automatic", [MARKUP])]:
        join.get_by_label("Layout").select_option(label=layout)
        assert as_a_shell_reads(join.locator(".command code").text_content())[1][4:] == ending
    assert_no_markup(page)

    ids = [worker["id"] for worker in cluster.view()["workers"]]
    expect(join.locator(".invites li").first).to_contain_text(f"Used by {ids[0]}, {ids[1]}")
    asked = answer(page)
    join.get_by_role("button", name=f"Revoke {made['id']}").click()
    expect(join.locator(".invites .badge").first).to_have_text("revoked")
    assert all(id in asked[0] for id in ids)
    assert invite not in page.content()
    assert [worker.exit_code() for worker in workers] == [1, 1]


def test_on_a_phone_a_worker_with_no_model_joins_and_a_model_is_added_and_removed(cluster, visit, tiny_model):
    page = visit("#models", **PHONE)
    form, name = page.locator("#models-view form"), f"org/{MARKUP}?#%"
    entry = page.get_by_role("region", name=name)
    form.get_by_label("Model", exact=True).fill(str(tiny_model))
    form.get_by_label("Served name").fill(name)
    form.get_by_label("Stages").fill("1")
    form.get_by_role("button", name="Add model").click()
    expect(entry.locator(".notice")).to_contain_text("Waiting for")

    page.get_by_role("link", name="Add workers").click()
    page.get_by_role("button", name="Make an invite").click()
    line = copy(page)
    assert as_a_shell_reads(line)[1] == ["worker"]
    assert_fits_a_phone(page)
    worker = cluster.paste(line, "--allow-model", tiny_model, "--id", "offered")
    go(page, "Models")
    expect(entry.locator(".holders li")).to_have_text(["offeredready"])
    assert [each["stages"] for each in cluster.get("/cluster/models").json()["data"] if each["name"] == name] == [1]

    form.get_by_label("Model", exact=True).fill("/not/allowed")
    form.get_by_label("Served name").fill(name)
    form.get_by_role("button", name="Add model").click()
    expect(form.get_by_role("alert")).to_contain_text("Use --replace")
    form.get_by_label("Replace").check()
    form.get_by_role("button", name="Replace model").click()
    expect(entry.locator(".replacement .notice")).to_contain_text("may not read /not/allowed")
    assert_fits_a_phone(page)
    assert_no_markup(page)

    go(page, "Playground")
    choice = page.locator(".composer [name=model]")
    expect(choice).to_have_value(name)
    go(page, "Models")
    for accept in (False, True):
        assert cluster.complete(model=name, prompt="Hi", max_tokens=1)["model"] == name
        answer(page, accept)
        entry.get_by_role("button", name="Remove").click()
    expect(entry).to_have_count(0)
    go(page, "Playground")
    expect(choice).not_to_contain_text(name)
    go(page, "Cluster")
    expect(page.locator(".spares")).to_contain_text("No model, on cpu")
    worker.kill()


def test_a_download_shows_for_each_worker_and_an_invite_with_its_notes(visit):
    page = visit("#jobs")
    workers = [{"id": MARKUP, "state": "downloading", "detail": "25% of 1 GB", "progress": 0.25}]
    entry = {"name": "m", "model": "a/m", "requested": True, "state": "loading", "detail": "", "workers": workers}
    page.route("**/cluster/models", lambda route: route.fulfill(json={"data": [entry]}))
    go(page, "Models")
    bar = page.get_by_role("progressbar", name=f"{MARKUP} downloading")
    expect(bar).to_have_attribute("aria-valuenow", "25")
    expect(bar).to_have_text("25% of 1 GB")

    made = {"id": "inv-0", "invite": "x", "url": "https://a", "expires": None, "notes": [MARKUP]}
    page.route("**/invites", lambda route: route.fulfill(json=made | {"data": []}))
    page.evaluate("location.hash = 'cluster?join=offer'")
    page.get_by_role("button", name="Make an invite").click()
    expect(page.locator("#join .result .notice")).to_have_text(MARKUP)
    expect(page.locator("#join .result")).to_contain_text("until it is revoked")
    assert_no_markup(page)

    page.evaluate("window.board = navigator.clipboard; delete Navigator.prototype.clipboard")  # as on plain HTTP
    page.get_by_role("button", name="Copy").click()
    assert page.evaluate("board.readText()") == " TOWLINE_INVITE=x towline worker"


def test_a_user_sees_their_own_and_leaves_nothing_to_the_next_key(cluster, visit):
    cy, di = add_user(cluster, "cy"), add_user(cluster, "di")
    theirs = di.submit(prompt="Of di", model="absent")
    page = visit("#cluster", key=None)
    expect(page.get_by_text("operator-key")).to_be_visible()
    refused = []
    page.on("response", lambda it: it.status >= 400 and refused.append(it.url))
    unlock(page, cy.key)
    expect(page.locator("#caller")).to_have_text("User cy")
    expect(page.get_by_role("navigation").get_by_role("link")).to_have_text(["Jobs", "Batches", "Playground"])
    page.get_by_role("textbox", name="Prompt", exact=True).fill("Secret plan")
    page.get_by_role("button", name="Run").click()
    expect(page.locator(".thread")).to_contain_text("Secret plan")
    page.get_by_role("textbox", name="Prompt", exact=True).fill("Secret draft")
    go(page, "Batches")
    expect(page.get_by_text("No batches yet")).to_be_visible()
    go(page, "Jobs")
    expect(page.locator("td.main a")).to_have_text(["Secret plan"])
    page.get_by_role("searchbox").fill("Secret")
    page.wait_for_url(re.compile("Secret"))
    expect(page.locator("#connection")).to_have_text("Live")
    assert refused == []

    cluster.request("DELETE", "/keys/cy").raise_for_status()
    expect(page.get_by_text("no longer accepts the key")).to_be_visible()
    unlock(page, di.key)
    expect(page.locator("td.main a")).to_have_text(["Of di"])
    go(page, "Playground")
    expect(page.get_by_role("textbox", name="Prompt", exact=True)).to_be_empty()
    assert "Secret" not in page.content() + page.url + page.evaluate("JSON.stringify({...sessionStorage})")
    assert page.evaluate("sessionStorage.getItem('towline-chat')") is None
    for job in (theirs, *(each["id"] for each in cluster.get("/jobs?user=cy").json()["data"])):
        cluster.post(f"/jobs/{job}/cancel")


def test_an_operator_sees_whose_each_job_and_batch_is_and_filters_by_it(cluster, visit):
    callers = [add_user(cluster, "ann+1@example.org"), add_user(cluster, "bob"), cluster]
    jobs = [caller.submit(prompt=f"Whose {number}", model="absent") for number, caller in enumerate(callers)]
    batches = [create_batch(caller, upload(caller)).json()["id"] for caller in callers]
    page = visit("#jobs?search=Whose")
    users, choice = page.locator("td.user:visible"), page.get_by_role("combobox", name="User")
    expect(users).to_have_text(["operator", "bob", "ann+1@example.org"])
    row(page, jobs[0]).get_by_role("link", name="ann").click()
    expect(users).to_have_text(["ann+1@example.org"])
    expect(page.locator("#jobs-view .choices .number").first).to_have_text("1")
    choice.select_option(label="Operators")
    expect(users).to_have_text(["operator"])

    go(page, "Batches")
    expect(users).to_have_count(3)
    choice.select_option("bob")
    expect(users).to_have_text(["bob"])
    page.get_by_role("link", name=batches[1]).click()
    expect(page.locator("dialog .fact", has_text="User").locator("dd")).to_have_text("bob")


def test_the_page_loads_again_if_one_of_its_files_is_dropped(visit):
    page = visit()
    expect(page.locator("#caller")).to_have_text("Operator")
    page.route("**/page/dom.js", lambda route: route.abort(), times=1)
    page.reload()
    expect(page.locator("#caller")).to_have_text("Operator")
