"""A coordinator that is killed while two stages are at work."""

import pytest
import requests

from tests.support.cluster import wait_for
from tests.support.rig import DECODE, LAST, Rig, Work


@pytest.fixture(scope="module")
def rig(tmp_path_factory, tiny_model, served):
    with Rig(tmp_path_factory.mktemp("restart"), tiny_model, served, stages=2) as rig:
        yield rig.start_coordinator()


def check_after_restart(work):
    """The reader of the events came back with its Last-Event-ID. The OpenAI caller was cut off, and cannot."""
    work.check_job()
    with pytest.raises(requests.RequestException):
        work.stream.to_the_end()
    assert work.counts() == {"finished": 1, "cancelled": 1}


def test_workers_compute_on_without_the_coordinator_and_deliver_to_the_next(rig):
    first, last, _ = rig.muster(spares=1)
    before = rig.pipeline(2)
    work = Work.caught(rig, last, DECODE)
    logged = {worker: len(worker.lines) for worker in (first, last)}
    rig.coordinator.kill()
    first.trap.hold(LAST)
    last.trap.release()
    first.trap.wait_until_sprung()
    first.trap.release()

    rig.start_coordinator()
    check_after_restart(work)
    assert rig.muster(spares=1)[:2] == [first, last]
    assert rig.pipeline(2)["epoch"] == before["epoch"]
    assert not [line for worker, count in logged.items() for line in worker.lines[count:] if "loading" in line]


@pytest.mark.parametrize("rank", range(2))
def test_a_job_outlives_the_coordinator_and_a_rank_killed_at_once(rig, rank):
    *ranks, spare = rig.muster(spares=1)
    work = Work.caught(rig, ranks[rank], DECODE)
    rig.coordinator.kill()
    ranks[rank].kill()
    rig.start_coordinator("--silence-timeout", 3)
    check_after_restart(work)
    wait_for(lambda: rig.shown(ranks[rank]) is None, "the dead worker to go")
    assert rig.ready([ranks[1 - rank], spare], spares=0)
    assert len(rig.view()["pipelines"]) == 1
