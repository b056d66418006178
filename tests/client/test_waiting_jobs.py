"""With no worker, jobs stay in the queue for as long as a test likes."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import Cluster, wait_for
from towline.client import Client, JobFailed, Refused


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("state")) as cluster:
        yield Client(cluster.start_coordinator().url)


def test_a_timeout_says_what_the_job_waits_for_and_leaves_it_queued(client):
    id = client.submit("Hello", model="absent")
    with pytest.raises(TimeoutError, match="waiting for a worker that serves absent"):
        client.wait(id, timeout=0.05)
    job = client.get(id)
    assert (job.status, job.result, job.request) == ("submitted", None, {"prompt": "Hello", "model": "absent"})


def test_a_cancelled_job_has_an_error_in_place_of_text(client):
    id = client.submit("Hello")
    assert client.cancel(id).status == "cancelled"
    assert client.wait(id).error.code == "cancelled"
    with pytest.raises(JobFailed, match=f"{id} has no answer: The job was cancelled"):
        list(client.stream(id))


def test_a_key_of_ones_own_finds_the_same_job(client):
    id = client.submit("Hello", idempotency_key="row 7 ☕")
    assert client.submit("Hello", idempotency_key="row 7 ☕") == id
    with pytest.raises(Refused, match="another request"):
        client.submit("Goodbye", idempotency_key="row 7 ☕")


def test_list_pages_through_every_match_newest_first(client, monkeypatch):
    monkeypatch.setattr("towline.client.client._PAGE_SIZE", 2)
    ids = [client.submit("Hello", model="listed") for _ in range(5)]
    client.cancel(ids[1])
    assert [job.id for job in client.list(model="listed")] == ids[::-1]
    assert [job.id for job in client.list(model="listed", status="cancelled")] == [ids[1]]


def test_a_job_cancelled_under_map_fails_alone_and_closing_cancels_the_others(client):
    results = client.map(["a", "b", "c", "d"], window=3, model="mapped")
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(next, results)
        jobs = wait_for(lambda: len(found := list(client.list(model="mapped"))) == 3 and found)
        client.cancel(jobs[-1].id)
        assert first.result().error.code == "cancelled"
    results.close()
    assert [job.status for job in client.list(model="mapped")] == ["cancelled"] * 3
