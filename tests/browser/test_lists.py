"""The page's lists, and outages, in a real browser. No test here needs a worker."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from tests.browser.steps import PHONE, centre, go, is_uncovered, row
from tests.support.batches import numbered_requests, openai_client, start_batch
from tests.support.cluster import wait_for

NOON = datetime(2030, 1, 2, 12, tzinfo=UTC)


@pytest.fixture
def cluster(cluster):
    return cluster.start_coordinator()


def queue(cluster, count, model="absent"):
    """The ids of new jobs that wait, in the list's order."""
    return [cluster.submit(prompt=f"Job {number}", model=model) for number in range(count)][::-1]


def cancelled(cluster):
    return [job["id"] for job in cluster.get("/jobs", params={"status": "cancelled"}).json()["data"]]


def cancel_button(page, id):
    return row(page, id).get_by_role("button", name="Cancel")


def record_cancels(page):
    """The ids that the page asks to cancel, noted in the browser as it asks, so that none is still on its way."""
    page.evaluate("""() => {
        const send = fetch;
        window.cancels = [];
        window.fetch = (url, options) => (url.endsWith("/cancel") && cancels.push(url), send(url, options));
    }""")
    return lambda: [url.split("/")[-2] for url in page.evaluate("cancels")]


def stop_clock(page):
    """The reload comes last, because the jump to the pause times out any request that is on its way."""
    page.clock.install()
    page.clock.pause_at(datetime.now(UTC) + timedelta(minutes=5))
    page.reload()


def advance_until(page, condition):
    """Lets the page poll. Its clock stops within a tenth of a second of the change."""
    wait_for(lambda: page.clock.run_for(50) or condition(), "the page to change")


@pytest.mark.parametrize("fragment", ["#jobs", "#jobs?status=submitted"])
def test_a_second_tap_on_cancel_reaches_no_other_job(cluster, visit, fragment):
    jobs = queue(cluster, 5)
    page = visit(cluster, fragment, **PHONE)
    asked = record_cancels(page)
    spot, below = centre(cancel_button(page, jobs[1])), centre(cancel_button(page, jobs[2]))
    page.touchscreen.tap(*spot)
    expect(cancel_button(page, jobs[1])).to_have_count(0)
    assert centre(cancel_button(page, jobs[2])) == pytest.approx(below, abs=1)
    page.touchscreen.tap(*spot)
    assert asked() == cancelled(cluster) == [jobs[1]]


def test_a_tap_as_a_new_job_arrives_cancels_the_job_that_it_was_aimed_at(cluster, visit):
    jobs = queue(cluster, 3)
    page = visit(cluster, "#jobs", **PHONE)
    spot = centre(cancel_button(page, jobs[1]))
    [late] = queue(cluster, 1)
    latest = page.get_by_role("button", name="Show the latest")
    expect(latest.or_(row(page, late))).to_be_visible()
    page.touchscreen.tap(*spot)
    expect(page.locator("tbody .badge", has_text="cancelled")).to_have_count(1)
    assert cancelled(cluster) == [jobs[1]]
    latest.tap()
    expect(row(page, late)).to_be_visible()


def test_a_tap_as_a_new_batch_arrives_cancels_the_batch_that_it_was_aimed_at(cluster, visit):
    client = openai_client(cluster)
    first = start_batch(client, numbered_requests(1))
    page = visit(cluster, "#batches", **PHONE)
    expect(row(page, first.id)).to_contain_text("0 of 1 done")
    expect(cancel_button(page, first.id)).to_be_enabled()
    spot, asked = centre(cancel_button(page, first.id)), record_cancels(page)
    late = start_batch(client, numbered_requests(1))
    expect(page.get_by_role("button", name="Show the latest").or_(row(page, late.id))).to_be_visible()
    page.once("dialog", lambda question: question.accept())
    page.touchscreen.tap(*spot)
    assert wait_for(asked) == [first.id]


def test_a_click_on_a_cancel_that_has_just_moved_there_does_nothing(cluster, visit):
    jobs = queue(cluster, 3)
    page = visit(cluster, "#jobs")
    stop_clock(page)
    spot, asked = centre(cancel_button(page, jobs[1])), record_cancels(page)
    [late] = queue(cluster, 1)
    advance_until(page, row(page, late).count)
    assert centre(cancel_button(page, jobs[0])) == pytest.approx(spot, abs=1)
    page.mouse.click(*spot)
    assert asked() == []
    page.clock.run_for(1000)
    page.mouse.click(*spot)
    assert asked() == [jobs[0]]


def test_a_list_that_is_scrolled_to_its_end_stays_still_when_its_next_page_empties(cluster, visit):
    jobs = queue(cluster, 26)
    page = visit(cluster, "#jobs?status=submitted", **PHONE)
    expect(page.get_by_role("link", name="Older")).to_be_attached()
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    spot = centre(cancel_button(page, jobs[23]))
    cluster.post(f"/jobs/{jobs[0]}/cancel")
    expect(cancel_button(page, jobs[0])).to_have_count(0)
    assert centre(cancel_button(page, jobs[23])) == pytest.approx(spot, abs=1)


def test_a_second_tap_on_close_does_not_reach_the_cancel_under_it(cluster, visit):
    jobs = queue(cluster, 12)
    page = visit(cluster, f"#jobs?open={jobs[0]}", **PHONE)
    stop_clock(page)
    spot, asked = centre(page.get_by_role("button", name="Close")), record_cancels(page)
    page.touchscreen.tap(*spot)
    expect(page.get_by_role("dialog")).to_be_hidden()
    page.evaluate("by => scrollBy(0, by)", centre(cancel_button(page, jobs[1]))[1] - spot[1])
    assert page.evaluate("([x, y]) => document.elementFromPoint(x, y).textContent", spot) == "Cancel"
    page.clock.run_for(1000)
    page.touchscreen.tap(*spot)
    assert asked() == []
    page.clock.run_for(2500)
    page.touchscreen.tap(*spot)
    assert wait_for(asked) == [jobs[1]]


def test_the_keyboard_cancels_one_job_however_often_enter_is_pressed(cluster, visit):
    jobs = queue(cluster, 3)
    page = visit(cluster, "#jobs?status=submitted")
    asked = record_cancels(page)
    cancel_button(page, jobs[1]).press("Enter")
    expect(row(page, jobs[1]).locator(".badge")).to_have_text("cancelled")
    for _ in range(4):
        page.keyboard.press("Enter")
    assert asked() == [jobs[1]]


def test_counts_are_those_of_the_filter(cluster, visit):
    queue(cluster, 2, "one")
    cluster.post(f"/jobs/{queue(cluster, 3, 'other')[0]}/cancel")
    page = visit(cluster, "#jobs")
    counts = page.locator("#jobs-view .choices .number")
    expect(counts).to_have_text(["4", "0", "0", "0", "1"])
    page.get_by_role("searchbox").fill("Job 1")
    expect(counts).to_have_text(["2", "0", "0", "0", "0"])
    page.goto(f"{cluster.url}/#jobs?model=other&status=cancelled")
    expect(counts).to_have_text(["2", "0", "0", "0", "1"])


def test_a_search_finds_text_as_the_list_shows_it_and_part_of_an_id(cluster, visit):
    poem, plain = (cluster.submit(prompt=text, model="absent") for text in ("Roses  are red,\n\tviolets blue", "Plain"))
    client = openai_client(cluster)
    noted = start_batch(client, numbered_requests(1), metadata={"note": "two\n lines"})
    start_batch(client, numbered_requests(1))
    page = visit(cluster, "#jobs")
    found = page.locator("tr[data-id]:visible")
    expect(found).to_have_count(2)
    shown = row(page, poem).get_by_role("link").inner_text()
    assert shown == "Roses are red, violets blue"
    for view, text, id in [("Jobs", shown, poem), ("Jobs", plain[-8:], plain), ("Batches", "two lines", noted.id)]:
        go(page, view)
        expect(found).to_have_count(2)
        page.get_by_role("searchbox").fill(text)
        expect(found).to_have_count(1)
        expect(found).to_have_attribute("data-id", id)


def test_numbers_are_sent_and_shown_without_rounding(cluster, visit):
    page = visit(cluster, "#playground")
    for seed in [2**53 + 1, 2**64 - 1, -(2**63), 0]:
        page.get_by_role("textbox", name="Prompt").fill("Hi")
        page.get_by_label("Seed").fill(str(seed))
        with page.expect_response(f"{cluster.url}/jobs") as accepted:
            page.get_by_role("button", name="Run").click()
        id = accepted.value.json()["id"]
        assert cluster.job(id)["request"]["seed"] == seed
        expect(page.locator("#answer header a")).to_have_text(id)

    body = '{"prompt": "Hi", "seed": 9007199254740993, "top_p": 0.12345678901234567891, "temperature": 1.0}'
    id = cluster.request("POST", "/jobs", data=body, headers={"Content-Type": "application/json"}).json()["id"]
    page.goto(f"{cluster.url}/#jobs?open={id}")
    expect(page.locator("dialog pre")).to_have_text(f"{{ {body[1:-1]} }}")


def test_a_job_that_is_opened_in_an_outage_loads_after_it_and_a_phone_shows_the_banner(cluster, visit):
    [job] = queue(cluster, 1)
    page = visit(cluster, "#jobs", **PHONE)
    expect(row(page, job)).to_be_visible()
    cluster.coordinator.kill()
    banner = page.locator("#trouble")
    expect(banner).to_contain_text("What you see is from")
    row(page, job).get_by_role("link").tap()
    expect(page.get_by_role("dialog")).to_be_visible()
    assert is_uncovered(banner)
    expect(banner).to_have_text("The coordinator cannot be reached. Trying again…")
    cluster.start_coordinator()
    expect(page.locator("dialog .quote")).to_have_text("Job 0")
    expect(banner).to_be_empty()

    cluster.coordinator.kill()
    page.get_by_role("button", name="Close").tap()
    expect(banner).to_contain_text("What you see is from")
    assert is_uncovered(banner)


def test_the_banner_gives_the_time_of_the_view_that_is_shown(cluster, visit):
    [job] = queue(cluster, 1)
    page = visit(cluster, timezone_id="UTC")
    page.clock.set_fixed_time(NOON)
    page.reload()
    expect(page.get_by_role("heading", name="Cluster")).to_be_visible()
    go(page, "Batches")
    expect(page.get_by_text("No batches yet")).to_be_visible()
    page.clock.set_fixed_time(NOON + timedelta(seconds=20))
    go(page, "Jobs")
    expect(row(page, job)).to_be_visible()
    cluster.coordinator.kill()
    banner = page.locator("#trouble")
    expect(banner).to_contain_text("from 12:00:20.")
    go(page, "Cluster")
    expect(banner).to_contain_text("from 12:00:00.")
    go(page, "Jobs")
    expect(banner).to_contain_text("from 12:00:20.")

    page.get_by_role("radio", name="finished").check()
    expect(row(page, job)).to_have_count(0)  # it has not finished
    go(page, "Playground")
    expect(banner).to_have_text(re.compile(r"reached\. Trying again"))
