"""The work that no request asks for."""

import asyncio
import time
from typing import NoReturn

import msgspec

from ..errors import ApiError, refusal
from ..jobs.job import Job
from ..text.bodies import parse_body
from ..text.model import Model
from ..text.plan import Plan, make_plan
from ..topics import UNCHECKED
from ..watching.history import INTERVAL_SECONDS
from .service import Service

_TICK_SECONDS = 0.25
_SWEEP_SECONDS = 2.0
_CHECKED_AT_ONCE = 128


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
                verdicts = await asyncio.to_thread(_verdicts, waiting)
                await self._service.call(self._core.ledger.check, verdicts)
                if not waiting:
                    await listener.wait()

    def _unchecked(self) -> list[tuple[Job, bytes, Model | ApiError]]:
        waiting: list[tuple[Job, bytes, Model | ApiError]] = []
        for job, request in self._core.ledger.unchecked(_CHECKED_AT_ONCE):
            try:
                if model := self._core.catalog.resolve(job.model, announced=False):
                    waiting.append((job, request, model))
            except ApiError as error:
                waiting.append((job, request, error))
        return waiting


def _verdicts(waiting: list[tuple[Job, bytes, Model | ApiError]]) -> list[tuple[Job, tuple[str, Plan] | ApiError]]:
    def verdict(request: bytes, model: Model | ApiError) -> tuple[str, Plan] | ApiError:
        if isinstance(model, ApiError):
            return model
        try:
            return model.name, make_plan(parse_body(msgspec.json.decode(request)), model)
        except Exception as error:
            return ApiError(refusal(error))

    return [(job, verdict(request, model)) for job, request, model in waiting]
