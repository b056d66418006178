"""Checks of a user's input before any job is made: options that would fail every row, and each row's prompt."""

import difflib
import time
from collections.abc import Collection, Mapping, Sequence
from numbers import Number
from typing import Any

from ..comm.http import Busy, Refused
from .records import Failure, Json
from .request import ChatOptions, Options, Prompt, make_request
from .routes import Routes


def check_option_names(options: Mapping[str, Any]) -> None:
    for name in options:
        if name not in Options.__annotations__:
            raise TypeError(f"There is no option {name!r}. {suggest(name, Options.__annotations__)}")


def check_with_coordinator(routes: Routes, options: Mapping[str, Any], chat: bool) -> Json:
    """Returns the model's entry. Raises `Refused` if it is unknown, or if these options would fail with any prompt."""
    name = options.get("model")
    template = routes.tokenizer_info(name)["chat_template"]
    model = next(model for model in routes.models() if name in (None, model["id"]))
    if chat and template is None:
        raise Refused(f"{model['id']} has no chat template. Leave out `chat=True`.", 400)
    if chat and options.get("echo"):
        raise Refused("A chat has no `echo`. Leave out one of the two.", 400)
    probe_options(routes, options, model["max_model_len"])
    for option in ("max_tokens", "min_tokens"):
        if (options.get(option) or 0) >= model["max_model_len"]:
            limit = f"the maximum context length of {model['id']} is {model['max_model_len']} tokens"
            raise Refused(f"`{option}` leaves no room for a prompt: {limit}.", 400, "context_length_exceeded")
    return model


def check_window(window: int) -> None:
    if window < 1:
        raise ValueError(f"The window must hold at least one row, not {window}.")


def suggest(name: object, known: Collection[object]) -> str:
    names = {str(each): each for each in known}
    if close := difflib.get_close_matches(str(name), names, n=1):
        return f"Did you mean {names[close[0]]!r}?"
    return f"Choose from {', '.join(map(repr, known))}." if names else "There are none."


def probe_options(routes: Routes, options: Mapping[str, Any], context: int) -> None:
    """Sends them with a prompt that is empty or has no room, so no job is made. The coordinator checks them first."""
    common = {name: value for name, value in options.items() if name not in ChatOptions.__annotations__}
    _probe(routes, make_request([], common), "prompt")
    if len(common) < len(options):
        # Whether the last message can be continued depends on each row.
        unfit = {"max_tokens": context, "min_tokens": None, "continue_final_message": None}
        _probe(routes, make_request([{"role": "user", "content": "?"}], {**options, **unfit}), "messages")


def _probe(routes: Routes, request: Json, prompt_field: str) -> None:
    while True:
        try:
            routes.complete(request)
        except Busy as error:
            time.sleep(error.retry_after)
            continue
        except Refused as error:
            if error.param != prompt_field:
                raise
        return


def is_missing(value: Any) -> bool:
    """None, or one of the values that are not equal to themselves: NaN, and pandas' NA and NaT."""
    if hasattr(value, "__len__"):
        return False
    return value is None or str(value != value) != "False"  # bool(pandas.NA) raises


def read_prompt(value: Any, chat: bool) -> Prompt | Failure:
    """Converts a data frame's cell, or the value of a flow's step, to a prompt."""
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
