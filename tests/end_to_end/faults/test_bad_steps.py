"""Steps that raise, run out of memory or never end, in workers that are otherwise well."""

import pytest

from tests.support.cluster import wait_for
from tests.support.replies import said, stream
from tests.support.rig import DECODE, PREFILL, PROMPT_TOKENS, Reader, Rig, Work, request


@pytest.fixture(scope="module")
def rig(tmp_path_factory, tiny_model, served):
    with Rig(tmp_path_factory.mktemp("bad_steps"), tiny_model, served, stages=2) as rig:
        yield rig.start_coordinator()


@pytest.mark.parametrize("rank", range(2))
def test_a_job_that_keeps_breaking_the_pipeline_is_failed_and_its_batch_mates_finish(rig, rank):
    ranks = rig.muster()
    # The poison is read first, so its mates are in every epoch that it breaks, and deliver nothing either.
    ranks[rank].trap.fail(3 * PROMPT_TOKENS)
    ranks[1 - rank].trap.hold(0)
    poison = rig.submit(**request(prompt_tokens=4 * PROMPT_TOKENS))
    ranks[1 - rank].trap.wait_until_sprung()
    mates = [request() for _ in range(3)]
    readers = [Reader(stream(rig, **mate)) for mate in mates]
    wait_for(lambda: rig.view()["jobs"]["running"] == 4, "the mates to run")
    ranks[1 - rank].trap.release()

    job = rig.job(poison, wait=100)
    assert (job["status"], job["error"]["code"]) == ("failed", "poisoned")
    assert "this step is poison" in job["error"]["message"]
    assert [said(*reader.to_the_end()) for reader in readers] == [said(rig.calm.complete(**mate)) for mate in mates]
    assert rig.ready(ranks) == ranks


@pytest.mark.parametrize(("rank", "position"), [(0, DECODE), (1, PREFILL)])
def test_running_out_of_memory_costs_an_epoch_and_no_worker(rig, rank, position):
    ranks = rig.muster()
    epoch = rig.pipeline(2)["epoch"]
    ranks[rank].trap.exhaust_memory(position)
    Work(rig).check()
    assert rig.ready(ranks) == ranks
    assert rig.pipeline(2)["epoch"] == epoch + 1
    cause = rig.incidents().splitlines()[-1]
    assert ranks[rank].id in cause
    assert "memory" in cause


def test_a_worker_whose_step_hangs_is_replaced_and_starts_itself_anew(rig):
    first, last = rig.muster()
    rig.post("/cluster/drain", {"worker": last.id}).raise_for_status()
    watched = rig.add_worker("--step-timeout", 3)
    assert last.exit_code() == 0
    rig.ready([first, watched])
    rig.muster(spares=1)

    watched.trap.hold(DECODE)  # and never released
    Work(rig).check()
    assert f"{watched.id} failed: a step made no progress" in rig.incidents()
    assert watched.id not in rig.pipeline(2)["workers"]
    wait_for(lambda: sum("Joined" in line for line in watched.lines) == 2, "the worker to join again", 240)
    assert rig.muster(spares=1)[-1] is watched  # by its pid
