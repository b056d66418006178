"""Advances every unfinished batch, a slice at a time: work on some thread, then one short write on the core's."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import closing
from functools import partial
from typing import Any, NoReturn

from msgspec.structs import replace

from ..access import current_owner
from ..errors import ApiError, Problem
from ..protocol.model import RegisteredModel
from ..service.bridge import after
from ..service.pools import MEDIUM_BYTES
from ..service.service import Service
from ..service.turns import FairSemaphore
from ..store.batches import MAX_REQUESTS, Batch, Cursor, OutputChunk, Progress, Stop
from ..topics import NEW_BATCH, UNCHECKED
from .jsonl import Models, ParsedSlice, Request, Slice, make_jobs, read_request, read_slice, refuse_repeats, write_chunk

# A batch keeps only so many jobs queued, so that batches take turns and a large one stops as fast as a small one.
_QUEUED_JOBS = 1024
_JOBS_AT_ONCE = 128
_REPORTED_AT_ONCE = 512
_PAUSE_SECONDS = 0.05  # between checks of a batch whose jobs keep ending


class BatchRunner:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._store = service.batches
        self._lock = FairSemaphore()  # one slice in memory at a time, however many batches there are

    async def run(self) -> NoReturn:
        following: set[str] = set()
        with self._service.signals.listen(NEW_BATCH) as listener:
            async with asyncio.TaskGroup() as tasks:
                while True:
                    active = await asyncio.to_thread(self._store.active)
                    for id in active:
                        if id not in following:
                            tasks.create_task(self._service.retry_forever(partial(self._follow, id)))
                    following = set(active)
                    await listener.wait()
        raise AssertionError("a task group hides no exception")

    async def _follow(self, id: str) -> None:
        current_owner.set((await asyncio.to_thread(self._store.find, id)).owner)
        with self._service.signals.listen(id, UNCHECKED) as listener:
            while True:
                async with self._lock:
                    batch = await asyncio.to_thread(self._store.find, id)
                    if batch.progress.phase == "done":
                        return
                    moved = await self._advance(batch)
                if not moved:
                    await listener.wait(after(batch.options.expires - time.time()))
                    await asyncio.sleep(_PAUSE_SECONDS)

    async def _advance(self, batch: Batch) -> bool:
        """Does one slice of work. Returns whether there was any."""
        call, phase = self._service.call, batch.progress.phase
        if phase == "counting":
            await call(self._store.advance, batch.id, await asyncio.to_thread(self._count, batch))
            return True
        if phase == "writing":
            chunk = await asyncio.to_thread(self._next_chunk, batch)
            await (call(self._store.append, batch, chunk) if chunk else call(self._store.finish, batch, time.time()))
            return True
        counts = await asyncio.to_thread(self._store.count_jobs, batch.id, ["submitted", "running"])
        queued, running = counts["submitted"], counts["running"]
        if phase == "draining" and not queued + running:
            await call(self._store.begin_writing, batch, time.time())
        elif batch.stop is None and time.time() >= batch.options.expires:
            await call(self._store.stop, batch.id, Stop("expired", time.time()))
        elif batch.stop is not None and queued + running:
            async with self._service.large_jobs.acquire():
                await call(self._service.core.jobs.cancel_batch, batch.id, _JOBS_AT_ONCE)
        # Before the first model has come, every request would fail for naming an unknown one.
        elif phase == "feeding" and queued < _QUEUED_JOBS and (batch.stop or await self._knows_models()):
            await self._feed(batch)
        else:
            return False
        return True

    async def _knows_models(self) -> bool:
        return bool(await self._service.call(self._service.core.catalog.names))

    def _count(self, batch: Batch) -> Progress:
        """A file with too many requests must fail before any has run."""
        read = self._read(batch, MAX_REQUESTS + 1 - batch.progress.total)
        progress = replace(batch.progress, cursor=read.end, total=batch.progress.total + len(read.lines))
        if progress.total > MAX_REQUESTS:
            message = f"A batch can hold {MAX_REQUESTS:,} requests, and line {read.end.line} is one more. Split it."
            problem = Problem(400, message, "too_many_requests", "input_file_id")
        elif not read.last:
            return progress
        elif not progress.total:
            problem = Problem(400, "The file holds no requests. Put one on each line.", "empty_file", "input_file_id")
        else:
            return replace(progress, phase="feeding", cursor=Cursor(), started=time.time())
        return replace(progress, phase="done", total=0, problem=problem, ended=time.time())

    async def _feed(self, batch: Batch) -> None:
        read = await asyncio.to_thread(self._read, batch, _REPORTED_AT_ONCE if batch.stop else _JOBS_AT_ONCE)
        longest, pools = max((len(line.data or b"") for line in read.lines), default=0), self._service.pools
        if longest <= MEDIUM_BYTES:
            await self._make_jobs(batch, read, asyncio.to_thread)
            return
        async with pools.acquire(longest):  # a long line takes as much memory as a large body
            await self._make_jobs(batch, read, partial(pools.run, longest))

    async def _make_jobs(self, batch: Batch, read: Slice, run: Callable[..., Awaitable[Any]]) -> None:
        requests = await run(self._requests, batch, read)
        names = {request.body.model for request in requests if not isinstance(request.body, Problem)}
        models = await self._service.call(self._resolve, names)
        parsed = await run(make_jobs, batch, requests, models, read.end)
        skipped = [entry.problem for entry in parsed.entries].count(batch.stop.problem) if batch.stop else 0
        progress = replace(
            batch.progress,
            phase="draining" if read.last and parsed.end == read.end else "feeding",
            cursor=parsed.end,
            refused=batch.progress.refused + len(parsed.entries) - len(parsed.submissions),
            skipped=batch.progress.skipped + skipped,
        )
        await self._service.call(self._admit, batch.id, parsed, progress)

    def _requests(self, batch: Batch, read: Slice) -> list[Request]:
        requests = [read_request(line, batch) for line in read.lines]
        earlier = self._store.first_lines(batch.id, [request.custom_id for request in requests if request.custom_id])
        return refuse_repeats(requests, earlier)

    def _resolve(self, names: Collection[str | None]) -> Models:
        def resolve(name: str | None) -> RegisteredModel | Problem | None:
            try:
                return self._service.core.catalog.resolve(name, announced=True)
            except ApiError as error:
                return error.problem

        return {name: resolve(name) for name in names}

    def _admit(self, id: str, parsed: ParsedSlice, progress: Progress) -> None:
        self._store.feed(id, parsed.entries, parsed.submissions, progress)
        self._service.core.jobs.announce([submission.job for submission in parsed.submissions])

    def _read(self, batch: Batch, limit: int) -> Slice:
        at = batch.progress.cursor
        with self._service.files.open(batch.input_file, at.offset) as source:
            return read_slice(source, at, limit)

    def _next_chunk(self, batch: Batch) -> OutputChunk | None:
        with closing(self._store.outcomes(batch.id, _REPORTED_AT_ONCE)) as outcomes:
            return write_chunk(batch, outcomes, self._service.files.read)
