"""Rank 0's choice of what each step computes. Plain data: no torch, no sockets, no clock."""

import itertools
from dataclasses import dataclass
from math import ceil

from msgspec import msgpack

from ...comm.frames import BLOCK_SIZE, NewSequence, Span, Step, StepOutput
from ...comm.messages import Lease
from ..spec_decode.speculator import Speculation
from .block_pool import BlockPool, num_blocks_for
from .fair_share import FairShare, Priority
from .microbatch import Pace
from .sequence import Sequence

_PREFILL_LAPS = 8
_OPENING_BYTES = 1 << 20  # in one step, which every stage must decode before it goes on


@dataclass(frozen=True)
class Limits:
    blocks: int  # in the smallest KV cache of the pipeline
    sequences: int  # places: the most that decode in one lap
    chunk: int  # prompt tokens in one step
    stages: int


class Scheduler:
    def __init__(self, limits: Limits, speculation: Speculation | None = None) -> None:
        self.pool = BlockPool(limits.blocks)
        self.running: list[Sequence] = []  # oldest first
        self.pace = Pace(limits.stages)
        self.prompt_tokens = 0  # of the sequences that have started
        self.cached_tokens = 0  # of those, found in the prefix cache
        self.drafts_made = 0
        self.drafts_accepted = 0
        self._speculation = speculation
        self._limits = limits
        self._share = FairShare(limits.sequences)
        self._sequences: dict[int, Sequence] = {}
        self._closings: list[str] = []
        self._sequence_ids = itertools.count()
        self._step_numbers = itertools.count()

    def add(self, lease: Lease) -> None:
        sequences: list[Sequence] = []
        for state in lease.sequences:
            if len(state.prompt) + state.max_tokens > self._limits.blocks * BLOCK_SIZE:
                raise ValueError(f"job {lease.job} was leased although it can never fit the KV cache")
            new_sequence = NewSequence(next(self._sequence_ids), lease.job, lease.sampling, state)
            sequences.append(Sequence(new_sequence, [*state.prompt, *state.generated]))
        if sequences:
            self._sequences |= {sequence.id: sequence for sequence in sequences}
            self._share.add(lease.job, sequences, lease.interactive, lease.bulk, sequences[0].uncached(self.pool))

    def drop(self, job: str) -> None:
        """Cancels what is left of a job. Its blocks are free at once, since later steps cannot overtake its own."""
        if held := self._share.jobs.get(job):
            for sequence in [*held.running, *held.waiting]:
                self._remove(sequence)
            self._closings.append(job)

    def promote(self, job: str) -> None:
        """Someone has begun to wait for it."""
        if held := self._share.jobs.get(job):
            held.interactive = True

    def think(self) -> bool:
        """Lets a draft model make one pass, if that is worth more than starting a step now. False if it is not."""
        return self._speculation is not None and self._speculation.think(self.running, self.pace)

    def schedule(self) -> tuple[Step, list[int]] | None:
        """The next step and its token ids, or None until an outcome or a job arrives."""
        if not self.pace.has_room:
            return None
        new_sequences: list[NewSequence] = []
        self._admit(preempt=True)
        chunk = self._chunk() if self._share.next_to_prefill() else 0
        spans = [sequence.advance(1, self.pool) for sequence in self._make_room(chunk)]
        if chunk:
            spans += self._prefill(chunk, new_sequences)
        if self._speculation is not None:
            most_rows = self._limits.chunk + self._limits.sequences
            spans = self._speculation.extend(spans, self.running, self.pool, self.pace, most_rows)
        if not spans and not self._closings and not self._awaits_sample():
            return None
        number = next(self._step_numbers)
        tokens: list[int] = []
        for span in spans:
            sequence = self._sequences[span.sequence]
            tokens += sequence.tokens[span.start : span.end - len(span.drafts)] + span.drafts
            sequence.last_step = number
            self.drafts_made += len(span.drafts)
        cancelled_jobs, self._closings = self._closings, []
        self.pace.start(len(tokens), draws=sum(1 + len(span.drafts) for span in spans))
        return Step(number, spans, new_sequences, cancelled_jobs), tokens

    def complete(self, outcome: StepOutput, lap: float = 0.0) -> None:
        """`lap` is the seconds from when the step left rank 0 until its outcome arrived."""
        self.pace.finish(outcome.timing, lap)
        for sample in outcome.samples:
            sequence = self._sequences.get(sample.sequence)
            if sequence is None:  # dropped while the step was in flight
                continue
            if sample.token is None:
                self._remove(sequence)
                continue
            self.drafts_accepted += sequence.add_sample(sample.token, self.pool)
            if self._speculation is not None:
                self._speculation.learn(sequence)

    def _awaits_sample(self) -> bool:
        """The last stage may put off a costly sample until a later step, so one must come."""
        return self.pace.idle and any(sequence.sampling for sequence in self._sequences.values())

    def _make_room(self, chunk: int) -> list[Sequence]:
        """Takes blocks for the step's first chunk and for its decodes, and returns those.

        It preempts before any span is made, because a victim's blocks may be written again in the same step.
        """
        while True:
            while sequence := self._share.next_to_prefill():
                sequence.share_prefix(self.pool)
                if self._allocate(sequence, min(sequence.gap, chunk)):
                    break
            chosen = self._choose_decodes()
            for sequence in chosen:
                if sequence.blocks:  # it has none once preempted
                    self._allocate(sequence, 1)
            decodes = [sequence for sequence in chosen if sequence.blocks]
            # If all were preempted, others go in their place: there may be no step in flight to bring them a turn.
            if decodes or not chosen:
                return decodes

    def _choose_decodes(self) -> list[Sequence]:
        """An even share of the sequences, so that every stage has a step to work on.

        Where more are running than there are places, they take turns, and keep their blocks meanwhile.
        """
        decodes = min(self._limits.sequences, sum(not sequence.needs_prefill for sequence in self.running))
        # Beside a prompt's chunks fewer steps fit the ring, so each must carry more.
        share = ceil(decodes / min(self.pace.steps_for(decodes), self.pace.depth))
        ready = [sequence for sequence in self.running if sequence.gap == 1 and sequence.opened]
        chosen = set(sorted(ready, key=lambda sequence: sequence.last_step)[:share])
        return [sequence for sequence in ready if sequence in chosen]

    def _prefill(self, room: int, new_sequences: list[NewSequence]) -> list[Span]:
        """Chunks of prompts, up to the step's budget. It adds to `new_sequences` the sequences that it starts."""
        spans: list[Span] = []
        opened = 0
        while room > 0 and opened < _OPENING_BYTES and (sequence := self._share.next_to_prefill()):
            sequence.share_prefix(self.pool)
            count = min(sequence.gap, room)
            if num_blocks_for(sequence.computed + count) - len(sequence.blocks) > self.pool.available:
                break
            sequence.grow(sequence.computed + count, self.pool)
            if not sequence.opened:
                prompt = len(sequence.new_sequence.state.prompt)
                self.prompt_tokens += prompt
                self.cached_tokens += min(prompt, sequence.computed)
                new_sequences.append(sequence.new_sequence)
                opened += len(msgpack.encode(sequence.new_sequence))
                sequence.opened = True
            spans.append(sequence.advance(count, self.pool))
            self._share.jobs[sequence.job].prefilled += count
            if room := room - count:
                self._admit(preempt=False)
        self._share.end_prefill_turn()
        return spans

    def _chunk(self) -> int:
        """A large step beside small ones leaves stages idle, so what there is to read is spread over several laps."""
        limits = self._limits
        if limits.stages == 1:
            return limits.chunk
        steps = _PREFILL_LAPS * limits.stages
        backlog = sum(sequence.gap for sequence in self.running if sequence.needs_prefill)
        waiting = itertools.chain.from_iterable(job.waiting for job in self._share.jobs.values())
        for next_up in itertools.islice(waiting, max(0, limits.sequences - len(self.running))):
            if backlog >= steps * limits.chunk:
                break
            backlog += next_up.uncached(self.pool)
        # A still smaller chunk would spend more on reading the weights than on its tokens.
        return min(limits.chunk, max(limits.chunk // 4, ceil(backlog / steps)))

    def _admit(self, preempt: bool) -> None:
        """Starts waiting sequences by priority.

        One that is waiting for blocks is passed only by short ones and by callers' first, whose blocks it can take.
        """
        blocked = False
        for priority, sequence in self._share.startable():
            job = self._share.jobs[sequence.job]
            if sequence is not job.waiting[0]:  # its job has just lost a place
                continue
            if blocked and priority.long and (priority.background or priority.ahead):
                continue
            displaced = self._displaced_by(priority)
            if displaced is not None and not preempt:
                return
            if len(self.running) >= self._limits.sequences and displaced is None and not priority.guaranteed:
                return
            sequence.share_prefix(self.pool)
            if not self._fits(sequence, priority):
                sequence.release(self.pool)
                if not priority.long:
                    return
                blocked = True
                continue
            job.running.append(job.waiting.popleft())
            self.running.append(sequence)
            if displaced is not None:
                self._preempt(displaced)

    def _displaced_by(self, priority: Priority) -> Sequence | None:
        """If every place is taken, the sequence that must give up its own."""
        if len(self.running) < self._limits.sequences:
            return None
        claim, weakest = self._weakest()
        return weakest if claim > priority and not claim.guaranteed else None

    def _fits(self, sequence: Sequence, priority: Priority) -> bool:
        """Whether there will be blocks for all its known tokens, if need be those of weaker sequences."""

        def needed(others: list[Sequence]) -> int:
            # A spare block for each of the others, or the newcomer would be preempted at once.
            return sequence.missing_blocks + sum(max(0, other.missing_blocks) + 1 for other in others)

        if needed(self.running) <= self.pool.available:
            return True
        claims = list(self._share.running())
        freed = self.pool.freed_by(block for claim, other in claims if claim > priority for block in other.blocks)
        return needed([other for claim, other in claims if claim <= priority]) <= self.pool.available + freed

    def _allocate(self, sequence: Sequence, count: int) -> bool:
        """Takes blocks for its next tokens, preempting the weakest sequences. False if it was one of them.

        A long prompt takes blocks only as it is read, so until its end it leaves room for short ones.
        """
        end = sequence.computed + count
        while num_blocks_for(end) - len(sequence.blocks) > self.pool.available:
            _, victim = self._weakest()
            self._preempt(victim)
            if victim is sequence:
                return False
        sequence.grow(end, self.pool)
        return True

    def _weakest(self) -> tuple[Priority, Sequence]:
        return max(self._share.running(), key=lambda entry: entry[0])

    def _preempt(self, sequence: Sequence) -> None:
        """Its full blocks stay in the prefix cache, so it computes again only those that others take."""
        job = self._share.jobs[sequence.job]
        job.running.remove(sequence)
        job.waiting.appendleft(sequence)
        self.running.remove(sequence)
        sequence.release(self.pool)

    def _remove(self, sequence: Sequence) -> None:
        job = self._share.jobs[sequence.job]
        if sequence in job.running:
            self._preempt(sequence)
        job.waiting.remove(sequence)
        if not job.running and not job.waiting:
            del self._share.jobs[job.id]
        del self._sequences[sequence.id]
        if self._speculation is not None:
            self._speculation.forget(sequence)
