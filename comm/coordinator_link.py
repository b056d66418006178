"""A worker's calls to its coordinator."""

import io

import msgspec

from .http import Connection
from .messages import (
    MEDIA_TYPE,
    POLL_SECONDS,
    PROTOCOL,
    CardUpload,
    Instruction,
    Poll,
    Receipt,
    Report,
    Results,
    Welcome,
    WorkerInfo,
)


class CoordinatorLink:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.url = connection.url

    def join(self, worker: WorkerInfo) -> Welcome:
        return msgspec.msgpack.decode(self._post(f"join?protocol={PROTOCOL}", worker), type=Welcome)

    def upload(self, card: CardUpload) -> None:
        self._post("card", card, timeout=120)

    def poll(self, poll: Poll) -> Instruction:
        return msgspec.msgpack.decode(self._post("poll", poll, timeout=POLL_SECONDS + 5), type=Instruction)

    def report(self, report: Report) -> None:
        """Tells of a change now, while a poll is still waiting."""
        self._post("report", report)

    def deliver(self, results: Results) -> Receipt:
        return msgspec.msgpack.decode(self._post("results", results, timeout=60), type=Receipt)

    def leave(self, report: Report) -> None:
        self._post("leave", report, timeout=2)

    def _post(self, route: str, message: msgspec.Struct, timeout: float = 10) -> bytes:
        # As a file it goes out in blocks, each with its own timeout, so a large one survives a slow link.
        body, headers = io.BytesIO(msgspec.msgpack.encode(message)), {"Content-Type": MEDIA_TYPE}
        return self._connection.call("POST", f"/workers/{route}", data=body, headers=headers, timeout=timeout).content
