"""A single stage's real loop round an invented model, on an invented GPU and in invented time."""

import json
import random
from collections import Counter, deque
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from msgspec.structs import replace

from tests.pipeline.test_costly_jobs import Clock, compiled, metadata  # noqa: F401
from tests.pipeline.test_speculation import METADATA, SCHEMA, Drafter, alone, logits_after, random_lease
from tests.support.symbolic_cache import SymbolicCache, assert_nothing_is_held, with_caches
from tests.worker.local_ranks import CPU, AsyncPlatform, Said, make_epoch
from towline.comm.frames import StepLatency
from towline.comm.messages import Ending, Lease, SamplingParams, SequenceState
from towline.pipeline.backends.base import Mark, StepTimer
from towline.pipeline.sampling.output_processor import OutputProcessor
from towline.pipeline.sampling.sampler import Sampler
from towline.pipeline.scheduler.block_pool import num_blocks_for
from towline.pipeline.scheduler.cache_manager import Limits
from towline.pipeline.scheduler.scheduler import Scheduler
from towline.pipeline.spec_decode.speculator import Speculator
from towline.worker.epoch import EpochEnded, JobChanges
from towline.worker.last_stage import LastStage
from towline.worker.stats import BusyClock
from towline.worker.step_loop import Rank
from towline.worker.watchdog import Watchdog

ROOMY = Limits(num_blocks=100, max_num_sequences=64, chunk_size=64, num_stages=1)
LAYERS, HEAD = StepLatency(0.006, 0.00002), 0.001


class TimedMark(Mark):
    def __init__(self, gpu):
        self._gpu, self._at = gpu, gpu.free

    @property
    def is_done(self):
        return self._gpu.now >= self._at

    def wait(self):
        self._gpu.now = max(self._gpu.now, self._at)


class Gpu(AsyncPlatform):
    """`now` is the host's time, and `free` the time at which the device will have done all that is queued."""

    def __init__(self, is_async):
        super().__init__(CPU)
        self.is_async, self.now, self.free, self.worked = is_async, 0.0, 0.0, 0.0

    def queue(self, seconds):
        self.free, self.worked = max(self.now, self.free) + seconds, self.worked + seconds

    def mark(self):
        return TimedMark(self)

    def step_timer(self, record):
        timer = StepTimer(record)
        timer.start = lambda: setattr(timer, "before", self.worked)
        timer.stop = lambda num_rows: record(num_rows, self.worked - timer.before)
        return timer


class Run(Watchdog):
    """The stage, and what surrounds it. `changes` are the jobs' changes, each with the step before which it comes."""

    mtp_head = None

    def __init__(self, limits, changes, speculator=None, model=METADATA, is_async=True, host=0.002, clock=float):
        super().__init__(None)
        self.platform, self.sampler, self.said, self.seen = Gpu(is_async), Sampler(), Said(), Counter()
        self.scheduler, self.steps, self.delivered_at = Scheduler(limits, speculator), [], {}
        self._cache, self._vocab_size, self._host = SymbolicCache(limits), model.vocab_size, host
        self._changes, self._epoch = deque(changes), make_epoch(0, 1, self)
        with mock.patch("towline.worker.last_stage.OutputProcessor", partial(OutputProcessor, clock=clock)):
            last = LastStage(self, model, limits, self._deliver)
        time = SimpleNamespace(perf_counter=lambda: self.platform.now, monotonic=lambda: self.platform.now)
        with (
            mock.patch("towline.worker.step_loop.time", time),
            mock.patch("towline.pipeline.backends.base.time", time),
            pytest.raises(EpochEnded),
        ):
            Rank(self._epoch, self, last, BusyClock()).schedule_steps(self.scheduler, speculator)
        assert_nothing_is_held(self.scheduler.cache)

    def idle(self):
        if self._changes:
            self._epoch.add_jobs(self._changes.popleft()[1])
        else:
            self._epoch.end()

    def forward(self, spans, ids):
        self.steps.append(spans)
        assert len(self.steps) < 5000, "the scheduler makes no headway"
        while self._changes and self._changes[0][0] <= len(self.steps):
            self._epoch.add_jobs(self._changes.popleft()[1])
        for span in spans:
            sequence = self.scheduler._sequences[span.sequence]
            assert span.end <= max(len(sequence.new_sequence.state.prompt), sequence.max_num_computed)
            self.seen["ahead"] += sequence.is_ahead
            self.seen["ahead to a block's end"] += sequence.is_ahead and span.end % 16 == 0
        waiting = [each for each in self.scheduler._sequences.values() if not each.block_table]
        self.seen["preempted with a sample out"] += any(each.awaits_sample for each in waiting)
        self.platform.now += self._host
        self.platform.queue(LAYERS.seconds(len(ids), 0))
        return self.logits_after(self._cache.run(spans, ids.tolist()))

    def logits_after(self, prefixes):
        return logits_after(prefixes, self._vocab_size)

    def lm_head(self, hidden):
        self.platform.queue(HEAD)
        return hidden.clone()

    def check(self):
        pass

    def _deliver(self, deltas, failures, cancelled):
        self.said(deltas, failures, cancelled)
        for delta in deltas:
            self.delivered_at.setdefault(delta.job, []).append(self.platform.now)
        self.seen["deferred while ahead"] += any(
            each.is_ahead and each.last_step < self.scheduler._latest.number
            for each in self.scheduler._sequences.values()
        )

    @property
    def uncached(self):
        """What was said, less what depends on the other jobs."""
        return {
            key: [replace(each, cached=0) if isinstance(each, Ending) else each for each in said]
            for key, said in self.said.by_sequence.items()
        }


def adding(*leases, at=0):
    return at, JobChanges(list(leases), [], [])


def lease(job, prompt=(1, 2), count=1, max_tokens=40, **settings):
    states = [SequenceState(index=n, choice=n, prompt=list(prompt), max_tokens=max_tokens) for n in range(count)]
    return Lease(job, SamplingParams(**{"seed": 0, "stream": True} | settings), states)


def simulate(seed):
    rng, texts, changes, expected, cancelled = random.Random(seed), [[]], [], {}, set()
    crowded = seed % 3 == 0
    for job in "abcd":
        added = replace(random_lease(job, rng, [[]] if crowded else texts), owner=rng.choice(["", "", "other"]))
        expected |= alone(added)
        ids = [token.id for token in expected[job, 0][:-1]]
        texts.append(ids if added.sampling.score_prompt else added.sequences[0].prompt + ids)
        changes.append(adding(added, at=(at := 0 if crowded else rng.randrange(40))))
        if rng.random() < 0.15:
            cancelled.add(job)
            changes.append((at + rng.randint(1, 20), JobChanges([], [job], [])))
    states = [each.sequences[0] for _, change in changes for each in change.leases]
    needed = max(num_blocks_for(len(state.prompt) + state.max_tokens) for state in states)
    limits = Limits(needed + rng.choice([0, 3, 30]), rng.randint(1, 6), rng.choice([3, 16]), 1)
    if crowded:
        limits = Limits(num_blocks=7, max_num_sequences=6, chunk_size=16, num_stages=1)
    limits = with_caches(limits, window=rng.choice([0, 0, 5, 17]), num_states=rng.choice([0, 0, 5, 8, 30]))
    speculator = rng.choice([None, Speculator(), Speculator(), Speculator(Drafter(METADATA.vocab_size))])
    run = Run(limits, sorted(changes, key=lambda change: change[0]), speculator)
    assert not run.said.failures
    for key, whole in expected.items():
        said = run.uncached.get(key, [])
        assert said == (whole[: len(said)] if key[0] in cancelled else whole), f"seed {seed}"
    assert speculator or not run.scheduler.num_drafts + run.scheduler.num_accepted_drafts
    return run.seen + Counter(accepted=run.scheduler.num_accepted_drafts, cancelled=len(cancelled))


def test_it_changes_nothing_whatever_is_shared_drafted_preempted_or_cancelled():
    seen = sum(map(simulate, range(24)), Counter())
    events = ["ahead", "ahead to a block's end", "preempted with a sample out", "accepted", "cancelled"]
    assert all(seen[event] >= 10 for event in events), seen


@pytest.mark.parametrize(("num_blocks", "num_states"), [(100, 0), (100, 16), (8, 16)])
def test_a_grammar_that_waits_for_its_turn_says_the_same(metadata, compiled, monkeypatch, num_blocks, num_states):  # noqa: F811
    leases = [lease(job, [5, 6], 4, 100, json_schema=json.dumps(SCHEMA), seed=seed) for seed, job in enumerate("ab")]
    expected = alone(leases[0], metadata) | alone(leases[1], metadata)
    limits = with_caches(Limits(num_blocks, 12, 64, 1), num_states=num_states)
    run = Run(limits, [adding(*leases)], Speculator(), metadata, clock=Clock(monkeypatch, "advance"))
    assert run.uncached == expected
    assert run.seen["deferred while ahead"] > 3


def test_the_prefix_cache_its_snapshots_and_the_usage_come_out_the_same():
    limits = with_caches(ROOMY, window=17, spare_window_blocks=50, num_states=12)
    first = lease("a", range(1, 8), max_tokens=60)
    reply = [token.id for token in alone(first)["a", 0][:-1]]
    changes = [adding(first), adding(lease("b", [*range(1, 8), *reply, 3]), at=1000)]
    ahead, plain = (Run(limits, changes, is_async=is_async) for is_async in (True, False))
    assert (ahead.seen["ahead"], plain.seen["ahead"]) == (59 + 39, 0)
    assert ahead.said.by_sequence == plain.said.by_sequence and plain.said.by_sequence["b", 0][-1].cached == 64
    assert ahead.steps == plain.steps  # with their blocks and slots
    for pool in "blocks", "windows", "states":
        assert getattr(ahead.scheduler.cache, pool)._block_of == getattr(plain.scheduler.cache, pool)._block_of


def test_a_hybrid_runs_ahead_with_no_slot_to_spare():
    run = Run(with_caches(ROOMY, num_states=3), [adding(lease("a", count=3))])
    assert (len(run.steps), run.seen["ahead"]) == (40, 3 * 39)


def test_a_stop_wastes_one_row_for_which_the_last_token_does_not_wait():
    job = lease("a", stop_ids=[3], min_tokens=5, temperature=5.0)
    ahead, plain = (Run(ROOMY, [adding(job)], is_async=is_async) for is_async in (True, False))
    assert plain.said.by_sequence["a", 0][-1].reason == "stop"
    assert len(ahead.steps) == len(plain.steps) + 1
    assert ahead.delivered_at["a"][-1] == pytest.approx(ahead.platform.free - LAYERS.seconds(1, 0))


def test_prompts_that_fork_at_a_cached_block_s_end_get_their_own_logprobs_in_one_step():
    jobs = [
        lease(job, [*[1, 2] * 8, token, 5], 1, 2, score_prompt=True)
        for job, token in zip("abc", (3, 3, 4), strict=True)
    ]
    run = Run(ROOMY, [adding(jobs[0]), adding(*jobs[1:], at=1000)])
    assert [[span.start for span in spans] for spans in run.steps[2:3]] == [[16, 16]]
    assert run.uncached == alone(jobs[0]) | alone(jobs[1]) | alone(jobs[2])


@pytest.mark.parametrize(
    "bad", [lease("bad", [7]), lease("bad", [7] * 9, score_prompt=True)], ids=["sampled", "scored"]
)
def test_a_sequence_whose_logits_are_no_numbers_fails_alone(bad):
    class Poisoned(Run):
        def logits_after(self, prefixes):
            is_bad = torch.tensor([prefix[0] == 7 and len(prefix) > 5 for prefix in prefixes])
            return super().logits_after(prefixes).masked_fill(is_bad[:, None], torch.nan)

    run = Poisoned(ROOMY, [adding(bad, good := lease("good"))])
    assert [failure.job for failure in run.said.failures] == ["bad"]
    assert run.uncached["good", 0] == alone(good)["good", 0]


def test_a_new_job_is_in_the_step_after_the_one_that_is_queued_even_beside_a_long_prompt():
    run = Run(ROOMY, [adding(lease("long", [1, 2, 3] * 400)), adding(replace(lease("new"), interactive=True), at=4)])
    assert 1 in [span.sequence for span in run.steps[4]]
    step = LAYERS.seconds(64, 0)
    assert run.delivered_at["new"][0] < 0.002 + 5 * step + 2 * HEAD


@pytest.mark.parametrize("count", [4, 64])
def test_the_device_does_not_wait_for_the_host_unless_drafts_pay(count):
    job = lease("a", count=count, max_tokens=14, temperature=50.0)
    ahead, plain = (Run(ROOMY, [adding(job)], Speculator(), is_async=each, host=0.004) for each in (True, False))
    assert plain.platform.worked / plain.platform.now < 0.75
    assert ahead.platform.worked / ahead.platform.now > 0.9
    assert ahead.scheduler.planner.hidden_host_time.latency.seconds(count, 0) == pytest.approx(0.004)


def test_speculation_costs_next_to_nothing_where_matches_are_short():
    job = lease("a", count=4, max_tokens=60, temperature=3.0)
    speculating, plain = (Run(ROOMY, [adding(job)], speculator) for speculator in (Speculator(), None))
    assert speculating.platform.now < 1.03 * plain.platform.now


@pytest.mark.parametrize("proposer", ["ngram", "model"])
def test_drafts_that_pay_are_still_sent_and_no_sequence_skips_a_step(proposer):
    class Repeating(Run):
        def logits_after(self, prefixes):
            return torch.eye(8)[[prefix[-1] % 7 + 1 for prefix in prefixes]] * 100

    def run(is_async):
        kind, drafter = (Repeating, None) if proposer == "ngram" else (Run, Drafter(8))
        job = lease("a", count=2, max_tokens=80, temperature=5.0)
        return kind(ROOMY, [adding(job)], Speculator(drafter), is_async=is_async, host=0.001)

    ahead, plain = run(True), run(False)
    assert ahead.scheduler.num_accepted_drafts > 0.9 * plain.scheduler.num_accepted_drafts > 60
    for sequence in 0, 1:
        steps = [number for number, spans in enumerate(ahead.steps) if sequence in [span.sequence for span in spans]]
        assert steps == list(range(len(steps)))
