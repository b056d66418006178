"""Three stages and a spare, which lose a rank in the middle of a step."""

import pytest

from tests.support.cluster import wait_for
from tests.support.rig import DECODE, LAST, PREFILL, Rig, Work, freeze, request, thaw

each_rank = pytest.mark.parametrize("rank", range(3))
each_phase = pytest.mark.parametrize("position", [PREFILL, DECODE], ids=["prefill", "decode"])


@pytest.fixture(scope="module")
def rig(tmp_path_factory, tiny_model, served):
    with Rig(tmp_path_factory.mktemp("failover"), tiny_model, served, stages=3) as rig:
        yield rig.start_coordinator("--silence-timeout", 3)


@each_rank
@each_phase
def test_a_killed_rank_is_replaced_and_streams_go_on_unchanged(rig, rank, position):
    *ranks, spare = rig.muster(spares=1)
    work = Work.caught(rig, ranks[rank], position)
    ranks[rank].kill()
    work.check()
    ranks[rank] = spare
    assert set(rig.pipeline(3)["workers"]) == {worker.id for worker in ranks}


@each_rank
@each_phase
def test_a_frozen_rank_is_replaced_and_on_waking_changes_nothing(rig, rank, position):
    *ranks, spare = rig.muster(spares=1)
    zombie = ranks[rank]
    work = Work.caught(rig, zombie, position)
    spare.trap.hold(LAST)
    freeze(zombie)
    spare.trap.wait_until_sprung()
    successor = rig.pipeline(3)

    thaw(zombie)  # in mid-step, while the same jobs are still running without it
    assert rig.ready([*ranks, spare], spares=1)[-1] is zombie
    assert rig.pipeline(3)["epoch"] == successor["epoch"]
    spare.trap.release()
    work.check()


@pytest.mark.parametrize("rank", [1, 2])
def test_a_cancel_during_a_prefill_that_spans_stages_leaves_the_stages_in_step(rig, rank):
    ranks = rig.muster()
    epoch = rig.pipeline(3)["epoch"]
    long = request(prompt_tokens=400, echo=True)
    ranks[rank].trap.hold(200)
    cancelled = rig.submit(**long)
    ranks[rank].trap.wait_until_sprung()  # the ranks before it are further on in the prompt
    assert rig.post(f"/jobs/{cancelled}/cancel").json()["status"] == "cancelled"
    # Rank 0 is told to drop the job no later than it is leased the next ones, which may take the freed blocks.
    work = Work(rig)
    wait_for(lambda: work.counts()["running"] == 2, "the next jobs to run")
    ranks[rank].trap.release()
    work.check()

    # This shares the blocks that the cancelled job left in the cache of each stage.
    (again,), (calm,) = (cluster.complete(**long)["choices"] for cluster in (rig, rig.calm))
    assert again["text"] == calm["text"]
    assert again["logprobs"]["token_logprobs"] == pytest.approx(calm["logprobs"]["token_logprobs"], abs=1e-4)
    assert rig.job(cancelled)["progress"]["completion_tokens"] == 0
    assert rig.pipeline(3)["epoch"] == epoch
