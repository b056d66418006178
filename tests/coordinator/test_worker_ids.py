"""A worker that joins under an id that another has: a restart, or a second worker."""

import pytest

from tests.support.messages import make_worker
from tests.support.scratch_store import scratch_store
from tests.support.world import World
from towline.coordinator.errors import ApiError

NO_PROOF = [{"id_lock": None}, {"id_lock": "another"}, {"address": "198.51.100.7"}]


@pytest.fixture
def world(tmp_path):
    with scratch_store(tmp_path) as engine:
        world = World(engine)
        world.pipeline()
        yield world


def keep_asking(world, alive, **changes):
    """As a worker called "a" does. Returns how it ended, and after how many seconds."""
    for seconds in range(60):
        try:
            world.core.join(make_worker("a", incarnation="second", **changes))
        except ApiError as error:
            if error.problem.code != "id_in_use":
                return error.problem.message, seconds
        else:
            return "joined", seconds
        world.wait(1, alive)
    return "waiting", seconds


@pytest.mark.parametrize("changes", NO_PROOF)
@pytest.mark.parametrize("restarted", [False, True], ids=["", "after the coordinator's restart"])
def test_a_second_worker_is_refused_and_the_first_keeps_its_place(world, changes, restarted):
    if restarted:
        world.restart()
    for _ in range(2):
        assert "Give this one another --id" in keep_asking(world, "ab", **changes)[0]
    world.wait(30, alive="ab")
    assert (world.core.members.workers["a"].info.incarnation, list(world.core.members.pipelines)) == ("first", [1])
    assert ["was refused" in incident.message for incident in world.core.incidents] == [True]


@pytest.mark.parametrize("restarted", [False, True], ids=["", "after the coordinator's restart"])
def test_a_worker_that_holds_its_predecessors_lock_replaces_it_at_once(world, restarted):
    if restarted:
        world.restart()
        world.say("b")
    assert keep_asking(world, "b") == ("joined", 0)
    world.join("a", incarnation="second")
    world.obey("b", "b", "a")
    assert [world.reports[id].epoch for id in "ab"] == [2, 2]


@pytest.mark.parametrize("changes", NO_PROOF)
def test_a_worker_on_a_new_disk_or_address_joins_when_its_predecessor_has_stayed_silent(world, changes):
    world.restart(silence=600)
    assert keep_asking(world, "b", **changes) == ("joined", 11)


def test_it_joins_sooner_if_its_predecessors_poll_was_cut_off(world):
    world.core.disconnect(world.reports["a"])
    assert keep_asking(world, "b", id_lock=None) == ("joined", 4)


def test_a_dead_workers_last_message_does_not_get_its_successor_refused(world):
    with pytest.raises(ApiError):
        world.core.join(make_worker("a", incarnation="second", id_lock=None))
    world.wait(1, alive="ab")
    assert keep_asking(world, "b", id_lock=None)[0] == "joined"


def test_a_successor_waits_for_a_worker_that_is_draining(world):
    world.submit()
    world.poll("a")
    world.say("a", draining=True)
    assert keep_asking(world, "ab", id_lock=None)[0] == "waiting"
    world.core.leave(world.reports["a"])
    assert keep_asking(world, "b", id_lock=None) == ("joined", 0)
