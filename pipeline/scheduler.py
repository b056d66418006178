"""Rank 0's choice of what each step computes. Plain data: no torch, no sockets, no clock."""

import itertools
from dataclasses import dataclass
from math import ceil

from msgspec import msgpack

from ..comm.frames import BLOCK_SIZE, Opening, Outcome, Span, Step
from ..comm.messages import Lease
from .blocks import BlockPool
from .pace import Pace
from .sequence import Sequence
from .speculation import Speculation
from .waiting import Waiting

_PREFILL_LAPS = 8
_OPENING_BYTES = 8 << 20  # in one step, which must stay far below what the ring takes


@dataclass(frozen=True)
class Limits:
    blocks: int  # in the smallest KV cache of the pipeline
    sequences: int  # running at once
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
        self._waiting = Waiting()
        self._sequences: dict[int, Sequence] = {}
        self._closings: list[str] = []
        self._sequence_ids = itertools.count()
        self._step_numbers = itertools.count()

    def add(self, lease: Lease) -> None:
        for resume in lease.sequences:
            if len(resume.prompt) + resume.max_tokens > self._limits.blocks * BLOCK_SIZE:
                raise ValueError(f"job {lease.job} was leased although it can never fit the KV cache")
            opening = Opening(next(self._sequence_ids), lease.job, lease.sampling, resume)
            sequence = Sequence(opening, lease.bulk, resume.prompt + resume.generated)
            self._sequences[sequence.id] = sequence
            self._waiting.add(sequence)

    def drop(self, job: str) -> None:
        """Cancels what is left of a job. Its blocks are free at once, since later steps cannot overtake its own."""
        left = [*self._waiting.of(job), *(sequence for sequence in self.running if sequence.job == job)]
        for sequence in left:
            self._remove(sequence)
        if left:
            self._closings.append(job)

    def think(self) -> bool:
        """Lets a draft model make one pass, if that is worth more than starting a step now. False if it is not."""
        return self._speculation is not None and self._speculation.think(self.running, self.pace)

    def schedule(self) -> tuple[Step, list[int]] | None:
        """The next step and its token ids, or None until an outcome or a job arrives."""
        if not self.pace.has_room:
            return None
        spans = self._decode() + self._prefill()
        if self._speculation is not None:
            most_rows = self._limits.chunk + self._limits.sequences
            spans = self._speculation.extend(spans, self.running, self.pool, self.pace, most_rows)
        if not spans and not self._closings:
            return None
        number = next(self._step_numbers)
        tokens: list[int] = []
        openings: list[Opening] = []
        for span in spans:
            sequence = self._sequences[span.sequence]
            tokens += sequence.tokens[span.start : span.end - len(span.drafts)] + span.drafts
            sequence.last_step = number
            self.drafts_made += len(span.drafts)
            if not sequence.opened:
                openings.append(sequence.opening)
                sequence.opened = True
        closings, self._closings = self._closings, []
        self.pace.start(len(tokens), draws=sum(1 + len(span.drafts) for span in spans))
        return Step(number, spans, openings, closings), tokens

    def complete(self, outcome: Outcome, lap: float = 0.0) -> None:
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

    def _decode(self) -> list[Span]:
        """One token each for an even share of the sequences, so that every stage has a step to work on."""
        decodes = sum(sequence.gap <= 1 for sequence in self.running)
        # Beside a prompt's chunks fewer steps fit the ring, so each must carry more.
        share = ceil(decodes / min(self.pace.steps_for(decodes), self.pace.depth))
        ready = [sequence for sequence in self.running if sequence.gap == 1]
        chosen = set(sorted(ready, key=lambda sequence: sequence.last_step)[:share])
        spans: list[Span] = []
        for sequence in self.running:  # preemption shortens the list from its end
            if sequence in chosen and self._make_room(sequence):
                spans.append(sequence.advance(1, self.pool))
        # If the whole share was preempted, others go in its place: there may be no step in flight to bring them a turn.
        return self._decode() if chosen and not spans else spans

    def _make_room(self, sequence: Sequence) -> bool:
        """Preempts the youngest, so the oldest always ends. False if that was this sequence."""
        while sequence.missing_blocks > self.pool.available:
            victim = self.running.pop()
            victim.release(self.pool)
            self._waiting.put_back(victim)
            if victim is sequence:
                return False
        sequence.grow(self.pool)
        return True

    def _prefill(self) -> list[Span]:
        """Reads prompts one after another, so that each finds the blocks of those before it in the cache."""
        spans: list[Span] = []
        room, opened = self._limits.chunk, 0
        sequence = next((sequence for sequence in self.running if sequence.gap > 1), None)
        while room > 0 and opened < _OPENING_BYTES and (sequence := sequence or self._admit()):
            if not spans:
                room = self._chunk(sequence)
            count = min(sequence.gap, room)
            spans.append(sequence.advance(count, self.pool))
            room -= count
            opened += 0 if sequence.opened else len(msgpack.encode(sequence.opening))
            sequence = None
        return spans

    def _chunk(self, sequence: Sequence) -> int:
        """A large step beside small ones leaves stages idle, so what there is to read is spread over several laps."""
        limits = self._limits
        if limits.stages == 1:
            return limits.chunk
        steps = _PREFILL_LAPS * limits.stages
        backlog = sequence.gap
        for next_up in itertools.islice(self._waiting, limits.sequences - len(self.running)):
            if backlog >= steps * limits.chunk:
                break
            backlog += next_up.uncached(self.pool)
        # A still smaller chunk would spend more on reading the weights than on its tokens.
        return min(limits.chunk, max(limits.chunk // 4, ceil(backlog / steps)))

    def _admit(self) -> Sequence | None:
        """Starts the next sequence with blocks for all its known tokens, so a half-read prompt always advances."""
        sequence = next(iter(self._waiting), None)
        if sequence is None or len(self.running) >= self._limits.sequences:
            return None
        if sequence.sampling:  # preempted with a token on its way
            return None
        sequence.share_prefix(self.pool)
        # A spare block for each running sequence, or the newcomer would be preempted at once.
        if sequence.missing_blocks + len(self.running) > self.pool.available:
            sequence.release(self.pool)
            return None
        sequence.grow(self.pool)
        if not sequence.opened:
            prompt = len(sequence.opening.resume.prompt)
            self.prompt_tokens += prompt
            self.cached_tokens += min(prompt, sequence.computed)
        self._waiting.start(sequence)
        self.running.append(sequence)
        return sequence

    def _remove(self, sequence: Sequence) -> None:
        if sequence.blocks:
            self.running.remove(sequence)
            sequence.release(self.pool)
        else:
            self._waiting.remove(sequence)
        del self._sequences[sequence.id]
        if self._speculation is not None:
            self._speculation.forget(sequence)
