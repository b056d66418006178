"""Pipelines that lose a worker and have no spare, and workers that are asked to go."""

import signal

import pytest

from tests.support.cluster import wait_for
from tests.support.rig import DECODE, LAST, Rig, Work, freeze, request, thaw


@pytest.fixture(scope="module")
def rig(tmp_path_factory, tiny_model, served):
    with Rig(tmp_path_factory.mktemp("handover"), tiny_model, served, stages=2) as rig:
        yield rig.start_coordinator("--silence-timeout", 3)


def test_the_survivor_takes_all_the_layers_and_gives_half_back_when_the_other_returns(rig):
    lost, survivor = rig.muster()
    work = Work.caught(rig, lost, DECODE)
    survivor.trap.hold(LAST)
    freeze(lost)
    survivor.trap.wait_until_sprung()
    assert rig.pipeline(1)["workers"] == [survivor.id]
    assert rig.shown(survivor)["layers"] == [0, 4]

    thaw(lost)
    wait_for(lambda: rig.shown(survivor)["world_size"] == 2, "the pipeline to grow back with its jobs under way")
    survivor.trap.release()
    work.check()
    rig.pipeline(2)


@pytest.mark.parametrize(("rank", "way"), [(0, "SIGTERM"), (1, "drain")])
def test_a_worker_that_is_asked_to_go_hands_its_running_jobs_to_a_spare(rig, rank, way):
    *ranks, spare = rig.muster(spares=1)
    leaving, staying = ranks[rank], ranks[1 - rank]
    work = Work.caught(rig, staying, DECODE)
    if way == "SIGTERM":
        leaving.process.terminate()
    else:
        assert rig.start_command("drain", leaving.id, "--coordinator", rig.url).exit_code() == 0
    assert leaving.exit_code() == 0
    assert work.counts()["finished"] == 0
    staying.trap.release()
    work.check()
    assert rig.shown(leaving) is None
    assert set(rig.pipeline(2)["workers"]) == {staying.id, spare.id}
    handover, farewell = rig.incidents().splitlines()[-2:]
    assert handover.endswith("it was handed over")
    assert farewell == f"Worker {leaving.id} left: it has been drained"


def test_the_last_worker_finishes_its_jobs_before_it_goes_and_takes_no_more(rig):
    interrupted, lone = rig.muster()
    interrupted.process.send_signal(signal.SIGINT)
    assert interrupted.exit_code() == 0
    rig.pipeline(1)
    work = Work.caught(rig, lone, DECODE)
    lone.process.terminate()
    wait_for(lambda: rig.shown(lone)["draining"], "the coordinator to hear of it")
    late = rig.submit(**request())
    lone.trap.release()
    assert lone.exit_code() == 0
    assert rig.job(late)["status"] == "submitted"
    work.check(submitted=1)


def test_with_too_little_memory_left_jobs_wait_and_say_for_what(tmp_path, tiny_model, served):
    with Rig(tmp_path, tiny_model, served, stages=2) as rig:
        rig.start_coordinator("--silence-timeout", 3)
        # The cache for all the layers would take 80 MiB, and for half of them 48 at most.
        survivor, lost = rig.ready([rig.add_worker("--max-memory", "75MB", "--cache-tokens", 2**16) for _ in range(2)])
        work = Work.caught(rig, lost, DECODE)
        freeze(lost)
        wait_for(lambda: "memory" in rig.shown(survivor)["detail"], "the survivor to say what it lacks")
        job = rig.job(work.job)
        assert (job["status"], rig.view()["pipelines"]) == ("submitted", [])
        assert "1 more worker" in job["waiting_for"]
        assert "memory" in job["waiting_for"]
        thaw(lost)
        work.check()
