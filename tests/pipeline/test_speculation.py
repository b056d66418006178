"""The real scheduler and output processor round an invented model, with drafts and without."""

import json
import random
from collections import Counter, defaultdict, deque
from functools import cache

import pytest
import torch
from msgspec.structs import replace

from tests.support.messages import make_metadata
from tests.support.symbolic_cache import SymbolicCache, assert_nothing_is_held, with_caches
from towline.comm.frames import NewSequence, Sample, Span, Step, StepLatency, Timing
from towline.comm.messages import Lease, SamplingParams, SequenceState
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.model.metadata import read_metadata
from towline.pipeline.sampling.grammar import Grammar
from towline.pipeline.sampling.output_processor import OutputProcessor
from towline.pipeline.sampling.sampler import SampleRequest, sample
from towline.pipeline.scheduler.block_pool import num_blocks_for
from towline.pipeline.scheduler.cache_manager import Limits
from towline.pipeline.scheduler.scheduler import Scheduler
from towline.pipeline.spec_decode.ngram import NgramProposer
from towline.pipeline.spec_decode.speculator import MAX_SPAN_ROWS, Speculator

METADATA = make_metadata(vocab_size=8, token_bytes=[b"", b"a", b"b", b"c", b"ab", b"d", b"e", b" "])
SCHEMA = {"type": "array", "items": {"enum": ["the boat", "the horse"]}, "minItems": 4, "maxItems": 6}


@cache
def favourites(vocab_size):
    return 3 * torch.randn(vocab_size, vocab_size, generator=torch.Generator().manual_seed(1))


@cache
def shades(vocab_size):
    return torch.randn(1009, vocab_size, generator=torch.Generator().manual_seed(2))


def logits_after(prefixes, vocab_size):
    """Mostly by the last token, so that text repeats, but shaded by all before it, so that any slip shows."""
    last, whole = [prefix[-1] for prefix in prefixes], [hash(prefix) % 1009 for prefix in prefixes]
    return favourites(vocab_size)[last] + shades(vocab_size)[whole]


class Drafter:
    """The model itself, but for every fifth position."""

    latency = StepLatency(0.002)

    def __init__(self, vocab_size):
        self.computed = {}
        self._vocab_size = vocab_size

    def num_uncomputed(self, sequence, length):
        return length - len(self.computed.get(sequence, ()))

    def propose(self, contexts):
        found = {}
        for new, known, proposed in contexts:
            tokens = known + proposed
            computed = self.computed.get(new.sequence, [])
            assert len(computed) < len(tokens) and tokens[: len(computed)] == computed, (
                "it was not told of a rejected proposal"
            )
            self.computed[new.sequence] = tokens
            request = SampleRequest(new.sampling, new.state.choice, tokens, len(new.state.prompt))
            token = int(sample(logits_after([tuple(tokens)], self._vocab_size), [request]))
            found[new.sequence] = (token + (len(tokens) % 5 == 0)) % self._vocab_size, 0.9
        return found

    def truncate(self, sequence, length):
        self.computed[sequence] = self.computed.get(sequence, [])[:length]


class Ring:
    """Each stage has a queue and a cache of its own. A row's result comes from the ids that it finds in that cache."""

    def __init__(self, limits, speculator, metadata=METADATA, is_async=False):
        """If it `is_async`, the last stage runs a step's layers before it has taken the samples of the one before."""
        self.scheduler = Scheduler(limits, speculator)
        self.said = defaultdict(list)
        self.seen = Counter()
        self._limits, self._metadata, self._speculator = limits, metadata, speculator
        self.processor = OutputProcessor(torch.clone, metadata, limits.num_blocks)
        self._queues = [deque() for _ in range(limits.num_stages)]  # the first holds outputs
        self._caches = [SymbolicCache(limits) for _ in range(limits.num_stages)]
        self._new_sequences = {}
        self._is_async, self._launched = is_async, None

    def move(self, rank):
        """Lets a stage take what waits for it, if anything does."""
        if not self._queues[rank]:
            return rank == self._limits.num_stages - 1 and self._finish()
        if rank:
            self._run(rank, *self._queues[rank].popleft())
        else:
            self.scheduler.complete(self._queues[0].popleft(), round_trip_seconds=0.5)
        return True

    def start(self):
        if self._speculator and self._speculator.run_draft_model(self.scheduler):
            return True
        drafting = [sequence for sequence in self.scheduler.running if sequence.drafts]
        scheduled = self.scheduler.schedule()
        self.seen["preempted with drafts out"] += sum(sequence not in self.scheduler.running for sequence in drafting)
        if scheduled is None:
            return False
        step, tokens = scheduled
        self._new_sequences |= {new_sequence.sequence: new_sequence for new_sequence in step.new_sequences}
        assert len(tokens) <= self._limits.chunk_size + self._limits.max_num_sequences
        for span in step.spans:
            state = self._new_sequences[span.sequence].state
            assert span.end <= max(len(state.prompt), len(state.prompt) + state.max_tokens - 1)
            assert not span.drafts or span.end - span.start <= MAX_SPAN_ROWS
            self.seen["drafts behind drafts"] += len(span.drafts) == span.end - span.start
        self._run(0, step, tokens, None)
        return True

    def drain(self):
        for _ in range(50_000):
            if not (self.start() or any(map(self.move, range(self._limits.num_stages)))):
                assert_nothing_is_held(self.scheduler.cache)
                return
        pytest.fail("the scheduler makes no headway")

    def _run(self, rank, step, tokens, earlier):
        last, rows = rank == self._limits.num_stages - 1, range(len(tokens))
        if last:
            step, kept = self.processor.skip_rejected_drafts(step, torch.tensor(rows))
            rows = [] if kept is None else kept.tolist()
            self.seen["skipped"] += len(rows) < len(tokens)
        prefixes = self._caches[rank].run(step.spans, [tokens[row] for row in rows])
        assert earlier is None or prefixes == [earlier[row] for row in rows], "the stages have diverged"
        if not last:
            self._queues[rank + 1].append((step, tokens, prefixes))
            return
        self.seen["layers ahead of samples"] += self._finish()
        self._launched = self.processor.launch(
            step, logits_after(prefixes, self._metadata.vocab_size) if rows else None
        )
        if not self._is_async:
            self._finish()

    def _finish(self):
        if self._launched is None:
            return False
        result, self._launched = self.processor.finish(self._launched, self._launched.packed), None
        assert not result.failures
        for delta in result.deltas:
            endings = [replace(delta.ending, cached=0)] if delta.ending else []  # that depends on the other jobs
            self.said[delta.job, delta.index] += [*delta.tokens, *endings]
        self._queues[0].append(
            replace(result.output, timing=Timing([StepLatency(0.01, 0.0001)] * self._limits.num_stages))
        )
        return True


def alone(lease, metadata=METADATA):
    ring = Ring(Limits(num_blocks=100, max_num_sequences=8, chunk_size=256, num_stages=1), None, metadata)
    ring.scheduler.add(lease)
    ring.drain()
    return ring.said


def random_lease(job, rng, earlier):
    """Its prompt often starts with an earlier job's prompt and answer, so that it shares blocks that held drafts."""
    prompt = rng.choice(earlier)[: rng.choice([0, 16, 32, 48])] + rng.choices(range(1, 8), k=rng.randint(1, 12))
    options = [
        {"temperature": rng.choice([0.5, 1.5]), "top_p": rng.choice([0.8, 1.0])},
        {"frequency_penalty": 0.2, "repetition_penalty": 1.1},
        {"stop": ["".join(rng.choices("abcde", k=3))], "min_tokens": rng.randint(0, 12)},
        {"stop_ids": [rng.randrange(8)], "min_tokens": rng.randint(0, 20)},
        {"score_prompt": True},
        {"logprobs": 3},
        {"stream": True},
    ]
    settings = {key: value for option in options if rng.random() < 0.3 for key, value in option.items()}
    count = rng.choice([0, 2, 24, 40, 40])
    states = [SequenceState(index=n, choice=n, prompt=prompt, max_tokens=count) for n in range(rng.randint(1, 3))]
    return Lease(job, SamplingParams(seed=rng.randrange(9), **({"temperature": 0.0} | settings)), states)


def simulate(seed, **caches):
    rng, texts, leases, expected = random.Random(seed), [[]], [], {}
    crowded = seed % 3 == 0  # many short prompts start together, and outgrow the cache
    for job in "abcd":
        leases.append(lease := random_lease(job, rng, [[]] if crowded else texts))
        expected |= alone(lease)
        ids = [token.id for token in expected[job, 0][:-1]]
        texts.append(ids if lease.sampling.score_prompt else lease.sequences[0].prompt + ids)
    needed = max(num_blocks_for(len(each.sequences[0].prompt) + each.sequences[0].max_tokens) for each in leases)
    limits = Limits(needed + rng.choice([0, 3, 30]), rng.randint(1, 6), rng.choice([3, 16]), rng.randint(1, 3))
    if crowded:
        limits = Limits(num_blocks=7, max_num_sequences=6, chunk_size=16, num_stages=3)
    drafter = Drafter(METADATA.vocab_size) if seed % 2 else None
    ring = Ring(with_caches(limits, **caches), Speculator(drafter), is_async=seed % 5 < 2)
    pending, added, cancelled = deque(leases), [], set()
    for _ in range(500):
        roll = rng.random()
        if pending and (roll < 0.02 or not added or crowded):
            added.append(pending[0].job)
            ring.scheduler.add(pending.popleft())
        elif roll > (0.9 if (prefilling := [s.job for s in ring.scheduler.running if s.num_uncomputed > 1]) else 0.998):
            if len(cancelled) < 2 and not crowded:
                cancelled.add(job := rng.choice(prefilling or added))
                ring.scheduler.drop(job)
                ring.seen["cancelled in a prefill"] += bool(prefilling) and limits.num_stages > 1
        elif roll < 0.4:
            ring.start()
        else:
            ring.move(rng.randrange(limits.num_stages))
    for lease in pending:
        ring.scheduler.add(lease)
    ring.drain()
    for key, whole in expected.items():
        assert ring.said[key] == (whole[: len(ring.said[key])] if key[0] in cancelled else whole), f"seed {seed}"
    assert drafter is None or not any(drafter.computed.values())
    made, accepted = ring.scheduler.num_drafts, ring.scheduler.num_accepted_drafts
    return ring.seen + Counter(accepted=accepted, wasted=made - accepted)


def test_drafts_change_nothing_whatever_is_shared_preempted_or_cancelled():
    seen = sum(map(simulate, [*range(18), *range(18, 108, 3)]), Counter())  # preemption is rare, so more are crowded
    events = [
        "accepted",
        "wasted",
        "drafts behind drafts",
        "skipped",
        "layers ahead of samples",
        "preempted with drafts out",
        "cancelled in a prefill",
    ]
    assert all(seen[event] >= 10 for event in events), seen


def test_drafts_change_nothing_with_windows_and_recurrent_state():
    seen = Counter()
    for seed in range(24):
        seen += simulate(seed, window=[0, 5, 17, 40][seed % 4], num_states=[5, 8, 30, 0, 12][seed % 5])
    assert min(seen[event] for event in ("accepted", "wasted", "drafts behind drafts", "skipped")) >= 10, seen


@pytest.mark.parametrize("blind", [False, True], ids=["", "when the grammar cannot look ahead"])
def test_drafts_leave_json_output_as_it_was(tiny_model, monkeypatch, blind):
    metadata = read_metadata(Checkpoint(str(tiny_model)))
    states = [SequenceState(index=n, choice=n, prompt=[5, 6], max_tokens=100) for n in range(3)]
    lease = Lease("a", SamplingParams(seed=0, json_schema=json.dumps(SCHEMA), logprobs=2), states)
    expected = alone(lease, metadata)
    assert all(said[-1].reason == "stop" for said in expected.values())
    if blind:
        monkeypatch.setattr(Grammar, "masks_after", lambda *_: iter(()))
    ring = Ring(Limits(num_blocks=100, max_num_sequences=8, chunk_size=64, num_stages=2), Speculator(), metadata)
    ring.scheduler.add(lease)
    ring.drain()
    assert ring.said == expected
    assert 10 < ring.scheduler.num_accepted_drafts < ring.scheduler.num_drafts


def test_one_step_yields_a_token_for_each_accepted_draft_and_one_more():
    processor = OutputProcessor(torch.clone, METADATA, num_blocks=1)
    new_sequence = NewSequence(
        0, "a", SamplingParams(seed=0, temperature=0.0), SequenceState(index=0, choice=0, prompt=[1], max_tokens=9)
    )
    result = processor.process(Step(0, [Span(0, 0, 5, [0], [2, 3, 7, 5])], [new_sequence]), torch.eye(8)[2:7])
    assert result.output.samples == [Sample(0, 2), Sample(0, 3), Sample(0, 4)]
    assert processor.skip_rejected_drafts(Step(1, [Span(0, 5, 6, [0], [6])]), torch.eye(8)[:1]) == (Step(1, []), None)


@pytest.mark.parametrize(
    ("tokens", "found"),
    [
        ([1], None),
        ([1, 2, 3], None),
        ([7, 7], (7, 1)),
        ([1, 2, 1, 3, 1], (3, 1)),
        ([1, 2, 3, 4, 2, 5, 1, 2], (3, 2)),
        ([0xD800, 250_000, 0xD800], (250_000, 1)),
    ],
)
def test_the_ngram_proposer_follows_the_latest_of_the_longest_matches(tokens, found):
    assert NgramProposer().propose(tokens, []) == found
