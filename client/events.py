"""A job's server-sent events, as one stream however often its connection breaks."""

import json
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass

import requests

from ..comm.http import Unavailable
from .records import Json
from .routes import Routes, job_path

_SILENCE_SECONDS = 45  # three of the coordinator's pulses


@dataclass(frozen=True)
class Event:
    name: str
    id: str | None
    data: Json


def follow(routes: Routes, id: str) -> Generator[Event, None, None]:
    """Gives no tokens twice, unless after a `reset` event, and stops after the `end` event."""
    routes.greet()
    path, patience = f"{job_path(id)}/events", routes.patience()
    headers: dict[str, str] = {}
    while True:
        try:
            with routes.connection.call("GET", path, timeout=_SILENCE_SECONDS, headers=headers, stream=True) as reply:
                for event in _parse(reply.iter_content(chunk_size=None)):
                    patience.renew()
                    if event.id is not None:
                        headers["Last-Event-ID"] = event.id
                    yield event
                    if event.name == "end":
                        return
        except Unavailable as error:
            patience.pause(error)
            continue
        except requests.RequestException:
            pass
        patience.pause(Unavailable(f"The coordinator at {routes.connection.url} broke off the stream of {id}."))


def _parse(chunks: Iterable[bytes]) -> Iterator[Event]:
    """An event counts only once its blank line has come, so one that is cut short is asked for again."""
    rest = b""
    for chunk in chunks:
        *blocks, rest = (rest + chunk).split(b"\n\n")
        for block in blocks:
            fields = dict(line.partition(": ")[::2] for line in block.decode().split("\n"))
            if "data" in fields:
                yield Event(fields["event"], fields.get("id"), json.loads(fields["data"]))
