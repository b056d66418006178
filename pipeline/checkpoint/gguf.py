"""The GGUF format: parses a header, given any way to read a range of the file's bytes.

A header does not state its length, and its counts are not trusted: nothing is allocated for bytes that are not there.
"""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from gguf import GGMLQuantizationType

from ..errors import UnsupportedError
from ..quantization.ggml import BLOCK_TYPES
from .source import ByteRange, Header, StoredTensor

MAGIC = b"GGUF"
# Tensors that a config is made from. They are read with the header, and given as metadata under their names.
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")

_MAX_HEADER_BYTES = 64 << 20  # the largest vocabularies take 16 MB
_MAX_ENTRIES = 1 << 16  # of keys, and of tensors
_MAX_ITEMS = 1 << 22  # in all arrays together
_MAX_ROPE_BYTES = 1 << 16
_MAX_DIMENSIONS = 4
_FIRST_READ, _MAX_READ = 1 << 16, 4 << 20  # bytes. Reads grow, so a vocabulary takes few requests
_ALIGNMENT = 32

_FLOAT32, _STRING, _ARRAY = 6, 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", _FLOAT32: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# The first three are layouts for Arm that ggml has dropped, and that are still on the Hub.
_TYPE_NAMES = {31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8"} | {int(each): each.name for each in GGMLQuantizationType}


@dataclass(frozen=True, slots=True)
class Array:
    """Kept as it is stored, which for a vocabulary is a tenth of the size of Python's strings."""

    item_type: int
    count: int
    data: bytes

    def items(self) -> list[Any]:
        if self.item_type != _STRING:
            return list(struct.unpack(f"<{self.count}{_NUMBERS[self.item_type]}", self.data))
        strings, data, end = [], self.data, 0
        for _ in range(self.count):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(data, end)[0]
            strings.append(data[start:end].decode(errors="replace"))
        return strings


Value: TypeAlias = bool | int | float | str | Array


class Metadata:
    """A file's keys under one prefix, with their types checked. A value that does not suit raises `ValueError`."""

    def __init__(self, values: dict[str, Value], prefix: str = "") -> None:
        self.prefix = prefix
        self._values = {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
        self._unread = set(self._values)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def unread(self) -> dict[str, Value]:
        return {key: self._values[key] for key in sorted(self._unread)}

    def ignore(self, *keys: str) -> None:
        self._unread.difference_update(keys)

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._scalar(key, default, (str,), "a text"))

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._scalar(key, default, (bool,), "true or false"))

    def count(self, key: str, default: int | None = None) -> int:
        if (value := int(self._scalar(key, default, (int,), "a whole number"))) < 0:
            raise ValueError(f"its {self.prefix}{key} is negative")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        if not 0 <= (value := float(self._scalar(key, default, (int, float), "a number"))) < math.inf:
            raise ValueError(f"its {self.prefix}{key} is {value}")
        return value

    def is_list(self, key: str) -> bool:
        return isinstance(self._values.get(key), Array)

    def items(self, key: str, *kinds: type) -> list[Any]:
        value = self._take(key, None)
        items = value.items() if isinstance(value, Array) else [None]
        if items and type(items[0]) not in kinds:
            raise ValueError(f"its {self.prefix}{key} is not a list of {kinds[0].__name__}")
        return items

    def _scalar(self, key: str, default: Any, kinds: tuple[type, ...], expected: str) -> Any:
        value = self._take(key, default)
        if isinstance(value, Array):  # one for each layer
            if len(different := set(value.items())) != 1:
                raise UnsupportedError(f"its {self.prefix}{key} is not the same for every layer")
            (value,) = different
        if type(value) not in kinds:
            raise ValueError(f"its {self.prefix}{key} is not {expected}")
        return value

    def _take(self, key: str, default: Any) -> Any:
        self._unread.discard(key)
        if (value := self._values.get(key, default)) is None:
            raise ValueError(f"it lacks the key {self.prefix}{key}")
        return value


def read_header(read: Callable[[ByteRange], bytes], file_size: int) -> Header:
    """Raises `ValueError` for a damaged file, and `UnsupportedError` for a sound one that cannot be served."""
    cursor = _Cursor(read, file_size)
    _check_start(cursor)
    num_tensors, num_keys = cursor.number("Q"), cursor.number("Q")
    if max(num_tensors, num_keys) > _MAX_ENTRIES:
        raise ValueError(f"its header claims {num_tensors:,} tensors and {num_keys:,} keys")
    metadata: dict[str, Value] = {}
    for _ in range(num_keys):
        if (key := cursor.name()) in metadata:
            raise ValueError(f"it has the key {key} twice")
        metadata[key] = cursor.value()
    entries = [_read_entry(cursor) for _ in range(num_tensors)]
    _check_types(entries)
    alignment = metadata.get("general.alignment", _ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
        raise ValueError("its general.alignment is not a power of two")
    tensors = _place(entries, cursor.position + -cursor.position % alignment, alignment, file_size)
    for name in ROPE_TENSORS:
        if stored := tensors.get(name):
            if stored.dtype != torch.float32 or stored.nbytes > _MAX_ROPE_BYTES:
                raise ValueError(f"its {name} is not a short list of float32")
            metadata[name] = Array(_FLOAT32, math.prod(stored.shape), _read_exactly(read, stored.byte_range))
    return Header(tensors, metadata)


def weight_shape(stored: StoredTensor) -> tuple[int, ...]:
    """In weights, where a tensor of blocks is stored as rows of bytes."""
    if stored.block_type is None:
        return stored.shape
    kind = BLOCK_TYPES[stored.block_type]
    return *stored.shape[:-1], stored.shape[-1] // kind.num_bytes * kind.num_weights


def type_name(stored: StoredTensor) -> str:
    return stored.block_type or next(name for name, dtype in _FLOATS.items() if dtype == stored.dtype)


class _Cursor:
    """Reads ahead in ranges that depend only on the file, so that a second parse finds them in the cache."""

    def __init__(self, read: Callable[[ByteRange], bytes], file_size: int) -> None:
        self.position = 0
        self.file_size = file_size
        self._read = read
        self._data = bytearray()
        self._num_items = 0

    def take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        self._reach(self.position)
        return bytes(self._data[start : self.position])

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def name(self) -> str:
        """Of a key or a tensor. It may be shown in a message."""
        size = self.number("Q")
        if size > 1024 or not (name := self.take(size).decode(errors="replace")).isprintable():
            raise ValueError(f"its header is damaged near byte {self.position:,}, where a name should be")
        return name

    def value(self) -> Value:
        kind = self.number("I")
        if kind == _STRING:
            return self.take(self.number("Q")).decode(errors="replace")
        if kind != _ARRAY:
            number: Value = self.number(self._code(kind))
            return number
        kind, count = self.number("I"), self.number("Q")
        self._num_items += count
        if self._num_items > _MAX_ITEMS:
            raise ValueError(f"its header claims lists of {self._num_items:,} items")
        size = self._size_of_strings(count) if kind == _STRING else count * struct.calcsize(f"<{self._code(kind)}")
        return Array(kind, count, self.take(size))

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise ValueError(f"its header is damaged near byte {self.position:,}, where a value has the type {kind}")
        return _NUMBERS[kind]

    def _size_of_strings(self, count: int) -> int:
        end, data, unpack = self.position, self._data, _LENGTH.unpack_from
        for _ in range(count):
            if end + _LENGTH.size > len(data):
                self._reach(end + _LENGTH.size)
            end += _LENGTH.size + unpack(data, end)[0]
        return end - self.position

    def _reach(self, end: int) -> None:
        if end > self.file_size:
            raise ValueError(f"it is cut short or damaged: its header runs past the file's {self.file_size:,} bytes")
        if end > _MAX_HEADER_BYTES:
            raise ValueError(f"it is damaged: its header claims more than {_MAX_HEADER_BYTES >> 20} MiB")
        while (start := len(self._data)) < end:
            size = min(max(_FIRST_READ, 3 * start), _MAX_READ)
            self._data += _read_exactly(self._read, ByteRange(start, min(start + size, self.file_size)))


def _read_exactly(read: Callable[[ByteRange], bytes], wanted: ByteRange) -> bytes:
    if len(data := read(wanted)) != wanted.size:
        raise ValueError("it was cut short while it was read")
    return data


def _check_start(cursor: _Cursor) -> None:
    magic = cursor.take(min(len(MAGIC), cursor.file_size))
    if magic in (b"lmgg", b"fmgg", b"tjgg"):
        raise UnsupportedError("it is in the GGML format, which came before GGUF. Choose a newer file")
    if magic != MAGIC:
        pointer = ", but like a Git LFS pointer, which `git lfs pull` replaces" if magic == b"vers" else ""
        raise ValueError(f"it does not start like a GGUF file{pointer}")
    version = cursor.number("I")
    if version and not version & 0xFFFF:
        raise UnsupportedError("it is big-endian. Choose the little-endian file")
    if version not in (2, 3):
        raise UnsupportedError(f"it is GGUF version {version}, and only 2 and 3 are read. Choose another file")


@dataclass(frozen=True, slots=True)
class _Entry:
    name: str
    shape: tuple[int, ...]  # inputs last, as torch has them
    type: str
    offset: int  # from the start of the data


def _read_entry(cursor: _Cursor) -> _Entry:
    name, num_dimensions = cursor.name(), cursor.number("I")
    if not 0 < num_dimensions <= _MAX_DIMENSIONS:
        raise ValueError(f"its tensor {name} has {num_dimensions:,} dimensions")
    shape = [cursor.number("Q") for _ in range(num_dimensions)]
    kind = cursor.number("I")
    return _Entry(name, tuple(reversed(shape)), _TYPE_NAMES.get(kind, f"ggml type {kind}"), cursor.number("Q"))


def _check_types(entries: list[_Entry]) -> None:
    if refused := [entry for entry in entries if entry.type not in _FLOATS and entry.type not in BLOCK_TYPES]:
        types = sorted({entry.type for entry in refused})[:8]
        raise UnsupportedError(
            f"it has tensors stored as {', '.join(types)}, such as {refused[0].name}. Choose a file, such as Q4_K_M, "
            f"that has only these types: {', '.join([*_FLOATS, *BLOCK_TYPES])}"
        )


def _place(entries: list[_Entry], data: int, alignment: int, file_size: int) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    reached = 0
    for entry in sorted(entries, key=lambda entry: entry.offset):
        *leading, inputs = entry.shape
        dtype, kind = _FLOATS.get(entry.type, torch.uint8), BLOCK_TYPES.get(entry.type)
        if 0 in entry.shape or (kind and inputs % kind.num_weights):
            raise ValueError(f"its tensor {entry.name} cannot be {entry.type} of shape {list(entry.shape)}")
        shape = *leading, inputs // kind.num_weights * kind.num_bytes if kind else inputs
        if entry.name in tensors:
            raise ValueError(f"it has the tensor {entry.name} twice")
        # Writers leave only the padding between tensors, so any other gap is a wrong shape, type or offset.
        if (start := data + entry.offset) != (reached + -reached % alignment or data):
            raise ValueError(f"its tensor {entry.name} does not start where the one before it ends")
        reached = start + math.prod(shape) * dtype.itemsize
        tensors[entry.name] = StoredTensor(dtype, shape, ByteRange(start, reached), entry.type if kind else None)
    if reached > file_size:
        raise ValueError(f"it is cut short: it has {file_size:,} bytes where its header implies {reached:,}")
    return tensors
