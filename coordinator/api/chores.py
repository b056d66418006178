"""The work that no request asks for."""

import asyncio
import time
from typing import NoReturn

from sqlalchemy.exc import OperationalError

from ..errors import ApiError, refusal
from ..jobs.job import Job
from ..metrics.history import INTERVAL_SECONDS
from ..protocol.bodies import parse_body
from ..protocol.json_text import decode_measured
from ..protocol.model import Model
from ..protocol.plan import Plan, make_plan
from ..store.files import FileStore, is_blob
from ..topics import UNCHECKED
from .pools import MEDIUM_BYTES, SMALL_BYTES
from .service import Service

_TICK_SECONDS = 0.25
_SWEEP_SECONDS = 2.0
_CHECKED_AT_ONCE = 128

_Waiting = tuple[Job, bytes, Model | ApiError]  # with its request as stored


class Chores:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._core = service.core

    async def run(self) -> None:
        chores = (self._tick, self._check_jobs, self._sweep_files, self._keep_history)
        await asyncio.gather(*map(self._service.keep_trying, chores))

    async def _tick(self) -> NoReturn:
        while True:
            await self._service.call(self._core.tick)
            await asyncio.sleep(_TICK_SECONDS)

    async def _sweep_files(self) -> NoReturn:
        while True:
            if not await self._service.call(self._service.files.sweep, time.time()):
                await asyncio.sleep(_SWEEP_SECONDS)

    async def _keep_history(self) -> NoReturn:
        ledger = self._core.ledger

        def sample() -> None:
            ledger.metrics.history.close_interval(time.time(), ledger.store.counts().get("submitted", 0))

        while True:
            await asyncio.sleep(INTERVAL_SECONDS)
            await self._service.call(sample)

    async def _check_jobs(self) -> NoReturn:
        """Plans the jobs that were stored before their model's card came."""
        with self._service.signals.listen(UNCHECKED) as listener:
            while True:
                waiting = await self._service.call(self._unchecked)
                short = [each for each in waiting if _size(each[1]) <= SMALL_BYTES]
                await self._check(short, SMALL_BYTES + 1)
                # Long ones go one a round, since a plan can be many times its request's size.
                if long := next((each for each in waiting if _size(each[1]) > SMALL_BYTES), None):
                    await self._check([long], _size(long[1]))
                if not waiting:
                    await listener.wait()

    async def _check(self, waiting: list[_Waiting], size: int) -> None:
        service = self._service
        async with service.pools.turn(size):
            await service.call(
                self._core.ledger.check, await service.pools.run(size, _verdicts, waiting, service.files)
            )

    def _unchecked(self) -> list[_Waiting]:
        waiting: list[_Waiting] = []
        for job, request in self._core.ledger.unchecked(_CHECKED_AT_ONCE):
            try:
                if model := self._core.catalog.resolve(job.model, announced=False):
                    waiting.append((job, request, model))
            except ApiError as error:
                waiting.append((job, request, error))
        return waiting


def _size(request: bytes) -> int:
    return MEDIUM_BYTES + 1 if is_blob(request) else len(request)


def _verdicts(waiting: list[_Waiting], files: FileStore) -> list[tuple[Job, tuple[str, Plan] | ApiError]]:
    def verdict(request: bytes, model: Model | ApiError) -> tuple[str, Plan] | ApiError:
        if isinstance(model, ApiError):
            return model
        try:
            return model.name, make_plan(parse_body(decode_measured(files.whole(request))), model)
        except OperationalError:
            raise  # the store's trouble, not the request's
        except Exception as error:
            return ApiError(refusal(error))

    return [(job, verdict(request, model)) for job, request, model in waiting]
