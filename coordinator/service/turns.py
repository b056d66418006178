"""Queues in which owners take turns, so that one's crowd costs another only a turn. See `current_owner`."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import Any, Generic, TypeVar, TypeVarTuple

from ..access import current_owner

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


def has_room(own: int, total: int, limit: int) -> bool:
    """Whether an owner may hold `own` of a resource, of which all together hold `total`.

    This is a shared buffer's dynamic threshold: of twice the limit, none may hold more than is left. So one owner
    alone gets the limit, others always find room, and busy owners tend to equal shares.
    """
    return own <= 2 * limit - total


class _RoundRobin(Generic[T]):
    def __init__(self) -> None:
        self._queues: dict[str, deque[T]] = {}  # the next owner's first

    def __bool__(self) -> bool:
        return bool(self._queues)

    def put(self, item: T) -> None:
        self._queues.setdefault(current_owner.get(), deque()).append(item)

    def take(self) -> T:
        queue = self._queues.pop(owner := next(iter(self._queues)))
        item = queue.popleft()
        if queue:
            self._queues[owner] = queue
        return item


class FairSemaphore:
    def __init__(self, num_holders: int = 1) -> None:
        self._num_free = num_holders
        self._waiting = _RoundRobin[asyncio.Future[None]]()

    async def __aenter__(self) -> None:
        if self._num_free:
            self._num_free -= 1
            return
        self._waiting.put(granted := asyncio.get_running_loop().create_future())
        try:
            await granted
        except asyncio.CancelledError:
            if not granted.cancelled():  # its turn had just come
                self._release()
            raise

    async def __aexit__(self, *_: object) -> None:
        self._release()

    def _release(self) -> None:
        while self._waiting:
            if not (granted := self._waiting.take()).cancelled():
                granted.set_result(None)
                return
        self._num_free += 1


class FairThreads:
    """A thread pool. Each call sees its caller's `current_owner`."""

    def __init__(self, num_threads: int, name: str) -> None:
        self._threads = ThreadPoolExecutor(num_threads, name)
        self._waiting = _RoundRobin[tuple[Future[Any], Callable[[], Any]]]()
        self._lock = threading.Lock()

    def run(self, function: Callable[[*Arguments], T], *args: *Arguments) -> asyncio.Future[T]:
        future = Future[T]()
        with self._lock:
            self._waiting.put((future, partial(copy_context().run, function, *args)))
        self._threads.submit(self._run_next)  # which call that is, is decided when a thread is free
        return asyncio.wrap_future(future)

    def _run_next(self) -> None:
        with self._lock:
            future, call = self._waiting.take()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
                del future, call  # the error's traceback holds this frame, and a cycle would keep a large body alive
