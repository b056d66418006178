from collections import Counter, deque
from itertools import accumulate, pairwise
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.symbolic_cache import SymbolicCache, assert_nothing_is_held, with_caches
from towline.comm.frames import Sample, StepOutput
from towline.comm.messages import Lease, SamplingParams, SequenceState
from towline.pipeline.scheduler.block_pool import BlockPool, num_blocks_for
from towline.pipeline.scheduler.cache_manager import Limits
from towline.pipeline.scheduler.fair_share import Priority
from towline.pipeline.scheduler.scheduler import Scheduler


def lease(job, *prompts, max_tokens=4, bulk=False, interactive=False, owner="", **settings):
    states = [SequenceState(index=i, choice=i, prompt=list(p), max_tokens=max_tokens) for i, p in enumerate(prompts)]
    return Lease(job, SamplingParams(seed=0, **settings), states, bulk, interactive, owner)


class Ring:
    """Stands in for the stages, and checks that each row finds its own prefix in the caches."""

    def __init__(self, limits):
        self.limits = limits
        self.scheduler = Scheduler(limits)
        self.outputs = deque()
        self.steps = []
        self.ended = []
        self._cache = SymbolicCache(limits)
        self._open = {}

    def start_step(self):
        scheduled = self.scheduler.schedule()
        if scheduled is None:
            return False
        step, tokens = scheduled
        self.steps.append(step)
        self._open = {id: entry for id, entry in self._open.items() if entry[0].job not in step.cancelled_jobs}
        self._open |= {
            new_sequence.sequence: (new_sequence, list(new_sequence.state.prompt))
            for new_sequence in step.new_sequences
        }
        assert tokens == [token for span in step.spans for token in self._open[span.sequence][1][span.start : span.end]]
        assert len({span.sequence for span in step.spans}) == len(step.spans)
        prefixes, ends = self._cache.run(step.spans, tokens), accumulate(span.end - span.start for span in step.spans)
        for span, end in zip(step.spans, ends, strict=True):
            assert prefixes[end - 1] == tuple(self._open[span.sequence][1][: span.end])
        self.outputs.append(StepOutput(step.number, [sample for span in step.spans for sample in self._sample(span)]))
        assert len(self.outputs) <= self.limits.num_stages
        assert len(tokens) <= self.limits.max_num_sequences + self.limits.chunk_size
        return True

    def finish_step(self):
        if self.outputs:
            self.scheduler.complete(self.outputs.popleft())

    def drain(self, late=False):
        """A rank 0 that is `late` finds all its steps back at once."""
        for _ in range(20_000):
            while late and self.outputs:
                self.finish_step()
            if not self.start_step():
                if not self.outputs:
                    assert not self._open
                    return
                self.finish_step()
        pytest.fail("the scheduler makes no headway")

    def _sample(self, span):
        new_sequence, known = self._open[span.sequence]
        if span.end < len(known):
            return []
        known.append((sum(known) + new_sequence.state.choice) % 3)
        if len(known) - len(new_sequence.state.prompt) < new_sequence.state.max_tokens:
            return [Sample(span.sequence, known[-1])]
        del self._open[span.sequence]
        self.ended.append((new_sequence.job, new_sequence.state.index))
        return [Sample(span.sequence, None)]


# Runs of one token, so that prompts often share whole blocks.
prompts = st.lists(st.tuples(st.integers(0, 1), st.integers(1, 24)), min_size=1, max_size=3).map(
    lambda runs: [token for token, length in runs for _ in range(length)]
)
jobs = st.lists(st.tuples(st.lists(prompts, min_size=1, max_size=3), st.integers(0, 40)), min_size=1, max_size=6)


@settings(max_examples=400)
@given(
    jobs=jobs,
    spare_blocks=st.integers(0, 8),
    sequences=st.integers(1, 6),
    chunk=st.sampled_from([1, 7, 16, 64]),
    stages=st.integers(1, 4),
    late=st.booleans(),
    num_owners=st.integers(1, 3),
    caches=st.tuples(st.sampled_from([0, 0, 1, 9, 17, 33]), st.integers(0, 4), st.sampled_from([0, 0, 4, 5, 12])),
    script=st.lists(
        st.sampled_from(["add", "add", "start", "start", "start", "finish", "finish", "drop"]), max_size=80
    ),
)
def test_every_sequence_ends_once_and_no_block_or_state_leaks_or_is_wrongly_shared(
    jobs, spare_blocks, sequences, chunk, stages, late, num_owners, caches, script
):
    blocks = max(num_blocks_for(len(prompt) + count) for job, count in jobs for prompt in job) + spare_blocks
    ring = Ring(with_caches(Limits(blocks, sequences, chunk, stages), *caches))
    leases = [
        lease(
            str(number),
            *job,
            max_tokens=count,
            bulk=count % 3 == 0,
            interactive=count % 3 == 1,
            owner=str(number % num_owners),
            score_prompt=count % 2 == 0,
            logprobs=count % 5,
        )
        for number, (job, count) in enumerate(jobs)
    ]
    pending, added, dropped = deque(leases), [], set()
    for action in script + ["add"] * len(leases):
        if action == "add" and pending:
            added.append(pending[0].job)
            ring.scheduler.add(pending.popleft())
        elif action == "drop" and added:
            dropped.add(added[0])
            ring.scheduler.drop(added.pop(0))
        elif action == "start":
            ring.start_step()
        elif action == "finish":
            ring.finish_step()
    ring.drain(late)
    expected = [(each.job, state.index) for each in leases if each.job not in dropped for state in each.sequences]
    assert sorted(end for end in ring.ended if end[0] not in dropped) == expected
    assert_nothing_is_held(ring.scheduler.cache)


def computed(ring):
    return sum(span.end - span.start for step in ring.steps for span in step.spans)


def test_a_half_prefilled_prompt_advances_with_room_for_one_sequence():
    ring = Ring(Limits(num_blocks=num_blocks_for(204), max_num_sequences=1, chunk_size=64, num_stages=2))
    ring.scheduler.add(lease("a", range(200), range(1, 201)))
    assert ring.start_step() and ring.start_step(), "a prompt's chunks follow each other down the ring"
    ring.drain()
    assert ring.ended == [("a", 0), ("a", 1)]


@pytest.mark.parametrize("late", [False, True])
def test_sequences_that_outgrow_the_cache_are_preempted_and_recomputed(late):
    ring = Ring(Limits(num_blocks=5, max_num_sequences=8, chunk_size=64, num_stages=2))
    ring.scheduler.add(lease("a", [5], [6], max_tokens=79))
    ring.drain(late)
    assert len(ring.ended) == 2
    assert computed(ring) > 2 * 79


def test_a_cache_s_size_costs_nothing_until_its_blocks_are_used():
    pool = BlockPool(1 << 40)
    assert (pool.allocate(), pool.allocate(), pool.num_free) == (0, 1, (1 << 40) - 2)


def test_choices_share_their_prompts_prefill():
    ring = Ring(Limits(num_blocks=100, max_num_sequences=8, chunk_size=64, num_stages=2))
    ring.scheduler.add(lease("a", *[range(163)] * 8, max_tokens=1))
    ring.drain()
    assert computed(ring) == 160 + 8 * 3


def test_a_prefix_is_shared_for_scoring_only_once_it_has_been_scored():
    ring = Ring(Limits(num_blocks=100, max_num_sequences=8, chunk_size=64, num_stages=2))
    work = []
    depths = [*({"logprobs": count} for count in (1, 1, 5, 1)), {"rank_prompt": True}, {"logprobs": 20}]
    for wanted in [{}, *({"score_prompt": True} | depth for depth in depths), {}]:
        ring.steps.clear()
        ring.scheduler.add(lease("a", range(163), max_tokens=1, **wanted))
        ring.drain()
        work.append(computed(ring))
    assert work == [163, 163, 3, 163, 3, 163, 3, 3]
    assert ring.scheduler.cache.blocks.num_free == 100


def test_decodes_are_spread_evenly_over_the_steps_in_flight():
    ring = Ring(Limits(num_blocks=100, max_num_sequences=12, chunk_size=64, num_stages=3))
    ring.scheduler.add(lease("a", *[[token] for token in range(12)], max_tokens=10))
    ring.drain()
    assert [len(step.spans) for step in ring.steps[3:12]] == [4] * 9


def test_a_long_prompt_does_not_stall_a_running_stream():
    ring = Ring(Limits(num_blocks=300, max_num_sequences=8, chunk_size=64, num_stages=2))
    ring.scheduler.add(lease("stream", [1], max_tokens=100))
    ring.scheduler.add(lease("long", range(4096)))
    ring.drain()
    turns = [step.number for step in ring.steps if any(span.sequence == 0 for span in step.spans)]
    assert max(after - before for before, after in pairwise(turns)) <= 2
    assert max(sum(span.end - span.start for span in step.spans) for step in ring.steps) <= 64 + 2


def test_a_small_job_does_not_wait_for_all_of_a_large_one():
    ring = Ring(Limits(num_blocks=100, max_num_sequences=2, chunk_size=64, num_stages=1))
    ring.scheduler.add(lease("large", *[[1]] * 50))
    ring.scheduler.add(lease("small", [2]))
    ring.drain()
    assert ring.ended.index(("small", 0)) < 4


def test_bulk_work_keeps_a_quarter_of_the_batch_size_beside_a_large_interactive_job():
    ring = Ring(Limits(num_blocks=1000, max_num_sequences=16, chunk_size=64, num_stages=1))
    for number in range(20):
        ring.scheduler.add(lease(f"batch {number}", [1], max_tokens=50, bulk=True))
    ring.start_step()
    ring.scheduler.add(lease("interactive", *[[2]] * 40, max_tokens=50, interactive=True))
    for _ in range(20):
        ring.finish_step()
        ring.start_step()
    assert Counter(sequence.job.split()[0] for sequence in ring.scheduler.running) == {"batch": 4, "interactive": 12}
    ring.drain()
    assert len(ring.ended) == 60


@pytest.mark.parametrize("batch_size", [8, 64], ids=["in a full batch", "in one with room"])
def test_the_running_sequences_are_ranked_once_however_many_jobs_wait_for_blocks(batch_size):
    ring = Ring(Limits(num_blocks=41, max_num_sequences=batch_size, chunk_size=64, num_stages=1))
    for job in range(50):
        ring.scheduler.add(lease(str(job), [job], max_tokens=9, interactive=True))
    ring.start_step()
    ring.scheduler.complete(ring.outputs.popleft())
    with mock.patch("towline.pipeline.scheduler.fair_share.Priority", wraps=Priority) as ranked:
        assert ring.start_step()
    assert (len(ring.scheduler.running), ranked.call_count) == (21, 50)


def test_a_sample_that_the_last_stage_deferred_is_fetched_by_an_empty_step():
    scheduler = Scheduler(Limits(num_blocks=10, max_num_sequences=2, chunk_size=64, num_stages=2))
    scheduler.add(lease("a", [1, 2]))
    first, _ = scheduler.schedule()
    assert scheduler.schedule() is None
    scheduler.complete(StepOutput(first.number, []))
    empty, tokens = scheduler.schedule()
    assert (empty.spans, tokens) == ([], [])
    scheduler.complete(StepOutput(empty.number, [Sample(0, 7)]))
    assert scheduler.schedule()[1] == [7]


def test_large_settings_are_spread_over_steps_that_the_ring_can_carry():
    ring = Ring(Limits(num_blocks=100, max_num_sequences=64, chunk_size=2048, num_stages=2))
    ring.scheduler.add(lease("a", *[[1]] * 40, json_schema="x" * 2**17))
    ring.drain()
    assert max(len(step.new_sequences) for step in ring.steps) == 8


def test_a_sequence_that_can_never_fit_is_not_queued():
    with pytest.raises(ValueError, match="never fit"):
        Scheduler(Limits(num_blocks=1, max_num_sequences=1, chunk_size=64, num_stages=1)).add(
            lease("a", range(16), max_tokens=1)
        )


def cached_by_job(ring):
    found = {}
    for new in (new for step in ring.steps for new in step.new_sequences):
        found.setdefault(new.job, []).append(new.num_cached)
    return found


def test_cached_tokens_are_those_that_earlier_work_left_and_not_those_of_a_prompts_other_choices():
    ring = Ring(Limits(num_blocks=64, max_num_sequences=8, chunk_size=32, num_stages=2))
    for job, prompts in {"first": [range(70)] * 3, "again": [range(70)] * 2, "both": [range(40), range(1, 41)]}.items():
        ring.scheduler.add(lease(job, *prompts))
        ring.drain()
    assert {job: sorted(each) for job, each in cached_by_job(ring).items()} == {
        "first": [0, 0, 0],
        "again": [64, 64],
        "both": [0, 32],
    }


def test_a_resumed_sequence_counts_no_more_than_its_prompt_as_cached():
    scheduler = (ring := Ring(Limits(num_blocks=64, max_num_sequences=8, chunk_size=32, num_stages=1))).scheduler
    scheduler.add(lease("first", range(70)))
    ring.drain()
    state = SequenceState(index=0, choice=0, prompt=list(range(20)), generated=list(range(20, 60)), max_tokens=50)
    scheduler.add(Lease("resumed", SamplingParams(seed=0), [state]))
    step, _ = scheduler.schedule()
    assert (step.spans[0].start, step.new_sequences[0].num_cached) == (48, 20)
