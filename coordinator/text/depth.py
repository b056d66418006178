"""How deeply JSON may nest. What reads a request goes down it by recursion, and some of that is native code."""

from array import array
from itertools import accumulate

from ..errors import bad_request

MAX_DEPTH = 128
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes, one down and one up
_OTHERS = bytes(set(range(256)) - set(b'[{]}"'))


def check_depth(json: bytes) -> None:
    """For text that has yet to be parsed, and may not be valid."""
    if json.count(b"[") + json.count(b"{") <= MAX_DEPTH:
        return
    marks = json.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_STEPS, _OTHERS)
    outside_strings = b"".join(marks.replace(b'""', b"").split(b'"')[::2])
    if max(accumulate(array("b", outside_strings), initial=0)) > MAX_DEPTH:
        raise bad_request(f"JSON can nest {MAX_DEPTH} arrays and objects deep at most.", code="json_too_deep")
