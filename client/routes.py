"""The coordinator's HTTP routes as methods. Each is idempotent, so it is retried with back-off through an outage."""

import json
import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import requests

from ..comm.http import Busy, Refused, TowlineError, Unavailable
from ..comm.local import connect
from ..comm.secrets import API_KEY, first_secret
from .records import Json, Status, identifies_weights
from .request import Submission

PATIENCE_SECONDS = 120.0
OPERATOR_ONLY = "operator_only"  # the code with which a user's key is refused
LONG_POLL_SECONDS = 20.0
_REPLY_SECONDS = 60.0
_FIRST_CONTACT_PATIENCE_SECONDS = 0.5
_FIRST_CONTACT_REPLY_SECONDS = 10.0
_STREAM_SILENCE_SECONDS = 45  # three of the coordinator's keep-alive intervals
_MIN_PAUSE_SECONDS = 0.05
_MAX_PAUSE_SECONDS = 1.0


class Backoff:
    """Paces retries for up to `seconds` from an outage's first failure. `on_outage` is called for that one only."""

    def __init__(self, seconds: float, on_outage: Callable[[Unavailable], None] | None = None) -> None:
        self._seconds = seconds
        self._on_outage = on_outage
        self._since: float | None = None

    def pause(self, error: Unavailable) -> None:
        """Sleeps until the next retry, or raises `error` if the time is up."""
        now = time.monotonic()
        if self._since is None:
            self._since = now
            if self._on_outage is not None and self._seconds > 0:
                self._on_outage(error)
        waited = now - self._since
        if waited >= self._seconds:
            raise error
        pause = min(max(waited, _MIN_PAUSE_SECONDS), _MAX_PAUSE_SECONDS)
        time.sleep(min(error.retry_after if isinstance(error, Busy) else pause, self._seconds - waited))

    def reset(self) -> None:
        self._since = None


class Routes:
    def __init__(
        self,
        url: str | None = None,
        patience: float = PATIENCE_SECONDS,
        on_outage: Callable[[Unavailable], None] | None = None,
        *,
        api_key: str | None = None,
        ca_file: str | Path | None = None,
        state: str | Path | None = None,
    ) -> None:
        url = url or os.environ.get("TOWLINE_COORDINATOR")
        ca_file = ca_file or os.environ.get("TOWLINE_CA_FILE")
        api_key = api_key or first_secret(API_KEY)
        self.connection = connect(url, api_key, Path(ca_file) if ca_file else None, Path(state) if state else None)
        url = url or (None if state else self.connection.target.pinned_url)
        self._rebuild = partial(Routes, url, patience, on_outage, api_key=api_key, ca_file=ca_file, state=state)
        self._patience = patience
        self._on_outage = on_outage
        self._reached = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the resolved settings: sockets cannot be pickled, and the variables may be unset elsewhere."""
        return self._rebuild, ()

    def submit(self, submission: Submission, wait_for_room: bool = True, backoff: Backoff | None = None) -> str:
        # Percent-encoded, since a header allows only some characters.
        headers = {"Content-Type": "application/json", "Idempotency-Key": quote(submission.key, safe="")}
        job = self._call("POST", "/jobs", backoff, wait_for_room=wait_for_room, data=submission.body, headers=headers)
        return str(job["id"])

    def job(self, id: str, wait: float = 0, backoff: Backoff | None = None) -> Json:
        """Long-polls: returns when the job has ended, or after `wait` seconds."""
        return self._call("GET", _job_path(id), backoff, wait + _REPLY_SECONDS, params={"wait": wait})

    def jobs(
        self,
        limit: int,
        status: Status | None = None,
        model: str | None = None,
        after: str | None = None,
        user: str | None = None,
    ) -> Json:
        filters = {"status": status, "model": model, "user": user}
        return self._call("GET", "/jobs", params={"limit": limit, "after": after, **filters})

    def job_counts(self) -> Json:
        return self._call("GET", "/jobs/counts")

    def batches(self, user: str) -> Iterator[Json]:
        params = {"user": user, "limit": 100}
        while page := self._call("GET", "/v1/batches", params=params)["data"]:
            yield from page
            params["after"] = page[-1]["id"]

    def cancel_batch(self, id: str) -> Json:
        return self._call("POST", f"/v1/batches/{id}/cancel")

    def user(self) -> str | None:
        """Whose key this is. None for an operator's."""
        name: str | None = self._call("GET", "/me")["user"]
        return name

    def cancel(self, id: str, backoff: Backoff | None = None) -> Json:
        return self._call("POST", f"{_job_path(id)}/cancel", backoff)

    def try_cancel(self, job: str | Submission) -> None:
        """Cancels without retries. An interrupted submission may have made a job, which its idempotency key finds."""
        with suppress(Busy, Refused):  # then there is no such job
            self.cancel(job if isinstance(job, str) else self.submit(job, False, Backoff(0)), Backoff(0))

    def complete(self, request: Json) -> Json:
        path = "/v1/chat/completions" if "messages" in request else "/v1/completions"
        return self._call("POST", path, wait_for_room=False, data=Submission.of(request).body)

    def models(self) -> list[Json]:
        return list(self._call("GET", "/v1/models")["data"])

    def fingerprints(self) -> dict[str, str]:
        """By model, for those whose weights the coordinator knows."""
        listed = ((model["id"], model["system_fingerprint"]) for model in self.models())
        return {name: fingerprint for name, fingerprint in listed if identifies_weights(fingerprint)}

    def served(self) -> set[str]:
        """The models that have workers now. Others may come back with new weights. Call it before `fingerprints`."""
        return {model["id"] for model in self.models() if model["served"]}

    def tokenizer_info(self, model: str | None) -> Json:
        return self._call("GET", "/tokenizer_info", params={"model": model})

    def cluster(self, detail: bool = False) -> Json:
        return self._call("GET", "/cluster", params={"detail": "true"} if detail else None)

    def add_model(self, request: Json) -> Json:
        return self._call("POST", "/cluster/models", json=request)

    def cluster_models(self, outlasts_outages: bool = False) -> list[Json]:
        backoff = Backoff(float("inf"), self._on_outage) if outlasts_outages else None
        return list(self._call("GET", "/cluster/models", backoff)["data"])

    def remove_model(self, name: str) -> None:
        if not name.strip("."):  # even quoted, it would be taken for another route
            raise Refused(f"There is no model {name!r}.", 404, "model_not_found")
        self._call("DELETE", f"/cluster/models/{quote(name, safe='', errors='replace')}")

    def stop_workers(self) -> list[str]:
        # Never retried: a repeat could stop workers that had joined since.
        return list(self._call("POST", "/cluster/stop", Backoff(0))["stopping"])

    def drain(self, worker: str) -> None:
        self._call("POST", "/cluster/drain", json={"worker": worker})

    def backoff(self, max_seconds: float = float("inf")) -> Backoff:
        return Backoff(min(self._patience, max_seconds), self._on_outage)

    def check_reachable(self) -> None:
        """Fails fast until the coordinator has answered once. Before that, a wrong URL is the likely cause."""
        if self._reached:
            return
        backoff = Backoff(min(self._patience, _FIRST_CONTACT_PATIENCE_SECONDS))
        try:
            self._retry("GET", "/health", backoff, _FIRST_CONTACT_REPLY_SECONDS)
        except Unavailable as error:
            remedy = "Start one with `towline serve` or `towline coordinator`, or set TOWLINE_COORDINATOR to its URL."
            raise Unavailable(f"{error} {remedy}") from None
        self._reached = True

    def _call(
        self, method: str, path: str, backoff: Backoff | None = None, timeout: float = _REPLY_SECONDS, **options: Any
    ) -> Json:
        self.check_reachable()
        return self._retry(method, path, backoff or self.backoff(), timeout, **options)

    def _retry(
        self, method: str, path: str, backoff: Backoff, timeout: float, wait_for_room: bool = True, **options: Any
    ) -> Json:
        while True:
            try:
                reply: Json = self.connection.call(method, path, timeout=timeout, **options).json()
                return reply
            except Unavailable as error:
                if isinstance(error, Busy) and not wait_for_room:
                    raise
                backoff.pause(error)
            except ValueError:
                raise TowlineError(f"{self.connection.url} did not send JSON. Is it a Towline coordinator?") from None


def _job_path(id: str) -> str:
    # Even quoted, these would be taken for another route.
    if not id.strip(".") or "/" in id:
        raise Refused(f"There is no job {id!r}.", 404, "job_not_found")
    return f"/jobs/{quote(id, safe='', errors='replace')}"


@dataclass(frozen=True)
class Event:
    name: str
    id: str | None
    data: Json


def follow(routes: Routes, id: str) -> Generator[Event, None, None]:
    """A job's server-sent events up to `end`, across reconnections. Tokens repeat only after a `reset` event."""
    routes.check_reachable()
    path, backoff, timeout = f"{_job_path(id)}/events", routes.backoff(), _STREAM_SILENCE_SECONDS
    headers: dict[str, str] = {}
    while True:
        try:
            with routes.connection.call("GET", path, timeout=timeout, headers=headers, stream=True) as reply:
                for event in _parse_events(reply.iter_content(chunk_size=None)):
                    backoff.reset()
                    if event.id is not None:
                        headers["Last-Event-ID"] = event.id
                    yield event
                    if event.name == "end":
                        return
        except Unavailable as error:
            backoff.pause(error)
            continue
        except requests.RequestException:
            pass
        backoff.pause(Unavailable(f"The coordinator at {routes.connection.url} broke off the stream of {id}."))


def _parse_events(chunks: Iterable[bytes]) -> Iterator[Event]:
    """Yields an event only at its closing blank line, so a truncated one is requested again."""
    rest = b""
    for chunk in chunks:
        *blocks, rest = (rest + chunk).split(b"\n\n")
        for block in blocks:
            fields = dict(line.partition(": ")[::2] for line in block.decode().split("\n"))
            if "data" in fields:
                yield Event(fields["event"], fields.get("id"), json.loads(fields["data"]))
