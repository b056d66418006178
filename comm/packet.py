"""A frame as bytes: the header's length, the header, and on an inline edge the tensor."""

from dataclasses import dataclass
from typing import Annotated

import msgspec
import torch

from .frames import Frame
from .messages import Channel

MAX_HEADER_BYTES = 1 << 26
MAX_TENSOR_BYTES = 1 << 30
_LENGTH_BYTES = 4
MAX_PACKET_BYTES = _LENGTH_BYTES + MAX_HEADER_BYTES + MAX_TENSOR_BYTES
_DTYPES = {
    str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype) and dtype.is_floating_point
}

_Extent = Annotated[int, msgspec.Meta(ge=0, le=MAX_TENSOR_BYTES)]


class PacketError(ValueError):
    """Something cannot be, or is not, a packet."""


class Layout(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A tensor without its values. Neither NCCL nor gloo checks that both ends agree on it."""

    dtype: str
    rows: _Extent
    width: _Extent

    @property
    def size(self) -> int:
        return self.rows * self.width * _DTYPES[self.dtype].itemsize

    def allocate(self, device: torch.device) -> torch.Tensor:
        return torch.empty(self.rows, self.width, dtype=_DTYPES[self.dtype], device=device)


class Header(msgspec.Struct, frozen=True, array_like=True):
    epoch: int
    number: int  # counts an edge's packets from 0
    frame: Frame
    layout: Layout | None


@dataclass(frozen=True)
class Packet:
    frame: Frame
    layout: Layout | None
    tensor: torch.Tensor | None  # on the CPU; None when it comes through a group


_decoder = msgspec.msgpack.Decoder(Header)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor's memory. Channels move only bytes, so they need not know every dtype."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def encode(epoch: int, number: int, frame: Frame, tensor: torch.Tensor | None, channel: Channel | None) -> bytes:
    layout = None
    if tensor is not None:
        if tensor.dim() != 2:
            raise PacketError(f"a tensor must be [rows, width], not {list(tensor.shape)}")
        layout = Layout(str(tensor.dtype), *tensor.shape)
        _check(layout, channel)
    header = msgspec.msgpack.encode(Header(epoch, number, frame, layout))
    if len(header) > MAX_HEADER_BYTES:
        raise PacketError(f"a frame of {len(header)} bytes is over the limit of {MAX_HEADER_BYTES}")
    parts: list[bytes | memoryview] = [len(header).to_bytes(_LENGTH_BYTES), header]
    if tensor is not None and channel == "inline":
        parts.append(as_bytes(tensor.detach().contiguous().cpu()).numpy().data)
    return b"".join(parts)


def decode(data: bytes, epoch: int, number: int, channel: Channel | None) -> Packet:
    """Reads what should be packet `number` of `epoch`."""
    length = int.from_bytes(data[:_LENGTH_BYTES])
    end = _LENGTH_BYTES + length
    if length > MAX_HEADER_BYTES or end > len(data):
        raise PacketError(f"a packet of {len(data)} bytes claims a header of {length}")
    view = memoryview(data)
    try:
        header = _decoder.decode(view[_LENGTH_BYTES:end])
    except (msgspec.DecodeError, UnicodeError, RecursionError, MemoryError) as error:
        raise PacketError(f"a frame could not be decoded ({error})") from None
    if header.epoch != epoch:
        raise PacketError(f"a frame of epoch {header.epoch} came in epoch {epoch}")
    if header.number != number:
        raise PacketError(f"frame {header.number} came when frame {number} was due")

    layout = header.layout
    if layout is not None:
        _check(layout, channel)
    due = layout.size if layout is not None and channel == "inline" else 0
    if len(data) - end != due:
        raise PacketError(f"{len(data) - end} bytes follow a header that announces {due}")
    if layout is None or channel != "inline":
        return Packet(header.frame, layout, None)
    tensor = layout.allocate(torch.device("cpu"))
    as_bytes(tensor).numpy().data[:] = view[end:]
    return Packet(header.frame, layout, tensor)


def _check(layout: Layout, channel: Channel | None) -> None:
    if channel is None:
        raise PacketError("the link back to rank 0 carries no tensors")
    if layout.dtype not in _DTYPES:
        raise PacketError(f"{layout.dtype[:40]!r} is not a floating-point dtype")
    if layout.size > MAX_TENSOR_BYTES:
        raise PacketError(f"a tensor of {layout.size} bytes is over the limit of {MAX_TENSOR_BYTES}")
