"""A real coordinator whose store is in trouble, or at one of its limits."""

import resource

import openai
import pytest

from tests.support.batches import batch_when, ended, numbered_requests, openai_client, read_lines, start_batch
from tests.support.cluster import wait_for
from tests.support.traps import Trap

LONG = {"prompt": "Once", "max_tokens": 300, "ignore_eos": True, "temperature": 0}
UNLIMITED = resource.RLIM_INFINITY


def text(reply):
    return reply["choices"][0]["text"]


def error(response):
    return response.status_code, response.json()["error"]["code"]


def answered(client, batch):
    return [line["custom_id"] for line in read_lines(client, ended(client, batch).output_file_id)]


def limit_files(cluster, size):
    """No write may reach past `size` bytes, which with 0 is a disk without room for anything."""
    resource.prlimit(cluster.coordinator.process.pid, resource.RLIMIT_FSIZE, (size, UNLIMITED))


def test_on_postgresql_nothing_is_lost_to_a_killed_coordinator_or_a_restarted_server(cluster, tiny_model, postgres):
    cluster.env["TOWLINE_DATABASE"] = postgres.url
    client = openai_client(cluster.start(tiny_model, 1, "--served-name", "tiny"))
    expected = text(cluster.complete(**LONG))
    content = numbered_requests(200, max_tokens=2)
    batch, job = start_batch(client, content), cluster.submit(**LONG)
    batch_when(client, batch, lambda now: now.request_counts.completed)
    cluster.coordinator.kill()
    cluster.start_coordinator()

    postgres.stop()
    try:
        assert error(cluster.post("/jobs", LONG)) == (503, "store_failed")
    finally:
        postgres.start()
    wait_for(lambda: postgres.execute("SELECT 1 FROM pg_locks WHERE locktype = 'advisory'"), "the lock to be retaken")
    wait_for(lambda: cluster.get("/cluster").ok)
    assert text(cluster.result(job)) == expected
    assert answered(client, batch) == [f"r{n}" for n in range(200)]
    assert client.files.content(batch.input_file_id).content == content
    assert {status: count for status, count in cluster.view()["jobs"].items() if count} == {"finished": 202}

    postgres.execute("UPDATE towline_owner SET mark = 0")  # as another coordinator would have, between two connections
    postgres.cut_connections()
    assert cluster.coordinator.exit_code() == 1
    assert cluster.coordinator.says("Error: Stopped writing")
    assert not any("secret" in line for line in cluster.coordinator.lines)
    assert not list(cluster.state.glob("*"))


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux's prlimit")
def test_a_full_disk_acknowledges_nothing_and_loses_nothing(cluster, tiny_model, tmp_path):
    client, trap = openai_client(cluster.start_coordinator()), Trap(tmp_path / "trap")
    (worker,) = cluster.start_pipeline(tiny_model, 1, "--served-name", "tiny", before=trap.install)
    expected = text(cluster.complete(**LONG))
    trap.hold(LONG["max_tokens"] // 2)
    job = cluster.submit(**LONG)
    trap.wait_until_sprung()
    content = numbered_requests(200, max_tokens=2)
    batch = start_batch(client, content)
    wait_for(lambda: cluster.view()["jobs"]["running"] > 1, "the batch to start")
    limit_files(cluster, 0)
    trap.release()

    refused = cluster.post("/jobs", LONG, headers={"Idempotency-Key": "again"})
    assert error(refused) == error(cluster.post("/v1/completions", LONG)) == (503, "store_full")
    assert "Make room" in refused.json()["error"]["message"]
    assert error(cluster.post(f"/jobs/{job}/cancel")) == (503, "store_full")
    with pytest.raises(openai.InternalServerError, match="disk is full"):
        client.files.create(file=("more.jsonl", content), purpose="batch")
    with pytest.raises(openai.InternalServerError, match="disk is full"):
        client.batches.create(input_file_id=batch.input_file_id, endpoint=batch.endpoint, completion_window="24h")
    wait_for(lambda: cluster.job(job)["progress"]["completion_tokens"] == LONG["max_tokens"], "the job's last token")
    assert cluster.job(job)["status"] == "running"
    assert client.files.content(batch.input_file_id).content == content
    assert client.batches.retrieve(batch.id).output_file_id is None

    limit_files(cluster, UNLIMITED)
    assert text(cluster.result(job)) == expected
    assert answered(client, batch) == [f"r{n}" for n in range(200)]
    assert cluster.post("/jobs", {"prompt": "a"}, headers={"Idempotency-Key": "again"}).status_code == 202
    assert (len(client.batches.list().data), len(client.files.list(purpose="batch").data)) == (1, 1)
    assert sum(cluster.view()["jobs"].values()) == 203
    assert (worker.process.poll(), cluster.view()["incidents"]) == (None, [])


def test_a_full_queue_refuses_new_jobs_but_not_retries_or_batches_and_ended_jobs_are_pruned(cluster, tiny_model):
    client = openai_client(cluster.start_coordinator("--max-queue", 2))
    body, key = {"prompt": "a", "max_tokens": 1}, {"Idempotency-Key": "first"}
    first, second = cluster.post("/jobs", body, headers=key).json()["id"], cluster.submit(**body, model="absent")
    refused = cluster.post("/jobs", body)
    assert error(refused) == error(cluster.post("/v1/completions", body)) == (429, "queue_full")
    assert int(refused.headers["Retry-After"]) > 0
    assert cluster.post("/jobs", body, headers=key).json()["id"] == first
    batch = start_batch(client, numbered_requests(20, max_tokens=1))
    cluster.start_worker(tiny_model, 1, "--served-name", "tiny")
    assert len(answered(client, batch)) == 20
    cluster.result(first)
    cluster.result(cluster.submit(**body))

    cluster.coordinator.kill()
    cluster.start_coordinator("--keep-days", 1e-6)
    wait_for(lambda: not client.files.list().data, "the files to be pruned")
    wait_for(lambda: [job["id"] for job in cluster.get("/jobs").json()["data"]] == [second], "the jobs to be pruned")
    assert client.batches.list().data == []
