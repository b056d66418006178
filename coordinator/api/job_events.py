"""A job's server-sent events, for a reader who may come back for the rest."""

import re
import zlib
from collections.abc import AsyncGenerator

from ...comm.messages import Delta
from ..errors import bad_request
from ..jobs.job import Job, Status
from ..protocol.replies import ChunkWriter, chunk
from .http import event
from .service import Service

_EVENT_ID = re.compile(r"(?P<counts>\d{1,11}(?:\.\d{1,11})*)(?:-(?P<checksum>[0-9a-f]{8}))?", re.ASCII)


class JobEvents:
    """An event's id says how many tokens of each sequence the reader has, with a checksum of them.

    Tokens that were lost and computed again can differ in 16 bits, and the checksum is how a reader gets to know.
    """

    def __init__(self, service: Service, job: Job, last_event_id: str) -> None:
        self._service = service
        self._job = job
        self._status: Status | None = None  # that the reader was told
        self._seen: list[int] = []  # for each sequence: its tokens, and one more once it has ended
        self._claimed: str | None = None
        self._checksums: list[int] = []
        self._checksum = 0
        if last_event_id:
            match = _EVENT_ID.fullmatch(last_event_id)
            if match is None or (job.planned and match["counts"].count(".") + 1 != len(job.outputs)):
                raise bad_request(f"That Last-Event-ID is not one of job {job.id}.", "Last-Event-ID")
            self._seen, self._claimed = list(map(int, match["counts"].split("."))), match["checksum"]

    async def until_the_end(self) -> AsyncGenerator[bytes]:
        job, service = self._job, self._service
        with service.signals.listen(job.id) as listener:
            while self._seen and not job.ended and not self._caught_up():
                if status := self._status_event():
                    yield status
                await listener.wait()
        if self._seen and not self._caught_up():
            return  # it failed or was cancelled, and so has no result to contradict
        log = job.log
        if self._seen and not self._matches():
            yield self._reset()
        while True:
            if job.log is not log:  # it has been planned anew
                log = job.log
                if self._seen:
                    yield self._reset()
            async for part in self._follow():
                yield part
            if job.log is log:
                return

    async def _follow(self) -> AsyncGenerator[bytes]:
        job, service = self._job, self._service
        writer: ChunkWriter | None = None
        async for deltas in service.follow(job):
            if status := self._status_event():
                yield status
            # Under `best_of`, which choices are kept is known only at the end.
            if not deltas or job.plan.kept < job.plan.choices:
                continue
            if writer is None:
                model = await service.call(service.core.catalog.require, job.model)
                if model.metadata.fingerprint != job.plan.fingerprint:  # its tokenizer may be another
                    if self._seen:
                        yield self._reset()
                    continue
                writer = ChunkWriter(job, model, self._seen)
            if choices := await service.written(job, writer.write_all, deltas):
                self._advance(writer.position, deltas)
                yield event(chunk(job, choices), "tokens", f"{'.'.join(map(str, self._seen))}-{self._checksum:08x}")

    def _status_event(self) -> bytes | None:
        if self._job.ended or self._status == (status := self._job.status):
            return None
        self._status = status
        return event({"id": self._job.id, "status": status}, "status")

    def _reset(self) -> bytes:
        self._seen, self._checksums = [], []
        return event({"id": self._job.id, "status": self._job.status}, "reset", "")

    def _caught_up(self) -> bool:
        """Whether the job has again as much as the reader, or has ended those sequences sooner."""
        outputs = self._job.outputs
        pairs = zip(outputs, self._seen, strict=False)
        return bool(outputs) and all(output.ending or len(output.tokens) >= seen for output, seen in pairs)

    def _matches(self) -> bool:
        outputs = self._job.outputs
        if len(outputs) != len(self._seen):
            return False
        if any(seen > len(output.tokens) + 1 for output, seen in zip(outputs, self._seen, strict=True)):
            return False
        self._start_checksum()
        return self._claimed == f"{self._checksum:08x}"

    def _start_checksum(self) -> None:
        job = self._job
        self._checksums = [zlib.crc32(job.outputs[n].tokens.ids[:seen], n) for n, seen in enumerate(self._seen)]
        self._checksum = sum(self._checksums, zlib.crc32(job.plan.fingerprint.encode())) % 2**32

    def _advance(self, position: list[int], deltas: list[Delta]) -> None:
        before, self._seen = self._seen, position
        if not self._checksums:
            self._start_checksum()
            return
        for index in {delta.index for delta in deltas}:
            old = self._checksums[index]
            new = zlib.crc32(self._job.outputs[index].tokens.ids[before[index] : position[index]], old)
            self._checksums[index], self._checksum = new, (self._checksum + new - old) % 2**32
