"""No job can keep another from rank 0's batch, its KV cache or its prefill budget."""

import itertools
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.counting_ring import CountingRing
from towline.comm.frames import BLOCK_SIZE
from towline.comm.messages import Lease, SamplingParams, SequenceState
from towline.pipeline.scheduler.cache_manager import Limits

FEW_ROUND_TRIPS = 5


@dataclass(frozen=True)
class Work:
    prompt: int
    max_tokens: int
    sequences: int = 1
    kind: str = "interactive"
    shared: bool = True  # choices of one prompt, or else different prompts

    def lease(self, job):
        first = 1000 * int(job.rpartition(" ")[2] or 0)
        prompts = [[first + index * (not self.shared)] * self.prompt for index in range(self.sequences)]
        states = [
            SequenceState(index=n, choice=n, prompt=ids, max_tokens=self.max_tokens) for n, ids in enumerate(prompts)
        ]
        return Lease(job, SamplingParams(seed=0), states, self.kind == "batch", self.kind == "interactive")

    @property
    def tokens(self):
        return self.sequences * self.max_tokens


def work(prompts, lengths, sequences):
    kinds = st.sampled_from(["interactive", "queued", "batch"])
    return st.builds(Work, *map(st.sampled_from, (prompts, lengths, sequences)), kinds, st.booleans())


def limits(blocks):
    batch_sizes, chunks = st.sampled_from([1, 4, 16, 64]), st.sampled_from([64, 256])
    return st.builds(Limits, st.sampled_from(blocks), batch_sizes, chunks, st.integers(1, 4))


def round_trips_to_first_token(ring, job):
    start = ring.now
    while not ring.tokens[job] and ring.now - start <= 200:
        ring.run()
    return ring.now - start


@settings(max_examples=120)
@given(
    limits=limits([520, 700, 4000]),
    others=st.lists(work([3, 40, 700, 4000], [1, 30, 4000], [1, 2, 100]), min_size=1, max_size=6),
    head_start=st.integers(0, 80),
    short=st.builds(Work, st.integers(1, 16), st.integers(1, 100)),
)
def test_a_short_request_gets_its_first_token_within_a_few_round_trips_and_keeps_going(
    limits, others, head_start, short
):
    ring = CountingRing(limits)
    for number, other in enumerate(others, 1):
        ring.scheduler.add(other.lease(f"other {number}"))
    for _ in range(head_start):
        ring.run()
    ring.scheduler.add(short.lease("short 0"))
    assert round_trips_to_first_token(ring, "short 0") <= FEW_ROUND_TRIPS

    # Every job is guaranteed some of the batch, and sequences beyond its size take turns.
    turn = 2 + len(others) if limits.max_num_sequences <= 4 else 3
    for token in range(2, min(short.max_tokens, 10) + 1):
        for _ in range(turn):
            ring.run()
        assert ring.tokens["short 0"] >= token


@settings(max_examples=25)
@given(
    limits=limits([60, 200]),
    others=st.lists(work([3, 40, 700], [1, 30], [1, 5]), min_size=1, max_size=4),
    flood=st.builds(Work, st.integers(1, 60), st.integers(1, 20), st.sampled_from([1, 8])),
    callers=st.sampled_from([1, 24]),
)
def test_nothing_starves_while_short_requests_keep_coming(limits, others, flood, callers):
    ring, numbers = CountingRing(limits), itertools.count(len(others) + 1)
    calls = []
    for round_trip in range(20_000):
        calls = [job for job in calls if ring.tokens[job] < flood.tokens]
        while len(calls) < callers:
            calls.append(f"short {next(numbers)}")
            ring.scheduler.add(flood.lease(calls[-1]))
        if round_trip == 3:
            for number, other in enumerate(others, 1):
                ring.scheduler.add(other.lease(f"other {number}"))
        ring.run()
        if all(ring.tokens[f"other {number}"] == other.tokens for number, other in enumerate(others, 1)):
            return
    pytest.fail("a job never ended")


@pytest.mark.parametrize("other", [Work(5, 30_000, sequences=64), Work(30_000, 1), Work(600, 1, 500, shared=False)])
def test_one_large_job_does_not_hold_up_a_one_token_call(other):
    ring = CountingRing(Limits(num_blocks=32_768 // BLOCK_SIZE, max_num_sequences=64, chunk_size=64, num_stages=2))
    ring.scheduler.add(other.lease("other 1"))
    for number in range(2, 6):
        for _ in range(50):
            ring.run()
        ring.scheduler.add(Work(8, 1).lease(f"short {number}"))
        assert round_trips_to_first_token(ring, f"short {number}") <= 3


@settings(max_examples=40)
@given(
    limits=limits([700, 1000, 4000]),
    others=st.lists(work([2500, 4000], [30, 4000], [1, 2, 100]), min_size=1, max_size=6),
    head_start=st.integers(0, 150),
    prompt=st.integers(257, 2000),
)
def test_a_chat_with_a_system_prompt_waits_for_no_long_job_to_end(limits, others, head_start, prompt):
    ring = CountingRing(limits)
    for number, other in enumerate(others, 1):
        ring.scheduler.add(other.lease(f"other {number}"))
    for _ in range(head_start):
        ring.run()
    ring.scheduler.add(Work(prompt, 100).lease("chat 0"))
    # It gets a third of the steps' prefill at least, in chunks that may be a quarter of the largest.
    assert (
        round_trips_to_first_token(ring, "chat 0")
        <= FEW_ROUND_TRIPS + 12 * prompt / limits.chunk_size / limits.num_stages
    )


def test_a_long_call_that_fits_passes_one_that_waits_for_the_cache():
    ring = CountingRing(Limits(num_blocks=32_768 // BLOCK_SIZE, max_num_sequences=64, chunk_size=256, num_stages=2))
    for number in (1, 2):
        ring.scheduler.add(Work(20_000, 4000).lease(f"long {number}"))
    assert round_trips_to_first_token(ring, "long 1") < 100
    ring.scheduler.add(Work(5000, 1).lease("call 3"))
    assert round_trips_to_first_token(ring, "call 3") < 30


def test_jobs_share_the_batch_evenly():
    ring = CountingRing(Limits(num_blocks=4000, max_num_sequences=60, chunk_size=64, num_stages=2))
    for number in range(3):
        ring.scheduler.add(Work(5, 1000, sequences=100).lease(f"job {number}"))
        for _ in range(30):
            ring.run()
    ring.tokens.clear()
    for _ in range(20):
        ring.run()
    assert list(ring.tokens.values()) == [400] * 3


def test_a_short_request_costs_a_long_prompt_that_fills_the_cache_little_of_its_work():
    ring = CountingRing(Limits(num_blocks=252, max_num_sequences=8, chunk_size=64, num_stages=2))
    ring.scheduler.add(Work(4000, 20).lease("long 1"))
    for number in range(2, 200):
        if number % 5 == 0:
            ring.scheduler.add(Work(8, 2).lease(f"short {number}"))
        ring.run()
    assert ring.tokens["long 1"] == 20
    assert ring.rows < 4020 + 40 * 10 + 100
