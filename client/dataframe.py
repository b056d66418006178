"""Answers a data frame's column of prompts. pandas and pyarrow are imported only for frames that need them."""

import copy
import json
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar, cast

from .records import ONLY_REASONING, Failure, Result
from .request import Options, Submission, asks_for_token_data, make_submission
from .routes import Routes
from .validation import check_option_names, check_window, check_with_coordinator, read_prompt, suggest
from .window import Window

Frame = TypeVar("Frame")
Texts = list[str | None]

# What follows the output column's name in the others' names.
_ANSWER, _ERROR, _REASONING, _CALLS = "", "_error", "_reasoning", "_tool_calls"


class Predictor:
    """Validates its options when it is made. Can be pickled, for Ray Data."""

    def __init__(
        self, routes: Routes, input_column: Hashable, output_column: str, chat: bool, window: int, options: Options
    ) -> None:
        check_option_names(options)
        check_window(window)
        if options.get("n") not in (None, 1) or asks_for_token_data(options):
            raise ValueError("A column holds one text for each row. For `n`, `logprobs` or ids, use `map` or a flow.")
        model = check_with_coordinator(routes, options, chat)
        # Fixed before any answer, so that every batch of Ray's gets the same columns.
        self._suffixes = [_ANSWER, _ERROR]
        self._suffixes += [_REASONING] if chat and model["reasoning_parser"] else []
        self._suffixes += [_CALLS] if options.get("tools") else []
        self._routes = routes
        self._input = input_column
        self._output = output_column
        self._chat = chat
        self._window = window
        self._options = options

    def predict(self, frame: Frame, progress: bool | None) -> Frame:
        return self._extend(frame, progress, _plain_column)

    def __call__(self, batch: Frame) -> Frame:
        return self._extend(batch, False, _arrow_column)

    def _extend(self, frame: Frame, progress: bool | None, make_column: Callable[[Texts, bool], Any]) -> Frame:
        cells = _cells(frame, self._input)
        for suffix in self._suffixes:
            _check_single(frame, self._name(frame, suffix))
        is_pandas = not isinstance(frame, Mapping)
        extended: Any = dict(frame) if isinstance(frame, Mapping) else copy.deepcopy(frame)
        lower_levels = [""] * (extended.columns.nlevels - 1) if is_pandas else []
        rows = self._answer(cells, progress)
        for suffix in dict.fromkeys([*self._suffixes, *(suffix for row in rows for suffix in row)]):
            name, texts = self._name(frame, suffix), [row.get(suffix) for row in rows]
            # An array is assigned by position. A series would be aligned with the index.
            extended[(name, *lower_levels) if lower_levels else name] = make_column(texts, is_pandas)
        return cast(Frame, extended)

    def _name(self, frame: Any, suffix: str) -> str:
        """The caller did not name the columns of reasoning and calls, so they replace only those of an earlier run."""
        name, prefixed = self._output + suffix, f"towline_{self._output}{suffix}"
        is_callers = prefixed in frame or (name in frame and self._output + _ERROR not in frame)
        return prefixed if is_callers and suffix in (_REASONING, _CALLS) else name

    def _answer(self, cells: list[Any], progress: bool | None) -> list[dict[str, str]]:
        from .progress import ProgressBar  # rich is slow to import

        rows = []
        with ProgressBar(len(cells), progress) as bar:
            jobs = Window(self._routes, self._window, bar.wait, bar.queue_full)
            try:
                for result in jobs.run(map(self._task, cells)):
                    rows.append(_row(result))
                    bar.count(result)
            finally:
                jobs.abandon()
        return rows

    def _task(self, cell: Any) -> Submission | Result:
        looks_empty = isinstance(cell, str) and cell.isspace()
        prompt = read_prompt(None if looks_empty else cell, self._chat)
        return Result(error=prompt) if isinstance(prompt, Failure) else make_submission(prompt, self._options)


def _row(result: Result) -> dict[str, str]:
    """The cells that are not missing, by their column's suffix."""
    if result.error is not None:
        return {_ERROR: result.error.message}
    choice = result.choices[0]
    row = {_ERROR: ONLY_REASONING} if choice.only_reasoning else {_ANSWER: choice.text}
    if choice.reasoning:
        row[_REASONING] = choice.reasoning
    if choice.tool_calls:
        row[_CALLS] = json.dumps(choice.message["tool_calls"], ensure_ascii=False)
    return row


def _cells(frame: Any, column: Hashable) -> list[Any]:
    if not isinstance(frame, Mapping) and not (hasattr(frame, "iloc") and frame.ndim == 2):
        raise TypeError(f"A frame is a pandas DataFrame or a dict of columns, not a {type(frame).__name__}.")
    if column not in frame:
        raise ValueError(f"The frame has no column {column!r}. {suggest(column, list(frame))}")
    _check_single(frame, column)
    cells = frame[column]
    if isinstance(cells, str):
        raise TypeError(f"{column!r} holds one text, and not a column of them. With Ray, use `map_batches`.")
    if isinstance(cells, Mapping):  # its keys would be taken for the prompts
        raise TypeError(f'{column!r} holds a dict, and not a list. From pandas, use `to_dict("list")`.')
    return list(cells)


def _check_single(frame: Any, column: Hashable) -> None:
    if hasattr(frame.get(column), "columns"):
        raise ValueError(f"The frame has several columns called {column!r}. Rename or drop all but one.")


def _plain_column(texts: Texts, is_pandas: bool) -> Any:
    if not is_pandas:
        return texts
    import pandas

    return pandas.array(texts, dtype="string")


def _arrow_column(texts: Texts, is_pandas: bool) -> Any:
    """Ray forgets the type of any other column that holds only nulls, and its files' schemas would then differ."""
    import pyarrow

    column = pyarrow.array(texts, pyarrow.string())
    if not is_pandas:
        return column
    import pandas

    return pandas.arrays.ArrowExtensionArray(column)
