"""A small model, whole on rank 0, that guesses what the large one will say."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import zip_longest

import torch
from torch import Tensor

from ...comm.frames import BLOCK_SIZE, NewSequence, Span, StepLatency
from ...comm.messages import ModelMetadata
from ..checkpoint.checkpoint import Checkpoint
from ..errors import ModelError
from ..model.metadata import load_metadata
from ..sampling.sampler import SampleRequest, sample
from ..scheduler.block_pool import BlockPool, num_blocks_for
from ..scheduler.microbatch import LatencyModel
from ..stage import Progress, Stage, StageOptions, load_stage
from ..transfer import indices

_CACHE_TOKENS = 16384  # drafts pay only for a few sequences at once; any that do not fit go without
_SEQUENCES = 32
_TRIALS = 3
_CHUNK = {"cpu": 32, "cuda": 512}  # an outcome that arrives during a pass waits for its end


@dataclass
class _Reading:
    length: int = 0
    blocks: list[int] = field(default_factory=list)


class DraftModel:
    """Its cache serves one epoch, so make a new one for each."""

    def __init__(self, stage: Stage, metadata: ModelMetadata, own: ModelMetadata, trials: dict[int, float]) -> None:
        """`metadata` is the served model's. `trials` are the seconds of a pass on a calm machine, by its rows."""
        self._stage = stage
        self._chunk = _CHUNK[stage.device.type]
        self._vocab_size = metadata.vocab_size
        self._own = own
        self._pool = BlockPool(stage.num_blocks)
        self._readings: dict[int, _Reading] = {}
        self._trials = trials
        self._meter = self._new_meter()

    @property
    def cost(self) -> StepLatency:
        return self._meter.cost

    def unread(self, sequence: int, length: int) -> int | None:
        reading = self._readings.get(sequence, _Reading())
        if length > min(self._own.context_limit, (len(reading.blocks) + self._pool.available) * BLOCK_SIZE):
            return None
        return length - reading.length

    def guess(self, contexts: list[tuple[NewSequence, list[int]]]) -> dict[int, tuple[int, float]]:
        started = time.perf_counter()
        spans: list[Span] = []
        ids: list[int] = []
        draws: dict[int, tuple[int, SampleRequest]] = {}  # by sequence, with the row
        for new_sequence, tokens in contexts:
            if count := min(self.unread(new_sequence.sequence, len(tokens)) or 0, self._chunk - len(ids)):
                spans.append(span := self._advance(new_sequence.sequence, count, len(tokens)))
                # Vocabularies may be padded differently. No text has the padding's ids, but a sample can.
                ids += [min(token, self._own.vocab_size - 1) for token in tokens[span.start : span.end]]
                if span.end == len(tokens):
                    draw = SampleRequest(
                        new_sequence.sampling, new_sequence.state.choice, tokens, len(new_sequence.state.prompt)
                    )
                    draws[new_sequence.sequence] = len(ids) - 1, draw
        hidden = self._stage.forward(spans, torch.tensor(ids))
        if not draws:
            return {}
        found = self._draw(hidden, list(draws.values()))
        self._meter.add(len(ids), time.perf_counter() - started)
        return dict(zip(draws, found, strict=True))

    def rewind(self, sequence: int, length: int) -> None:
        if (reading := self._readings.get(sequence)) is None:
            return
        reading.length = min(reading.length, length)
        if length == 0:
            self._pool.release(self._readings.pop(sequence).blocks)
        if not self._readings:
            self._meter = self._new_meter()

    def _new_meter(self) -> LatencyModel:
        """A model that once seemed too slow to use would never be timed again, so every spell of work starts afresh."""
        meter = LatencyModel()
        for rows, seconds in [*self._trials.items()] * _TRIALS:
            meter.add(rows, seconds)
        return meter

    def _advance(self, sequence: int, count: int, length: int) -> Span:
        """Takes the blocks for all `length` tokens, so that a half-read context can always be finished."""
        reading = self._readings.setdefault(sequence, _Reading())
        reading.blocks += [self._pool.take() for _ in range(num_blocks_for(length) - len(reading.blocks))]
        reading.length += count
        return Span(sequence, reading.length - count, reading.length, reading.blocks[: num_blocks_for(reading.length)])

    @torch.inference_mode()
    def _draw(self, hidden: Tensor, rows: list[tuple[int, SampleRequest]]) -> list[tuple[int, float]]:
        """With the very noise that the last stage will use, so two models that nearly agree draw the same token."""
        logits = self._stage.logits(hidden.index_select(0, indices([row for row, _ in rows], hidden.device)))
        logits = torch.nn.functional.pad(logits, (0, self._vocab_size - logits.shape[1]), value=-torch.inf)
        ids = sample(logits, [draw for _, draw in rows])
        # `sample` leaves what it compared: the winner's share of that says how close the race was.
        confidence = logits.softmax(dim=-1).gather(1, ids[:, None])[:, 0].nan_to_num()
        return [(int(token), share) for token, share in torch.stack([ids.float(), confidence], dim=1).tolist()]


def load_draft_model(
    checkpoint: Checkpoint, metadata: ModelMetadata, options: StageOptions, progress: Progress
) -> Callable[[], DraftModel]:
    """Loads a model to draft for the one that `metadata` describes. Returns what makes each epoch's `DraftModel`."""
    own = load_metadata(checkpoint)
    for token, (ours, theirs) in enumerate(zip_longest(own.token_bytes, metadata.token_bytes, fillvalue=b"")):
        if ours != theirs:
            raise ModelError(
                f"{checkpoint.name} cannot be the draft model, because its tokenizer differs from the served model's: "
                f"id {token} is {ours!r} in it, not {theirs!r}. Choose a smaller model of the same family, "
                "or leave --draft-model out."
            )
    sized = replace(options, cache_tokens=_CACHE_TOKENS, sequences=_SEQUENCES, chunk=_CHUNK[options.device.type])
    stage = load_stage(checkpoint, (0, own.num_layers), sized, progress)
    sizes = 1, min(sized.chunk, own.context_limit)
    trials = {rows: min(_time_pass(stage, rows) for _ in range(_TRIALS)) for rows in sizes}
    return partial(DraftModel, stage, metadata, own, trials)


def _time_pass(stage: Stage, rows: int) -> float:
    started = time.perf_counter()
    hidden = stage.forward([Span(0, 0, rows, list(range(num_blocks_for(rows))))], torch.zeros(rows, dtype=torch.long))
    stage.logits(hidden[-1:]).cpu()
    return time.perf_counter() - started
