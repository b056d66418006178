import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from queue import SimpleQueue

from loguru import logger

from ..comm.coordinator_link import CoordinatorLink
from ..comm.http import Refused, TowlineError, Unavailable
from ..comm.messages import POLL_SECONDS, Instruction, MetadataUpload, ModelMetadata, Poll, Report, WorkerInfo
from .events import Event

RETRY_SECONDS = 0.5


class Poller:
    """The main thread sets `poll` and `metadata_by_model`. `run_polls` and `run_reports` each need a thread."""

    def __init__(self, link: CoordinatorLink, info: WorkerInfo, poll: Poll, emit: Callable[[Event], None]) -> None:
        self.poll = poll
        self.leaving = False  # stops the polls, so that it does not join again
        self.metadata_by_model: dict[str, ModelMetadata] = {}
        self.applied: SimpleQueue[None] = SimpleQueue()  # the main thread has acted on an instruction
        self.reports: SimpleQueue[Report] = SimpleQueue()
        self._link = link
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
                    self._link.report(report)

    def _poll_once(self) -> Instruction:
        if not self._joined:
            self._emit(self._link.join(self._info))
            self._joined = True
            logger.info("Joined {} as {}", self._link.url, self._info.id)
        instruction = self._link.poll(self.poll)
        if instruction.metadata_wanted:
            self._upload_metadata(
                MetadataUpload(self.poll.report, instruction.model, self.metadata_by_model[instruction.model])
            )
        return instruction

    def _upload_metadata(self, metadata: MetadataUpload) -> None:
        """On a slow link this can outlast the silence timeout, so it runs on another thread while polls go on."""
        upload = self._upload or self._uploader.submit(self._link.upload, metadata)
        self._upload = None if wait([upload], POLL_SECONDS).done else upload
        if self._upload is None:
            upload.result()
