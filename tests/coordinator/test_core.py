"""The coordinator's decisions on workers and jobs, on each kind of store."""

import pytest

from tests.support.messages import make_worker
from tests.support.world import World
from towline.comm.messages import Failure, Results
from towline.coordinator.errors import ApiError


@pytest.fixture
def world(engine):
    return World(engine)


def test_a_lone_worker_still_waits_after_minutes_and_is_told_for_what(world):
    world.join("a")
    world.wait(600, alive=["a"])
    assert world.poll("a").note == "Waiting for 1 more worker of m with --stages 2"
    world.join("b")
    assert [world.poll(id).assignment.rank for id in "ab"] == [0, 1]


def test_workers_that_disagree_on_stages_are_told_so(world):
    world.join("a")
    world.join("b", stages=3)
    assert "another was started with --stages 3" in world.poll("a").note


def test_joining_twice_is_joining_once(world):
    world.pipeline()
    world.core.join(make_worker("a"))
    assert (list(world.core.members.workers), list(world.core.members.pipelines)) == (["a", "b"], [1])


def test_only_equal_fingerprints_share_a_name(world):
    world.join("a")
    with pytest.raises(ApiError, match="another config, tokenizer or weights"):
        world.join("b", fingerprint="other")
    assert not world.core.members.pipelines


def test_every_whole_pipeline_is_formed_up_to_the_replicas_asked_for(world):
    world.restart(replicas=2)
    for id in "abcdef":
        world.join(id)
    assert [pipeline.name for pipeline in world.core.members.pipelines.values()] == ["p0", "p1"]
    assert "has all its pipelines" in world.poll("f").note


def test_rank_0_gets_only_what_it_has_room_for_and_a_lost_reply_strands_nothing(world):
    world.pipeline(sequences=4)
    jobs = [world.submit() for _ in range(9)]
    assert [lease.job for lease in world.poll("a").leases] == jobs[:5]
    assert [lease.job for lease in world.poll("a", held=jobs[:2]).leases] == jobs[2:5]
    assert world.poll("a", held=jobs[:5]) is None
    world.core.jobs.cancel([jobs[0]])
    instruction = world.poll("a", held=jobs[:5])
    assert ([lease.job for lease in instruction.leases], instruction.dropped) == ([jobs[5]], [jobs[0]])


def test_a_repeated_delta_adds_nothing_and_a_gap_is_asked_for(world):
    world.pipeline()
    job = world.submit()
    world.poll("a")
    world.post(1, job, 0, b"a")
    assert world.post(1, job, 0, b"ab").wanted == [(job, 0, 2)]
    assert world.post(1, job, 3, b"d", ends=True).wanted == [(job, 0, 2)]
    assert world.post(1, job, 1, b"bcd", ends=True).settled == [job]
    assert world.text(job) == "abcd"


def test_a_lost_workers_job_resumes_from_its_delivered_tokens_and_the_old_epoch_is_ignored(world):
    world.pipeline()
    job = world.submit()
    world.poll("a")
    world.post(1, job, 0, b"ab")
    world.wait(12, alive=["b"])
    assert world.status(job) == "submitted"
    world.restart()
    world.join("b")
    world.join("c")
    world.obey("b", "c")
    (resume,) = world.poll("b").leases[0].sequences
    assert (bytes(resume.generated), resume.delivered) == (b"ab", 2)
    assert world.post(1, job, 2, b"XX", ends=True).settled == [job]
    world.post(2, job, 2, b"cd", ends=True)
    assert world.text(job) == "abcd"


def test_a_pipeline_and_its_leases_outlive_a_restart_but_waiting_callers_do_not(world):
    world.pipeline()
    job, call = world.submit(), world.submit(attached=True)
    world.poll("a")
    world.post(1, job, 0, b"ab")
    world.restart()
    world.say("a")
    assert world.poll("a", held=[job, call]).dropped == [call]
    assert world.post(1, job, 2, b"c").wanted == [(job, 0, 0)]


def test_an_old_polls_late_hang_up_does_not_lose_a_worker_but_silence_after_it_does(world):
    world.pipeline()
    world.core.disconnect(world.reports["a"])
    world.wait(2, alive=["b"])
    assert "a" in world.core.members.workers
    world.wait(2, alive=["b"])
    assert "a" not in world.core.members.workers


def test_a_job_that_names_no_model_is_not_bound_to_one_that_nobody_serves(world):
    world.join("a")
    world.core.leave(world.reports["a"])
    assert world.core.catalog.resolve(None, announced=False) is None


def test_a_worker_may_be_silent_for_longer_while_it_measures_and_only_then(world):
    world.join("measured")
    world.core.join(make_worker("measuring"))
    world.wait(60, alive=[])
    assert list(world.core.members.workers) == ["measuring"]
    world.wait(90, alive=[])
    assert not world.core.members.workers


def test_an_assigned_worker_that_is_silent_after_a_restart_is_not_taken_to_be_measuring(world):
    world.pipeline()
    world.restart()
    world.wait(12, alive=["b"])
    assert list(world.core.members.workers) == ["b"]


def test_a_coordinator_that_was_paused_blames_nobody(world):
    world.pipeline()
    world.now += 3600
    world.core.tick()
    assert list(world.core.members.pipelines) == [1]


def test_a_job_that_can_never_fit_fails_with_the_limit_and_one_without_a_length_gets_what_there_is(world):
    world.pipeline(cache_tokens=16)
    too_long, open_ended = world.submit(max_tokens=14), world.submit(max_tokens=None)
    (lease,) = world.poll("a").leases
    assert (lease.job, lease.sequences[0].max_tokens) == (open_ended, 13)
    assert "KV cache holds 16 tokens" in world.core.jobs.record(too_long).problem.message


def test_a_failure_on_the_last_stage_fails_just_its_job(world):
    world.pipeline()
    bad, good = world.submit(), world.submit()
    world.poll("a")
    world.deliver(Results(1, [], [Failure(bad, "no number")]))
    assert [world.status(bad), world.status(good)] == ["failed", "running"]


def test_a_job_planned_for_a_model_that_was_replaced_is_checked_again(world):
    world.join("a", stages=1)
    job = world.submit()
    world.core.leave(world.reports["a"])
    world.join("b", stages=1, fingerprint="newer")
    world.obey("b")
    assert world.poll("b") is None
    assert [unchecked.id for unchecked, _ in world.core.jobs.unchecked(10)] == [job]
