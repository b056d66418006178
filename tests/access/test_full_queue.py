"""With no worker, a job leaves the queue only when a test cancels it."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import Cluster, wait_for
from tests.support.users import add_user, guarded_cluster
from towline.client import Client, Unavailable


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("small")) as cluster:
        yield cluster.start_coordinator("--max-queue", 2)


@pytest.fixture
def client(small):
    """Its coordinator's queue is full."""
    client = Client(small.url)
    for job in client.list(status="submitted"):
        client.cancel(job.id)
    for _ in range(2):
        client.submit("Ahead")
    return client


def cancel(client, prompt):
    def queued():
        return [job for job in client.list(status="submitted") if job.preview == prompt]

    return client.cancel(wait_for(queued, f"{prompt!r} to be queued")[0].id).id


def test_a_full_queue_says_when_to_come_back_and_submit_does(small, client):
    refusal = small.post("/jobs", {"prompt": "Late"})
    assert (refusal.status_code, refusal.headers["Retry-After"]) == (429, "1")
    with pytest.raises(Unavailable, match="queue"):
        Client(small.url, patience=0.1).submit("Hasty")
    submit = small.start_command("submit", "Patient", "--no-wait", "--coordinator", small.url)
    submit.says("Trying again")
    cancel(client, "Ahead")
    assert submit.exit_code() == 0
    assert [job.preview for job in client.list(status="submitted")] == ["Patient", "Ahead"]


def test_map_outwaits_its_patience_and_hands_over_results_meanwhile(small, client):
    cancel(client, "Ahead")
    prompts = [f"Mapped {number}" for number in range(4)]
    results = Client(small.url, patience=0).map(prompts)
    with ThreadPoolExecutor(1) as pool:
        for prompt in prompts:
            result = pool.submit(next, results)
            id = cancel(client, prompt)
            assert result.result(60).job_id == id
    assert list(results) == []
    assert [job.preview for job in client.list() if job.preview in prompts] == prompts[::-1]


def test_a_file_of_prompts_waits_for_room_and_every_row_is_sent_once(small, client, tmp_path):
    prompts = [f"Row {number}" for number in range(4)]
    (tmp_path / "in.txt").write_text("\n".join(prompts))
    flags = ["--file", tmp_path / "in.txt", "--output", tmp_path / "out.jsonl", "--coordinator", small.url]
    submit = small.start_command("submit", *flags)
    submit.says("queue is full")
    for prompt in ["Ahead", *prompts]:
        cancel(client, prompt)
    submit.says("4 failed")
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [(row["prompt"], "cancelled" in str(row["error"])) for row in rows] == [(each, True) for each in prompts]
    assert [job.preview for job in client.list() if job.preview in prompts] == prompts[::-1]


def test_a_user_who_fills_the_queue_gets_no_other_refused_and_the_total_stays_bounded(tmp_path):
    with guarded_cluster(tmp_path) as cluster:
        cluster.start_coordinator("--max-queue", 8)
        users = [add_user(cluster, name) for name in "abcdef"]
        accepted = [[user.post("/jobs", {"prompt": "Hi"}).ok for _ in range(9)].count(True) for user in users]
    assert accepted == [8, 4, 2, 1, 1, 0]
