"""Paged causal attention in plain PyTorch. Keys and values are gathered from the cache, a tile of rows at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ....comm.frames import BLOCK_SIZE
from ...model.hf_attention import AttentionInputs
from ...model.kv_cache import Batch, KVCache

# These two bound the memory that one attention call takes.
_TILE_QUERIES = 256
_TILE_KEYS = 8192  # over all the sequences of a tile; one longer sequence gets a tile to itself
# A further tile costs about as much as attending to this many padded keys.
_TILE_PADDING = 512


@dataclass(frozen=True, slots=True)
class _Tile:
    """Rows that attend in one call: a run of one sequence's rows, or one row each of several sequences."""

    rows: Tensor  # [sequences * queries]
    slots: Tensor  # [sequences, keys]; padding repeats a written slot, as a mask does not stop a stale NaN
    visible: Tensor  # [sequences, 1, queries, keys]


@dataclass(frozen=True, slots=True)
class _Run:
    """Consecutive rows of one span."""

    row: int
    start: int
    end: int
    first_key: int
    block_table: list[int]

    @property
    def num_keys(self) -> int:
        return self.end - self.first_key


class AttentionMetadata:
    """A step's rows in tiles, built once for each size of window."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self._tiles: dict[tuple[int | None, bool], list[_Tile]] = {}

    def tiles(self, window: int | None, is_chunked: bool) -> list[_Tile]:
        if (window, is_chunked) not in self._tiles:
            runs = list(self._runs(window))
            groups = [[run] for run in runs if run.end - run.start > 1]
            groups += _by_length([run for run in runs if run.end - run.start == 1])
            self._tiles[window, is_chunked] = [self._tile(group, window, is_chunked) for group in groups]
        return self._tiles[window, is_chunked]

    def _runs(self, window: int | None) -> Iterator[_Run]:
        first_row = 0
        for span in self.batch.spans:
            for start in range(span.start, span.end, _TILE_QUERIES):
                end, first_key = min(start + _TILE_QUERIES, span.end), max(0, start - window + 1) if window else 0
                yield _Run(first_row + start - span.start, start, end, first_key, span.block_table)
            first_row += span.end - span.start

    def _tile(self, runs: list[_Run], window: int | None, is_chunked: bool) -> _Tile:
        columns = torch.tensor([[run.row, run.start, run.end, run.first_key] for run in runs])
        row, start, end, first_key = columns.split(1, dim=1)
        offsets = torch.arange(runs[0].end - runs[0].start)
        keys = first_key + torch.arange(max(run.num_keys for run in runs))
        positions = (start + offsets)[:, None, :, None]
        visible = (distance := positions - keys[:, None, None, :]) >= 0
        if window:
            visible &= distance <= (positions % window if is_chunked else window - 1)
        width = max(len(run.block_table) for run in runs)
        table = torch.tensor([run.block_table + [0] * (width - len(run.block_table)) for run in runs])
        written = torch.minimum(keys, end - 1)
        slots = table.gather(1, written // BLOCK_SIZE) * BLOCK_SIZE + written % BLOCK_SIZE
        return _Tile(*(each.to(self.batch.device) for each in ((row + offsets).flatten(), slots, visible)))


def _by_length(runs: list[_Run]) -> list[list[_Run]]:
    """Groups single rows so that a short sequence is not padded to the length of a long one."""
    groups: list[list[_Run]] = []
    padding = 0
    for run in sorted(runs, key=lambda run: -run.num_keys):
        longest = groups[-1][0].num_keys if groups else 0
        padding += longest - run.num_keys
        if groups and padding <= _TILE_PADDING and longest * (len(groups[-1]) + 1) <= _TILE_KEYS:
            groups[-1].append(run)
        else:
            groups.append([run])
            padding = 0
    return groups


def paged_attention(inputs: AttentionInputs, cache: KVCache, metadata: AttentionMetadata) -> Tensor:
    """Stores the rows' keys and values, and returns [rows, heads, value dim]."""
    # All are written before any is read, because a span may share blocks with an earlier span of its step.
    cache.keys.index_copy_(0, metadata.batch.slot_mapping, inputs.key.to(cache.keys.dtype))
    cache.values.index_copy_(0, metadata.batch.slot_mapping, inputs.value)
    queries = inputs.query.to(cache.keys.dtype)
    output = inputs.new_output()
    attend = _sdpa if inputs.softcap is None and inputs.sinks is None else _eager
    for tile in metadata.tiles(inputs.window, inputs.is_chunked):
        sequences, slots = len(tile.slots), tile.slots.flatten()
        query = _gather(queries, tile.rows, sequences)
        key, value = _gather(cache.keys, slots, sequences), _gather(cache.values, slots, sequences)
        key = torch.cat([value, key], dim=-1) if inputs.is_latent else key
        output.index_copy_(0, tile.rows, attend(query, key, value, tile.visible, inputs).transpose(1, 2).flatten(0, 1))
    return output


def _gather(source: Tensor, index: Tensor, sequences: int) -> Tensor:
    """From [tokens, heads, width] to [sequences, heads, tokens, width]."""
    return source.index_select(0, index).view(sequences, -1, *source.shape[1:]).transpose(1, 2)


def _sdpa(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, inputs: AttentionInputs) -> Tensor:
    sequences, heads, queries, width = query.shape
    if queries > 1:
        return scaled_dot_product_attention(
            query, key, value, visible, scale=inputs.scale, enable_gqa=heads != key.shape[1]
        )
    # The heads of a group are passed as queries of their KV head, so that its keys are read once.
    grouped = query.reshape(sequences, key.shape[1], -1, width)
    return scaled_dot_product_attention(grouped, key, value, visible, scale=inputs.scale).reshape(
        sequences, heads, 1, -1
    )


def _eager(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, inputs: AttentionInputs) -> Tensor:
    """For what PyTorch's fused attention cannot do."""
    sequences, heads, queries, width = query.shape
    grouped = (sequences, key.shape[1], -1)
    scores = (query.reshape(*grouped, width).float() @ key.float().mT).view(sequences, heads, queries, -1)
    scores *= inputs.scale
    if inputs.softcap is not None:
        scores = scores.div_(inputs.softcap).tanh_().mul_(inputs.softcap)
    scores.masked_fill_(~visible, -torch.inf)
    weights = scores.softmax(-1)
    if inputs.sinks is not None:
        # The share of the softmax that the sink leaves to the keys.
        weights *= torch.sigmoid(scores.logsumexp(-1, keepdim=True) - inputs.sinks.float().view(1, heads, 1, 1))
    return (weights.to(value.dtype).reshape(*grouped, key.shape[2]) @ value).view(sequences, heads, queries, -1)
