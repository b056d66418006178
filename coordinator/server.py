"""Runs a coordinator until it is told to stop."""

import asyncio
import gc
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import FrameType

import uvicorn
from loguru import logger
from sqlalchemy import Engine

from .api.app import create_app
from .api.service import Service
from .api.signals import Signals
from .batches.runner import BatchRunner
from .core import Core
from .listener import listen, url_of
from .store.batches import BatchStore
from .store.database import open_database
from .store.files import FileStore


def run_coordinator(host: str, port: int, state: Path, replicas: int | None) -> None:
    with listen(host, port) as listener, open_database(state) as engine:
        logger.info("Coordinator at {} (listening on {}), with its state in {}", url_of(listener), host, state)
        asyncio.run(_serve(listener, engine, replicas))


class _Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        # Clients reuse an idle connection for up to a minute, and must not find it closing.
        options = uvicorn.Config(
            create_app(service), log_level="warning", lifespan="off", timeout_keep_alive=75, timeout_graceful_shutdown=3
        )
        super().__init__(options)
        self._signals = service.signals

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._signals.close()  # or it would wait for every long poll
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.should_exit = True  # uvicorn's own would raise the signal again, before the store is closed


def _keep_pauses_short() -> None:
    gc.freeze()  # a full collection would walk through every imported module, for a tenth of a second
    sys.setswitchinterval(0.001)  # while other threads compute, the event loop waits this long after each system call


async def _serve(listener: socket.socket, engine: Engine, replicas: int | None) -> None:
    signals = Signals()
    with ThreadPoolExecutor(1, "core") as thread:
        core = Core(engine, signals.notify, replicas)
        service = Service(core, FileStore(engine), BatchStore(engine), signals, thread)
        background = asyncio.create_task(service.run())
        batches = asyncio.create_task(service.keep_trying(BatchRunner(service).run))
        server = _Server(service)
        _keep_pauses_short()
        await server.serve([listener])
        background.cancel()
        batches.cancel()
