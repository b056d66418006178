import math
import random
import re
from dataclasses import replace
from itertools import combinations, pairwise, permutations

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.nodes import GB, make_gpu, make_links, make_node, scattered_cluster
from towline.comm.cache_size import CacheCost
from towline.comm.messages import Link, MtpCost
from towline.coordinator.placement import Infeasible, Layout, cost_of, find_layout, search


def shares(layout):
    return list(zip(layout.members, layout.layers, strict=True))


def check(layout, nodes, links, stages):
    """All that must hold of any layout."""
    by_id = {node.id: node for node in nodes}
    members = [by_id[id] for id in layout.members]
    assert len(set(layout.members)) == len(members) == (stages or len(members))
    assert all(first < end for first, end in layout.layers)
    assert [n for own in layout.layers for n in range(*own)] == list(range(len(nodes[0].profile.layer_bytes)))
    assert all(map(fits, members, layout.layers))
    assert layout.cost == cost_of(members, layout.layers, links) < math.inf


def fits(node, layers):
    if any(first < cut < end for first, end in node.profile.inseparable for cut in layers):
        return False
    return node.pinned in (None, layers) and node.profile.needs(layers) <= node.profile.memory


def pinned_layers(members):
    return sum(node.pinned[1] - node.pinned[0] for node in members if node.pinned)


def brute_force(nodes, links, stages, frugal):
    """The most pinned layers in use, negated, and the lowest price with so many."""
    count = len(nodes[0].profile.layer_bytes)
    found = []
    for size in [stages] if stages else range(1, len(nodes) + 1):
        for cuts in combinations(range(1, count), size - 1):
            layers = list(pairwise((0, *cuts, count)))
            for ring in permutations(nodes, size):
                if all(map(fits, ring, layers)) and (cost := cost_of(ring, layers, links)) < math.inf:
                    found.append((-pinned_layers(ring), cost * (size if frugal else 1)))
    return min(found, default=None)


def small_cluster(seed, even, pins, sharing):
    """Speeds are equal or far apart, so that what counts as noise does not depend on who is a member."""
    generator = random.Random(seed)
    count = generator.randint(1, 7)
    model = {
        "layer_bytes": [10 if even else generator.choice([4, 10, 25]) for _ in range(count)],
        "embedding_bytes": 12,
        "head_bytes": 12,
        "tied_bytes": generator.choice([0, 12]),
        "layer_caches": [CacheCost(1)] * count,
        "score_bytes": 1,
        "min_cache_tokens": 2,
        "head": generator.choice([0, 0.5, 3]),
    }
    fixed = {seconds: generator.choice([0, 0, 0.025]) for seconds in (0.01, 0.02, 0.03, 0.2)}
    if sharing:
        bounds = sorted({0, count, *generator.choices(range(count), k=3)})
        model["inseparable"] = [(a, b) for a, b in pairwise(bounds) if b - a > 1 and generator.random() < 0.7]
    nodes = [
        make_node(
            f"n{number}",
            fixed_seconds=fixed[(seconds := generator.choice([0.01, 0.01, 0.02, 0.03, 0.2]))],
            seconds=seconds,
            memory=generator.choice([20, 30, 45, 60, 90, 300]),
            pinned=tuple(sorted(generator.sample(range(count + 1), 2))) if pins and generator.random() < 0.3 else None,
            **model,
        )
        for number in range(generator.randint(1, 5))
    ]
    links = {
        (one.id, other.id): Link(
            other.id, generator.choice([None, None, 0.001, 0.02, 0.1]), generator.choice([5e6, 1e9])
        )
        for one, other in permutations(nodes, 2)
        if generator.random() < 0.9
    }
    return nodes, links, generator.choice([None, generator.randint(1, len(nodes))]), generator.random() < 0.5


def compare(seed, even, pins, sharing=False):
    """The price of what `find_layout` finds, over the lowest. It must find something whenever brute force does."""
    nodes, links, stages, frugal = small_cluster(seed, even, pins, sharing)
    layout, best = find_layout(nodes, links, stages, frugal), brute_force(nodes, links, stages, frugal)
    if best is None:
        assert isinstance(layout, Infeasible)
        return 1
    check(layout, nodes, links, stages)
    assert pinned_layers(node for node in nodes if node.id in layout.members) == -best[0]
    return layout.cost * (len(layout.members) if frugal else 1) / best[1]


@settings(max_examples=60)
@given(st.integers(0, 10**6))
def test_with_equal_layers_it_finds_what_brute_force_finds(seed):
    assert compare(seed, even=True, pins=False) == pytest.approx(1)


@settings(max_examples=100)
@given(st.integers(0, 10**6), st.booleans())
def test_with_unequal_layers_and_pins_it_comes_close_to_brute_force(seed, pins):
    assert compare(seed, even=False, pins=pins) == pytest.approx(1, abs=0.02)


@settings(max_examples=100)
@given(st.integers(0, 10**6), st.booleans(), st.booleans())
def test_it_never_parts_layers_that_share_keys_and_values_and_comes_close_to_brute_force(seed, even, pins):
    assert compare(seed, even, pins, sharing=True) == pytest.approx(1, abs=0.02)


@settings(max_examples=60)
@given(st.integers(0, 10**6), st.booleans(), st.booleans())
def test_the_search_for_large_clusters_comes_close_to_brute_force_on_small_ones(seed, even, sharing):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "_FEW_RINGS", 0)
        assert compare(seed, even, pins=False, sharing=sharing) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("stages", [None, 5])
def test_a_large_cluster_gets_a_ring_far_quicker_than_its_roomiest_nodes_make(stages):
    nodes, links = scattered_cluster(40)
    layout = find_layout(nodes, links, stages)
    check(layout, nodes, links, stages)
    roomiest = sorted(nodes, key=lambda node: -node.profile.memory)[: len(layout.members)]
    assert layout.cost < 0.7 * find_layout(roomiest, links, len(roomiest)).cost


def test_a_12_gb_gpu_among_24_gb_gpus_gets_no_more_than_it_holds():
    model = {"layer_bytes": [1_200_000_000] * 61, "embedding_bytes": 2 * GB, "head_bytes": 2 * GB, "head": 1}
    for position in range(4):
        sizes = [24, 24, 24]
        sizes.insert(position, 12)
        nodes = [make_node(f"n{number}", memory=size * GB, **model) for number, size in enumerate(sizes)]
        layout = find_layout(nodes, {}, None)
        check(layout, nodes, {}, 4)
        counts = {id: end - first for id, (first, end) in shares(layout)}
        assert counts.pop(f"n{position}") <= 9
        assert max(counts.values()) == 18  # the least that leaves the small GPU no more than 9


def test_the_lm_head_and_the_cache_count_against_memory():
    node = make_node("a")
    weights = node.profile.weight_bytes((0, 32))
    assert find_layout([make_node("a", memory=weights)], {}, 1) == Infeasible("571.2 MB more memory")
    assert shares(find_layout([make_node("a", memory=node.profile.needs((0, 32)))], {}, 1)) == [("a", (0, 32))]


def test_nodes_that_differ_by_noise_split_evenly_in_the_order_given():
    nodes = [make_node("a", 0.0013), make_node("b", 0.001), make_node("c", 0.0012), make_node("d", 0.0011)]
    links = make_links({"ab": 0.0015, "ac": 0.0001, "bc": 0.0009, "bd": 0.0002}, bandwidth=4e8)
    assert shares(find_layout(nodes, links, 3)) == [("a", (0, 10)), ("b", (10, 21)), ("c", (21, 32))]


def test_a_node_of_a_third_of_the_speed_gets_a_third_of_the_layers():
    assert shares(find_layout([make_node("a"), make_node("b", 0.03)], {}, 2)) == [("a", (0, 24)), ("b", (24, 32))]


@pytest.mark.parametrize(
    ("quick", "slow", "layers"),
    [
        (0.0032, {"seconds": 0.0055}, 16),
        (0.0032, {"seconds": 0.0055, "hardware": "another"}, 20),
        (0.0032, {"seconds": 0.0165, "share": 0.37}, 25),
        (0.0055, {"seconds": 0.0096, "share": 0.37}, 25),
        (0.0032, {"seconds": 0.0096}, 24),  # too much for noise
        (0.0001, {"seconds": 0.0009, "share": 1 / 3}, 16),  # too little to matter
    ],
)
def test_on_equal_hardware_throttling_counts_and_noise_does_not(quick, slow, layers):
    nodes = [make_node("a", quick, hardware="one"), make_node("b", **{"hardware": "one"} | slow)]
    assert {id: end - first for id, (first, end) in shares(find_layout(nodes, {}, 2))}["a"] == layers


def test_a_scaled_time_gives_way_to_one_that_was_measured_on_equal_hardware():
    nodes = [make_node("a", hardware="one"), make_node("b", 0.2, hardware="one", is_scaled=True)]
    assert find_layout(nodes, {}, 2).layers == [(0, 16), (16, 32)]


def test_the_last_stage_gets_fewer_layers_for_its_lm_head():
    assert find_layout([make_node(id, head=4) for id in "ab"], {}, 2).layers == [(0, 18), (18, 32)]


def num_layers(layout):
    return {id: end - first for id, (first, end) in shares(layout)}


@pytest.mark.parametrize(("head", "last"), [(0, 16), (3, 15), (9, 12)])
def test_a_dear_head_takes_layers_from_the_last_of_two_fast_gpus(head, last):
    nodes = [make_gpu(id, 3.3e12, 800e12, head=head, hardware="one") for id in "ab"]
    assert num_layers(find_layout(nodes, {}, 2)) == {"a": 32 - last, "b": last}


@pytest.mark.parametrize(("prefill", "layers"), [({}, 18), ({"prefill_seconds": 0.0}, 16)])
def test_a_4090_gets_more_layers_than_a_3090_of_equal_bandwidth_for_its_prefill(prefill, layers):
    nodes = [make_gpu(id, 1e12, flops, head=0, **prefill) for id, flops in (("3090", 71e12), ("4090", 165e12))]
    assert num_layers(find_layout(nodes, {}, 2))["4090"] == layers
    assert find_layout(nodes, {}, 1).members == ["3090" if prefill else "4090"]


def test_a_fixed_cost_counts_in_the_split_in_the_number_of_stages_and_in_the_choice_of_workers():
    quick, slow = make_gpu("quick", 1e11, 1e13, head=0), make_gpu("slow", 0.9e11, 1e13, head=0)
    assert num_layers(find_layout([slow, quick], {}, 2)) == {"quick": 17, "slow": 15}
    assert find_layout([slow, quick], {}, 1).members == ["quick"]
    assert len(find_layout([slow, quick], {}, None, frugal=False).members) == 2
    laden = make_gpu("quick", 1e11, 1e13, head=0, fixed_seconds=0.06)
    assert num_layers(find_layout([slow, laden], {}, 2)) == {"quick": 12, "slow": 20}
    assert find_layout([slow, laden], {}, 1).members == ["slow"]
    laden = make_gpu("quick", 1e11, 1e13, head=0, fixed_seconds=0.2)
    assert find_layout([slow, laden], {}, None, frugal=False).members == ["slow"]


def test_the_head_of_a_model_that_a_cpu_runs_in_no_time_counts_by_its_size():
    nodes = [make_node(id, 0.0001, head=20, hardware="one", head_bytes=10**8) for id in "ab"]
    assert find_layout(nodes, {}, 2).layers == [(0, 16), (16, 32)]


def test_a_scaled_head_gives_way_to_one_that_was_measured_on_equal_hardware():
    nodes = [make_gpu("a", 1e12, 1e14, head=0), make_gpu("b", 1e11, 1e13, head=30, hardware="a", is_scaled=True)]
    assert find_layout(nodes, {}, 2).layers == [(0, 16), (16, 32)]


def test_the_samplers_memory_counts_on_the_last_stage_alone():
    memory = make_node("a").profile.needs((16, 32))
    nodes = [make_node(id, memory=memory + GB, sampling_bytes=GB + 1) for id in "ab"]
    layout = find_layout(nodes, {}, 2)
    check(layout, nodes, {}, 2)
    assert layout.layers == [(0, 17), (17, 32)]
    assert nodes[1].profile.max_cache_tokens((16, 32)) < 4096 < nodes[0].profile.max_cache_tokens((0, 16))


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_the_lm_head_goes_to_the_quicker_node(order):
    nodes = {"a": make_node("a", head=4), "b": make_node("b", 0.03, head=4)}
    assert find_layout([nodes[id] for id in order], {}, 2).members == ["b", "a"]


def test_a_node_that_would_slow_the_rest_is_left_out():
    nodes = [make_node("slow", 0.5), make_node("far"), make_node("a"), make_node("b")]
    links = make_links({("far", id): 0.3 for id in ("a", "b", "slow")} | {"ab": 0.001})
    assert find_layout(nodes, links, None, frugal=False).members == ["a", "b"]


def test_frugal_placement_leaves_nodes_for_further_pipelines():
    nodes = [make_node(id, memory=10 * GB) for id in "abcd"]
    assert find_layout(nodes, {}, None).members == ["a", "b"]
    assert find_layout(nodes, {}, None, frugal=False).members == ["a", "b", "c", "d"]


def test_the_ring_crosses_an_ocean_only_twice():
    delays = {pair: 0.001 if set(pair) in ({"a", "c"}, {"b", "d"}) else 0.1 for pair in combinations("abcd", 2)}
    members = find_layout([make_node(id) for id in "abcd"], make_links(delays), 4).members
    assert members == ["a", "b", "d", "c"]


def test_an_edge_needs_only_one_end_that_can_dial():
    nodes = [make_node("a"), make_node("b")]
    assert isinstance(find_layout(nodes, {("a", "b"): Link("b", None)}, 2), Layout)
    assert isinstance(find_layout(nodes, {("a", "b"): Link("b", None), ("b", "a"): Link("a", 0.01)}, 2), Layout)
    assert find_layout(nodes, make_links({"ab": None}), 2) == Infeasible("a link between a and b")


@pytest.mark.parametrize("stages", [3, 8])
def test_survivors_keep_their_layers_and_a_spare_fills_the_hole(stages):
    before = find_layout([make_node(f"n{number}") for number in range(stages)], {}, stages)
    for lost in (before.members[0], before.members[1], before.members[-1]):
        survivors = [make_node(id, held=layers) for id, layers in shares(before) if id != lost]
        spares = [make_node("spare"), make_node("stale", 0.04, held=(0, 20)), make_node("other")]
        after = find_layout([*spares, *reversed(survivors)], {}, stages)
        assert shares(after) == [("spare" if id == lost else id, layers) for id, layers in shares(before)]


def test_survivors_take_more_layers_when_the_spare_is_much_slower():
    nodes = [make_node("a", held=(0, 10)), make_node("c", held=(21, 32)), make_node("spare", 0.04)]
    assert shares(find_layout(nodes, {}, 3)) == [("a", (0, 15)), ("spare", (15, 17)), ("c", (17, 32))]


def test_survivors_that_shrink_split_evenly_and_stay_on_the_side_that_they_hold():
    nodes = [make_node("c", held=(21, 32)), make_node("a", held=(0, 10))]
    assert shares(find_layout(nodes, {}, 2)) == [("a", (0, 16)), ("c", (16, 32))]


def test_a_pinned_node_is_used_and_the_others_take_the_rest():
    nodes = [make_node("free"), make_node("pinned", pinned=(0, 5))]
    assert shares(find_layout(nodes, {}, None)) == [("pinned", (0, 5)), ("free", (5, 32))]


@pytest.mark.parametrize(
    ("nodes", "stages", "reason"),
    [
        ([], None, "1 more worker"),
        ([{}], 3, "2 more workers"),
        ([{}], 33, "workers with --stages 32 or fewer, since the model has no more layers"),
        ([{"memory": 13_500_000_000}], None, "3.2 GB more memory"),
        ([{"pinned": (0, 8)}, {"pinned": (16, 32)}], None, "a worker for layers 8 to 15"),
        ([{"pinned": (0, 16)}, {"pinned": (16, 32)}], 1, "workers whose --layers make 1 stage"),
        ([{"pinned": (0, 40)}], None, "n0 to be given --layers within the model's 0:32"),
        ([{"pinned": (4, 8), "memory": GB}], None, "812.1 MB more memory on n0, for layers 4 to 7"),
    ],
)
def test_a_shortfall_says_what_is_missing(nodes, stages, reason):
    assert find_layout([make_node(f"n{n}", **changes) for n, changes in enumerate(nodes)], {}, stages) == Infeasible(
        reason
    )


@pytest.mark.parametrize(
    ("nodes", "stages", "reason"),
    [
        ([{}] * 4, 4, "workers with --stages 3 or fewer"),
        ([{"pinned": (0, 16)}, {"pinned": (16, 32)}], None, "n0 to be given other --layers"),
        ([{"memory": 10 * GB}] * 2, 2, "4.7 GB more memory"),
    ],
)
def test_a_shortfall_names_the_layers_that_cannot_be_parted(nodes, stages, reason):
    nodes = [make_node(f"n{n}", inseparable=[(2, 32)], **changes) for n, changes in enumerate(nodes)]
    why = "layers 2 to 31 share keys and values, and must be on one stage"
    assert find_layout(nodes, {}, stages) == Infeasible(f"{reason} ({why})")


@pytest.mark.parametrize("inseparable", [[], [(3, 9), (12, 32)]])
@pytest.mark.parametrize("sizes", [(4, 4), (2, 5, 3), (0.1, 6, 6), (2,) * 7, (1,) * 9])
def test_the_memory_that_is_said_to_be_missing_would_be_enough(sizes, inseparable):
    nodes = [make_node(f"n{n}", memory=int(size * GB), inseparable=inseparable) for n, size in enumerate(sizes)]
    missing = float(re.match(r"([\d.]+) GB more memory", find_layout(nodes, {}, None).reason)[1]) * GB
    assert missing >= nodes[0].profile.needs((0, 32)) - sum(sizes) * GB
    largest = max(nodes, key=lambda node: node.profile.memory)
    roomier = msgspec.structs.replace(largest.profile, memory=int(largest.profile.memory + missing))
    nodes[nodes.index(largest)] = replace(largest, profile=roomier)
    assert isinstance(find_layout(nodes, {}, None), Layout)


@pytest.mark.parametrize(
    ("memory", "layers"), [(100, [(0, 4), (4, 8)]), (50, [(0, 5), (5, 8)]), (40, [(0, 4), (4, 8)])]
)
def test_layers_move_to_make_room_for_an_mtp_head_but_a_model_fits_without_it(memory, layers):
    model = {"layer_bytes": [10] * 8, "embedding_bytes": 0, "head_bytes": 0, "min_cache_tokens": 0}
    nodes = [make_node(id, memory=memory, mtp=MtpCost(10, 5, 0), **model) for id in "ab"]
    assert find_layout(nodes, {}, 2).layers == layers
    assert nodes[1].profile.lacks_room_for_mtp(layers[1]) == (memory == 40)
