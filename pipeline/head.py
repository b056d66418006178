"""What the last stage does after its layers: score prompts, sample, verify drafts, and end sequences."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice

import torch
from msgspec.structs import replace
from torch import Tensor

from ..comm.frames import Opening, Outcome, Sample, Span, Step
from ..comm.messages import Delta, Failure, ModelCard, Token
from .errors import SequenceError
from .grammar import Grammars
from .output import Output
from .sampling import Draw, describe, sample, to_token
from .scores import LOGIT_ROWS, PromptScores
from .transfer import indices


@dataclass
class StepResult:
    """What a step yields: an outcome for rank 0, and results for the coordinator."""

    outcome: Outcome
    deltas: list[Delta] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    draws: int = 0  # rows that were sampled


@dataclass(frozen=True)
class _Run:
    """Consecutive rows to sample: that of a sequence's last known token, then those of its drafts."""

    sequence: int
    row: int  # the first
    drafts: list[int]
    draws: list[Draw]
    logits: Tensor | None = None  # of its first row, if scoring its prompt has made them


class Head:
    def __init__(self, logits: Callable[[Tensor], Tensor], card: ModelCard, blocks: int) -> None:
        self._logits = logits
        self._card = card
        self._scores = PromptScores(logits, blocks)
        self._grammars = Grammars(card)
        self._outputs: dict[int, Output] = {}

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
        result = StepResult(Outcome(step.number, []))
        if step.closings:
            self._outputs = {key: output for key, output in self._outputs.items() if output.job not in step.closings}
        for opening in step.openings:
            self._open(opening, result)
        if hidden is None:
            return result
        self._scores.remember(step.spans, hidden)
        runs = self._read_spans(step.spans, result)
        while runs:
            runs = self._sample(runs, hidden, result)
        for span in step.spans:
            self._collect(span.sequence, result)
        return result

    def _open(self, opening: Opening, result: StepResult) -> None:
        try:
            grammar = self._grammars.start(opening.sampling.json_schema, opening.resume.generated)
        except SequenceError as error:
            self._fail(opening.sequence, Failure(opening.job, str(error)), result)
        else:
            self._outputs[opening.sequence] = Output(opening, self._card, grammar)

    def _read_spans(self, spans: list[Span], result: StepResult) -> list[_Run]:
        """Scores the prompt tokens that the spans reach, and returns the rows to sample."""
        runs: list[_Run] = []
        end = 0
        for span in spans:
            end += span.end - span.start
            if (output := self._reader(span)) is None:
                continue
            try:
                if positions := output.unscored(span.end):
                    sampled, alternatives = output.will_sample(span.end), output.sampling.logprobs
                    scores = self._scores.score(span.blocks, output.tokens, positions, alternatives, sampled)
                    output.add_scores([_checked(token) for token in scores])
                if (unverified := span.end - len(output.tokens)) >= 0:
                    drafts = span.drafts[len(span.drafts) - unverified :]
                    if draws := output.next_draws(drafts):
                        logits = self._scores.take_logits(span.blocks, len(output.tokens) - 1)
                        runs.append(_Run(span.sequence, end - unverified - 1, drafts, draws, logits))
            except SequenceError as error:
                self._fail(span.sequence, Failure(output.job, str(error)), result)
        return runs

    def _reader(self, span: Span) -> Output | None:
        """None if the span's sequence ended, or took another turn, while it was in flight."""
        output = self._outputs.get(span.sequence)
        return None if output is None or output.refutes(span) else output

    def _sample(self, runs: list[_Run], hidden: Tensor, result: StepResult) -> list[_Run]:
        """Draws every row at once, each as if the drafts before it held. Returns what is left to draw."""
        rows = [row for run in runs for row in enumerate(run.draws, run.row)]
        alternatives = max(draw.sampling.logprobs for _, draw in rows)
        slices = (rows[start : start + LOGIT_ROWS] for start in range(0, len(rows), LOGIT_ROWS))
        known = {run.row: run.logits for run in runs if run.logits is not None}
        described = torch.cat([self._draw(part, hidden, known, alternatives) for part in slices])
        values = iter(described.tolist())  # the step's one wait for the device
        result.draws += len(rows)
        return [rest for run in runs if (rest := self._verify(run, list(islice(values, len(run.draws))), result))]

    def _draw(
        self, rows: list[tuple[int, Draw]], hidden: Tensor, known: dict[int, Tensor], alternatives: int
    ) -> Tensor:
        if all(index in known for index, _ in rows):
            logits = torch.stack([known[index] for index, _ in rows])
        else:
            logits = self._logits(hidden.index_select(0, indices([index for index, _ in rows], hidden.device)))
        logprobs = logits.log_softmax(dim=-1)  # the model's own distribution, before sampling reshapes it
        return describe(logprobs, sample(logits, [draw for _, draw in rows]), alternatives)

    def _verify(self, run: _Run, described: list[list[float]], result: StepResult) -> _Run | None:
        """Takes the samples one by one, as single steps would, up to the first that is not the next draft."""
        output = self._outputs[run.sequence]
        try:
            for number, values in enumerate(described):
                output.add_sample(_checked(to_token(values, output.sampling.logprobs)))
                if output.ending is not None:
                    return None
                result.outcome.samples.append(Sample(run.sequence, output.tokens[-1]))
                if run.drafts[number : number + 1] != output.tokens[-1:]:
                    return None
            # The grammar failed to look past a draft that has held. Now it either fails for real, or gets past.
            drafts = run.drafts[len(described) :]
            return _Run(run.sequence, run.row + len(described), drafts, output.next_draws(drafts))
        except SequenceError as error:
            self._fail(run.sequence, Failure(output.job, str(error)), result)
            return None

    def _collect(self, sequence: int, result: StepResult) -> None:
        output = self._outputs.get(sequence)
        if output is not None and (delta := output.take_delta()):
            result.deltas.append(delta)
            if delta.ending is not None:
                self._close(sequence, result)

    def _fail(self, sequence: int, failure: Failure, result: StepResult) -> None:
        result.failures.append(failure)
        self._close(sequence, result)

    def _close(self, sequence: int, result: StepResult) -> None:
        self._outputs.pop(sequence, None)
        result.outcome.samples.append(Sample(sequence, None))


def _checked(token: Token) -> Token:
    if token.logprob is not None and math.isnan(token.logprob):
        raise SequenceError("The model's output is not a number. Start its workers with --dtype bfloat16 or float32.")
    return token
