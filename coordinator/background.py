"""Background tasks: the core's tick, deferred checks of jobs, pruning of the store, and garbage collection."""

import asyncio
import ctypes
import gc
import platform
import sys
import time
from typing import NoReturn

from sqlalchemy import Engine, select
from sqlalchemy.exc import DBAPIError, OperationalError

from .access import current_owner
from .errors import ApiError, refusal
from .metrics import INTERVAL_SECONDS
from .protocol.bodies import parse_body
from .protocol.job import Job
from .protocol.job_spec import JobSpec, make_spec
from .protocol.json_limits import decode_measured
from .protocol.model import RegisteredModel
from .service.pools import MEDIUM_BYTES, SMALL_BYTES
from .service.service import Service
from .store.database import checkpoint, location_of
from .store.errors import StoreError, Superseded, cause_of
from .store.files import FileStore, is_blob
from .store.retention import Retention
from .topics import UNCHECKED

_TICK_SECONDS = 0.25
_SWEEP_SECONDS = 2.0
_WATCH_SECONDS = 0.5
_PRUNE_SECONDS = 60.0
_PRUNE_PAUSE_SECONDS = 0.02  # between slices
_CHECKED_AT_ONCE = 128

_Waiting = tuple[Job, bytes, RegisteredModel | ApiError]  # with its request as stored

_GC_SECONDS = 0.1
_GC_ROUNDS = 20  # between measurements of the heap's size, each of which walks its pools
_HEAP_GROWTH = 1.5  # the factor that triggers a full collection
_M_MMAP_THRESHOLD = -3  # from malloc.h


class BackgroundTasks:
    def __init__(self, service: Service, engine: Engine, keep_days: float) -> None:
        self._service = service
        self._core = service.core
        self._engine = engine
        self._keep_seconds = keep_days * 86400

    async def run(self) -> None:
        tasks = (self._tick, self._check_jobs, self._sweep_files, self._keep_history, self._prune)
        await asyncio.gather(*map(self._service.retry_forever, tasks))

    async def watch_store(self) -> NoReturn:
        """Keeps the database's lock and checkpoints it. Raises `StoreError` if the coordinator must stop."""
        while True:
            await asyncio.to_thread(self._touch)
            await asyncio.sleep(_WATCH_SECONDS)

    def _touch(self) -> None:
        """A restarted PostgreSQL server has forgotten our lock, and connecting takes it again."""
        try:
            with self._engine.connect() as db:
                db.execute(select(1))
                checkpoint(db)
        except DBAPIError as error:
            if isinstance(error.orig, Superseded):
                message = f"Stopped writing to {location_of(self._engine)}: {cause_of(error)}."
                raise StoreError(f"{message} If no other is running, start this one again.") from None

    async def _prune(self) -> None:
        retention = Retention(self._engine)
        while self._keep_seconds:
            if (removal := await asyncio.to_thread(retention.next_removal, time.time() - self._keep_seconds)) is None:
                await asyncio.sleep(min(_PRUNE_SECONDS, max(self._keep_seconds, _WATCH_SECONDS)))
            else:
                await self._service.call(retention.remove, removal)
                await asyncio.sleep(_PRUNE_PAUSE_SECONDS)

    async def _tick(self) -> NoReturn:
        while True:
            await self._service.call(self._core.tick)
            await asyncio.sleep(_TICK_SECONDS)

    async def _sweep_files(self) -> NoReturn:
        while True:
            if not await self._service.call(self._service.files.sweep, time.time()):
                await asyncio.sleep(_SWEEP_SECONDS)

    async def _keep_history(self) -> NoReturn:
        def sample() -> None:
            self._core.metrics.history.close_interval(time.time(), self._core.jobs.store.counts().get("submitted", 0))

        while True:
            await asyncio.sleep(INTERVAL_SECONDS)
            await self._service.call(sample)

    async def _check_jobs(self) -> NoReturn:
        """Checks and tokenizes the jobs that were stored before their model's metadata came."""
        with self._service.signals.listen(UNCHECKED) as listener:
            while True:
                waiting = await self._service.call(self._unchecked)
                short = [each for each in waiting if _size(each[1]) <= SMALL_BYTES]
                await self._check(short, SMALL_BYTES + 1)
                # Long ones go one per round, since a spec can be many times the size of its request.
                if long := next((each for each in waiting if _size(each[1]) > SMALL_BYTES), None):
                    await self._check([long], _size(long[1]))
                if not waiting:
                    await listener.wait()

    async def _check(self, waiting: list[_Waiting], size: int) -> None:
        service = self._service
        async with service.pools.acquire(size):
            checked = await service.pools.run(size, _check_all, waiting, service.files)
            await service.call(self._core.jobs.check, checked)

    def _unchecked(self) -> list[_Waiting]:
        waiting: list[_Waiting] = []
        for job, request in self._core.jobs.unchecked(_CHECKED_AT_ONCE):
            try:
                if model := self._core.catalog.resolve(job.model, announced=False):
                    waiting.append((job, request, model))
            except ApiError as error:
                waiting.append((job, request, error))
        return waiting


def _size(request: bytes) -> int:
    return MEDIUM_BYTES + 1 if is_blob(request) else len(request)


def _check_all(waiting: list[_Waiting], files: FileStore) -> list[tuple[Job, tuple[str, JobSpec] | ApiError]]:
    def result(job: Job, request: bytes, model: RegisteredModel | ApiError) -> tuple[str, JobSpec] | ApiError:
        current_owner.set(job.owner)
        if isinstance(model, ApiError):
            return model
        try:
            return model.name, make_spec(parse_body(decode_measured(files.whole(request))), model)
        except OperationalError:
            raise  # the store's trouble, not the request's
        except Exception as error:
            return ApiError(refusal(error))

    return [(job, result(job, request, model)) for job, request, model in waiting]


def fix_mmap_threshold() -> None:
    """Otherwise, once it has freed one, glibc keeps buffers of up to 32 MB for reuse in each thread's arena."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 20)


async def collect_garbage(every: float = _GC_SECONDS) -> NoReturn:
    """Runs the garbage collector often, so that each pause is short.

    Python collects only when objects have grown in number, which they do not while long polls replace each other.
    It would then walk all the open polls at once, for up to half a second with 500 workers.
    """
    gc.freeze()  # a full collection would walk through every imported module, for a tenth of a second
    gc.set_threshold(20_000, 20)  # so that a burst of work is seldom interrupted
    least = sys.getallocatedblocks()
    while True:
        for _ in range(_GC_ROUNDS):
            await asyncio.sleep(every)
            gc.collect(1)
        # Those collections reset the count by which Python would start a full one.
        size = sys.getallocatedblocks()
        least = min(least, size)
        if size > _HEAP_GROWTH * least:
            gc.collect()
            least = sys.getallocatedblocks()
