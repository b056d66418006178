"""The safetensors format: parses a header, given any way to read a range of the file's bytes."""

import math
from collections.abc import Callable

import msgspec
import torch

from .source import ByteRange, StoredTensor

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "C64": torch.complex64,
    "BOOL": torch.bool,
}


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def read_header(read: Callable[[ByteRange], bytes], file_size: int) -> dict[str, StoredTensor]:
    """Raises `ValueError` unless the tensors fill the rest of the file exactly."""
    length = int.from_bytes(read(ByteRange(0, _LENGTH_BYTES)), "little") if file_size > _LENGTH_BYTES else 0
    if not 0 < length <= min(_MAX_HEADER_BYTES, file_size - _LENGTH_BYTES):
        raise ValueError("it does not start with a safetensors header")
    data = _LENGTH_BYTES + length
    entries = msgspec.json.decode(read(ByteRange(_LENGTH_BYTES, data)), type=dict[str, msgspec.Raw])
    entries.pop("__metadata__", None)
    tensors = {name: _tensor(name, msgspec.json.decode(entry, type=_Entry), data) for name, entry in entries.items()}
    reached = data
    for start, end in sorted(tensor.byte_range for tensor in tensors.values()):
        if start != reached:
            raise ValueError("its tensors overlap or leave gaps")
        reached = end
    if reached != file_size:
        raise ValueError(f"it has {file_size:,} bytes where its header implies {reached:,}")
    return tensors


def _tensor(name: str, entry: _Entry, data: int) -> StoredTensor:
    start, end = entry.data_offsets
    if entry.dtype not in _DTYPES:  # such as 4-bit floats. Harmless if unused; the loader refuses a U8 weight
        entry = _Entry("U8", (end - start,), entry.data_offsets)
    tensor = StoredTensor(_DTYPES[entry.dtype], entry.shape, ByteRange(data + start, data + end))
    if min(tensor.shape, default=0) < 0 or tensor.nbytes != math.prod(tensor.shape) * tensor.dtype.itemsize:
        raise ValueError(f"the shape of {name} does not match its {tensor.nbytes:,} bytes")
    return tensor
