"""Serialises a frame: the header's length, the MessagePack header and, on an inline edge, the tensor's bytes."""

from typing import Annotated

import msgspec
import torch
from torch import Tensor

from . import activation_quant
from .activation_quant import Bits
from .frames import Frame
from .messages import Channel

MAX_HEADER_BYTES = 1 << 26
MAX_TENSOR_BYTES = 1 << 30
_LENGTH_BYTES = 4
_DTYPES = {
    str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype) and dtype.is_floating_point
}

_Dimension = Annotated[int, msgspec.Meta(ge=0, le=MAX_TENSOR_BYTES)]


class PacketError(ValueError):
    """A frame cannot be encoded, or some bytes are not a valid packet."""


class TensorMeta(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A tensor's dtype and shape. Neither NCCL nor gloo checks that both ends agree on them."""

    dtype: str
    num_rows: _Dimension
    width: _Dimension
    bits: Bits | None = None  # if it is sent quantised

    @property
    def nbytes(self) -> int:
        return self.num_rows * self.width * _DTYPES[self.dtype].itemsize

    @property
    def pieces(self) -> list[tuple[torch.dtype, int]]:
        """The dtype and width of each tensor that is sent for it inline."""
        return activation_quant.pieces(self.width, self.bits) if self.bits else [(_DTYPES[self.dtype], self.width)]

    def allocate(self, device: torch.device) -> Tensor:
        return torch.empty(self.num_rows, self.width, dtype=_DTYPES[self.dtype], device=device)


class Header(msgspec.Struct, frozen=True, array_like=True):
    epoch: int
    number: int  # counts an edge's packets from 0
    frame: Frame
    meta: TensorMeta | None


class Packet(msgspec.Struct, frozen=True):
    frame: Frame
    meta: TensorMeta | None
    tensor: Tensor | None  # on the CPU; None when it comes through a group


_decoder = msgspec.msgpack.Decoder(Header)


def as_bytes(tensor: Tensor) -> Tensor:
    """A contiguous tensor's memory. Channels move only bytes, so they need not know every dtype."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def describe(tensor: Tensor, channel: Channel | None, bits: Bits | None) -> TensorMeta:
    """Raises if the tensor cannot be sent."""
    if tensor.dim() != 2:
        raise PacketError(f"a tensor must be [rows, width], not {list(tensor.shape)}")
    num_rows, width = tensor.shape
    quantize = channel == "inline" and tensor.numel() and activation_quant.applies(tensor.dtype, bits)
    meta = TensorMeta(str(tensor.dtype), num_rows, width, bits if quantize else None)
    _check(meta, channel)
    return meta


def encode(
    epoch: int, number: int, frame: Frame, tensor: Tensor | None, channel: Channel | None, bits: Bits | None = None
) -> bytes:
    meta = None if tensor is None else describe(tensor, channel, bits)
    header = msgspec.msgpack.encode(Header(epoch, number, frame, meta))
    if len(header) > MAX_HEADER_BYTES:
        raise PacketError(f"a frame of {len(header)} bytes is over the limit of {MAX_HEADER_BYTES}")
    parts: list[bytes | memoryview] = [len(header).to_bytes(_LENGTH_BYTES), header]
    if tensor is not None and meta is not None and channel == "inline":
        pieces = activation_quant.quantize(tensor.detach(), meta.bits) if meta.bits else [tensor.detach()]
        parts += [as_bytes(piece.contiguous().cpu()).numpy().data for piece in pieces]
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

    meta = header.meta
    if meta is not None:
        _check(meta, channel)
    inline = meta if channel == "inline" else None
    due = inline.num_rows * sum(dtype.itemsize * width for dtype, width in inline.pieces) if inline else 0
    if len(data) - end != due:
        raise PacketError(f"{len(data) - end} bytes follow a header that announces {due}")
    return Packet(header.frame, meta, _read_tensor(view[end:], inline) if inline else None)


def _read_tensor(data: memoryview, meta: TensorMeta) -> Tensor:
    pieces = [torch.empty(meta.num_rows, width, dtype=dtype) for dtype, width in meta.pieces]
    for piece in pieces:
        as_bytes(piece).numpy().data[:], data = data[: piece.nbytes], data[piece.nbytes :]
    if meta.bits is None:
        return pieces[0]
    try:
        return activation_quant.dequantize(pieces, meta.bits, _DTYPES[meta.dtype])
    except ValueError as error:
        raise PacketError(str(error)) from None


def _check(meta: TensorMeta, channel: Channel | None) -> None:
    if channel is None:
        raise PacketError("the link back to rank 0 carries no tensors")
    if meta.dtype not in _DTYPES:
        raise PacketError(f"{meta.dtype[:40]!r} is not a floating-point dtype")
    if meta.bits and not (
        channel == "inline" and meta.nbytes and activation_quant.applies(_DTYPES[meta.dtype], meta.bits)
    ):
        raise PacketError(f"this tensor cannot travel as {meta.bits}-bit values")
    if meta.nbytes > MAX_TENSOR_BYTES:
        raise PacketError(f"a tensor of {meta.nbytes} bytes is over the limit of {MAX_TENSOR_BYTES}")
