"""The routes' way to the core: its calls run on its one thread, and slow checks on others."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated, Any, ParamSpec, TypeVar

from fastapi import Depends, Request
from loguru import logger
from sqlalchemy.exc import OperationalError

from ...comm.messages import Delta
from ..core import Core
from ..errors import ApiError, Problem
from ..jobs.job import Job
from ..store.batches import BatchStore
from ..store.errors import cause_of
from ..store.files import FileStore
from ..store.jobs import Submission
from ..store.limits import MAX_QUEUE
from ..text.bodies import ChatBody, CompletionBody
from ..text.model import Model
from ..text.plan import make_plan
from ..watching.readings import Readings
from .courier import ToThread
from .pools import SMALL_BYTES, Pools
from .signals import Signals, after

P = ParamSpec("P")
T = TypeVar("T")

_INLINE_TOKENS = 64


class Service:
    def __init__(
        self,
        core: Core,
        files: FileStore,
        batches: BatchStore,
        signals: Signals,
        thread: ThreadPoolExecutor,
        max_queue: int = MAX_QUEUE,
    ) -> None:
        self.core = core
        self.files = files
        self.batches = batches
        self.signals = signals
        self.pools = Pools()
        self.readings = Readings(core.ledger.metrics)
        self._to_core = ToThread(signals.loop, thread)
        self._max_queue = max_queue
        self._abandoning: set[asyncio.Task[None]] = set()

    def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Awaitable[T]:
        """The call is made even if nobody awaits it."""
        future: asyncio.Future[T] = self.signals.loop.create_future()

        def run() -> None:
            try:
                answer = partial(_unless_cancelled, future, future.set_result, function(*args, **kwargs))
            except Exception as error:
                answer = partial(_unless_cancelled, future, future.set_exception, error)
            self.signals.to_loop.send(answer)

        self._to_core.send(run)
        return future

    async def call_lightly(self, is_light: Callable[[], bool], function: Callable[[], T]) -> T:
        """On the spot if the core is idle and the call will not touch the store: the trip would cost more than it."""
        return function() if self._to_core.idle and is_light() else await self.call(function)

    async def submit(
        self, raw: bytes, body: CompletionBody | ChatBody, *, attached: bool, idempotency_key: str | None = None
    ) -> Job:
        ledger = self.core.ledger

        def look_up() -> Job | Model | None:
            """A retry must find its job even if the request would no longer be accepted."""
            if idempotency_key and (earlier := ledger.earlier(idempotency_key, raw)):
                return earlier
            if self._is_full():
                message = f"The queue is full, at {self._max_queue:,} waiting jobs (--max-queue). Try again later."
                raise ApiError(Problem(429, message, "queue_full"))
            return self.core.catalog.resolve(body.model, announced=attached)

        if isinstance(found := await self.call(look_up), Job):
            return found
        job = Job(id=f"job-{uuid.uuid4().hex[:20]}", model=body.model, created=time.time(), attached=attached)
        if found is not None:
            job.model = found.name
            size = len(raw) + SMALL_BYTES * (body.response_format is not None)  # a short schema can be slow to compile
            job.set_plan(await self.pools.run(size, make_plan, body, found))
        submission = Submission(job, raw, body.preview(), idempotency_key)

        def store() -> Job:
            if self._is_full():  # others came meanwhile
                look_up()
            return ledger.submit(submission)

        return await self.call(store)

    def abandon(self, job: Job) -> None:
        """Cancels a job whose caller has gone, as soon as the store can take note of it."""
        if not job.ended:
            task = asyncio.create_task(self.keep_trying(lambda: self.call(self.core.ledger.cancel, [job.id])))
            self._abandoning.add(task)
            task.add_done_callback(self._abandoning.discard)

    async def ended(self, job: Job, deadline: float | None = None) -> None:
        with self.signals.listen(job.id) as listener:
            while not job.ended and await listener.wait(deadline):
                pass

    async def begun(self, job: Job, deadline: float | None = None) -> None:
        """Until it has output, or has ended."""
        with self.signals.listen(job.id) as listener:
            while not (job.log or job.ended) and await listener.wait(deadline):
                pass

    async def follow(self, job: Job, pulse: float | None = None) -> AsyncIterator[list[Delta]]:
        """What is new in a job's log at each change, and at least every `pulse` seconds, until the job has ended.

        Each reader has only a position, so a slow one holds up nobody.
        """
        read = 0
        with self.signals.listen(job.id) as listener:
            while True:
                ended = job.ended
                deltas = job.log[read:]
                read += len(deltas)
                yield deltas
                if ended:
                    return
                await listener.wait(None if pulse is None else after(pulse))

    async def keep_trying(self, work: Callable[[], Awaitable[None]]) -> None:
        trouble = ""
        while not self.signals.closed:
            try:
                await work()
                return
            except OperationalError as error:  # a full disk or an absent server, which may last long
                if trouble != (trouble := cause_of(error)):
                    logger.error("Background work is waiting for the store: {}", trouble)
            except Exception:
                if self.signals.closed:
                    return
                logger.exception("Background work failed, and will be tried again")
            await asyncio.sleep(1)

    def _is_full(self) -> bool:
        return self.core.ledger.store.queue_length() >= self._max_queue


async def written(write: Callable[[list[Delta]], T], deltas: list[Delta]) -> T:
    """A few tokens are written on the spot, but a long prompt's would hold up the event loop."""
    if any(delta.number == 0 for delta in deltas) or sum(len(delta.tokens) for delta in deltas) > _INLINE_TOKENS:
        return await asyncio.to_thread(write, deltas)
    return write(deltas)


def _unless_cancelled(future: asyncio.Future[Any], settle: Callable[[T], None], outcome: T) -> None:
    if not future.cancelled():
        settle(outcome)


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


Served = Annotated[Service, Depends(_service)]
