"""Decodes a request's JSON, within limits on its depth and size."""

import math
from array import array
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from itertools import accumulate
from typing import Any

import msgspec

from ..errors import ApiError, bad_request

MAX_DEPTH = 128  # what reads a request goes down it by recursion, and some of that is native code
MAX_VALUES = 1_200_000  # enough for the most token ids that a request may hold
MAX_OBJECTS = 100_000  # strings, keys, arrays and objects, which cost far more than numbers
MAX_CHARACTERS = 8_000_000  # one emoji makes Python store its whole string at four bytes a character
MAX_DIGITS = 400  # reading an integer takes quadratic time

_SLICE_BYTES = 1 << 16  # the GIL is free between slices
_DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes, one down and one up
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))
_DIGITS = bytes.maketrans(b"123456789", b"0" * 9)
_NOT_CHARACTERS = bytes([*range(0x80, 0xC0), *b"\\"])  # UTF-8's continuation bytes, and the start of an escape

_LONG = ("prompt", "messages", "tokens", "stop", "stop_token_ids", "logit_bias", "response_format", "metadata", "body")
_LONG_IN_CHAT = ("tools", "chat_template_kwargs")
# Decoding as this skips every value and every other key, so it builds nothing.
_LongFields = msgspec.defstruct("_LongFields", [(name, msgspec.Raw, msgspec.Raw()) for name in _LONG + _LONG_IN_CHAT])


def _float(text: str) -> float:
    """msgspec's own reader takes ten times as long on some numbers, and would hold the GIL for all of them."""
    if math.isinf(number := float(text)):
        raise ValueError("a number is out of range")
    return number


decode_measured = msgspec.json.Decoder(float_hook=_float).decode  # for a request that has passed the limits before


def decode_json(json: bytes) -> Any:
    """Measures first, as a few MB of small values would be a gigabyte of Python objects.

    Raises `ApiError` if it is past a limit, and `ValueError` if it is not JSON.
    """
    _measure(json)
    return decode_measured(json)


def same_json(one: bytes, other: bytes) -> bool:
    """Whatever their spacing and their order of keys. Only one is decoded at a time."""
    return one == other or _canonical(one) == _canonical(other)


def _canonical(json: bytes) -> bytes:
    return sha256(msgspec.json.encode(decode_measured(json), order="sorted")).digest()


def _measure(json: bytes) -> None:
    depth = values = objects = characters = 0
    for structure, text, quotes in _slices(json):
        brackets = structure.translate(_DEPTH_CHANGES, _NOT_BRACKETS)
        opened = brackets.count(1)
        if depth + opened > MAX_DEPTH and max(accumulate(array("b", brackets), initial=depth)) > MAX_DEPTH:
            raise bad_request(f"JSON can nest {MAX_DEPTH} arrays and objects deep at most.", code="json_too_deep")
        depth += 2 * opened - len(brackets)
        if (objects := objects + opened + quotes) > MAX_OBJECTS:
            raise _too_large(json, f"{MAX_OBJECTS:,} strings, keys, arrays and objects")
        if (values := values + structure.count(b",")) >= MAX_VALUES:
            raise _too_large(json, f"{MAX_VALUES:,} values")
        characters += len(text.translate(None, _NOT_CHARACTERS)) - 4 * text.count(b"\\u")
        if characters > MAX_CHARACTERS:
            raise _too_large(json, f"{MAX_CHARACTERS:,} characters of text")
        if b"0" * (MAX_DIGITS + 1) in structure.translate(_DIGITS):
            raise _too_large(json, f"{MAX_DIGITS} digits in one number")


def _slices(json: bytes) -> Iterator[tuple[bytes, bytes, int]]:
    """For each slice: what is outside strings, what is inside them, and how many strings begin. It may be invalid."""
    inside, escape = 0, b""
    for start in range(0, len(json), _SLICE_BYTES):
        data = (escape + json[start : start + _SLICE_BYTES]).replace(b"\\\\", b"_").replace(b'\\"', b"_")
        escape = b"\\" if data.endswith(b"\\") else b""
        parts = data.removesuffix(escape).split(b'"')
        yield b"".join(parts[inside::2]), b"".join(parts[1 - inside :: 2]), (len(parts) - inside) // 2
        inside = (inside + len(parts) - 1) % 2


def _too_large(json: bytes, limit: str) -> ApiError:
    sizes: dict[str, int] = {}
    with suppress(ValueError, RecursionError):
        fields = msgspec.structs.asdict(msgspec.json.decode(json, type=_LongFields))
        sizes = {name: len(raw) for name, raw in fields.items()}
    field = next((name for name, size in sizes.items() if size > len(json) / 2), None)
    most = f" Most of this one is `{field}`." if field else ""
    return bad_request(f"A request's JSON can hold {limit} at most.{most}", field, "json_too_large")
