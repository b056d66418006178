"""Mistakes that would fail every row alike, found before any job is made."""

import difflib
import time
from collections.abc import Collection, Mapping
from typing import Any

from ..comm.http import Busy, Refused
from .request import Options, Submission, make_request
from .routes import Routes


def check_option_names(options: Mapping[str, Any]) -> None:
    for name in options:
        if name not in Options.__annotations__:
            raise TypeError(f"There is no option {name!r}. {suggest(name, Options.__annotations__)}")


def check_with_coordinator(routes: Routes, options: Mapping[str, Any], chat: bool) -> None:
    """Raises `Refused` if the model is unknown, or no prompt could be answered with these options."""
    name = options.get("model")
    template = routes.tokenizer_info(name)["chat_template"]
    model = next(model for model in routes.models() if name in (None, model["id"]))
    if chat and template is None:
        raise Refused(f"{model['id']} has no chat template. Leave out `chat=True`.", 400)
    if chat and options.get("echo"):
        raise Refused("A chat has no `echo`. Leave out one of the two.", 400)
    _try_options(routes, options)
    for option in ("max_tokens", "min_tokens"):
        if (options.get(option) or 0) >= model["max_model_len"]:
            limit = f"the maximum context length of {model['id']} is {model['max_model_len']} tokens"
            raise Refused(f"`{option}` leaves no room for a prompt: {limit}.", 400, "context_length_exceeded")


def check_window(window: int) -> None:
    if window < 1:
        raise ValueError(f"The window must hold at least one row, not {window}.")


def suggest(name: object, known: Collection[object]) -> str:
    names = {str(each): each for each in known}
    if close := difflib.get_close_matches(str(name), names, n=1):
        return f"Did you mean {names[close[0]]!r}?"
    return f"Choose from {', '.join(map(repr, known))}." if names else "There are none."


def _try_options(routes: Routes, options: Mapping[str, Any]) -> None:
    """The coordinator checks the options before the prompt, and an empty prompt never becomes a job."""
    while True:
        try:
            routes.complete(Submission.of(make_request([], options)))
        except Busy as error:
            time.sleep(error.retry_after)
            continue
        except Refused as error:
            if error.param != "prompt":
                raise
        return
