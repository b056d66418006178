"""Micro-batches in flight, and when speculation turns itself off, on invented hardware and in invented time."""

import random
from itertools import pairwise

import pytest

from tests.pipeline.timed_ring import Request, TimedDrafter, TimedHead, TimedRing
from towline.comm.frames import StepLatency
from towline.pipeline.scheduler.microbatch import LatencyModel
from towline.pipeline.spec_decode.speculator import Speculator

CPUS = [StepLatency(0.012, 0.002), StepLatency(0.012, 0.0015, 0.001)]
GPUS = [StepLatency(0.008, 0.00005)] * 4
LARGER = [StepLatency(0.035, 0.005), StepLatency(0.035, 0.004, 0.002)]
DRAFTER = StepLatency(0.026, 0.004)


def requests(count, prompt=8, answer=48, words=50_000):
    rng = random.Random(0)
    return [Request(*(rng.choices(range(words), k=length) for length in (prompt, answer))) for _ in range(count)]


def speedup(costs, delay, load, at_once, accuracy=None):
    drafter = None if accuracy is None else TimedDrafter(DRAFTER, accuracy)
    ring = TimedRing(costs, delay, Speculator(drafter))
    if drafter:
        drafter.ring = ring
    return ring.rate(load, at_once) / TimedRing(costs, delay).rate(load, at_once)


def test_a_latency_model_keeps_its_slope_through_stalls_and_a_long_run_of_one_size():
    model = LatencyModel()
    for rows, stall in [(64, 3.0), (64, 0), (64, 0), (8, 0), *[(1, 0), (1, 0), (1, 0.5)] * 100]:
        model.add(rows, 0.02 + 0.003 * rows + stall)
    assert (model.latency.fixed, model.latency.per_row) == pytest.approx((0.02, 0.003))


def test_a_slow_link_costs_many_streams_little():
    load = requests(64)
    assert TimedRing(CPUS, 0.05).rate(load, 64) > 0.85 * TimedRing(CPUS).rate(load, 64)


def test_a_long_prompts_chunks_fill_a_slow_ring():
    ring = TimedRing(GPUS, 0.05)
    ring.rate(requests(1, prompt=64 * 200, answer=1), 1)
    assert ring.now < 1.4 * 200 * GPUS[0].seconds(64, 0)


def test_no_stream_stalls_while_a_long_prompt_crosses_a_slow_link():
    ring = TimedRing(CPUS, 0.1)
    ring.rate([*requests(8), *requests(1, prompt=4096, answer=1)], 9)
    pauses = [after - before for stream in range(8) for before, after in pairwise(ring.arrivals[stream])]
    assert max(pauses) < 3 * ring.scheduler.planner.round_trip.seconds(64 + 8, 8)


def test_steps_in_flight_follow_the_link_as_it_changes():
    ring, depths = TimedRing(CPUS), []
    for ring.delay in 0.0, 0.1, 0.0:
        ring.rate(requests(16), 16)
        depths.append(ring.scheduler.planner.num_microbatches(16))
    assert depths[0] == depths[2] == 2 and depths[1] > 3


def test_a_quotation_is_drafted_on_while_earlier_drafts_are_in_the_ring():
    passage = list(range(200))
    assert speedup(CPUS, 0.1, [Request(passage, passage)], 1) > 9  # more than a step's rows could give


def test_a_draft_model_that_is_mostly_right_beats_the_round_trip():
    assert speedup(LARGER, 0.1, requests(4, answer=128), 1, accuracy=0.75) > 1.8


@pytest.mark.parametrize("at_once", [1, 4, 16])
@pytest.mark.parametrize(("costs", "delay"), [(LARGER[1:], 0.0), (LARGER, 0.0), (LARGER, 0.1)])
@pytest.mark.parametrize("accuracy", [None, 0.0, 0.5])
def test_drafts_that_cannot_help_cost_under_a_twentieth(costs, delay, at_once, accuracy):
    load = requests(max(8, at_once), words=12)  # the n-gram proposer always finds a match, and it means nothing
    assert speedup(costs, delay, load, at_once, accuracy) > 0.95


def mtp_speedup(costs, delay, load, at_once, accuracy):
    """Over n-grams alone, and the head's share of the time."""
    ring = TimedRing(costs, delay, Speculator(), head=(head := TimedHead(StepLatency(0.01, 0.002), accuracy)))
    ratio = ring.rate(load, at_once) / TimedRing(costs, delay, Speculator()).rate(load, at_once)
    return ratio, head.seconds / ring.now


def test_an_mtp_head_that_is_mostly_right_beats_the_round_trip():
    assert mtp_speedup(CPUS, 0.1, requests(4, answer=128), 1, 0.8)[0] > 2


@pytest.mark.parametrize(
    ("costs", "delay", "at_once", "accuracy"), [(CPUS, 0.1, 1, 0.0), (CPUS, 0.0, 64, 0.8), (CPUS[1:], 0.0, 16, 0.8)]
)
def test_an_mtp_head_rests_when_it_is_wrong_or_the_pipeline_is_busy(costs, delay, at_once, accuracy):
    ratio, share = mtp_speedup(costs, delay, requests(max(8, at_once), answer=128), at_once, accuracy)
    assert ratio > 0.97 and share < 0.02


def test_an_mtp_head_does_not_hold_up_a_quotation():
    passage = list(range(1000))
    assert mtp_speedup(CPUS, 0.1, [Request(passage, passage)], 1, 0.95)[0] > 0.95
