"""Resumes a named run. Idempotency keys find the jobs of earlier runs, so no local journal is needed."""

import hashlib
import json
import logging
import sqlite3
import threading
from collections.abc import Sequence

from ..records import Job, identifies_weights
from ..request import Submission
from ..routes import Routes
from .schedule import Call

_NEWEST = 100  # jobs are listed in storage order, which is only roughly the order of `created_at`
_LOG = logging.getLogger("towline")
_NO_FINGERPRINT = (
    "Run %r reuses answers of an earlier release, which did not record their weights. To redo them, use another name."
)
_UNSERVED = "Run %r reuses answers without a check of their weights, since no worker was serving their model."
_CHANGED = "The weights of %s changed during run %r. Run it again to redo the answers of the old ones."


class ResumeState:
    def __init__(self, routes: Routes, name: str) -> None:
        self._routes = routes
        self._name = name
        self._had_workers = routes.served()
        self._served = routes.fingerprints()
        self._warned: set[str] = set()
        self._lock = threading.Lock()  # every step's pollers call `must_redo`
        self._began = max((job["created_at"] for job in routes.jobs(_NEWEST)["data"]), default=0.0)
        # With no name, SQLite spills to a temporary file, so endless input does not fill the memory.
        self._seen = sqlite3.connect("", check_same_thread=False)
        self._seen.execute("CREATE TABLE seen (digest TEXT PRIMARY KEY, times INTEGER) WITHOUT ROWID")

    def identify(self, inputs: Sequence[object]) -> str:
        """Hashes the content, so that rows may be added or moved. A counter keeps equal rows' samples independent."""
        digest = _digest(json.dumps(inputs, skipkeys=True, default=lambda value: type(value).__name__))
        (times,) = self._seen.execute("SELECT times FROM seen WHERE digest = ?", [digest]).fetchone() or (0,)
        self._seen.execute("REPLACE INTO seen VALUES (?, ?)", [digest, times + 1])
        return f"{digest}-{times}"

    def key(self, call: Call, submission: Submission, attempt: int) -> str:
        """The idempotency key covers the whole request, so a changed prompt or option never finds a stale answer."""
        parts = [self._name, call.node.name, call.row.identity, call.item, json.loads(submission.body)]
        return f"flow-{_digest(json.dumps(parts, sort_keys=True))}-{attempt}"

    def must_redo(self, job: Job) -> bool:
        """Whether the job, which has ended, is an earlier run's, and failed or was answered by other weights."""
        earlier = job.created_at <= self._began  # by the coordinator's clock, which may not be ours
        if job.error or job.model is None:
            return earlier
        with self._lock:
            if not identifies_weights(job.system_fingerprint):
                self._warn_once(_NO_FINGERPRINT)
                return False
            if job.system_fingerprint != (known := self._served.get(job.model)):
                self._served[job.model] = self._routes.fingerprints().get(job.model, known or "")
                if known and known != self._served[job.model]:
                    _LOG.warning(_CHANGED, job.model, self._name)
            elif earlier and job.model not in self._had_workers:
                self._warn_once(_UNSERVED)
            return earlier and job.system_fingerprint != self._served[job.model]

    def close(self) -> None:
        self._seen.close()

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            _LOG.warning(message, self._name)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
