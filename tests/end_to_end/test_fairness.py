"""One user's large work, and another's one-token call, on real stages."""

import pytest

from tests.support.cluster import Cluster, wait_for
from tests.support.models import save_tiny_model
from tests.support.traps import Trap

ENDLESS = {"prompt": "Hello", "max_tokens": 30_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def long_context(tmp_path_factory):
    model = save_tiny_model(tmp_path_factory.mktemp("long"), max_position_embeddings=32_768)
    with Cluster(tmp_path_factory.mktemp("state")) as cluster:
        cluster.start_coordinator("--silence-timeout", 120)
        cluster.trap = Trap(tmp_path_factory.mktemp("trap") / "only")
        worker = cluster.start_worker(
            model, 1, "--auto-batch-size", 16, "--chunk-size", 64, before=cluster.trap.install
        )
        cluster.ready([worker], spares=0)
        yield cluster


@pytest.fixture
def busy(long_context):
    """Takes the large work, and cancels it afterwards."""
    jobs = []

    def submit(count, **body):
        jobs.extend(long_context.submit(**body) for _ in range(count))
        wait_for(lambda: long_context.job(jobs[0])["status"] == "running", "the large work to start")
        return jobs

    yield submit
    for job in reversed(jobs):
        long_context.post(f"/jobs/{job}/cancel")


@pytest.mark.parametrize(("count", "n"), [(1, 64), (100, 1)])
def test_a_call_is_answered_beside_endless_choices_or_a_long_queue(long_context, busy, count, n):
    jobs = busy(count, n=n, **ENDLESS)
    assert long_context.complete(prompt="Hi", max_tokens=1)["usage"]["completion_tokens"] == 1
    watched = long_context.submit(prompt="Hi", max_tokens=2000, logit_bias={70: 100}, stop_token_ids=[70])
    assert long_context.get(f"/jobs/{watched}?wait=60").json()["status"] == "finished"
    assert long_context.job(jobs[0])["status"] == "running"


def test_a_call_is_answered_while_a_long_prompt_is_read(long_context, busy):
    long_context.trap.hold(64)
    (job,) = busy(1, prompt=[3 + token % 400 for token in range(30_000)], max_tokens=1)
    long_context.trap.wait_until_sprung()
    call = long_context.submit(prompt="Hi", max_tokens=1)
    wait_for(lambda: long_context.job(call)["status"] == "running", "the call to reach rank 0")
    long_context.trap.hold(29_000)
    assert long_context.get(f"/jobs/{call}?wait=60").json()["status"] == "finished"
    assert long_context.job(job)["status"] == "running"
    long_context.trap.release()
