"""How a named run finds the jobs of earlier ones: by idempotency keys, so the coordinator is its only journal."""

import hashlib
import json
import sqlite3
from collections.abc import Sequence

from ..records import Job
from ..request import Submission
from ..routes import Routes
from .rows import Call

_NEWEST = 100  # jobs are listed as they were stored, which is only nearly as they were made


class Resumption:
    def __init__(self, routes: Routes, name: str) -> None:
        self._name = name
        self._began = max((job["created_at"] for job in routes.jobs(_NEWEST)["data"]), default=0.0)
        # With no name, SQLite spills to a temporary file, so endless input does not fill the memory.
        self._seen = sqlite3.connect("", check_same_thread=False)
        self._seen.execute("CREATE TABLE seen (digest TEXT PRIMARY KEY, times INTEGER) WITHOUT ROWID")

    def identify(self, inputs: Sequence[object]) -> str:
        """By content and not by place, so that rows may be added or moved. Equal rows are still sampled apart."""
        digest = _digest(json.dumps(inputs, skipkeys=True, default=lambda value: type(value).__name__))
        (times,) = self._seen.execute("SELECT times FROM seen WHERE digest = ?", [digest]).fetchone() or (0,)
        self._seen.execute("REPLACE INTO seen VALUES (?, ?)", [digest, times + 1])
        return f"{digest}-{times}"

    def key(self, call: Call, submission: Submission, attempt: int) -> str:
        """It covers the whole request, so a changed prompt or option never finds a stale answer."""
        parts = [self._name, call.node.name, call.row.identity, call.item, json.loads(submission.body)]
        return f"flow-{_digest(json.dumps(parts, sort_keys=True))}-{attempt}"

    def is_earlier(self, job: Job) -> bool:
        """Whether another run made it. By the coordinator's clock, which may not be ours."""
        return job.created_at <= self._began

    def close(self) -> None:
        self._seen.close()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
