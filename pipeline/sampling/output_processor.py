"""What the last stage does after its layers: prompt logprobs, sampling, draft verification, and stopping."""

import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple, cast

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from ...comm.frames import NewSequence, Sample, Span, Step, StepOutput
from ...comm.messages import Delta, Failure, ModelMetadata, SamplingParams, Token
from ..backends.ops import indices
from ..errors import SequenceError
from .grammar import CompiledGrammar, Grammar, GrammarCompiler
from .output import SequenceOutput, StopAutomaton
from .prompt_logprobs import PromptLogprobs, ToHost
from .sampler import Sampler, SampleRequest, unpack_logprobs

BUDGET_SECONDS = 0.05  # for a step's costly work before sampling, and again after. A piece that has begun is finished.
_COMPILE_WAIT_SECONDS = 0.01  # long enough for most schemas, which then lose no round trip
_LOGPROBS_PER_TURN = 256


@dataclass
class StepResult:
    output: StepOutput  # for rank 0. The deltas and failures are for the coordinator.
    deltas: list[Delta] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    num_samples: int = 0  # rows that were sampled, accepted or not


@dataclass(eq=False)
class _Job:
    """What a job's unfinished sequences share."""

    id: str
    owner: str
    sampling: SamplingParams
    stops: StopAutomaton
    grammar: Future[CompiledGrammar] | None
    sequences: set[int] = field(default_factory=set)
    deferred: dict[int, "_Sequence"] = field(default_factory=dict)  # waiting for a turn at costly work, oldest first


class _Scores(NamedTuple):
    """The prompt logprobs that a span brings."""

    packed: NDArray[np.float32]
    num_rows: int  # of the span. Any more logprobs came from the prefix cache, and wait for their turns


@dataclass(eq=False)
class _Sequence:
    """An unfinished sequence, with the work that its spans have brought and that is not done yet."""

    id: int
    job: _Job
    output: SequenceOutput
    prompt_logprobs: NDArray[np.float32]  # packed, and not yet given to `output`
    scores: _Scores | None = None  # that follow those, and that the device is still computing
    hidden: Tensor | None = None  # to sample from: `row` is that of its last known token, and its drafts' follow
    row: int = 0
    drafts: list[int] = field(default_factory=list)
    logits: Tensor | None = None  # of the first row, if scoring its prompt has computed them
    samples: list[list[float]] | None = None  # of its first rows, if there was no time to take them

    def rows(self) -> Tensor:
        assert self.hidden is not None
        return self.hidden[self.row : self.row + 1 + len(self.drafts)]

    def unscored(self, span: Span) -> range:
        return self.output.unscored(span.end)[len(self.prompt_logprobs) :]

    def add_scores(self, scores: _Scores) -> None:
        self.scores, self.prompt_logprobs = None, np.concatenate([self.prompt_logprobs, scores.packed])
        self.emit_prompt_logprobs(scores.num_rows)

    def emit_prompt_logprobs(self, num_tokens: int) -> None:
        rows, self.prompt_logprobs = self.prompt_logprobs[:num_tokens], self.prompt_logprobs[num_tokens:]
        tokens = [replace(_unpack(row, self.job.sampling.logprobs), rank=int(rank)) for *row, rank in rows.tolist()]
        self.output.add_prompt_logprobs(tokens)


_Batch = list[tuple[_Sequence, list[SampleRequest]]]  # with a request for each of a sequence's first rows


@dataclass
class LaunchedStep:
    """A step whose LM head and sampler are queued on the device."""

    result: StepResult  # so far
    packed: Tensor | None  # the samples, on the device
    rows: dict[int, int]  # by sequence, its row of those, if it has no drafts
    batch: _Batch
    touched: list[_Sequence]


class OutputProcessor:
    """Grammars and long runs of cached prompt logprobs cost more than a step's rows show, so they get a time budget.

    Owners take turns at it, and so do each one's jobs. A sequence whose turn does not come is deferred to a later
    step, which rank 0 sends even if it is empty. That changes when a token is sampled, and never which.
    """

    def __init__(
        self,
        lm_head: Callable[[Tensor], Tensor],
        metadata: ModelMetadata,
        num_blocks: int,
        clock: Callable[[], float] = time.monotonic,
        sampler: Sampler | None = None,
        to_host: ToHost | None = None,
    ) -> None:
        """Given a GPU's `to_host`, `launch` never waits for it, and leaves the prompts' logprobs to `finish`."""
        self._sampler, self._is_async = sampler or Sampler(), to_host is not None
        self._lm_head, self._metadata, self._clock = lm_head, metadata, clock
        self._prompt_logprobs = PromptLogprobs(lm_head, num_blocks, self._sampler, to_host)
        self._compiler = GrammarCompiler(metadata)
        self._jobs: dict[str, _Job] = {}
        self._sequences: dict[int, _Sequence] = {}
        self._round_robin: dict[str, _Job] = {}  # the jobs with deferred sequences, the next first
        self._owners: dict[str, None] = {}  # of those jobs, the next first

    def skip_rejected_drafts(self, step: Step, inputs: Tensor | None) -> tuple[Step, Tensor | None]:
        """Removes the spans of drafts that can no longer be accepted, before the last stage's layers compute them."""
        if not any(span.drafts for span in step.spans):
            return step, inputs
        spans: list[Span] = []
        rows: list[int] = []
        end = 0
        for span in step.spans:
            start, end = end, end + span.end - span.start
            if len(span.drafts) < end - start or self._sequence_of(span):
                spans.append(span)
                rows += range(start, end)
        if inputs is None or len(rows) == end:
            return step, inputs
        return replace(step, spans=spans), inputs.index_select(0, indices(rows, inputs.device)) if rows else None

    def process(self, step: Step, hidden: Tensor | None) -> StepResult:
        """For a caller that has nothing to do while the device samples."""
        launched = self.launch(step, hidden)
        return self.finish(launched, launched.packed)

    @torch.inference_mode()
    def launch(self, step: Step, hidden: Tensor | None) -> LaunchedStep:
        """Queues the step's sampling. Penalties and masks need every earlier token, so finish the step before first."""
        result = StepResult(StepOutput(step.number, []))
        for job in filter(None, map(self._jobs.get, step.cancelled_jobs)):
            for id in list(job.sequences):
                self._remove(self._sequences[id])
        for new_sequence in step.new_sequences:
            self._add(new_sequence)
        arrived = [] if hidden is None else self._take_spans(step.spans, hidden, result)
        batch: _Batch = []
        for sequence in arrived:
            if len(sequence.prompt_logprobs) or sequence.output.grammar or sequence.id in sequence.job.deferred:
                self._defer(sequence)
            else:
                batch += self._prepare(sequence, _always, result)
        if self._round_robin and (step.new_sequences or not arrived):  # other steps do not wait for a slow schema
            wait([job.grammar for job in self._round_robin.values() if job.grammar], _COMPILE_WAIT_SECONDS)
        served = self._serve_deferred(batch, result) if self._round_robin else []
        rows = {}
        for sequence, requests in batch:
            if not sequence.drafts:
                rows[sequence.id] = result.num_samples
            result.num_samples += len(requests)
        touched = list(dict.fromkeys(arrived + served)) if served else arrived
        return LaunchedStep(result, self._sample(batch) if batch else None, rows, batch, touched)

    @torch.inference_mode()
    def finish(self, launched: LaunchedStep, packed: Tensor | None) -> StepResult:
        """Takes the step's samples, which `packed` has. A copy on the host saves waiting for later work."""
        self._take_scores(launched.touched, launched.result)
        if packed is not None:
            self._take_samples(launched.batch, packed.tolist(), launched.result)
        for sequence in launched.touched:
            self._collect_delta(sequence, launched.result)
        return launched.result

    def next_request(self, sequence: int) -> SampleRequest | None:
        """To propose a sequence's next token. None if it has ended, or still has rows to be sampled from."""
        found = self._sequences.get(sequence)
        return found.output.unmasked_request if found and found.hidden is None else None

    def hidden_states(self, slots: list[int]) -> Tensor:
        """The last layer's output for the tokens in these slots of the KV cache."""
        return self._prompt_logprobs.hidden_states(slots)

    def _add(self, new: NewSequence) -> None:
        sampling = new.sampling
        if (job := self._jobs.get(new.job)) is None:
            compiled = None if sampling.json_schema is None else self._compiler.compile(sampling.json_schema)
            job = self._jobs[new.job] = _Job(new.job, new.owner, sampling, StopAutomaton(sampling.stop), compiled)
        job.sequences.add(new.sequence)
        # Each sequence brings a copy of the sampling parameters, and one is enough to keep. Only `stream` can differ.
        new = replace(new, sampling=replace(job.sampling, stream=sampling.stream))
        grammar = Grammar(job.grammar, new.state.generated, self._metadata.vocab_size) if job.grammar else None
        empty = np.empty((0, 3 + 2 * sampling.logprobs), dtype=np.float32)
        output = SequenceOutput(new, self._metadata, grammar, job.stops)
        self._sequences[new.sequence] = _Sequence(new.sequence, job, output, empty)

    def _sequence_of(self, span: Span) -> _Sequence | None:
        """None if the sequence ended, or rejected an earlier draft, while the span was in flight."""
        sequence = self._sequences.get(span.sequence)
        # Drafts that arrive behind rows which are still to be sampled cannot be verified yet.
        return None if sequence is None or (sequence.hidden is None and sequence.output.is_rejected(span)) else sequence

    def _take_spans(self, spans: list[Span], hidden: Tensor, result: StepResult) -> list[_Sequence]:
        """Scores the prompt tokens that the spans reach, and gives each sequence its rows to sample from."""
        self._prompt_logprobs.store_hidden(spans, hidden)
        if any(job.sampling.score_prompt for job in self._jobs.values()):
            self._score_together(spans)
        arrived: list[_Sequence] = []
        end = 0
        for span in spans:
            end += span.end - span.start
            if sequence := self._sequence_of(span) if span.drafts else self._sequences.get(span.sequence):
                try:
                    self._take_span(sequence, span, hidden, end)
                    arrived.append(sequence)
                except SequenceError as error:
                    self._fail(sequence, error, result)
        return arrived

    def _score_together(self, spans: list[Span]) -> None:
        """The step's prompts share the LM head's passes. `_take_span` then finds their logprobs cached."""
        self._prompt_logprobs.score_ahead(
            [
                (span.block_table, sequence.output.tokens, positions, sequence.output.sampling)
                for span in spans
                if (sequence := self._sequence_of(span)) and (positions := sequence.unscored(span))
            ]
        )

    def _take_span(self, sequence: _Sequence, span: Span, hidden: Tensor, end: int) -> None:
        """`hidden` is the whole step's, in which the span's rows come just before `end`."""
        output, num_rows = sequence.output, span.end - span.start
        if sequence.hidden is not None:
            sequence.hidden, sequence.row = torch.cat([sequence.rows(), hidden[end - num_rows : end]]), 0
            # A row that ran ahead was given the sample that is still to be taken, so it is a draft that cannot fail.
            sequence.drafts += span.drafts or [int(row[0]) for row in sequence.samples or ()]
            return
        if output.sampling.score_prompt and (positions := sequence.unscored(span)):
            samples = output.will_sample(span.end)
            packed = self._prompt_logprobs.score(span.block_table, output.tokens, positions, output.sampling, samples)
            sequence.scores = _Scores(packed, num_rows)
            if not self._is_async:
                self._prompt_logprobs.collect()
                sequence.add_scores(sequence.scores)
        if (num_unverified := span.end - len(output.tokens)) >= 0:
            sequence.hidden, sequence.row = hidden, end - 1 - num_unverified
            sequence.drafts = span.drafts[-num_unverified:] if num_unverified else []
            sequence.logits = self._prompt_logprobs.take_logits(span.block_table, len(output.tokens) - 1)

    def _defer(self, sequence: _Sequence) -> None:
        self._round_robin[sequence.job.id] = sequence.job
        sequence.job.deferred[sequence.id] = sequence

    def _serve_deferred(self, batch: _Batch, result: StepResult) -> list[_Sequence]:
        """Prepares one sequence in each turn, until the budget is spent. Returns those that had a turn."""
        ready = {owner: deque[_Job]() for owner in self._owners}
        for job in self._round_robin.values():
            if job.grammar is None or job.grammar.done():
                ready.setdefault(job.owner, deque()).append(job)
        ready = {owner: jobs for owner, jobs in ready.items() if jobs}
        self._owners = dict.fromkeys(ready)
        deadline = self._clock() + BUDGET_SECONDS
        served: list[_Sequence] = []
        while ready and (not served or self._clock() < deadline):
            jobs = ready.pop(owner := next(iter(ready)))
            self._owners[owner] = self._owners.pop(owner)
            job = self._round_robin.pop(jobs.popleft().id)
            served.append(sequence := job.deferred.pop(next(iter(job.deferred))))
            batch += self._prepare(sequence, lambda: self._clock() < deadline, result)
            if job.deferred:
                self._round_robin[job.id] = job
                jobs.append(job)
            if jobs:
                ready[owner] = jobs
        return served

    def _prepare(self, sequence: _Sequence, has_time: Callable[[], bool], result: StepResult) -> _Batch:
        """Does one short piece of its work, and defers the rest. The last piece gives its sample requests."""
        output = sequence.output
        try:
            if len(sequence.prompt_logprobs):
                sequence.emit_prompt_logprobs(_LOGPROBS_PER_TURN)
                self._defer(sequence)
            elif sequence.scores and len(sequence.scores.packed) > sequence.scores.num_rows:
                pass  # a sample must follow them all, so `_take_scores` will defer it
            elif output.grammar and output.grammar.needs_replay:
                output.grammar.replay_some()
                self._defer(sequence)
            elif sequence.samples:
                self._verify_drafts(sequence, sequence.samples, result)
            elif sequence.hidden is not None and (requests := output.sample_requests(sequence.drafts, has_time)):
                return [(sequence, requests)]
        except SequenceError as error:
            self._fail(sequence, error, result)
        return []

    def _sample(self, batch: _Batch) -> Tensor:
        """Samples every row at once, each as if the drafts before it were accepted."""
        rows = [(sequence, index) for sequence, own in batch for index in range(len(own))]
        requests = [request for _, own in batch for request in own]
        num_alternatives = max(own[0].sampling.logprobs for _, own in batch)
        size = self._sampler.max_rows
        parts = [
            self._sampler.sample(self._logits(rows[at : at + size]), requests[at : at + size], num_alternatives)
            for at in range(0, len(rows), size)
        ]
        return torch.cat(parts) if parts[1:] else parts[0]

    def _logits(self, rows: list[tuple[_Sequence, int]]) -> Tensor:
        if all(index == 0 and sequence.logits is not None for sequence, index in rows):
            return torch.stack([cast(Tensor, sequence.logits) for sequence, _ in rows])
        parts = []
        for _, group in groupby(rows, key=lambda row: id(row[0].hidden)):  # one, unless some were deferred
            own = list(group)
            parts.append(_select(cast(Tensor, own[0][0].hidden), [sequence.row + index for sequence, index in own]))
        return self._lm_head(torch.cat(parts) if parts[1:] else parts[0])

    def _take_scores(self, touched: list[_Sequence], result: StepResult) -> None:
        self._prompt_logprobs.collect()
        for sequence in touched:
            if sequence.scores and sequence.id in self._sequences:
                try:
                    sequence.add_scores(sequence.scores)
                    if len(sequence.prompt_logprobs):
                        self._defer(sequence)
                except SequenceError as error:
                    self._fail(sequence, error, result)

    def _take_samples(self, batch: _Batch, samples: list[list[float]], result: StepResult) -> None:
        deadline = self._clock() + BUDGET_SECONDS
        advanced: list[str] = []  # jobs whose grammars have parsed a sample, which can cost as much as a mask
        end = 0
        for sequence, requests in batch:
            start, end = end, end + len(requests)
            if sequence.id not in self._sequences:  # its prompt's logprobs have just failed it
                continue
            if sequence.output.grammar:
                if advanced and self._clock() >= deadline:
                    sequence.samples = samples[start:end]
                    self._defer(sequence)
                    continue
                advanced.append(sequence.job.id)
            try:
                self._verify_drafts(sequence, samples[start:end], result)
            except SequenceError as error:
                self._fail(sequence, error, result)
        for job in advanced:
            if job in self._round_robin:
                self._round_robin[job] = self._round_robin.pop(job)

    def _verify_drafts(self, sequence: _Sequence, samples: list[list[float]], result: StepResult) -> None:
        """Draft verification: takes samples one by one, as single steps would, until one is not the next draft.

        The noise depends on position alone, so equality is exact, and there is no rejection sampling.
        """
        output, hidden, drafts = sequence.output, sequence.hidden, sequence.drafts
        sequence.hidden = sequence.logits = sequence.samples = None
        for index, row in enumerate(samples):
            output.add_sample(token := _unpack(row, output.sampling.logprobs))
            if output.ending is not None:
                return
            result.output.samples.append(Sample(sequence.id, token.id))
            if index == len(drafts) or drafts[index] != token.id:
                return
        # The grammar did not look past an accepted draft, for lack of time or because it is about to fail.
        sequence.hidden, sequence.row, sequence.drafts = hidden, sequence.row + len(samples), drafts[len(samples) :]
        self._defer(sequence)

    def _collect_delta(self, sequence: _Sequence, result: StepResult) -> None:
        if sequence.id not in self._sequences:
            return
        if sequence.hidden is not None:  # the step's activations are too large to keep
            sequence.hidden, sequence.row = sequence.rows().clone(), 0
        if delta := sequence.output.take_delta():
            result.deltas.append(delta)
            if delta.ending is not None:
                self._end(sequence, result)

    def _fail(self, sequence: _Sequence, error: SequenceError, result: StepResult) -> None:
        result.failures.append(Failure(sequence.job.id, str(error)))
        self._end(sequence, result)

    def _end(self, sequence: _Sequence, result: StepResult) -> None:
        self._remove(sequence)
        result.output.samples.append(Sample(sequence.id, None))

    def _remove(self, sequence: _Sequence) -> None:
        job = self._sequences.pop(sequence.id).job
        job.sequences.remove(sequence.id)
        job.deferred.pop(sequence.id, None)
        if not job.deferred:
            self._round_robin.pop(job.id, None)
        if not job.sequences:
            del self._jobs[job.id]
            if job.grammar:
                job.grammar.cancel()


def _always() -> bool:
    return True


def _select(hidden: Tensor, rows: list[int]) -> Tensor:
    return hidden if rows == [*range(len(hidden))] else hidden.index_select(0, indices(rows, hidden.device))


def _unpack(row: list[float], num_alternatives: int) -> Token:
    token = unpack_logprobs(row, num_alternatives) if num_alternatives else Token(int(row[0]), row[1], [])
    if token.logprob is not None and math.isnan(token.logprob):
        raise SequenceError("The model's output is not a number. Start its workers with --dtype bfloat16 or float32.")
    return token
