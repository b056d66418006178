"""Which edges are relayed, between invented workers."""

import io
from itertools import permutations
from types import SimpleNamespace

import msgspec
import pytest
from rich.console import Console

from tests.support.scratch_store import scratch_store
from tests.support.world import World
from towline.comm.messages import RelayAddress
from towline.coordinator.api.cluster import read_cluster
from towline.coordinator.cluster.stats import StatsTracker
from towline.scripts.display.cluster_report import ClusterReport
from towline.scripts.planning import PlanReport, joined_workers

OWN, OTHER = "coordinator", "other"


@pytest.fixture
def world(tmp_path):
    with scratch_store(tmp_path) as engine:
        world = World(engine)
        world.restart(relay=True)
        world.core.relays.live[OTHER] = RelayAddress(OTHER, "https://other.example")
        yield world


def view(world):
    return msgspec.to_builtins(read_cluster(world.core, StatsTracker(world.core.metrics), detail=True))


def pipeline(world):
    (only,) = view(world)["pipelines"]
    return only


def printed(report):
    screen = Console(width=200, file=io.StringIO())
    screen.print(report.view())
    return screen.file.getvalue()


def break_ring(world):
    members = pipeline(world)["workers"]
    world.say(members[0], state="failed", detail="neither worker can dial the other")
    world.obey(*members, *members)
    world.wait(4, alive=world.reports)


def test_a_pair_that_cannot_dial_goes_through_the_relay_with_the_least_detour_and_it_shows(world):
    world.cut = set(permutations("ab"))
    world.relay_delays = {("a", OWN): 0.001, ("b", OWN): 0.05, ("a", OTHER): 0.01, ("b", OTHER): 0.02}
    world.pipeline()
    for id in "ab":
        assignment = world.core.members.workers[id].assignment
        assert assignment.channels == ["inline"]
        assert [assignment.relayed[rank].relay.url for rank in (0, 1)] == ["https://other.example"] * 2
    shown = view(world)
    assert (pipeline(world)["channels"], pipeline(world)["relays"]) == (["relay"], [OTHER, OTHER])
    assert {relay["id"]: relay["edges"] for relay in shown["relays"]} == {OWN: 0, OTHER: 2}
    assert [worker["link_delay"] for worker in shown["workers"]] == pytest.approx([0.03, 0.03])

    status, line = ClusterReport(shown | {"recent_jobs": []}, []), "relay other carries rank 0 to 1 and 1 to 0"
    assert line in printed(status) and line in status.lines()["pipeline p0"]
    plan = PlanReport.of("m", joined_workers(SimpleNamespace(cluster=lambda detail: shown), "m"), None)
    assert [stage["relay"] for stage in plan.data()["pipelines"][0]] == [OTHER, OTHER]
    assert "a sends to b through relay other" in printed(plan)


def test_a_relay_that_has_gone_is_not_used_again(world):
    world.cut = set(permutations("ab"))
    world.relay_delays = {("a", OTHER): 0.001}
    world.pipeline()
    assert pipeline(world)["relays"] == [OTHER, OTHER]
    del world.core.relays.live[OTHER]
    for id in "ab":  # before they have heard of it
        world.say(id, state="failed", detail="the link failed")
        world.say(id, state="spare", epoch=None, capacity=None)
    assert pipeline(world)["relays"] == [OWN, OWN]


def test_with_no_relay_that_both_reach_they_wait_and_are_told_so(world):
    world.cut = set(permutations("ab"))
    world.relay_delays = {("a", OWN): None, ("b", OTHER): None}
    world.pipeline()
    assert not world.layouts()
    assert "no relay that both reach" in world.poll("a").note


def test_a_pipeline_that_shrinks_for_want_of_a_relay_says_so_and_grows_back(world):
    world.cut = set(permutations("ab"))
    world.pipeline()
    relays, world.core.relays.live = world.core.relays.live, {}
    break_ring(world)
    (spare,) = {"a", "b"} - set(pipeline(world)["workers"])
    assert "no relay that both reach" in world.core.members.workers[spare].waits_for
    world.core.relays.live = relays
    world.obey(*"ababab")
    assert pipeline(world)["channels"] == ["relay"]


def test_the_edge_back_to_rank_0_is_relayed_alone(world):
    world.cut = set(permutations("ac"))
    for number, id in enumerate("abc"):
        world.join(id, stages=3, layers=(4 * number, 4 * number + 4))
    assert pipeline(world)["relays"] == [None, None, OWN]
    assert "relay" not in pipeline(world)["channels"]


def test_an_order_of_direct_edges_is_preferred_even_to_a_relay_next_door(world):
    world.cut = set(permutations("ab"))
    world.relay_delays = {(id, relay): 1e-5 for id in "ab" for relay in (OWN, OTHER)}
    for id in "abcd":
        world.join(id, stages=4)
    assert pipeline(world)["relays"] == [None] * 4


def test_a_relayed_pipeline_moves_to_a_direct_route_and_keeps_its_layers_and_jobs(world):
    world.cut = set(permutations("ab"))
    world.pipeline()
    job, layouts = world.submit(), world.layouts()
    assert world.poll("a").leases
    world.cut.remove(("b", "a"))
    world.probe("b")
    world.obey("a", "b")
    assert (pipeline(world)["epoch"], pipeline(world)["relays"], world.layouts()) == (2, [None, None], layouts)
    assert [lease.job for lease in world.poll("a").leases] == [job]


def join_far_apart(world, between):
    """Only `first` and `last` can form a pipeline, and they are not each other's peers."""
    world.join("first", layers=(0, 6))
    for id in between:
        world.join(id, layers=(2, 3))
    world.join("last", layers=(6, 12))
    assert pipeline(world)["workers"] == ["first", "last"]


def test_an_unprobed_pair_is_relayed_once_its_ring_has_failed(world):
    world.cut = set(permutations(["first", "last"]))
    join_far_apart(world, [f"spare{number}" for number in range(20)])
    assert pipeline(world)["relays"] == [None, None]
    world.obey("first", "last", "first", "last")
    break_ring(world)
    assert pipeline(world)["relays"] == [OWN, OWN]


def test_among_many_behind_nat_an_unprobed_pair_is_relayed_from_the_start(world):
    spares = [f"spare{number}" for number in range(10)]
    world.cut = set(permutations(["first", "last", *spares], 2))
    join_far_apart(world, spares)
    assert pipeline(world)["relays"] == [OWN, OWN]


def test_a_worker_with_all_the_peers_that_it_can_probe_drops_a_reachable_one_for_a_new_neighbour(world):
    ids = [f"w{number}" for number in range(30)]
    world.cut = set(permutations(["w8", "w0"]))
    for id in ids:
        world.join(id, layers=(2, 3))
    workers = world.core.members.workers
    assert len(workers["w8"].peers) == 16
    world.core.members.introduce(workers["w8"], workers["w29"])
    assert len(workers["w8"].peers) == 16 and {"w0", "w29"} <= workers["w8"].peers.keys()
    assert all(id in peer.peers for id, worker in workers.items() for peer in worker.peers.values())
