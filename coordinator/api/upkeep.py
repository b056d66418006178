"""The store's own background work: pruning, checkpoints, and keeping hold of the database."""

import asyncio
import time
from typing import NoReturn

from sqlalchemy import Engine, select
from sqlalchemy.exc import DBAPIError

from ..store.database import place_of
from ..store.errors import StoreError, Superseded, cause_of
from ..store.limits import KEEP_DAYS
from ..store.retention import Retention
from ..store.sqlite import checkpoint
from .service import Service

_WATCH_SECONDS = 0.5
_PRUNE_SECONDS = 60.0
_REST_SECONDS = 0.02  # between slices


class Upkeep:
    def __init__(self, service: Service, engine: Engine, keep_days: float = KEEP_DAYS) -> None:
        self._service = service
        self._engine = engine
        self._keep_seconds = keep_days * 86400

    async def run(self) -> NoReturn:
        """Raises `StoreError` if the coordinator must stop."""
        pruning = asyncio.create_task(self._service.keep_trying(self._prune))
        try:
            while True:
                await asyncio.to_thread(self._touch)
                await asyncio.sleep(_WATCH_SECONDS)
        finally:
            pruning.cancel()

    def _touch(self) -> None:
        """A restarted server has forgotten our lock, and connecting takes it again."""
        try:
            with self._engine.connect() as db:
                db.execute(select(1))
                checkpoint(db)
        except DBAPIError as error:
            if isinstance(error.orig, Superseded):
                message = f"Stopped writing to {place_of(self._engine)}: {cause_of(error)}."
                raise StoreError(f"{message} If no other is running, start this one again.") from None

    async def _prune(self) -> None:
        retention = Retention(self._engine)
        while self._keep_seconds:
            if (removal := await asyncio.to_thread(retention.next_removal, time.time() - self._keep_seconds)) is None:
                await asyncio.sleep(min(_PRUNE_SECONDS, max(self._keep_seconds, _WATCH_SECONDS)))
            else:
                await self._service.call(retention.remove, removal)
                await asyncio.sleep(_REST_SECONDS)
