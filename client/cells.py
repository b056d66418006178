"""From a value in a user's data to a prompt."""

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

from .records import Failure
from .request import Prompt


def is_missing(value: Any) -> bool:
    """None, or one of the values that are not equal to themselves: NaN, and pandas' NA and NaT."""
    if hasattr(value, "__len__"):
        return False
    return value is None or str(value != value) != "False"  # NA refuses to be a bool


def read_prompt(value: Any, chat: bool) -> Prompt | Failure:
    if hasattr(value, "tolist"):  # from numpy
        value = value.tolist()
    if is_missing(value) or (isinstance(value, Sequence) and not value):
        return Failure("The prompt is empty.", "empty_prompt")
    if isinstance(value, str | Number):  # a spreadsheet's column of text may hold a year
        # One blank cell makes pandas turn a column of whole numbers into floats.
        text = str(value).removesuffix(".0") if isinstance(value, float) else str(value)
        return [{"role": "user", "content": text}] if chat else text
    if isinstance(value, list | tuple) and isinstance(value[0], Mapping if chat else Mapping | int):
        return value
    kinds = "text or a list of messages" if chat else "text, a list of token ids or a list of messages"
    found = f"list of {type(value[0]).__name__}" if isinstance(value, list) else type(value).__name__
    return Failure(f"A prompt is {kinds}, not a value of type {found}.", "invalid_prompt")
