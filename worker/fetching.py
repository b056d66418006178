"""Opens a requested model, or downloads its layers, in a process of its own.

A thread would share the GIL and torch's default dtype with the steps that are running. A process can also be killed at
any point, and may crash or run out of memory on a stranger's files. It never touches the device.
"""

import dataclasses
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from loguru import logger

from ..comm.messages import Identity, Layers
from ..pipeline.backends.registry import create_platform
from ..pipeline.checkpoint import source
from ..pipeline.checkpoint.fingerprint import identify
from ..pipeline.memory_estimate import estimate
from ..pipeline.model.meta_model import build_meta_model
from ..pipeline.stage import download_mtp_head, downloaded
from ..pipeline.tensor_parallel.fork_server import start_process
from .events import Refusal
from .opening import OpenedModel, describe_model, open_checkpoint, read_model, reopen_checkpoint, stage_options
from .options import WorkerOptions

_SILENCE_SECONDS = 600.0  # as the watchdog allows a load
_TICK_SECONDS = 0.1
_BEAT_SECONDS = 5.0
_NICENESS = 5


@dataclass(frozen=True)
class Open:
    """Its result is an `OpenedModel`, whose profile has its times in layers."""

    options: WorkerOptions
    device: torch.device
    memory: int

    def run(self, report: Callable[[str], None]) -> OpenedModel:
        options, platform = self.options, create_platform(self.device, num_shards=self.options.tensor_parallel)
        checkpoint = open_checkpoint(options, options.revision)
        metadata = read_model(checkpoint, options, platform, report)
        (profile,) = estimate(checkpoint, stage_options(options, platform), [self.memory], platform.num_shards)
        adapter = checkpoint.adapter.pinned if checkpoint.adapter else None
        pinned = dataclasses.replace(options, revision=checkpoint.commit, adapter=adapter)
        metadata, status = describe_model(checkpoint, options, platform, metadata, profile)
        return OpenedModel(pinned, identify(checkpoint), metadata, status)


@dataclass(frozen=True)
class Download:
    """Puts on the disk all that a stage would read. Its result is the layers."""

    options: WorkerOptions
    device: torch.device
    identity: Identity
    layers: Layers

    def run(self, report: Callable[[str], None]) -> Layers:
        def progress(state: str, detail: str) -> None:
            report(detail)

        checkpoint = reopen_checkpoint(self.options, self.identity, report)
        wanted = stage_options(self.options, create_platform(self.device))
        backend = wanted.create_backend(checkpoint)
        with downloaded(
            checkpoint, lambda each: build_meta_model(each, backend.dtype), self.layers, wanted, progress
        ) as weights:
            download_mtp_head(checkpoint, weights, backend, self.layers, wanted, progress)
            checkpoint.verify(weights.tensor_names(weights.model.stage_weights(self.layers)))
        return self.layers


Task = Open | Download
Result = OpenedModel | Layers | Refusal


@dataclass(frozen=True)
class _Log:
    level: str
    message: str


def fetch(task: Task, report: Callable[[str], None], cancelled: threading.Event, is_serving: bool) -> Result | None:
    """Returns once the process has gone: None if it was cancelled. `report` is told how far it has come."""
    process = None
    try:
        process = start_process(_run)
        process.connection.send((task, is_serving))
        return _await_result(process.connection, report, cancelled)
    except (EOFError, OSError):
        return Refusal("The process that read it ended suddenly, as it would if memory ran out.", may_pass=True)
    finally:
        if process is not None:
            process.kill()
            process.connection.close()


def _await_result(connection: Connection, report: Callable[[str], None], cancelled: threading.Event) -> Result | None:
    silence = 0.0  # counted in ticks, so that a machine which was suspended is not taken for hung
    while not cancelled.is_set():
        if not connection.poll(_TICK_SECONDS):
            if (silence := silence + _TICK_SECONDS) > _SILENCE_SECONDS:
                return Refusal(f"Reading it made no progress for {_SILENCE_SECONDS:.0f} s.", may_pass=True)
            continue
        silence = 0.0
        match connection.recv():
            case str(detail):
                report(detail)
            case _Log(level, message):
                logger.log(level, "{}", message)
            case OpenedModel() | tuple() | Refusal() as result:
                return result
    return None


def _run(connection: Connection) -> None:
    """The process. Besides its result it sends its progress, its log, and None as a sign of life."""
    task, is_serving = connection.recv()
    last_beat = time.monotonic()

    def beat() -> None:
        nonlocal last_beat
        if time.monotonic() > last_beat + _BEAT_SECONDS:
            last_beat = time.monotonic()
            connection.send(None)

    def log(text: str, level: str, module: str | None) -> None:
        connection.send(_Log(level, text))
        if module == source.__name__:  # why it waits for a server
            connection.send(text)

    logger.remove()
    logger.configure(patcher=lambda record: None)  # the worker escapes what it logs
    logger.add(
        lambda line: log(line.rstrip(), line.record["level"].name, line.record["name"]),
        level="INFO",
        format="{message}",
        diagnose=False,
    )
    # The terminal is the worker's: a progress bar that is killed would spoil it, and nothing may ask its owner.
    sys.stdin = sys.stderr = Path(os.devnull).open("r+")  # noqa: SIM115
    torch.set_num_threads(1)
    os.nice(_NICENESS * is_serving)
    with suppress(OSError):  # if memory runs out, Linux ends this process and not the worker
        Path("/proc/self/oom_score_adj").write_text("1000")
    source.heartbeat.set(beat)
    try:
        connection.send(task.run(connection.send))
    except BaseException as error:  # a panic in a Rust library is no `Exception`
        connection.send(Refusal.of(error))
