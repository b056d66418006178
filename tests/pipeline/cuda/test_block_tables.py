"""The tables on the device against the spans' own, and what it takes to keep them equal."""

import random
from itertools import count

import pytest
import torch

from towline.comm.frames import BLOCK_SIZE, Span
from towline.pipeline.backends.cuda import attention_metadata
from towline.pipeline.backends.cuda.attention_metadata import MetadataWriter, StepShape
from towline.pipeline.model.kv_cache import KVCache

WIDTH = 24


def writer_on(device, is_windowed=False, context_limit=WIDTH * BLOCK_SIZE, **options):
    keys = torch.empty(0, 8, 16, device=device)
    return MetadataWriter(KVCache(keys, keys, is_windowed), context_limit, **options)


def decode(sequence, table, window=()):
    end = len(table) * BLOCK_SIZE
    return Span(sequence, end - 1, end, table, window_table=list(window))


def assert_tables_match(metadata, spans, is_windowed=False):
    tables = metadata.block_tables[metadata.span_tables[: len(spans)]].tolist()
    for span, table in zip(spans, tables, strict=True):
        expected, end = (is_windowed and span.window_table) or span.block_table, len(span.block_table)
        assert table[end - len(expected) : end] == expected


@pytest.fixture
def sent(monkeypatch):
    """The words in each copy to the device."""
    sizes, to_device = [], attention_metadata.to_device

    def counted(tensor, device):
        sizes.append(tensor.nbytes // 4)
        return to_device(tensor, device)

    monkeypatch.setattr(attention_metadata, "to_device", counted)
    return sizes


def changed(table, rng):
    """Few block numbers, so that a stale entry often looks right."""
    new, cut = [rng.randrange(6) for _ in range(rng.randint(1, 5))], rng.randrange(len(table))
    return rng.choice(
        [
            table,
            list(table),
            table + new[:1],  # a decode
            table + new,  # a chunk
            table[:-1] or new,  # rejected drafts
            table[:-1] + new[:1],
            table[:cut] + new + table[cut + len(new) :],  # blocks from the prefix cache
            new,  # a preemption
        ]
    )


@pytest.mark.parametrize("is_windowed", [False, True])
@pytest.mark.parametrize("num_sequences", [3, 9])
def test_the_tables_follow_any_changes_in_more_or_fewer_sequences_than_rows(device, is_windowed, num_sequences):
    rng, shape = random.Random(num_sequences), StepShape(6, has_prefills=False)
    writer = writer_on(device, is_windowed, max_spans=5)
    tables = {sequence: [sequence] for sequence in range(num_sequences)}
    num_oversized = 0
    for _ in range(250):
        spans = []
        for sequence in rng.choices(range(num_sequences), k=rng.randint(1, 6)):  # a probe may name one twice
            table = tables[sequence] = changed(tables[sequence], rng)
            window = rng.choice([[], table, [block + 10 for block in table[-rng.randint(3, 6) :]]])
            spans.append(decode(sequence, table, window))
        num_oversized += not writer.fits(spans)
        if writer.fits(spans) and rng.random() < 0.5:
            metadata = writer.views(shape)
            writer.write(spans, shape)
        else:
            metadata = writer.build(spans)
        assert_tables_match(metadata, spans, is_windowed)
    assert 0 < num_oversized < 125


@pytest.mark.parametrize("is_windowed", [False, True])
@pytest.mark.parametrize("num_blocks", [8, 800])
def test_a_steady_decode_sends_one_copy_with_only_the_new_blocks(device, sent, is_windowed, num_blocks):
    writer, shape, blocks = writer_on(device, is_windowed, 1 << 14), StepShape(256, has_prefills=False), count()
    tables = [[next(blocks) for _ in range(num_blocks)] for _ in range(256)]
    for step in range(4):
        if step > 1:  # a sixteenth of the sequences start a block, and their windows drop one
            tables[step::16] = [[*table, next(blocks)] for table in tables[step::16]]
        spans = [decode(sequence, table, table[-5:]) for sequence, table in enumerate(tables)]
        writer.write(spans, shape)
    assert_tables_match(writer.views(shape), spans, is_windowed)
    _, unchanged, *growing = sent
    assert unchanged < 16 * 256
    assert growing == [unchanged + 2 * 16] * 2


def test_a_swap_in_the_middle_of_a_table_sends_only_those_blocks(device, sent):
    writer, table = writer_on(device), list(range(20))
    for each in (table, table, [*table[:4], 90, 91, *table[6:]]):
        metadata = writer.build(spans := [decode(0, each)])
    assert_tables_match(metadata, spans)
    assert sent[2] == sent[1] + 2 * 2


def test_a_new_sequence_takes_the_row_that_was_used_least_recently(device):
    writer = writer_on(device, max_spans=3)
    rows = [int(writer.build([decode(sequence, [sequence])]).span_tables) for sequence in (10, 11, 12, 10, 13, 10, 12)]
    assert rows == [0, 1, 2, 0, 1, 0, 2]


def test_the_tables_of_any_context_are_bounded_and_a_longer_sequence_still_runs_eagerly(device):
    writer, shape = writer_on(device, context_limit=10**7), StepShape(1, has_prefills=False)
    assert writer.views(shape).block_tables.nbytes <= 128 << 20
    spans = [decode(0, list(range(writer.max_length // BLOCK_SIZE + 1)))]
    assert writer.max_length == 1 << 20 and not writer.fits(spans)
    with pytest.raises(ValueError, match="too long"):
        writer.write(spans, shape)
    assert_tables_match(writer.build(spans), spans)


def test_a_refused_step_leaves_the_next_one_right(device):
    writer, spans = writer_on(device), [decode(0, [3, 4])]
    with pytest.raises(ValueError, match="past its 1 blocks"):
        writer.build([*spans, Span(1, 16, 17, [5])])
    assert_tables_match(writer.build(spans), spans)


@pytest.mark.parametrize("stand_in", ["cuda:0"], indirect=True)
def test_steps_queued_ahead_of_the_gpu_never_wait_and_each_sees_its_own_tables(stand_in):
    writer, shape = writer_on(stand_in.device), StepShape(2, has_prefills=False)
    metadata, tables, seen = writer.views(shape), [[1, 2], [1, 3], [4, 5]], []
    for table in tables:
        writer.write([decode(0, table)], shape)
        seen.append(metadata.block_tables[0, :2].clone())
    assert stand_in.waits == []
    assert [each.tolist() for each in seen] == tables
