import random

import pytest
from msgspec import msgpack

from tests.comm.ranks import Rank, form
from towline.comm import packet, table_deltas
from towline.comm.frames import BLOCK_SIZE, Span, Step
from towline.comm.table_deltas import TableDeltas


def change(table, draw):
    """As decoding, a rejected draft, a hit in the prefix cache, a sliding window or a preemption does."""
    cut, new = draw.randint(0, len(table)), draw.choices(range(9), k=draw.randint(0, 3))
    return draw.choice([table, table + new, table[:cut], table[:cut] + new + table[cut + 1 :], table[cut:] + new, new])


@pytest.mark.parametrize("seed", range(10))
def test_any_tables_arrive_whole_while_both_ends_forget(monkeypatch, seed):
    monkeypatch.setattr(table_deltas, "_GENERATION_STEPS", 7)
    monkeypatch.setattr(table_deltas, "_GENERATION_BLOCKS", 30)
    draw, sender, receiver = random.Random(seed), TableDeltas(), TableDeltas()
    tables, sent, received = [([], [])] * 12, [], []
    for _ in range(300):
        for sequence in (chosen := draw.choices(range(len(tables)), k=draw.randint(0, 4))):
            blocks, window = tables[sequence] = [change(each, draw) for each in tables[sequence]]
            sent.append(Span(sequence, 0, 1, list(blocks), [5], list(window), 3))
        message = msgpack.encode(sender.encode(sent[len(sent) - len(chosen) :]))
        received += receiver.decode(msgpack.decode(message, type=list[Span]))
    assert received == sent


def test_the_tables_of_sequences_that_have_ended_are_forgotten(monkeypatch):
    monkeypatch.setattr(table_deltas, "_GENERATION_BLOCKS", 100)
    sender, spans = TableDeltas(), [Span(sequence, 0, 1, list(range(50))) for sequence in range(6)]
    for span in spans:
        sender.encode([span])
    assert [len(span.block_table) for span in sender.encode(spans)] == [50, 50, 50, 50, 0, 0]


def test_blocks_that_were_never_sent_are_refused():
    sender, span = TableDeltas(), Span(7, 0, 1, [4])
    sender.encode([span])
    with pytest.raises(ValueError, match="sequence 7 reuses blocks that were never sent"):
        TableDeltas().decode(sender.encode([span]))


def test_a_decode_takes_a_few_bytes_on_the_ring_however_long_its_context(auto_close, monkeypatch):
    ranks, sizes, decode = [auto_close(Rank()), auto_close(Rank())], [], packet.decode
    form(ranks, ["inline"])
    monkeypatch.setattr(packet, "decode", lambda data, *others: sizes.append(len(data)) or decode(data, *others))
    for number, end in enumerate(range(100_000, 100_040)):
        blocks = list(range(-(-end // BLOCK_SIZE)))
        step = Step(number, [Span(0, end - 1, end, blocks, [], blocks[-256:])])
        ranks[0].send(step)
        assert ranks[1].take().frame == step
    assert sizes[0] > 15_000 and max(sizes[1:]) < 160
