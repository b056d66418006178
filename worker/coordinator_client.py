"""A worker's HTTP calls to its coordinator: join, poll, report, deliver results and leave."""

import io
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

import msgspec
from loguru import logger

from ..comm.http import PROXY_LIMIT, Connection, Refused, Target, TowlineError, Unavailable
from ..comm.messages import (
    MEDIA_TYPE,
    PART_BYTES,
    POLL_SECONDS,
    PROTOCOL,
    Instruction,
    JoinResponse,
    MetadataUpload,
    ModelMetadata,
    Part,
    Poll,
    Report,
    Results,
    ResultsAck,
    WorkerInfo,
    without_keys,
)
from ..comm.tunnel import RelayClient
from .events import Event, ModelRefused, Refusal

Reply = TypeVar("Reply", bound=msgspec.Struct)


class CoordinatorClient:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._id = uuid.uuid4().hex
        self.relays = RelayClient(connection)

    @property
    def target(self) -> Target:
        return self._connection.target  # which changes if a coordinator on this machine is found later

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
            raise Unavailable(f"What answered at {self.target.url} sent no {reply_type.__name__} ({error}).") from None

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


RETRY_SECONDS = 0.5


class Poller:
    """The main thread sets `poll` and `metadata_by_model`. `run_polls` and `run_reports` each need a thread."""

    def __init__(
        self, coordinator: CoordinatorClient, info: WorkerInfo, poll: Poll, emit: Callable[[Event], None]
    ) -> None:
        self.poll = poll
        self.leaving = False  # stops the polls, so that it does not join again
        self.metadata_by_model: dict[str, ModelMetadata] = {}
        self.applied: SimpleQueue[None] = SimpleQueue()  # the main thread has acted on an instruction
        self.reports: SimpleQueue[Report] = SimpleQueue()
        self._coordinator = coordinator
        self._info = info
        self._emit = emit
        self._joined = False
        self._uploader = ThreadPoolExecutor(1, "upload")
        self._upload: Future[None] | None = None

    def run_polls(self) -> None:
        last_error = ""
        while not self.leaving:
            try:
                instruction = self._poll_once()
            except TowlineError as error:
                if isinstance(error, Refused) and error.code == "unknown_worker":
                    self._joined = False
                elif isinstance(error, Refused) and error.code != "id_in_use":
                    raise
                elif str(error) != last_error:
                    last_error = str(error)
                    logger.warning("{} Trying again.", last_error)
                time.sleep(RETRY_SECONDS)
                continue
            if last_error:
                last_error = ""
                logger.info("The coordinator answers")
            self._emit(instruction)
            self.applied.get()

    def run_reports(self) -> None:
        while True:
            report = self.reports.get()
            if self.reports.empty() and self._joined:
                with suppress(Unavailable, Refused):  # the next poll carries the same report
                    self._coordinator.report(report)

    def _poll_once(self) -> Instruction:
        if not self._joined:
            self._emit(self._coordinator.join(self._info))
            self._joined = True
            logger.info("Joined {} as {}", self._coordinator.target.url, self._info.id)
        instruction = self._coordinator.poll(self.poll)
        if instruction.metadata_wanted and (metadata := self.metadata_by_model.get(instruction.model)):
            self._upload_metadata(MetadataUpload(self.poll.report, instruction.model, metadata))
        return instruction

    def _upload_metadata(self, metadata: MetadataUpload) -> None:
        """On a slow link this can outlast the silence timeout, so it runs on another thread while polls go on."""
        upload = self._upload or self._uploader.submit(self._send_metadata, metadata)
        self._upload = None if wait([upload], POLL_SECONDS).done else upload
        if self._upload is None:
            upload.result()

    def _send_metadata(self, upload: MetadataUpload) -> None:
        try:
            self._coordinator.upload(upload)
        except Refused as error:  # a worker with no `--model` outlasts any model
            if self._info.model or error.code == "unknown_worker":
                raise
            self._emit(ModelRefused(upload.model, Refusal(without_keys(str(error)), may_pass=True)))
