"""A shard process: it loads one shard, and then does what the executor's messages say.

The messages are pickled, over a socket pair that nobody else holds. An exception is the process's last reply.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import Any

import torch
from loguru import logger

from ...comm.frames import Span
from ...comm.messages import Identity, Layers
from ...comm.rendezvous import StoreAccess
from ...comm.table_deltas import TableDeltas
from ..backends.base import Peers, Value
from ..checkpoint.allow_list import AllowList
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.fingerprint import identify
from ..checkpoint.source import heartbeat
from ..checkpoint.weight_file import changed_error
from ..errors import ModelError, ShardLost, is_out_of_memory, summary
from ..model.meta_model import MetaModel
from ..stage import LocalStage, StageOptions, downloaded, load_dummy_stage
from .group import ShardGroup
from .sharding import shard_model

_POLL_SECONDS = 0.05


@dataclass(frozen=True, kw_only=True)
class Load:
    """The first message. It is answered with `Busy` now and then, and at last with `Ready`."""

    model: str
    commit: str | None
    trust_code: bool
    max_model_len: int | None
    adapter: str | None
    allowed: AllowList | None
    identity: Identity | None  # of the worker's checkpoint, which the shard's must have. None for random weights
    layers: Layers
    options: StageOptions  # with the shard's own device
    rank: int
    num_shards: int
    num_threads: int


@dataclass(frozen=True)
class Connect:
    access: StoreAccess
    environment: dict[str, str]  # the worker's settings for NCCL


class Capture:
    """The shards capture their graphs. Each `Vote` is answered with the list of all, and the last reply is `Ready`."""


@dataclass(frozen=True)
class Vote:
    rank: int
    value: Any


@dataclass(frozen=True)
class Forward:
    """The activations follow through the group. It has no answer."""

    spans: list[Span]  # as `TableDeltas` encodes them
    num_threads: int


@dataclass(frozen=True)
class Offload:
    """Answered with `Ready`."""

    undo: bool


class Busy:
    """A sign of progress."""


@dataclass(frozen=True)
class Ready:
    num_blocks: int
    free_memory: int  # on its device, before it loaded
    slow_paths: list[str]


Message = Load | Connect | Capture | list[Any] | Forward | Offload
Reply = Busy | Ready | Vote


def run_shard(connection: Connection) -> None:
    load: Load = connection.recv()
    logger.remove()
    # `diagnose` would print variables, and so prompts, beside a traceback.
    logger.add(sys.stderr, level="WARNING", format=f"{{time:HH:mm:ss}} Shard {load.rank}: {{message}}", diagnose=False)
    try:
        _serve(connection, *_load(connection, load))
    except (EOFError, ConnectionError):  # the worker has gone
        return
    except ShardLost:
        pass  # the executor finds out which shard was first to fail
    except ModelError as error:
        connection.send(error)
    except Exception as error:
        _report(connection, load.rank, error, MemoryError if is_out_of_memory(error) else ShardLost)
    while True:  # until it is killed
        connection.recv()


def _report(connection: Connection, rank: int, error: Exception, kind: type[Exception]) -> None:
    logger.exception("Failed")
    connection.send(kind(f"Shard {rank} of the stage failed ({summary(error)})."))


def _load(connection: Connection, load: Load) -> tuple[LocalStage, ShardGroup, Ready]:
    def busy(*_: object) -> None:
        connection.send(Busy())

    def build_model(checkpoint: Checkpoint) -> MetaModel:
        return shard_model(backend.build_model(checkpoint), group)

    torch.set_num_threads(load.num_threads)
    heartbeat.set(busy)
    checkpoint = Checkpoint(load.model, load.commit, load.trust_code, load.max_model_len, load.adapter, load.allowed)
    backend = load.options.create_backend(checkpoint, load.num_shards)
    backend.platform.activate()
    group, free_memory = ShardGroup(load.rank, backend.platform), backend.platform.free_memory()
    if load.identity is None:
        stage = load_dummy_stage(checkpoint, build_model(checkpoint), backend, load.layers, load.options)
    elif identify(checkpoint, busy) != load.identity:
        raise changed_error(f"A file of {checkpoint.name}")
    else:
        with downloaded(checkpoint, build_model, load.layers, load.options, busy) as weights:
            stage = LocalStage(weights, backend, load.layers, load.options, busy)
    return stage, group, Ready(stage.num_blocks, free_memory, stage.slow_paths)


def _serve(connection: Connection, stage: LocalStage, group: ShardGroup, ready: Ready) -> None:
    connection.send(ready)
    tables = TableDeltas()
    while True:
        while group.countdown and not connection.poll(_POLL_SECONDS):
            pass  # asking raises a GPU's error, which shard 0 would otherwise wait out as a hang
        match connection.recv():
            case Forward(spans, num_threads):
                if num_threads != torch.get_num_threads():
                    torch.set_num_threads(num_threads)
                num_rows = sum(span.end - span.start for span in spans)
                hidden = torch.empty(num_rows, stage.input_width, dtype=torch.float32, device=stage.platform.device)
                with group.stepping():
                    group.broadcast(hidden)
                    stage.forward(tables.decode(spans), hidden)
            case Connect(access, environment):
                os.environ.update(environment)
                group.connect(access)
            case Capture():
                stage.bind_cache(_Peers(connection, group))
                connection.send(replace(ready, slow_paths=stage.slow_paths))
            case Offload(undo):
                (stage.restore if undo else stage.offload)()
                connection.send(ready)


class _Peers(Peers):
    def __init__(self, connection: Connection, group: ShardGroup) -> None:
        self._connection = connection
        self._group = group

    def gather(self, value: Value) -> list[Value]:
        self._connection.send(Vote(self._group.rank, value))
        values: list[Value] = self._connection.recv()
        return values

    @contextmanager
    def stepping(self) -> Iterator[None]:
        try:
            with self._group.stepping():
                yield
        except ShardLost:
            raise
        except Exception as error:
            _report(self._connection, self._group.rank, error, ShardLost)
            raise ShardLost("This shard is out of step.") from error
