"""Continuous batching with chunked prefill and preemption. It runs on rank 0, with no torch, sockets or clock."""

import itertools
from collections.abc import Container
from math import ceil, inf
from typing import NamedTuple, Protocol

from msgspec import msgpack

from ...comm.frames import BLOCK_SIZE, MtpRequest, NewSequence, Span, Step, StepOutput
from ...comm.messages import Lease
from .cache_manager import CacheManager, Limits
from .fair_share import FairShare, Priority, Standings
from .microbatch import MicrobatchPlanner
from .owners import BlockClaims
from .sequence import Sequence

_PREFILL_ROUND_TRIPS = 8
_MAX_NEW_SEQUENCE_BYTES = 1 << 20  # in one step, since every stage must decode them before it goes on


class SpeculationHooks(Protocol):
    """Where speculative decoding enters the scheduler. `spec_decode/speculator.py` implements it."""

    def add_drafts(self, spans: list[Span], scheduler: "Scheduler") -> list[Span]: ...
    def request_mtp(self, spans: list[Span], scheduler: "Scheduler") -> list[MtpRequest]: ...
    def needs_samples(self, spans: list[Span], scheduler: "Scheduler") -> bool: ...
    def record_sample(self, sequence: Sequence) -> None: ...
    def record_mtp(self, output: StepOutput) -> None: ...
    def forget(self, sequence: Sequence) -> None: ...


class StepAhead(NamedTuple):
    """A step that is made before the samples of the one in flight are known."""

    step: Step
    unknown: list[int]  # the sequences of its first rows, whose ids are those samples
    tokens: list[int]  # of its other rows


class Scheduler:
    def __init__(self, limits: Limits, speculator: SpeculationHooks | None = None) -> None:
        self.limits = limits
        self.cache = CacheManager(limits)
        self.planner = MicrobatchPlanner(limits.num_stages)
        self.running: list[Sequence] = []  # oldest first
        self.num_prompt_tokens = self.num_cached_tokens = 0  # of the sequences that have started
        self.num_drafts = self.num_accepted_drafts = 0
        self._speculator = speculator
        self._policy = FairShare(limits)
        self._claims = [BlockClaims(self.cache.blocks, lambda sequence: sequence.block_table, limits.num_blocks)]
        if self.cache.windows:
            self._claims.insert(0, BlockClaims(self.cache.windows, _window_blocks, limits.max_window_blocks))
        self._sequences: dict[int, Sequence] = {}
        self._cancelled_jobs: list[str] = []
        self._latest = Step(-1, [])
        self._sequence_ids = itertools.count()

    def add(self, lease: Lease) -> None:
        sequences: list[Sequence] = []
        for state in lease.sequences:
            if len(state.prompt) + state.max_tokens > self.limits.num_blocks * BLOCK_SIZE:
                raise ValueError(f"job {lease.job} was leased although it can never fit the KV cache")
            new_sequence = NewSequence(next(self._sequence_ids), lease.job, lease.sampling, state, owner=lease.owner)
            sequences.append(Sequence(new_sequence, [*state.prompt, *state.generated], self.cache))
        if sequences:
            for before, sequence in zip([None, *sequences], sequences, strict=False):
                sequence.announce(before)
            self._sequences |= {sequence.id: sequence for sequence in sequences}
            self._policy.add(lease, sequences)

    def drop(self, job: str) -> None:
        """Cancels what is left of a job. Its blocks are free at once, since later steps cannot overtake its own."""
        if state := self._policy.jobs.get(job):
            for sequence in [*state.running, *state.waiting]:
                self._remove(sequence)
            self._cancelled_jobs.append(job)

    def promote(self, job: str) -> None:
        """Makes a job interactive, because someone has begun to wait for it."""
        if state := self._policy.jobs.get(job):
            state.interactive = True

    def schedule(self) -> tuple[Step, list[int]] | None:
        """The next micro-batch and its token ids, or None until a step's output or a job arrives."""
        if len(self.planner.in_flight) >= self.planner.max_in_flight:
            return None
        spans, new_sequences = self._make_spans(sampling=())
        if self._speculator:
            spans = self._speculator.add_drafts(spans, self)
        if not spans and not self._cancelled_jobs and not self._needs_empty_step():
            return None
        step, _, tokens = self._make_step(spans, new_sequences)
        return step, tokens

    def schedule_ahead(self, sampling: Container[int]) -> StepAhead | None:
        """For a single stage: the step after the one in flight, which is sampling one token for these sequences.

        None if there is nothing to compute, or if the next step should wait for those tokens so as to carry drafts.
        """
        latest, speculator = self._latest, self._speculator
        if latest.mtp_requests or any(span.drafts for span in latest.spans):
            return None
        if speculator and speculator.needs_samples(latest.spans, self):
            return None
        spans, new_sequences = self._make_spans(sampling)
        return self._make_step(spans, new_sequences) if spans else None

    def complete(self, output: StepOutput, round_trip_seconds: float = 0.0) -> None:
        """Takes the sampled tokens of the oldest step in flight."""
        self.planner.finish_step(output.timing, round_trip_seconds)
        for sample in output.samples:
            if (sequence := self._sequences.get(sample.sequence)) is None:  # dropped while the step was in flight
                continue
            if sample.token is None:
                self._remove(sequence)
                continue
            self.num_accepted_drafts += sequence.add_sample(sample.token)
            if self._speculator:
                self._speculator.record_sample(sequence)
        if self._speculator:
            self._speculator.record_mtp(output)

    def _make_spans(self, sampling: Container[int]) -> tuple[list[Span], list[NewSequence]]:
        """Decodes, with those that run ahead first, and then prefill chunks."""
        new_sequences: list[NewSequence] = []
        self._admit(preempt=True)
        budget = self._prefill_budget() if self._policy.next_to_prefill() else 0
        decodes = self._allocate_step(budget, sampling)
        spans = [sequence.run_ahead() for sequence in decodes if sequence.awaits_sample]
        spans += [sequence.advance(1) for sequence in decodes if not sequence.is_ahead]
        if budget and (budget := budget - sum(span.end - span.start - 1 for span in spans)) > 0:
            spans += self._schedule_prefill(budget, new_sequences)
        return spans, new_sequences

    def _make_step(self, spans: list[Span], new_sequences: list[NewSequence]) -> StepAhead:
        number, num_drafts = self._latest.number + 1, 0
        unknown: list[int] = []
        tokens: list[int] = []
        for span in spans:
            sequence = self._sequences[span.sequence]
            if sequence.is_ahead:
                unknown.append(span.sequence)
            else:
                tokens += sequence.tokens[span.start : span.end - len(span.drafts)] + span.drafts
                num_drafts += len(span.drafts)
            sequence.last_step = number
            sequence.end_step()
        if self.cache.states:
            self.cache.states.end_step()
        self.num_drafts += num_drafts
        cancelled_jobs, self._cancelled_jobs = self._cancelled_jobs, []
        self.planner.in_flight.append((len(unknown) + len(tokens), len(spans) + num_drafts))
        mtp_requests = self._speculator.request_mtp(spans, self) if self._speculator else []
        self._latest = Step(number, spans, new_sequences, cancelled_jobs, mtp_requests=mtp_requests)
        return StepAhead(self._latest, unknown, tokens)

    def _needs_empty_step(self) -> bool:
        """The last stage may defer a costly sample to a later step, so one must come."""
        return not self.planner.in_flight and any(sequence.awaits_sample for sequence in self._sequences.values())

    def _admit(self, preempt: bool) -> None:
        """Moves sequences from waiting to running, by priority.

        Of its owner's, only short ones and an interactive job's first overtake one that waits for blocks. It can take
        theirs.
        """
        blocked, stopped = set[str](), set[str]()  # the owners of which one waits for blocks, and a short one
        standings = Standings(self._policy)
        for priority, sequence in self._policy.next_waiting(standings):
            job = self._policy.jobs[sequence.job]
            if sequence is not job.waiting[0]:  # another of its job's sequences has just been preempted
                continue
            may_overtake = not priority.long or not (priority.background or priority.num_ahead)
            if job.owner in stopped or (job.owner in blocked and not may_overtake):
                continue
            if not self._policy.may_take_blocks(sequence) and not self._fits_in_free_blocks(sequence, standings):
                (blocked if priority.long else stopped).add(job.owner)
                continue
            victim = None
            if len(self.running) >= self.limits.max_num_sequences:
                priority, running = self._policy.rank_for_batch((priority, sequence), standings)
                lowest, least_urgent = running[-1]
                has_state = len(self.running) < (self.limits.max_running or inf)
                victim = least_urgent if lowest > priority and not (lowest.guaranteed and has_state) else None
                may_start = preempt if victim else priority.guaranteed and has_state
                if not may_start:
                    return
            sequence.acquire()
            if not self._fits(sequence, priority, victim, standings):
                sequence.release()
                (blocked if priority.long else stopped).add(job.owner)
                continue
            job.running.append(job.waiting.popleft())
            self.running.append(sequence)
            if victim:
                self._preempt(victim)
            standings = Standings(self._policy)

    def _fits_in_free_blocks(self, sequence: Sequence, standings: Standings) -> bool:
        sequence.acquire()
        fits = all(standings.shortfall(sequence, claims) <= 0 for claims in self._claims)
        sequence.release()
        return fits

    def _fits(self, sequence: Sequence, priority: Priority, victim: Sequence | None, standings: Standings) -> bool:
        """Whether it has a slot for its state, and there will be blocks for all its known tokens."""
        cache = self.cache
        if cache.states and cache.states.num_spare + (victim is not None) < 0:
            return False
        return all(self._has_blocks(sequence, priority, claims, standings) for claims in self._claims)

    def _has_blocks(self, sequence: Sequence, priority: Priority, claims: BlockClaims, standings: Standings) -> bool:
        """If need be, by preempting less urgent sequences."""
        if (shortfall := standings.shortfall(sequence, claims)) <= 0:
            return True
        priority, running = self._policy.rank_for_blocks((priority, sequence), claims, standings)
        victims = [other for _, other in itertools.takewhile(lambda entry: entry[0] > priority, reversed(running))]
        num_freed = claims.pool.num_freed_by(block for other in victims for block in claims.held(other))
        if shortfall <= num_freed + claims.num_reserved(victims):
            return True
        self._policy.note_no_blocks(sequence)
        return False

    def _prefill_budget(self) -> int:
        """A large step among small ones leaves stages idle, so the backlog is spread over several round trips."""
        limits = self.limits
        if limits.num_stages == 1:
            return limits.chunk_size
        num_steps = _PREFILL_ROUND_TRIPS * limits.num_stages
        backlog = sum(sequence.num_uncomputed for sequence in self.running if sequence.needs_prefill)
        waiting = itertools.chain.from_iterable(job.waiting for job in self._policy.jobs.values())
        for sequence in itertools.islice(waiting, max(0, limits.max_num_sequences - len(self.running))):
            if backlog >= num_steps * limits.chunk_size:
                break
            backlog += sequence.num_uncached()
        # A still smaller chunk would spend more on reading the weights than on its tokens.
        return min(limits.chunk_size, max(limits.chunk_size // 4, ceil(backlog / num_steps)))

    def _allocate_step(self, prefill_budget: int, sampling: Container[int]) -> list[Sequence]:
        """Allocates blocks for the step's first prefill chunk and for its decodes, and returns the decodes.

        All preemption comes before any span is made, because a victim's blocks may be rewritten in the same step.
        """
        while True:
            while prefill_budget and (sequence := self._policy.next_to_prefill()):
                sequence.reuse_cached_prefix()
                num_running = len(self.running)
                self._allocate(sequence, min(sequence.num_uncomputed, prefill_budget))
                if len(self.running) == num_running:  # a preemption can change whose turn it is
                    break
            chosen = self._choose_decodes(sampling)
            for sequence in chosen:
                # Its last block is full. It has none once it has been preempted.
                if 0 < len(sequence.block_table) * BLOCK_SIZE <= sequence.num_computed:
                    self._allocate(sequence, 1)
            decodes = [sequence for sequence in chosen if sequence.block_table]
            # If all were preempted, choose again: there may be no step in flight whose return would wake the others.
            if decodes or not chosen:
                return decodes

    def _choose_decodes(self, sampling: Container[int]) -> list[Sequence]:
        """One micro-batch's even share of the decoding sequences, so that every stage has a step to work on.

        If more are running than the batch size allows, they take turns, and keep their blocks meanwhile.
        """
        decoding = [sequence for sequence in self.running if not sequence.needs_prefill]
        num_decodes = min(self.limits.max_num_sequences, len(decoding))
        # Beside prefill chunks fewer steps fit the ring, so each must carry more.
        size = ceil(num_decodes / min(self.planner.num_microbatches(num_decodes), self.planner.max_in_flight))
        ready = [each for each in decoding if (each.id in sampling and each.can_run_ahead) or each.num_uncomputed == 1]
        if len(ready) <= size and not self.cache.states:
            return ready
        due = self._policy.order_decodes(ready, decoding)[:size]
        if self.cache.states:  # replayed rows come out of the prefill budget
            replayed = itertools.accumulate(sequence.num_replayed for sequence in due)
            due = due[: max(1, sum(rows <= self.limits.chunk_size for rows in replayed))]
        chosen = set(due)
        return [sequence for sequence in ready if sequence in chosen]

    def _schedule_prefill(self, budget: int, new_sequences: list[NewSequence]) -> list[Span]:
        """Chunked prefill: spans of up to `budget` tokens in all. Sequences that start are added to `new_sequences`."""
        spans: list[Span] = []
        num_bytes = 0
        while budget > 0 and num_bytes < _MAX_NEW_SEQUENCE_BYTES and (sequence := self._policy.next_to_prefill()):
            sequence.reuse_cached_prefix()
            num_tokens = min(sequence.num_uncomputed, budget)
            if sequence.num_missing_blocks(end := sequence.num_computed + num_tokens) > self.cache.num_free:
                break
            sequence.allocate_blocks(end)
            if not sequence.started:
                prompt_length = len(sequence.new_sequence.state.prompt)
                self.num_prompt_tokens += prompt_length
                self.num_cached_tokens += min(prompt_length, sequence.num_computed)
                new_sequences.append(sequence.start())
                num_bytes += len(msgpack.encode(new_sequences[-1]))
            self._policy.note_prefill(sequence, num_tokens)
            spans.append(sequence.advance(num_tokens))
            if budget := budget - num_tokens:
                self._admit(preempt=False)
        self._policy.prefill_turn += 1
        return spans

    def _allocate(self, sequence: Sequence, num_tokens: int) -> None:
        """Allocates blocks for its next tokens, preempting the least urgent sequences. It may be one of them.

        A long prompt takes blocks only chunk by chunk, so until its end it leaves room for short ones.
        """
        end = sequence.num_computed + num_tokens
        while sequence.num_missing_blocks(end) > self.cache.num_free:
            victim = self._policy.next_to_preempt(min(self._claims, key=lambda claims: claims.pool.num_free))
            self._preempt(victim)
            if victim is sequence:
                return
        sequence.allocate_blocks(end)

    def _preempt(self, sequence: Sequence) -> None:
        """Preemption by recomputation. Its full blocks stay in the prefix cache, so it loses only the evicted ones."""
        job = self._policy.jobs[sequence.job]
        job.running.remove(sequence)
        job.waiting.appendleft(sequence)
        self.running.remove(sequence)
        sequence.release()

    def _remove(self, sequence: Sequence) -> None:
        job = self._policy.jobs[sequence.job]
        if sequence in job.running:
            self._preempt(sequence)
        job.waiting.remove(sequence)
        sequence.withdraw()
        if not job.running and not job.waiting:
            self._policy.remove(job)
        del self._sequences[sequence.id]
        if self._speculator:
            self._speculator.forget(sequence)


def _window_blocks(sequence: Sequence) -> list[int]:
    return sequence.window.blocks if sequence.window else []
