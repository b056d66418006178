"""Answers a data frame's column of prompts. pandas and pyarrow are imported only for frames that need them."""

import copy
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar, cast

from .records import Failure, Result
from .request import Options, Submission, make_submission
from .routes import Routes
from .validation import check_option_names, check_window, check_with_coordinator, read_prompt, suggest
from .window import Window

Frame = TypeVar("Frame")
Texts = list[str | None]


class Predictor:
    """Validates its options when it is made. Can be pickled, for Ray Data."""

    def __init__(
        self, routes: Routes, input_column: Hashable, output_column: str, chat: bool, window: int, options: Options
    ) -> None:
        check_option_names(options)
        check_window(window)
        if options.get("n") not in (None, 1) or options.get("logprobs") is not None:
            raise ValueError("A column holds one text for each row. For `n` or `logprobs`, use `map` or a flow.")
        check_with_coordinator(routes, options, chat)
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
        cells, names = _cells(frame, self._input), (self._output, f"{self._output}_error")
        for name in names:
            _check_single(frame, name)
        is_pandas = not isinstance(frame, Mapping)
        extended: Any = dict(frame) if isinstance(frame, Mapping) else copy.deepcopy(frame)
        lower_levels = [""] * (extended.columns.nlevels - 1) if is_pandas else []
        for name, texts in zip(names, self._answer(cells, progress), strict=True):
            # An array is assigned by position. A series would be aligned with the index.
            extended[(name, *lower_levels) if lower_levels else name] = make_column(texts, is_pandas)
        return cast(Frame, extended)

    def _answer(self, cells: list[Any], progress: bool | None) -> tuple[Texts, Texts]:
        from .progress import ProgressBar  # rich is slow to import

        texts: Texts = []
        errors: Texts = []
        with ProgressBar(len(cells), progress) as bar:
            jobs = Window(self._routes, self._window, bar.wait, bar.queue_full)
            try:
                for result in jobs.run(map(self._task, cells)):
                    texts.append(None if result.error else result.text)
                    errors.append(result.error.message if result.error else None)
                    bar.count(result)
            finally:
                jobs.abandon()
        return texts, errors

    def _task(self, cell: Any) -> Submission | Result:
        looks_empty = isinstance(cell, str) and cell.isspace()
        prompt = read_prompt(None if looks_empty else cell, self._chat)
        return Result(error=prompt) if isinstance(prompt, Failure) else make_submission(prompt, self._options)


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
