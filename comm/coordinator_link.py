"""A worker's HTTP calls to its coordinator: join, poll, report, deliver results and leave."""

import io
import threading
import uuid
from typing import Any, TypeVar

import msgspec

from .http import PROXY_LIMIT, Connection, Refused, Unavailable
from .messages import (
    MEDIA_TYPE,
    PART_BYTES,
    POLL_SECONDS,
    PROTOCOL,
    Instruction,
    JoinResponse,
    MetadataUpload,
    Part,
    Poll,
    Report,
    Results,
    ResultsAck,
    WorkerInfo,
)

Reply = TypeVar("Reply", bound=msgspec.Struct)


class CoordinatorLink:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._id = uuid.uuid4().hex
        self.url = connection.url

    def join(self, worker: WorkerInfo) -> JoinResponse:
        return self._request(f"join?protocol={PROTOCOL}", worker, JoinResponse)

    def upload(self, metadata: MetadataUpload) -> None:
        self._send("metadata", metadata, timeout=120)

    def poll(self, poll: Poll) -> Instruction:
        return self._request("poll", poll, Instruction, timeout=POLL_SECONDS + 5)

    def report(self, report: Report) -> None:
        """Reports a change at once, while a long poll is still waiting."""
        self._send("report", report)

    def deliver(self, results: Results) -> ResultsAck:
        return self._request("results", results, ResultsAck, timeout=60)

    def leave(self, report: Report) -> None:
        self._send("leave", report, timeout=2)

    def _request(self, route: str, message: msgspec.Struct, reply_type: type[Reply], timeout: float = 10) -> Reply:
        try:
            return msgspec.msgpack.decode(self._send(route, message, timeout), type=reply_type)
        except msgspec.DecodeError as error:
            raise Unavailable(f"What answered at {self.url} sent no {reply_type.__name__} ({error}).") from None

    def _send(self, route: str, message: msgspec.Struct, timeout: float = 10) -> bytes:
        data = msgspec.msgpack.encode(message)
        if len(data) <= PART_BYTES:
            return self._post(route, data, {}, timeout)
        sender, name = f"{self._id}-{threading.get_ident()}", uuid.uuid4().hex
        for offset in range(0, len(data), PART_BYTES):
            end, query = offset + PART_BYTES, msgspec.structs.asdict(Part(sender, name, offset))
            reply = self._post(route if end >= len(data) else "part", data[offset:end], query, timeout)
        return reply

    def _post(self, route: str, data: bytes, query: dict[str, Any], timeout: float) -> bytes:
        # As a file it goes out in blocks, each with its own timeout, so a large one survives a slow link.
        options: dict[str, Any] = {"data": io.BytesIO(data), "headers": {"Content-Type": MEDIA_TYPE}, "params": query}
        try:
            return self._connection.call(
                "POST", f"/workers/{route}", timeout=timeout, media_types=[MEDIA_TYPE], **options
            ).content
        except Refused as error:
            if error.code == PROXY_LIMIT:  # a worker has nothing else to send, so it waits for the limit to be raised
                raise Unavailable(str(error)) from None
            raise
