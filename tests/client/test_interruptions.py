"""What becomes of the jobs of a flow or a frame that is cut short."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import Cluster, wait_for
from towline.client import Client, Flow, Step, Unavailable
from towline.client.routes import Routes

ASKING = Flow(inputs="x", steps={"a": Step("{x}", model="tiny")})


@pytest.fixture(scope="module")
def stalled(tmp_path_factory, tiny_model):
    """Half a pipeline: the model is known, and its jobs stay queued."""
    with Cluster(tmp_path_factory.mktemp("state")) as cluster:
        cluster.start_coordinator("--max-queue", 4)
        cluster.ready([cluster.start_worker(tiny_model, 2, "--served-name", "tiny")], spares=1)
        yield cluster


def queued(client, count):
    return wait_for(lambda: len(jobs := list(client.list(status="submitted"))) == count and jobs, f"{count} jobs")


def test_an_interrupted_run_with_no_name_cancels_its_jobs_even_at_a_full_queue(stalled):
    client = Client(stalled.url)

    def rows():
        yield from "abcdef"
        queued(client, 4)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        list(client.run(ASKING, rows()))
    wait_for(lambda: all(job.ended for job in client.list()), "the jobs to be cancelled")


def test_a_named_run_leaves_its_jobs_and_the_next_tries_the_failed_ones_again_once(stalled):
    client = Client(stalled.url)

    def rows():
        yield from ("Named 1", "Named 2")
        queued(client, 2)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        list(client.run(ASKING, rows(), name="again"))
    for job in queued(client, 2):
        client.cancel(job.id)
    with ThreadPoolExecutor(1) as pool:
        again = pool.submit(list, client.run(ASKING, ["Named 1", "Named 2"], name="again"))
        for job in queued(client, 2):
            client.cancel(job.id)
        assert [row.error.code for row in again.result()] == ["cancelled"] * 2
    assert sorted(job.preview for job in client.list() if "Named" in job.preview) == [
        "Named 1",
        "Named 1",
        "Named 2",
        "Named 2",
    ]


def test_an_interrupted_frame_cancels_even_the_job_whose_id_had_not_come_back(stalled, monkeypatch):
    client, submit, sent = Client(stalled.url), Routes.submit, []

    def interrupted(*arguments, **options):
        sent.append(submit(*arguments, **options))
        if len(sent) == 3:
            raise KeyboardInterrupt
        return sent[-1]

    monkeypatch.setattr(Routes, "submit", interrupted)
    with pytest.raises(KeyboardInterrupt):
        client.predict({"text": ["Frame"] * 5}, input_column="text", output_column="answer")
    assert [job.status for job in client.list() if job.preview == "Frame"] == ["cancelled"] * 3


def test_a_coordinator_that_stays_away_ends_the_run(stalled):
    client = Client(stalled.url, patience=0.1)

    def rows():
        yield "a"
        queued(client, 1)
        stalled.coordinator.process.kill()

    try:
        with pytest.raises(Unavailable, match="No answer from the coordinator"):
            list(client.run(ASKING, rows()))
    finally:
        stalled.coordinator.kill()
        stalled.start_coordinator("--max-queue", 4)
    client.cancel(queued(client, 1)[0].id)
