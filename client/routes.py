"""The coordinator's routes as methods, each safe to repeat and so tried again through an outage."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ..comm.http import DEFAULT_URL, Busy, Connection, Refused, TowlineError, Unavailable
from ..comm.secrets import API_KEY, first_secret
from .patience import Patience
from .records import Json, Status, names_weights
from .request import Submission

PATIENCE_SECONDS = 120.0
LONG_POLL_SECONDS = 20.0
_REPLY_SECONDS = 60.0
_GREETING_PATIENCE_SECONDS = 0.5
_GREETING_REPLY_SECONDS = 10.0


class Routes:
    def __init__(
        self,
        url: str | None = None,
        patience: float = PATIENCE_SECONDS,
        on_outage: Callable[[Unavailable], None] | None = None,
        *,
        api_key: str | None = None,
        ca_file: str | Path | None = None,
    ) -> None:
        url = url or os.environ.get("TOWLINE_COORDINATOR") or DEFAULT_URL
        ca_file = ca_file or os.environ.get("TOWLINE_CA_FILE")
        api_key = api_key or first_secret(API_KEY)
        self.connection = Connection(url, api_key, Path(ca_file) if ca_file else None)
        self._again = partial(Routes, url, patience, on_outage, api_key=api_key, ca_file=ca_file)
        self._patience = patience
        self._on_outage = on_outage
        self._greeted = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Sockets cannot travel, and where it is unpickled the variables may not be set."""
        return self._again, ()

    def submit(self, submission: Submission, wait_for_room: bool = True, patience: Patience | None = None) -> str:
        # Quoted, since a header holds only some characters.
        headers = {"Content-Type": "application/json", "Idempotency-Key": quote(submission.key, safe="")}
        body, patience = submission.body, patience or self.patience()
        job = self._call("POST", "/jobs", patience, wait_for_room=wait_for_room, data=body, headers=headers)
        return str(job["id"])

    def job(self, id: str, wait: float = 0, patience: Patience | None = None) -> Json:
        """Answers when the job has ended, or after `wait` seconds."""
        params = {"wait": wait}
        return self._call("GET", job_path(id), patience or self.patience(), wait + _REPLY_SECONDS, params=params)

    def jobs(
        self, limit: int, status: Status | None = None, model: str | None = None, after: str | None = None
    ) -> Json:
        params = {"limit": limit, "status": status, "model": model, "after": after}
        return self._call("GET", "/jobs", self.patience(), params=params)

    def cancel(self, id: str, patience: Patience | None = None) -> Json:
        return self._call("POST", f"{job_path(id)}/cancel", patience or self.patience())

    def withdraw(self, job: str | Submission) -> None:
        """Cancels a job at one try. A submission that was cut short may have become one, which its key finds."""
        with suppress(Busy, Refused):  # then there is no such job
            self.cancel(job if isinstance(job, str) else self.submit(job, False, Patience(0)), Patience(0))

    def complete(self, submission: Submission) -> Json:
        return self._call("POST", "/v1/completions", self.patience(), wait_for_room=False, data=submission.body)

    def models(self) -> list[Json]:
        return list(self._call("GET", "/v1/models", self.patience())["data"])

    def fingerprints(self) -> dict[str, str]:
        """By model, for those whose weights the coordinator knows."""
        listed = ((model["id"], model["system_fingerprint"]) for model in self.models())
        return {name: fingerprint for name, fingerprint in listed if names_weights(fingerprint)}

    def served(self) -> set[str]:
        """Any other model's workers may come back with other weights. Ask this before `fingerprints`."""
        return {model["id"] for model in self.models() if model["served"]}

    def tokenizer_info(self, model: str | None) -> Json:
        return self._call("GET", "/tokenizer_info", self.patience(), params={"model": model})

    def cluster(self, detail: bool = False) -> Json:
        return self._call("GET", "/cluster", self.patience(), params={"detail": "true"} if detail else None)

    def stop_workers(self) -> list[str]:
        # Tried once: a repeat could stop workers that had joined since.
        return list(self._call("POST", "/cluster/stop", Patience(0))["stopping"])

    def drain(self, worker: str) -> None:
        self._call("POST", "/cluster/drain", self.patience(), json={"worker": worker})

    def patience(self, at_most: float = float("inf")) -> Patience:
        return Patience(min(self._patience, at_most), self._on_outage)

    def greet(self) -> None:
        """Only a coordinator that has answered once is worth waiting for. Otherwise the URL is likely wrong."""
        if self._greeted:
            return
        patience = Patience(min(self._patience, _GREETING_PATIENCE_SECONDS))
        try:
            self._repeat("GET", "/health", patience, _GREETING_REPLY_SECONDS)
        except Unavailable as error:
            remedy = "Start one with `towline serve` or `towline coordinator`, or set TOWLINE_COORDINATOR to its URL."
            raise Unavailable(f"{error} {remedy}") from None
        self._greeted = True

    def _call(
        self, method: str, path: str, patience: Patience, timeout: float = _REPLY_SECONDS, **options: Any
    ) -> Json:
        self.greet()
        return self._repeat(method, path, patience, timeout, **options)

    def _repeat(
        self, method: str, path: str, patience: Patience, timeout: float, wait_for_room: bool = True, **options: Any
    ) -> Json:
        while True:
            try:
                reply: Json = self.connection.call(method, path, timeout=timeout, **options).json()
                return reply
            except Unavailable as error:
                if isinstance(error, Busy) and not wait_for_room:
                    raise
                patience.pause(error)
            except ValueError:
                raise TowlineError(f"{self.connection.url} did not send JSON. Is it a Towline coordinator?") from None


def job_path(id: str) -> str:
    # Even quoted, these would be taken for another route.
    if not id.strip(".") or "/" in id:
        raise Refused(f"There is no job {id!r}.", 404, "job_not_found")
    return f"/jobs/{quote(id, safe='', errors='replace')}"
