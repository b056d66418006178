"""The work that the host plans, for a GPU as large as an H100."""

import random

import pytest
import torch

from towline.comm.frames import BLOCK_SIZE, Span
from towline.pipeline.backends.cuda import attention_metadata
from towline.pipeline.backends.cuda.attention_metadata import MetadataWriter, StepShape, has_prefills
from towline.pipeline.model.kv_cache import KVCache

PROGRAMS, KV_HEADS = 264, 8


@pytest.fixture
def writer(request, monkeypatch):
    monkeypatch.setattr(attention_metadata, "programs_to_fill", lambda device: PROGRAMS)
    keys = torch.empty(0, KV_HEADS, 16)
    return MetadataWriter(KVCache(keys, keys, is_windowed=getattr(request, "param", False)), 1 << 17)


def spans_of(ranges, **fields):
    return [Span(n, start, end, [0] * -(-end // BLOCK_SIZE), **fields) for n, (start, end) in enumerate(ranges)]


def decodes(lengths, **fields):
    return spans_of([(length - 1, length) for length in lengths], **fields)


def keys_of_each_tile(work):
    _, position, height, _, _, num_splits = work.tiles.T
    return ((position + height) / num_splits).tolist()


@pytest.mark.parametrize("num_short", [0, 17, 255])
def test_one_long_decode_among_short_ones_is_shared_out_evenly(writer, num_short):
    lengths = [200] * num_short
    lengths.insert(num_short // 2, 100_000)
    work = writer.build(decodes(lengths)).decodes
    keys = keys_of_each_tile(work)
    assert max(keys) <= 0.51 * sum(lengths) * KV_HEADS / PROGRAMS  # each program of a full GPU has time for two
    assert keys == sorted(keys, reverse=True)
    assert work.merges[:, 0].tolist() == [num_short // 2]


@pytest.mark.parametrize("num_rows", [9, 64, 200, 2048])
def test_a_chunk_of_any_length_over_a_long_context_fills_the_gpu(writer, num_rows):
    work = writer.build(spans_of([(100_000, 100_000 + num_rows)])).prefills
    assert PROGRAMS <= len(work.tiles) * KV_HEADS <= 2 * PROGRAMS


@pytest.mark.parametrize("lengths", [[256], [4000] * 128])
def test_decodes_that_are_short_or_fill_the_gpu_are_not_split(writer, lengths):
    work = writer.build(decodes(lengths)).decodes
    assert keys_of_each_tile(work) == lengths
    assert len(work.merges) == work.num_split_tiles == 0


@pytest.mark.parametrize("writer", [True], indirect=True)
def test_only_the_keys_in_a_window_count(writer):
    assert writer.build(decodes([100_000], window_table=[0] * 32)).decodes.merges.tolist() == [[0, 1, 0, 2]]


def steps_of(num_rows, rng):
    """Those that need most of each list, and random ones."""
    yield from ([(end - 9, end)] * (num_rows // 9) for end in (9, 5000))
    yield from ([(9999, 10_000)] * count for count in range(min(num_rows, 70) + 1))
    yield from ([(9991, 10_000)] * count for count in range(min(num_rows // 9, 35)))
    yield [(99_999, 100_000), *[(0, 1)] * (num_rows - 1)]
    for _ in range(20):
        ranges, left = [], rng.randint(1, num_rows)
        while left:
            length, start = min(left, rng.choice([1, 1, 3, 8, 9, 64, 65])), rng.randrange(rng.choice([300, 20_000]))
            ranges.append((start, start + length))
            left -= length
        yield ranges


@pytest.mark.parametrize("num_rows", [1, 9, 160])
def test_any_step_within_a_shape_has_every_row_in_its_work_once_and_no_padding(writer, num_rows):
    views = {each: writer.views(StepShape(num_rows, each)) for each in (False, True)}
    for ranges in steps_of(num_rows, random.Random(0)):
        spans = spans_of(ranges)
        metadata = views[has_prefills(spans)]
        writer.write(spans, StepShape(num_rows, has_prefills(spans)))
        positions = [position for start, end in ranges for position in range(start, end)]
        assert metadata.positions.tolist() == positions + [0] * (num_rows - len(positions))
        lengths, padding = [end - start for start, end in ranges], [0] * (num_rows - len(spans))
        assert metadata.span_starts.diff().tolist() == lengths + padding
        assert metadata.span_ends.tolist() == [end for _, end in ranges] + padding
        assert max(lengths, default=0) <= metadata.max_span_rows

        tables, lists = metadata.row_tables.tolist(), (metadata.prefills, metadata.decodes)
        rows = [
            (row + offset, position + offset, table)
            for work in lists
            for row, position, height, table, split, _ in work.tiles.tolist()
            for offset in range(height if split == 0 else 0)
        ]
        assert sorted(rows) == [(row, position, tables[row]) for row, position in enumerate(positions)]
        for work in lists:
            merged = [
                (first + split, row, height, split, num_splits)
                for row, height, first, num_splits in work.merges.tolist()
                for split in range(num_splits)
            ]
            tiles = enumerate(work.tiles.tolist())
            assert merged == [(index, tile[0], tile[2], *tile[4:]) for index, tile in tiles if tile[5] > 1]
            assert all(index < work.num_split_tiles for index, *_ in merged)


@pytest.mark.parametrize("ranges", [[(0, 9)], [(0, 8), (0, 8), (0, 1)]], ids=["a prefill", "too many rows"])
def test_a_step_beyond_its_shape_is_refused(writer, ranges):
    with pytest.raises(ValueError, match="does not fit"):
        writer.write(spans_of(ranges), StepShape(16, has_prefills=False))
