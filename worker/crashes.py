"""Counts the loads of each requested model that a worker has not survived, in a file that outlasts its process.

A worker that restarts is asked for the same models again, so one that crashes or hangs it would do so for ever.
"""

import os
from collections import Counter
from contextlib import suppress
from pathlib import Path

import msgspec

MAX_CRASHES = 3  # in a row. One or two may be a kill or a power cut that merely fell within a load
_NUM_KEPT = 32


class CrashRecord:
    """A load is counted as it begins, and taken back if it ends. With no file to write, nothing is counted."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._counts = Counter[str]()  # by key, the latest last
        self._loading: str | None = None
        with suppress(OSError, msgspec.DecodeError), open(path, "rb", opener=_open_own) as file:
            self._counts.update(msgspec.json.decode(file.read(), type=dict[str, int]))

    def is_deadly(self, key: str) -> bool:
        return self._counts[key] >= MAX_CRASHES

    def begin_load(self, key: str) -> None:
        self._loading = key
        self._write(_without(self._counts, key) | Counter({key: self._counts[key] + 1}))

    def end_load(self, succeeded: bool = False) -> None:
        """Only a whole load clears a count, since a crash may come after a profile run that went well."""
        if (key := self._loading) is not None:
            self._loading, self._counts = None, _without(self._counts, key) if succeeded else self._counts
            self._write(self._counts)

    def erase(self) -> None:
        self._counts = Counter()
        self._write(self._counts)

    def _write(self, counts: Counter[str]) -> None:
        with suppress(OSError):
            if not counts:
                self._path.unlink()
                return
            with open(self._path, "wb", opener=_open_own) as file:
                file.write(msgspec.json.encode(dict(list(counts.items())[-_NUM_KEPT:])))


def _without(counts: Counter[str], key: str) -> Counter[str]:
    return Counter({other: count for other, count in counts.items() if other != key})


def _open_own(path: str, flags: int) -> int:
    """The folder is every user's."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
