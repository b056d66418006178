"""What the last stage does after its layers: score prompts, sample, and end sequences."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..comm.frames import Opening, Outcome, Sample, Span, Step
from ..comm.messages import Delta, Failure, ModelCard, Token
from .errors import SequenceError
from .grammar import Grammars
from .output import Output
from .sampling import Draw, describe, sample, to_token
from .scores import LOGIT_ROWS, PromptScores
from .transfer import indices


@dataclass(frozen=True)
class StepResult:
    """What a step yields: an outcome for rank 0, and results for the coordinator."""

    outcome: Outcome
    deltas: list[Delta] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)


@dataclass(frozen=True)
class _Row:
    """A row of the step that is to be sampled."""

    index: int
    sequence: int
    draw: Draw


class Head:
    def __init__(self, logits: Callable[[Tensor], Tensor], card: ModelCard, blocks: int) -> None:
        self._logits = logits
        self._card = card
        self._scores = PromptScores(logits, blocks)
        self._grammars = Grammars(card)
        self._outputs: dict[int, Output] = {}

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
        if rows := self._read_spans(step.spans, result):
            self._sample(rows, hidden, result)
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

    def _read_spans(self, spans: list[Span], result: StepResult) -> list[_Row]:
        """Scores the prompt tokens that the spans reach, and returns the rows to sample."""
        rows: list[_Row] = []
        index = -1
        for span in spans:
            index += span.end - span.start
            output = self._outputs.get(span.sequence)
            if output is None:  # it failed while this chunk was in flight
                continue
            try:
                if positions := output.unscored(span.end):
                    scores = self._scores.score(span.blocks, output.tokens, positions, output.sampling.logprobs)
                    output.add_scores([_checked(token) for token in scores])
                if span.end == len(output.tokens) and (draw := output.next_draw()):
                    rows.append(_Row(index, span.sequence, draw))
            except SequenceError as error:
                self._fail(span.sequence, Failure(output.job, str(error)), result)
        return rows

    def _sample(self, rows: list[_Row], hidden: Tensor, result: StepResult) -> None:
        alternatives = max(row.draw.sampling.logprobs for row in rows)
        slices = (rows[start : start + LOGIT_ROWS] for start in range(0, len(rows), LOGIT_ROWS))
        described = torch.cat([self._draw(part, hidden, alternatives) for part in slices])
        for row, values in zip(rows, described.tolist(), strict=True):  # the step's one wait for the device
            output = self._outputs[row.sequence]
            try:
                output.add_sample(_checked(to_token(values, output.sampling.logprobs)))
            except SequenceError as error:
                self._fail(row.sequence, Failure(output.job, str(error)), result)
                continue
            if output.ending is None:
                result.outcome.samples.append(Sample(row.sequence, output.tokens[-1]))

    def _draw(self, rows: list[_Row], hidden: Tensor, alternatives: int) -> Tensor:
        logits = self._logits(hidden.index_select(0, indices([row.index for row in rows], hidden.device)))
        logprobs = logits.log_softmax(dim=-1)  # the model's own distribution, before sampling reshapes it
        return describe(logprobs, sample(logits, [row.draw for row in rows]), alternatives)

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
