"""The draft model proposer: a small model, whole on rank 0, that predicts the served model's next tokens."""

import time
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import zip_longest

import torch
from msgspec import structs
from torch import Tensor

from ...comm.frames import BLOCK_SIZE, NewSequence, Span, StateSlot, StepLatency
from ...comm.messages import ModelMetadata
from ..backends.ops import indices
from ..backends.registry import create_platform
from ..checkpoint.checkpoint import Checkpoint
from ..errors import ModelError
from ..model.metadata import load_metadata
from ..model.sources import stored_quantization
from ..sampling.sampler import SampleRequest
from ..scheduler.block_pool import BlockPool, num_blocks_for
from ..stage import Progress, Stage, StageOptions, load_stage
from .trials import Trials, initial_latency, time_trials

_CACHE_TOKENS = 16384  # drafts pay only for a few sequences at once; any that do not fit go without
_BATCH_SIZE = 32
_MAX_CHECKPOINTS = 4  # of one sequence's recurrent state


@dataclass
class _Context:
    num_computed: int = 0
    block_table: list[int] = field(default_factory=list)
    checkpoints: list[StateSlot] = field(default_factory=list)  # to go back to, if it has recurrent layers


class DraftModel:
    """Its KV cache serves one epoch, so make a new one for each."""

    def __init__(self, stage: Stage, served: ModelMetadata, own: ModelMetadata, trials: Trials) -> None:
        self._stage = stage
        self._chunk = stage.platform.draft_chunk_size
        self._served, self._own = served, own
        self._pool = BlockPool(stage.num_blocks)
        num_states = stage.cache_shape.size(stage.num_blocks * BLOCK_SIZE).num_states
        self._states = BlockPool(num_states) if num_states else None
        self._contexts: dict[int, _Context] = {}
        self._trials = trials
        self._latency = initial_latency(trials)

    @property
    def latency(self) -> StepLatency:
        return self._latency.latency

    def num_uncomputed(self, sequence: int, length: int) -> int | None:
        """How many of a sequence's first `length` tokens are not in its KV cache. None if they cannot fit."""
        context = self._contexts.get(sequence, _Context())
        if self._states and not (context.checkpoints or self._states.num_free):
            return None
        capacity = min(self._own.context_limit, (len(context.block_table) + self._pool.num_free) * BLOCK_SIZE)
        return length - context.num_computed if length <= capacity else None

    def propose(self, contexts: list[tuple[NewSequence, list[int], list[int]]]) -> dict[int, tuple[int, float]]:
        """One pass over known and proposed tokens. Gives the next and a confidence, where it reached the end."""
        self._stage.platform.synchronize()  # or the steps that are queued would count as this pass
        started = time.perf_counter()
        spans: list[Span] = []
        ids: list[int] = []
        requests: dict[int, tuple[int, SampleRequest]] = {}  # by sequence, with the row
        for new, known, proposed in contexts:
            tokens = known + proposed
            if num_tokens := min(self.num_uncomputed(new.sequence, len(tokens)) or 0, self._chunk - len(ids)):
                spans.append(span := self._advance(new.sequence, num_tokens, len(tokens), len(known)))
                # Vocabularies may be padded differently. No text has the padding's ids, but a sample can.
                ids += [min(token, self._own.vocab_size - 1) for token in tokens[span.start : span.end]]
                if span.end == len(tokens):
                    request = SampleRequest(
                        new.sampling, new.state.choice, known, len(new.state.prompt), None, proposed
                    )
                    requests[new.sequence] = len(ids) - 1, request
        hidden = self._stage.forward(spans, torch.tensor(ids))
        if not requests:
            return {}
        found = self._sample(hidden, list(requests.values()))
        self._latency.add(len(ids), time.perf_counter() - started)
        return dict(zip(requests, found, strict=True))

    def truncate(self, sequence: int, length: int) -> None:
        """Forgets all but a sequence's first `length` tokens."""
        if context := self._contexts.get(sequence):
            context.num_computed = min(context.num_computed, length)
            if self._states:
                self._keep(context, [each for each in context.checkpoints if each.position <= length])
                context.num_computed = context.checkpoints[-1].position if context.checkpoints else 0
            if length == 0:
                self._pool.release(self._contexts.pop(sequence).block_table)
            if not self._contexts:  # or a model that once seemed too slow to use would never be timed again
                self._latency = initial_latency(self._trials)

    def _advance(self, sequence: int, num_tokens: int, length: int, num_known: int) -> Span:
        """Allocates blocks for all `length` tokens, so that a prefill that has begun can always be finished."""
        context = self._contexts.setdefault(sequence, _Context())
        context.block_table += [self._pool.allocate() for _ in range(num_blocks_for(length) - len(context.block_table))]
        end = context.num_computed = context.num_computed + num_tokens
        span = Span(sequence, end - num_tokens, end, context.block_table[: num_blocks_for(end)])
        if not self._states:
            return span
        # No truncation goes back past the known tokens, so among them only the latest checkpoint is of use.
        num_settled = sum(each.position <= num_known for each in context.checkpoints)
        self._keep(context, held := context.checkpoints[max(0, num_settled - 1) :])
        state = held[-1].slot if held else None
        if held and (end <= num_known or len(held) == _MAX_CHECKPOINTS or not self._states.num_free):
            held[-1] = StateSlot(end, held[-1].slot)
        else:
            held.append(StateSlot(end, self._states.allocate()))
        return structs.replace(span, state=state, checkpoints=held[-1:])

    def _keep(self, context: _Context, checkpoints: list[StateSlot]) -> None:
        assert self._states is not None
        self._states.release([each.slot for each in context.checkpoints if each not in checkpoints])
        context.checkpoints = checkpoints

    @torch.inference_mode()
    def _sample(self, hidden: Tensor, rows: list[tuple[int, SampleRequest]]) -> list[tuple[int, float]]:
        logits = self._stage.lm_head(hidden.index_select(0, indices([row for row, _ in rows], hidden.device)))
        return self._stage.sampler.propose(logits, [request for _, request in rows], self._served.vocab_size)


@dataclass(frozen=True)
class DraftModelFactory:
    """A loaded draft model. Calling it makes one epoch's `DraftModel`."""

    stage: Stage
    metadata: ModelMetadata
    own: ModelMetadata
    trials: Trials

    def __call__(self) -> DraftModel:
        return DraftModel(self.stage, self.metadata, self.own, self.trials)


def draft_options(checkpoint: Checkpoint, options: StageOptions) -> StageOptions:
    """The served model's, less those that this checkpoint would refuse."""
    if stored_quantization(checkpoint):
        return replace(options, quantize=None)
    return replace(options, dtype="auto") if options.dtype == "int8" and not options.quantize else options


def load_draft_model(
    checkpoint: Checkpoint, metadata: ModelMetadata, options: StageOptions, progress: Progress
) -> DraftModelFactory:
    """Loads a model to draft for the one that `metadata` describes."""
    own = load_metadata(checkpoint)
    for token, (ours, theirs) in enumerate(zip_longest(own.token_bytes, metadata.token_bytes, fillvalue=b"")):
        if ours != theirs:
            raise ModelError(
                f"{checkpoint.name} cannot be the draft model, because its tokenizer differs from the served model's: "
                f"id {token} is {ours!r} in it, not {theirs!r}. Choose a smaller model of the same family, "
                "or leave --draft-model out."
            )
    chunk_size = create_platform(options.device).draft_chunk_size
    options = draft_options(checkpoint, options)
    sized = replace(options, cache_tokens=_CACHE_TOKENS, batch_size=_BATCH_SIZE, chunk_size=chunk_size, mtp=False)
    sized = replace(sized, slides_windows=False)  # it has no scheduler to slide them
    stage = load_stage(checkpoint, (0, own.num_layers), sized, progress)
    trials = time_trials(partial(_trial_pass, stage), (1, min(chunk_size, own.context_limit)))
    return DraftModelFactory(stage, metadata, own, trials)


def _trial_pass(stage: Stage, size: int) -> None:
    hidden = stage.forward([Span(0, 0, size, list(range(num_blocks_for(size))))], torch.zeros(size, dtype=torch.long))
    stage.logits(hidden[-1:]).cpu()
