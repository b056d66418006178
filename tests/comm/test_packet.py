import random

import msgspec
import pytest
import torch

from tests.comm.ranks import activations, same, step
from towline.comm.frames import NewSequence, RingLimits, Sample, Span, Step, StepOutput
from towline.comm.messages import SamplingParams, SequenceState
from towline.comm.packet import Header, PacketError, TensorMeta, decode, encode

NEW_SEQUENCE = NewSequence(
    4, "job-é", SamplingParams(seed=9, top_p=0.5), SequenceState(index=0, choice=0, prompt=[1, 2], max_tokens=3)
)
FRAMES = [
    Step(1, [Span(4, 0, 2, [7])], [NEW_SEQUENCE]),
    StepOutput(1, [Sample(4, 50), Sample(5, None)]),
    RingLimits(12, 4, 64),
]


def forged(meta, payload=b""):
    header = msgspec.msgpack.encode(Header(1, 0, step(0), meta))
    return len(header).to_bytes(4) + header + payload


@pytest.mark.parametrize("frame", FRAMES)
def test_every_kind_of_frame_survives(frame):
    assert decode(encode(1, 0, frame, None, None), 1, 0, None).frame == frame


@pytest.mark.parametrize(
    "tensor",
    [
        activations(0, 3, dtype=torch.float64),
        activations(0, 3, dtype=torch.float8_e4m3fn),
        activations(0, 5).T,
        activations(0, 5)[2:4],
        activations(0, 5)[:1, :1],
        activations(0, 0),
        activations(0, 2).requires_grad_(),
    ],
    ids=["float64", "float8", "transposed", "offset", "one value", "empty", "with a gradient"],
)
def test_an_inline_tensor_survives(tensor):
    assert same(decode(encode(1, 0, step(0), tensor, "inline"), 1, 0, "inline").tensor, tensor)


@pytest.mark.parametrize(
    ("data", "channel", "complaint"),
    [
        (forged(TensorMeta("torch.int64", 1, 1), bytes(8)), "inline", "not a floating-point dtype"),
        (forged(TensorMeta("torch.float32", -1, -1), bytes(4)), "inline", "could not be decoded"),
        (forged(TensorMeta("torch.float32", 1 << 20, 1 << 20)), "gloo", "over the limit"),
        (forged(TensorMeta("torch.float32", 2, 2), bytes(15)), "inline", "15 bytes follow"),
        (forged(TensorMeta("torch.float32", 2, 2), bytes(16)), "gloo", "16 bytes follow"),
        (forged(TensorMeta("torch.float32", 2, 2)), None, "carries no tensors"),
        (forged(TensorMeta("torch.float32", 1, 1, 4), bytes(1)), "inline", "could not be decoded"),
        (forged(TensorMeta("torch.float32", 1, 1, 16)), "gloo", "cannot travel as 16-bit"),
        (forged(TensorMeta("torch.float32", 1, 0, 8)), "inline", "cannot travel as 8-bit"),
        (forged(TensorMeta("torch.float32", 1, 1, 8), bytes(7) + b"\1\1\1\1"), "inline", "outside its row"),
        (b"", "inline", "claims a header"),
    ],
    ids=[
        "integers",
        "negative",
        "huge",
        "short",
        "wrong channel",
        "back edge",
        "4 bits",
        "quantised in a group",
        "quantised and empty",
        "stray outlier",
        "nothing",
    ],
)
def test_a_packet_that_misdescribes_its_tensor_is_refused(data, channel, complaint):
    with pytest.raises(PacketError, match=complaint):
        decode(data, 1, 0, channel)


def test_damaged_packets_are_refused_or_read_whole():
    rng = random.Random(0)
    payloads = [(None, None), *((activations(0, 2, 3), bits) for bits in (None, 16, 8))]
    valid = [encode(1, 0, frame, tensor, "inline", bits) for frame in FRAMES for tensor, bits in payloads]
    refused = 0
    for _ in range(20_000):
        data = bytearray(rng.choice(valid))
        for _ in range(rng.randint(1, 3)):
            start, cut = rng.randint(0, len(data)), rng.randint(0, 3)
            data[start : start + cut] = rng.randbytes(rng.choice([cut, cut, cut, 0, 5]))
        try:
            packet = decode(bytes(data), 1, 0, "inline")
        except PacketError:
            refused += 1
            continue
        assert isinstance(packet.frame, Step | StepOutput | RingLimits)
        if packet.meta is not None:
            assert packet.tensor.shape == (packet.meta.num_rows, packet.meta.width)
            assert str(packet.tensor.dtype) == packet.meta.dtype
    assert 10_000 < refused < 20_000
