"""On rank 0, owners share no cache, and get equal service."""

import itertools
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.pipeline.test_fairness import FEW_ROUND_TRIPS, Work, limits, round_trips_to_first_token, work
from tests.pipeline.test_scheduler import cached_by_job, lease
from tests.pipeline.test_snapshots import HYBRID, PREFIX, WINDOWED, ring_of, rows_for
from tests.support.counting_ring import CountingRing
from towline.comm.cache_size import CacheShape
from towline.pipeline.scheduler.cache_manager import Limits

ROOMY = Limits(num_blocks=8000, max_num_sequences=32, chunk_size=64, num_stages=2)
ENDLESS = 5000


class Ring(CountingRing):
    """A job's name starts with its owner's."""

    def __init__(self, limits=ROOMY):
        super().__init__(limits)
        self._numbers = itertools.count(1)

    def add(self, owner, work, count=1):
        jobs = [f"{owner} {next(self._numbers)}" for _ in range(count)]
        for job in jobs:
            self.scheduler.add(replace(work.lease(job), owner=owner))
        return jobs[-1]

    def tokens_in(self, round_trips):
        before = self.tokens.copy()
        for _ in range(round_trips):
            self.run()
        return by_owner((self.tokens - before).items())

    def rates(self):
        """Each owner's tokens in a round trip, once the batch has settled."""
        self.tokens_in(20)
        return {owner: round(tokens / 20) for owner, tokens in self.tokens_in(20).items()}

    def running(self, measure):
        return by_owner((sequence.job, measure(sequence)) for sequence in self.scheduler.running)


def by_owner(counts):
    totals = Counter()
    for job, count in counts:
        totals[job.split()[0]] += count
    return totals


@pytest.mark.parametrize("shape", [CacheShape(), HYBRID, WINDOWED])
@pytest.mark.parametrize("scored", [False, True])
def test_a_prompt_is_cached_for_its_owner_alone(shape, scored):
    ring, seen = ring_of(shape), []
    for owner in ("ann", "bob", "", "ann", "bob"):
        rows = rows_for(ring, lease("job", PREFIX, max_tokens=1, score_prompt=scored, owner=owner))
        seen.append((rows, *cached_by_job(ring)["job"]))
    assert seen == [(170, 0)] * 3 + [(10, 160)] * 2


@pytest.mark.parametrize("shape", [CacheShape(), CacheShape(tokens_per_state=256), WINDOWED])
def test_prompts_in_flight_share_their_reading_only_within_an_owner(shape):
    leases = [lease(str(n), PREFIX, max_tokens=1, owner=owner) for n, owner in enumerate("abab")]
    assert rows_for(ring_of(shape), *leases) == 2 * 170 + 2 * 10


@pytest.mark.parametrize("kind", ["interactive", "queued"])
@pytest.mark.parametrize(("sequences", "expected"), [(1, {"many": 30, "few": 2}), (20, {"many": 16, "few": 16})])
def test_200_jobs_get_the_share_of_2_as_far_as_those_can_use_it(kind, sequences, expected):
    ring = Ring()
    ring.add("many", Work(3, ENDLESS), count=200)
    ring.tokens_in(30)
    ring.add("few", Work(3, ENDLESS, sequences, kind), count=2)
    assert ring.rates() == expected


def test_what_one_owner_leaves_of_its_share_goes_equally_to_the_others_and_then_to_each_ones_jobs():
    ring = Ring()
    ring.add("ann", Work(3, ENDLESS, 50), count=5)
    ring.add("bob", Work(3, ENDLESS, 50))
    ring.add("eve", Work(3, ENDLESS, 2))
    assert ring.rates() == {"ann": 15, "bob": 15, "eve": 2}
    ring.tokens.clear()
    ring.tokens_in(20)
    assert [ring.tokens[f"ann {number}"] for number in range(1, 6)] == pytest.approx([60] * 5, abs=4)


def test_batches_share_the_batch_equally_and_together_yield_all_but_a_quarter():
    ring = Ring()
    ring.add("ann", Work(3, ENDLESS, kind="batch"), count=40)
    ring.tokens_in(10)
    ring.add("bob", Work(3, ENDLESS, 40, "batch"))
    assert ring.rates() == {"ann": 16, "bob": 16}
    ring.add("eve", Work(3, ENDLESS), count=60)
    assert ring.rates() == {"ann": 4, "bob": 4, "eve": 24}


def test_with_more_owners_than_the_batch_holds_all_take_turns():
    ring = Ring(Limits(8000, 4, 64, 2))
    for number in range(8):
        ring.add(f"user{number}", Work(3, ENDLESS), count=1 + number)
    ring.tokens_in(20)
    assert list(ring.tokens_in(40).values()) == [20] * 8


@pytest.mark.parametrize(("kind", "share"), [("queued", 1 / 2), ("batch", 3 / 4)])
def test_prefill_goes_to_owners_equally_and_batch_work_gets_a_quarter(kind, share):
    ring = Ring()
    ring.add("many", Work(3000, 1, kind=kind), count=7)
    ring.add("one", Work(30_000, 1))
    ring.tokens_in(30)
    assert ring.running(lambda sequence: sequence.num_computed)["one"] == pytest.approx(share * ring.rows, rel=0.05)


def test_a_short_prompt_does_not_wait_for_a_chunk_of_every_owners_long_one():
    ring = Ring()
    for number in range(30):
        ring.add(f"user{number}", Work(4000, 1))
    for number in range(20):
        ring.tokens_in(3)
        assert round_trips_to_first_token(ring, ring.add(f"short{number}", Work(8, 1))) <= 4


def test_an_owner_whose_older_jobs_fill_the_cache_gives_up_half():
    ring = Ring(Limits(400, 64, 256, 2))
    ring.add("ann", Work(1000, 300), count=12)
    ring.tokens_in(60)
    ring.add("bob", Work(500, 300, kind="queued"), count=12)
    ring.tokens_in(60)
    blocks = ring.running(lambda sequence: len(sequence.block_table))
    assert 130 <= blocks["ann"] <= 270 and 130 <= blocks["bob"] <= 270


def test_long_sequences_that_do_not_fit_together_do_not_keep_preempting_each_other():
    ring = Ring(Limits(400, 8, 256, 2))
    ring.add("oldest", Work(3, 900))
    jobs = [ring.add("ann", Work(3500, 200)), ring.add("bob", Work(3400, 200)), ring.add("eve", Work(2000, 200))]
    while any(ring.tokens[job] < 200 for job in jobs):
        ring.add(["ann", "bob", "joe"][ring.now % 3], Work(8, 1))
        ring.tokens_in(5)
        assert ring.rows < 1.5 * (3700 + 3600 + 2200) + 3 * ring.now


@settings(max_examples=12)
@given(
    limits=limits([520, 700, 4000]),
    others=st.lists(
        st.tuples(st.sampled_from("abc"), work([3, 40, 700, 4000], [1, 30, 4000], [1, 2, 100]), st.integers(1, 8)),
        min_size=1,
        max_size=4,
    ),
    head_start=st.integers(0, 40),
)
def test_another_owners_short_request_gets_its_first_token_within_a_few_round_trips(limits, others, head_start):
    ring = Ring(limits)
    for other in others:
        ring.add(*other)
    ring.tokens_in(head_start)
    assert round_trips_to_first_token(ring, ring.add("short", Work(8, 8))) <= FEW_ROUND_TRIPS


@settings(max_examples=10)
@given(
    limits=limits([60, 200]),
    others=st.lists(st.tuples(st.sampled_from("ab"), work([3, 700], [1, 30], [1, 5])), min_size=1, max_size=3),
    flood=st.builds(Work, st.integers(1, 60), st.integers(1, 20), st.sampled_from([1, 8])),
)
def test_nothing_starves_while_new_owners_keep_coming(limits, others, flood):
    ring, calls, owners = Ring(limits), [], itertools.count()
    jobs = {ring.add(owner, other): other.tokens for owner, other in others}
    while any(ring.tokens[job] < tokens for job, tokens in jobs.items()):
        calls = [job for job in calls if ring.tokens[job] < flood.tokens]
        calls += [ring.add(f"user{next(owners)}", flood) for _ in range(6 - len(calls))]
        ring.run()
        assert ring.now < 20_000
