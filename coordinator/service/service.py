"""The asynchronous interface to the core: its calls run on its one thread, and slow work on thread pools."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, ParamSpec, TypeVar

from loguru import logger
from sqlalchemy import Engine
from sqlalchemy.exc import OperationalError

from ...comm.messages import Delta
from ..access import Caller, current_owner
from ..cluster.stats import StatsTracker
from ..core import Core
from ..errors import ApiError, Problem, conflict
from ..protocol.bodies import ChatBody, CompletionBody
from ..protocol.constraints import grammar, grammar_is_new, may_need_grammar
from ..protocol.job import Job
from ..protocol.job_spec import make_spec
from ..protocol.json_limits import same_json
from ..protocol.model import RegisteredModel
from ..protocol.replies import SLICE_COST, delta_cost, log_slices, reply_cost, reply_pieces, write_replies
from ..store.batches import BatchStore
from ..store.errors import cause_of
from ..store.files import FileStore, is_blob
from ..store.jobs import TRANSIENT, End, Submission
from ..store.keys import KeyStore
from .admission import Admission
from .blobs import Blobs
from .bridge import Signals, ThreadBridge
from .pools import MEDIUM_BYTES, Pools, Throttle
from .turns import has_room

P = ParamSpec("P")
T = TypeVar("T")

_INLINE_COST = 512
_BYTES_PER_COST = 2  # of a request that takes as long to check as a token takes to write
_LONG_REPLY_SECONDS = 0.02


class Service:
    def __init__(
        self, core: Core, engine: Engine, signals: Signals, thread: ThreadPoolExecutor, max_queue: int
    ) -> None:
        self.core = core
        self.files = FileStore(engine)
        self.batches = BatchStore(engine)
        self.keys = KeyStore(engine)
        self.signals = signals
        self.pools = Pools()
        self.blobs = Blobs(self.files, self.pools, self.call)
        self.tracker = StatsTracker(core.metrics)
        self._to_core = ThreadBridge(signals.loop, thread)
        self._max_queue = max_queue
        self.admission = Admission()
        self.large_jobs = Throttle()
        self._abandoning: set[asyncio.Task[None]] = set()
        self._writing: dict[Job, asyncio.Task[None]] = {}  # long replies

    def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Awaitable[T]:
        """Runs the function on the core's thread, even if nobody awaits the result."""
        future: asyncio.Future[T] = self.signals.loop.create_future()

        def run() -> None:
            try:
                answer = partial(_unless_cancelled, future, future.set_result, function(*args, **kwargs))
            except Exception as error:
                answer = partial(_unless_cancelled, future, future.set_exception, error)
            self.signals.to_loop.send(answer)

        self._to_core.send(run)
        return future

    async def call_inline_if(self, is_light: Callable[[], bool], function: Callable[[], T]) -> T:
        """Runs it on the event loop if the core is idle and it needs no store, as the thread switch would cost more."""
        return function() if self._to_core.idle and is_light() else await self.call(function)

    async def submit(
        self,
        raw: bytes,
        body: CompletionBody | ChatBody,
        *,
        owner: str,
        attached: bool,
        idempotency_key: str | None = None,
        id: str | None = None,
    ) -> Job:
        jobs = self.core.jobs

        def look_up() -> Job | RegisteredModel | None:
            """A retry must find its job even if the request would no longer be accepted."""
            if idempotency_key and (earlier := jobs.earlier(idempotency_key, owner)):
                return earlier
            if self._is_full(owner):
                message = f"The queue is full, at {self._max_queue:,} waiting jobs (--max-queue). Try again later."
                raise ApiError(Problem(429, message, "queue_full"))
            return self.core.catalog.resolve(body.model, announced=attached)

        if isinstance(found := await self.call(look_up), Job):
            return await self._repeated(found, raw)
        id = id or f"job-{uuid.uuid4().hex[:20]}"
        job = Job(id=id, model=body.model, created=time.time(), owner=owner, attached=attached)
        if found is not None:
            job.model = found.name
            if (
                len(raw) <= MEDIUM_BYTES
                and may_need_grammar(body)
                and await self.pools.run(len(raw), grammar_is_new, body, found)
            ):
                await self.pools.schemas.run(grammar, body, found)
            spec = await self.pools.run(len(raw), make_spec, body, found)
            if attached:
                self.admission.admit(job, spec)
            job.set_spec(spec)
        submission = Submission(job, await self.blobs.put_bytes(job.id, raw), body.preview(), idempotency_key)

        def store() -> Job:
            if self._is_full(owner):  # others came meanwhile
                self.files.discard(submission.request)
                look_up()
            return jobs.submit(submission)

        stored = await self.call(store)
        return stored if stored.id == job.id else await self._repeated(stored, raw)

    async def require_visible(self, id: str, caller: Caller) -> None:
        """Call it before anything else with a job's id from a request. An owner never changes, so once is enough."""
        if not caller.is_operator:
            await self.call(self.core.jobs.require_owner, id, caller.user)

    async def call_on_job(self, id: str, function: Callable[[], T]) -> T:
        """For a call that loads or changes a job. A large job keeps the core busy, so those calls are throttled."""
        store = self.core.jobs.store
        if done := await self.call(lambda: [] if store.size(id) > MEDIUM_BYTES else [function()]):
            return done[0]
        async with self.large_jobs.acquire():
            return await self.call(function)

    async def _repeated(self, job: Job, raw: bytes) -> Job:
        """The job that an idempotency key already names, if it came from the same request."""
        first = (await self.call(self.core.jobs.record, job.id)).request or b""
        size = MEDIUM_BYTES + 1 if is_blob(first) else max(len(first), len(raw))
        if not await self.pools.run(size, lambda: same_json(self.files.whole(first), raw)):
            raise conflict(f"This Idempotency-Key made job {job.id}, from another request.", "key_reused")
        return job

    async def replies(self, finished: list[tuple[Job, RegisteredModel]]) -> dict[str, bytes]:
        """Returns the short replies. A long one is written by a task that ends its job, so it delays no others."""
        short, writing = [], []
        for job, model in finished:
            if job not in self._writing and reply_cost(job) <= SLICE_COST:
                short.append((job, model))
                continue
            if job not in self._writing:
                self._writing[job] = asyncio.create_task(self._finish(job, model))
            writing.append(self._writing[job])
        if writing:  # the last stage asks again at once, until the job has ended
            await asyncio.wait(writing, timeout=_LONG_REPLY_SECONDS)
        return await self.pools.run(0, write_replies, short)

    async def _finish(self, job: Job, model: RegisteredModel) -> None:
        def end(result: bytes) -> None:
            if job.ended:  # it was cancelled or deleted meanwhile
                self.files.discard(result)
            else:
                self.core.jobs.end([End(job, "finished", result=result)])

        async def write() -> None:
            if not job.ended:
                size = reply_cost(job) * _BYTES_PER_COST
                await self.call(end, await self.blobs.put(job.id, reply_pieces(job, model), size))

        current_owner.set(job.owner)
        try:
            await self.retry_forever(write)
        finally:
            del self._writing[job]

    async def made_by(self, job: Job) -> RegisteredModel | None:
        """The model that reads a job's tokens, unless its weights are gone."""
        return job.made_by or await self.call(lambda: self.core.jobs.made_by(job) if job.checked else None)

    async def cancel(self, id: str) -> None:
        await self.call_on_job(id, lambda: self.core.jobs.cancel([id]))

    def abandon(self, job: Job) -> None:
        """Cancels a job whose caller has gone, or deletes a transient one, retrying until the store can be written."""
        jobs, is_transient = self.core.jobs, job.id.startswith(TRANSIENT)

        def let_go() -> None:  # it holds the job, which is thus found even if it has been deleted meanwhile
            if is_transient:
                jobs.delete(job.id)
            else:
                jobs.cancel([job.id])

        if is_transient or not job.ended:
            task = asyncio.create_task(self.retry_forever(partial(self.call_on_job, job.id, let_go)))
            self._abandoning.add(task)
            task.add_done_callback(self._abandoning.discard)

    async def ended(self, job: Job, deadline: float | None = None) -> None:
        with self.signals.listen(job.id) as listener:
            while not job.ended and await listener.wait(deadline):
                pass

    async def begun(self, job: Job, deadline: float | None = None) -> None:
        """Waits until the job has output or has ended."""
        with self.signals.listen(job.id) as listener:
            while not (job.log or job.ended) and await listener.wait(deadline):
                pass

    async def follow(self, job: Job) -> AsyncIterator[list[Delta]]:
        """What is new in a job's log at each change, in slices, until the job has ended or has another log.

        Each reader has only a position, so a slow one holds up nobody.
        """
        log, read = job.log, 0
        with self.signals.listen(job.id) as listener:
            while job.log is log:
                ended, logged = job.ended, len(log)
                for deltas in log_slices(job, read, logged):
                    if job.log is not log:
                        return
                    yield deltas
                if ended:
                    return
                read = logged
                await listener.wait()

    async def written(self, job: Job, write: Callable[[list[Delta]], T], deltas: list[Delta]) -> T:
        """Renders a few tokens on the event loop. Many, or a long prompt, would block it, and go to a thread."""
        cost = sum(delta_cost(job.spec, delta) for delta in deltas)
        return write(deltas) if cost <= _INLINE_COST else await self.pools.streams.run(write, deltas)

    async def retry_forever(self, work: Callable[[], Awaitable[None]]) -> None:
        trouble = ""
        while not self.signals.closed:
            try:
                await work()
                return
            except OperationalError as error:  # a full disk or an absent server, which may last long
                if trouble != (trouble := cause_of(error)):
                    logger.error("Background work is waiting for the store: {}", trouble)
            except ApiError as error:  # such as too little room for a long reply
                if trouble != (trouble := error.problem.message) and not self.signals.closed:
                    logger.error("Background work is waiting: {}", trouble)
            except Exception:
                if self.signals.closed:
                    return
                logger.exception("Background work failed, and will be tried again")
            await asyncio.sleep(1)

    def _is_full(self, owner: str) -> bool:
        length = self.core.jobs.store.queue_length
        return (total := length()) >= self._max_queue and not has_room(length(owner) + 1, total, self._max_queue)


def _unless_cancelled(future: asyncio.Future[Any], settle: Callable[[T], None], outcome: T) -> None:
    if not future.cancelled():
        settle(outcome)
