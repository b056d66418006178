"""Runs a coordinator until it is told to stop."""

import asyncio
import logging
import resource
import socket
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import FrameType

import uvicorn
import uvloop
from loguru import logger
from sqlalchemy import Engine

from ..comm.messages import BUILT_IN_RELAY
from .api.app import create_app
from .api.middleware import BoundedProtocol
from .background import BackgroundTasks, collect_garbage, fix_mmap_threshold
from .batches.runner import BatchRunner
from .core import Core
from .errors import ApiError
from .identity import Given, Identity
from .listener import listen
from .relay.built_in import BuiltInRelay
from .relay.front import TlsFront, handing_over
from .service.bridge import Signals
from .service.service import Service
from .store.database import location_of, open_database
from .topics import RELAYED

_DESCRIPTORS = 65536


@dataclass(frozen=True, kw_only=True)
class Settings:
    host: str
    port: int
    given: Given
    state: Path
    database: str | None = field(repr=False)  # it may hold a password
    max_queue: int
    keep_days: float
    replicas: int | None
    silence: float
    swap_wait: float
    relay: bool


def run_coordinator(settings: Settings) -> None:
    _allow_many_connections()
    with listen(settings.host, settings.port) as listener, open_database(settings.state, settings.database) as engine:
        identity = Identity(settings.given, settings.host, listener, settings.state, engine)
        with ExitStack() as announcement:
            announcement.enter_context(identity.announced())
            where = location_of(engine)
            logger.info("Coordinator at {} (listening on {}), with its state in {}", identity.url, settings.host, where)
            identity.explain()
            uvloop.run(_serve(listener, engine, settings, identity, announcement.close))


class _Server(uvicorn.Server):
    def __init__(
        self, service: Service, identity: Identity, withdraw: Callable[[], None], relay: BuiltInRelay | None
    ) -> None:
        access, tls = identity.access, identity.tls
        self._protocol = handing_over(BoundedProtocol, relay) if relay else BoundedProtocol
        options = uvicorn.Config(
            create_app(service, access, identity.site, identity.make_join_token),
            http=self._protocol,
            ws="none",
            access_log=False,
            proxy_headers=False,
            log_level="warning",
            lifespan="off",
            timeout_keep_alive=75,  # clients reuse an idle connection for up to a minute, and must not find it closing
            timeout_graceful_shutdown=3,
            ssl_certfile=str(tls.certificate) if tls else None,
            ssl_keyfile=str(tls.key) if tls else None,
        )
        super().__init__(options)
        # A response is left unfinished on purpose: that is how its reader learns of a revoked key or a late error.
        logging.getLogger("uvicorn.error").addFilter(lambda record: "without completing" not in str(record.msg))
        self._signals = service.signals
        self._withdraw = withdraw
        self._relay = relay
        self._fronts: list[TlsFront] = []

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        if self.config.ssl is None:
            await super().startup(sockets)
            return
        await super().startup([])
        protocol = partial(self._protocol, self.config, self.server_state, self.lifespan.state)
        self._fronts = [TlsFront(listener, self.config.ssl, protocol, self._relay) for listener in sockets or ()]

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._withdraw()  # before another process can take the port
        self._signals.close()  # or it would wait for every long poll
        for front in self._fronts:
            front.close()
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.should_exit = True  # uvicorn's handler would raise the signal again before the store is closed


def _allow_many_connections() -> None:
    """Each worker and each open stream takes file descriptors, whose usual limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _DESCRIPTORS)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):  # macOS has a ceiling below the one that it states
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


async def _serve(
    listener: socket.socket, engine: Engine, settings: Settings, identity: Identity, withdraw: Callable[[], None]
) -> None:
    signals = Signals()
    with ThreadPoolExecutor(1, "core") as thread:
        core = Core(
            engine,
            signals.notify,
            settings.replicas,
            silence=settings.silence,
            swap_wait=settings.swap_wait,
            relay=settings.relay,
        )
        service = Service(core, engine, signals, thread, settings.max_queue)
        for key in service.keys.all():
            identity.access.users.add(key.digest, key.caller)
        relay = BuiltInRelay(settings.state, location_of(engine), identity.tls) if settings.relay else None
        server = _Server(service, identity, withdraw, relay)
        background = BackgroundTasks(service, engine, settings.keep_days)
        batches = service.retry_forever(BatchRunner(service).run)
        tasks = [asyncio.create_task(work) for work in (background.run(), batches, collect_garbage())]
        if relay is not None:
            tasks.append(asyncio.create_task(_keep_informed(relay, service)))
        watching = asyncio.create_task(background.watch_store())
        watching.add_done_callback(lambda _: setattr(server, "should_exit", True))
        # While other threads compute, the event loop waits this long for the GIL after each system call.
        sys.setswitchinterval(0.001)
        fix_mmap_threshold()
        await server.serve([listener])
        for task in tasks:
            task.cancel()
        if not watching.cancel():
            watching.result()  # raises what stopped it


async def _keep_informed(relay: BuiltInRelay, service: Service) -> None:
    with closing(relay), suppress(ApiError), service.signals.listen(RELAYED) as listener:  # the error of a shutdown
        while True:
            relay.set_table(await service.call(service.core.edge_table, BUILT_IN_RELAY))
            await listener.wait()
