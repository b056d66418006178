"""What the last stage does after its layers: score prompts, sample, verify drafts, and end sequences."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import cast

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from ...comm.frames import NewSequence, Sample, Span, Step, StepOutput
from ...comm.messages import Delta, Failure, ModelMetadata, SamplingParams, Token
from ..errors import SequenceError
from ..transfer import indices
from .grammar import Compiled, Grammar, Grammars
from .output import Output, Stops
from .prompt_logprobs import LOGIT_ROWS, PromptScores
from .sampler import SampleRequest, describe, sample, to_token

BUDGET_SECONDS = 0.05  # for a step's costly work before sampling, and again after. A piece that has begun is finished.
_COMPILE_WAIT_SECONDS = 0.01  # long enough for most schemas, which then lose no lap
_SCORES_A_TURN = 256


@dataclass
class StepResult:
    """What a step yields: an outcome for rank 0, and results for the coordinator."""

    outcome: StepOutput
    deltas: list[Delta] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    draws: int = 0  # rows that were sampled


@dataclass(eq=False)
class _Job:
    """What a job's open sequences share."""

    sampling: SamplingParams
    stops: Stops
    compiled: Future[Compiled] | None
    sequences: set[int] = field(default_factory=set)
    waiting: dict[int, "_Sequence"] = field(default_factory=dict)  # for a turn at costly work, oldest first


@dataclass(eq=False)
class _Sequence:
    """An open sequence, with the work that its spans have brought and that is not done yet."""

    id: int
    output: Output
    scores: NDArray[np.float32]  # of prompt tokens, which `output` does not have yet
    rows: Tensor | None = None  # to sample: that of its last known token, then those of its drafts
    drafts: list[int] = field(default_factory=list)
    logits: Tensor | None = None  # of the first row, if scoring its prompt has made them

    def row(self, number: int) -> Tensor:
        assert self.rows is not None
        return self.rows[number : number + 1] if self.drafts else self.rows


_Run = tuple[_Sequence, list[SampleRequest]]  # with a draw for each of its first rows


class OutputProcessor:
    """Grammars and long runs of cached scores cost more than a step's rows show, so they get a time budget.

    Jobs take turns at it. A sequence whose turn does not come is answered in a later step, which rank 0 sends even if
    it is empty. That changes when a token is sampled, and never which.
    """

    def __init__(
        self,
        logits: Callable[[Tensor], Tensor],
        metadata: ModelMetadata,
        blocks: int,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._logits = logits
        self._card = metadata
        self._clock = clock
        self._scores = PromptScores(logits, blocks)
        self._grammars = Grammars(metadata)
        self._jobs: dict[str, _Job] = {}
        self._sequences: dict[int, _Sequence] = {}
        self._turns: dict[str, _Job] = {}  # those with waiting sequences, the next first

    def prune(self, step: Step, inputs: Tensor | None) -> tuple[Step, Tensor | None]:
        """Takes out the spans of drafts that have come to nothing, before the last stage's layers work on them."""
        spans: list[Span] = []
        rows: list[int] = []
        end = 0
        for span in step.spans:
            start, end = end, end + span.end - span.start
            if len(span.drafts) < end - start or self._reader(span):
                spans.append(span)
                rows += range(start, end)
        if inputs is None or len(rows) == end:
            return step, inputs
        return replace(step, spans=spans), inputs.index_select(0, indices(rows, inputs.device)) if rows else None

    @torch.inference_mode()
    def process(self, step: Step, hidden: Tensor | None) -> StepResult:
        result = StepResult(StepOutput(step.number, []))
        for job in step.cancelled_jobs:
            for number in list(self._jobs[job].sequences) if job in self._jobs else ():
                self._forget(self._sequences[number])
        for new_sequence in step.new_sequences:
            self._open(new_sequence)
        read = [] if hidden is None else self._read_spans(step.spans, hidden, result)
        runs: list[_Run] = []
        for sequence in read:
            if sequence.id in self._jobs[sequence.output.job].waiting:
                continue
            if len(sequence.scores) or sequence.output.grammar:
                self._queue(sequence)
            else:
                runs += self._work(sequence, lambda: True, result)
        if self._turns and (step.new_sequences or not read):  # later steps with tokens do not wait for a slow schema
            wait([job.compiled for job in self._turns.values() if job.compiled], _COMPILE_WAIT_SECONDS)
        served = self._take_turns(runs, result)
        if runs:
            self._sample(runs, result)
        for sequence in dict.fromkeys(read + served):
            self._collect(sequence, result)
        return result

    def _open(self, new_sequence: NewSequence) -> None:
        sampling = new_sequence.sampling
        if (job := self._jobs.get(new_sequence.job)) is None:
            compiled = None if sampling.json_schema is None else self._grammars.compile(sampling.json_schema)
            job = self._jobs[new_sequence.job] = _Job(sampling, Stops(sampling.stop), compiled)
        job.sequences.add(new_sequence.sequence)
        # Each opening brings a copy of the settings, and one is enough to keep. Only `stream` can differ.
        new_sequence = replace(new_sequence, sampling=replace(job.sampling, stream=sampling.stream))
        grammar = Grammar(job.compiled, new_sequence.state.generated, self._card.vocab_size) if job.compiled else None
        output = Output(new_sequence, self._card, grammar, job.stops)
        no_scores = np.empty((0, 2 + 2 * sampling.logprobs), dtype=np.float32)
        self._sequences[new_sequence.sequence] = _Sequence(new_sequence.sequence, output, no_scores)

    def _reader(self, span: Span) -> _Sequence | None:
        """None if the span's sequence ended, or took another turn, while it was in flight."""
        sequence = self._sequences.get(span.sequence)
        # Drafts that arrive behind rows that are still to be sampled have not been judged yet.
        return None if sequence is None or (sequence.rows is None and sequence.output.refutes(span)) else sequence

    def _read_spans(self, spans: list[Span], hidden: Tensor, result: StepResult) -> list[_Sequence]:
        """Scores the prompt tokens that the spans reach, and gives each sequence its rows to sample."""
        self._scores.remember(spans, hidden)
        read: list[_Sequence] = []
        end = 0
        for span in spans:
            start, end = end, end + span.end - span.start
            if (sequence := self._reader(span)) is not None:
                with self._failing(sequence, result):
                    self._read_span(sequence, span, hidden[start:end])
                    read.append(sequence)
        return read

    def _read_span(self, sequence: _Sequence, span: Span, hidden: Tensor) -> None:
        output = sequence.output
        if sequence.rows is not None:
            sequence.rows = torch.cat([sequence.rows, hidden])
            sequence.drafts += span.drafts
            return
        if positions := output.unscored(span.end)[len(sequence.scores) :]:
            sampled, alternatives = output.will_sample(span.end), output.sampling.logprobs
            scores = self._scores.score(span.block_table, output.tokens, positions, alternatives, sampled)
            sequence.scores = np.concatenate([sequence.scores, scores])
            _pass_scores(sequence, len(hidden))  # any more came from the cache
        if (unverified := span.end - len(output.tokens)) >= 0:
            sequence.rows = hidden if span.end - span.start == 1 + unverified else hidden[-1 - unverified :]
            sequence.drafts = span.drafts[len(span.drafts) - unverified :]
            sequence.logits = self._scores.take_logits(span.block_table, len(output.tokens) - 1)

    def _queue(self, sequence: _Sequence) -> None:
        job = self._turns[sequence.output.job] = self._jobs[sequence.output.job]
        job.waiting[sequence.id] = sequence

    def _take_turns(self, runs: list[_Run], result: StepResult) -> list[_Sequence]:
        """Works for one sequence of each job in turn, until the budget is spent. Returns those that had a turn."""
        if not self._turns:
            return []
        ready = deque(name for name, job in self._turns.items() if job.compiled is None or job.compiled.done())
        deadline = self._clock() + BUDGET_SECONDS
        served: list[_Sequence] = []
        while ready and (not served or self._clock() < deadline):
            job = self._turns.pop(name := ready.popleft())
            served.append(sequence := job.waiting.pop(next(iter(job.waiting))))
            runs += self._work(sequence, lambda: self._clock() < deadline, result)
            if job.waiting:
                self._turns[name] = job
                ready.append(name)
        return served

    def _work(self, sequence: _Sequence, has_time: Callable[[], bool], result: StepResult) -> list[_Run]:
        """Does one short piece of its work, and queues it again if there is more. The last piece gives its run."""
        output = sequence.output
        with self._failing(sequence, result):
            if len(sequence.scores):
                _pass_scores(sequence, _SCORES_A_TURN)
                self._queue(sequence)
            elif output.grammar and output.grammar.behind:
                output.grammar.catch_up()
                self._queue(sequence)
            elif sequence.rows is not None and (draws := output.next_draws(sequence.drafts, has_time)):
                return [(sequence, draws)]
        return []

    def _sample(self, runs: list[_Run], result: StepResult) -> None:
        """Draws every row at once, each as if the drafts before it held."""
        rows = [(sequence, number, draw) for sequence, draws in runs for number, draw in enumerate(draws)]
        alternatives = max(draw.sampling.logprobs for _, _, draw in rows)
        slices = (rows[start : start + LOGIT_ROWS] for start in range(0, len(rows), LOGIT_ROWS))
        described = torch.cat([self._draw(part, alternatives) for part in slices])
        values = iter(described.tolist())  # the step's one wait for the device
        result.draws += len(rows)
        deadline = self._clock() + BUDGET_SECONDS
        advanced: list[str] = []  # jobs whose grammars have read a sample, which can cost as much as a mask
        for sequence, draws in runs:
            own = list(islice(values, len(draws)))
            if sequence.output.grammar:
                if advanced and self._clock() >= deadline:
                    self._queue(sequence)  # its next turn draws the same
                    continue
                advanced.append(sequence.output.job)
            with self._failing(sequence, result):
                self._verify(sequence, own, result)
        for name in advanced:
            if name in self._turns:
                self._turns[name] = self._turns.pop(name)

    def _draw(self, rows: list[tuple[_Sequence, int, SampleRequest]], alternatives: int) -> Tensor:
        known = [sequence.logits for sequence, number, _ in rows if number == 0 and sequence.logits is not None]
        if len(known) == len(rows):
            logits = torch.stack(known)
        else:
            logits = self._logits(torch.cat([sequence.row(number) for sequence, number, _ in rows]))
        logprobs = logits.log_softmax(dim=-1)  # the model's own distribution, before sampling reshapes it
        return describe(logprobs, sample(logits, [draw for _, _, draw in rows]), alternatives)

    def _verify(self, sequence: _Sequence, described: list[list[float]], result: StepResult) -> None:
        """Takes the samples one by one, as single steps would, up to the first that is not the next draft."""
        output, rows, drafts = sequence.output, cast(Tensor, sequence.rows), sequence.drafts
        sequence.rows = sequence.logits = None
        for number, values in enumerate(described):
            output.add_sample(token := _checked(to_token(values, output.sampling.logprobs)))
            if output.ending is not None:
                return
            result.outcome.samples.append(Sample(sequence.id, token.id))
            if drafts[number : number + 1] != [token.id]:
                return
        # The grammar did not look past a draft that has held, for want of time or because it is about to fail.
        sequence.rows, sequence.drafts = rows[len(described) :], drafts[len(described) :]
        self._queue(sequence)

    def _collect(self, sequence: _Sequence, result: StepResult) -> None:
        if sequence.id not in self._sequences:
            return
        if sequence.rows is not None:  # the step's activations are too large to keep, and a graph overwrites them
            sequence.rows = sequence.rows.clone()
        if delta := sequence.output.take_delta():
            result.deltas.append(delta)
            if delta.ending is not None:
                self._close(sequence, result)

    @contextmanager
    def _failing(self, sequence: _Sequence, result: StepResult) -> Iterator[None]:
        try:
            yield
        except SequenceError as error:
            result.failures.append(Failure(sequence.output.job, str(error)))
            self._close(sequence, result)

    def _close(self, sequence: _Sequence, result: StepResult) -> None:
        self._forget(sequence)
        result.outcome.samples.append(Sample(sequence.id, None))

    def _forget(self, sequence: _Sequence) -> None:
        name = sequence.output.job
        job = self._jobs[name]
        del self._sequences[sequence.id]
        job.sequences.remove(sequence.id)
        job.waiting.pop(sequence.id, None)
        if not job.waiting:
            self._turns.pop(name, None)
        if not job.sequences:
            del self._jobs[name]
            if job.compiled:
                job.compiled.cancel()


def _pass_scores(sequence: _Sequence, count: int) -> None:
    rows, sequence.scores = sequence.scores[:count], sequence.scores[count:]
    sequence.output.add_scores([_checked(to_token(row, sequence.output.sampling.logprobs)) for row in rows.tolist()])


def _checked(token: Token) -> Token:
    if token.logprob is not None and math.isnan(token.logprob):
        raise SequenceError("The model's output is not a number. Start its workers with --dtype bfloat16 or float32.")
    return token
