"""How jobs are shared between the pipelines of one model."""

import pytest

from tests.support.scratch_store import scratch_store
from tests.support.world import World
from towline.coordinator.jobs.replicas import PrefixAffinity, prefix_hashes
from towline.coordinator.topics import epoch_topic

ONE, OTHER = [1] * 100, [2] * 100


@pytest.fixture
def world(tmp_path):
    with scratch_store(tmp_path) as engine:
        yield World(engine)


def start(world, **sequences):
    """A replica of one worker for each name, with room for so many sequences."""
    for id, room in sequences.items():
        world.join(id, stages=1)
        world.obey(id, sequences=room)
        assert world.poll(id) is None


def leased(world, id):
    instruction = world.poll(id)
    return [lease.job for lease in instruction.leases] if instruction else []


def test_a_burst_is_spread_by_free_room_whoever_polls_first(world):
    start(world, small=8, large=24)
    jobs = [world.submit() for _ in range(16)]
    large, small = leased(world, "large"), leased(world, "small")
    assert (len(small), len(large)) == (4, 12)
    assert sorted(small + large) == sorted(jobs)


def test_a_job_of_many_sequences_counts_for_as_many(world):
    start(world, a=16, b=16)
    wide, *narrow = world.submit(n=6), *(world.submit() for _ in range(5))
    assert (leased(world, "a"), leased(world, "b")) == ([wide], narrow)


def test_a_new_job_wakes_a_replica_with_room_and_not_one_that_a_few_wide_jobs_fill(world):
    start(world, full=8)
    wide = [world.submit(n=4) for _ in range(3)]
    assert leased(world, "full") == wide
    start(world, roomy=8)
    narrow = [world.submit() for _ in range(4)]
    assert leased(world, "roomy") == narrow
    world.woken.clear()
    world.submit()
    assert world.woken == [epoch_topic(world.reports["roomy"].epoch)]


def test_a_replica_whose_poll_was_cut_off_is_routed_nothing(world):
    start(world, a=8, b=8)
    world.core.disconnect(world.reports["b"])
    jobs = [world.submit() for _ in range(4)]
    assert leased(world, "a") == jobs


def test_jobs_with_the_same_prefix_go_to_the_same_replica(world):
    start(world, a=64, b=64)
    first = [world.submit(prompt=prompt) for prompt in (ONE, OTHER)]
    world.poll("a")
    later = [world.submit(prompt=[*prompt, 3]) for prompt in (OTHER, ONE)]
    assert (leased(world, "a"), leased(world, "b")) == ([first[0], later[1]], [first[1], later[0]])


def test_another_users_prompt_draws_no_job_to_its_replica(world):
    start(world, a=64, b=64)
    first = world.submit(prompt=ONE, owner="ann")
    world.poll("a")
    other = world.submit(prompt=ONE, owner="bob")
    assert (leased(world, "a"), leased(world, "b")) == ([first], [other])


def test_a_prefix_that_all_jobs_share_leaves_no_replica_idle(world):
    start(world, a=64, b=64)
    for number in range(20):
        world.submit(prompt=[*ONE, number])
    assert [len(leased(world, id)) for id in "ab"] == [10, 10]


def test_a_job_goes_only_to_a_replica_whose_cache_can_hold_it(world):
    start(world, a=4)
    world.join("b", stages=1)
    world.obey("b", cache_tokens=64)
    world.poll("b")
    jobs = [world.submit(prompt=ONE) for _ in range(3)]
    assert (leased(world, "b"), leased(world, "a")) == ([], jobs)


def test_a_lost_replicas_jobs_move_to_the_other(world):
    start(world, a=4, b=4)
    jobs = [world.submit() for _ in range(4)]
    assert len(leased(world, "a")) == 2
    world.wait(12, alive=["b"])
    assert sorted(leased(world, "b")) == sorted(jobs)


def test_prompts_are_forgotten_from_their_ends_as_the_cache_fills():
    affinity, one, other = PrefixAffinity(cache_tokens=128), prefix_hashes(ONE), prefix_hashes(OTHER)
    affinity.remember(one)
    assert [affinity.cached_tokens(prefix_hashes(ids)) for ids in (ONE, ONE[:40] + OTHER, OTHER + ONE)] == [96, 32, 0]
    affinity.remember(other)
    assert (affinity.cached_tokens(one), affinity.cached_tokens(other)) == (32, 96)
