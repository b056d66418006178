import os
import signal
import sys
import time
from contextlib import suppress
from typing import Annotated

import typer

from ..comm.http import DEFAULT_PORT, Connection, Unavailable
from ..coordinator.listener import ListenError, listen, url_of
from .children import Child, stop_all
from .console import CommandError
from .options import (
    DEFAULT_STATE,
    BatchSize,
    CacheTokens,
    Channel,
    ChunkSize,
    Device,
    Dtype,
    Host,
    Port,
    Quantize,
    ServedName,
    Stages,
    State,
    Threads,
    option,
)
from .worker import require_engine

_LOOK_SECONDS = 0.2


def serve(
    model: Annotated[str, typer.Argument(envvar="TOWLINE_MODEL", help="A Hugging Face id, or a folder.")],
    stages: Stages = 1,
    replicas: Annotated[int, option("replicas", "How many pipelines to run.", min=1)] = 1,
    host: Host = "127.0.0.1",
    port: Port = DEFAULT_PORT,
    state: State = DEFAULT_STATE,
    served_name: ServedName = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    quantize: Quantize = None,
    threads: Threads = None,
    batch_size: BatchSize = None,
    chunk_size: ChunkSize = None,
    cache_tokens: CacheTokens = None,
    channel: Channel = "auto",
) -> None:
    """Run a coordinator and its workers on this machine."""
    require_engine()
    try:
        # Tried first, or the workers could join whatever already holds the port.
        with listen(host, port) as listener:
            url, port = url_of(listener), listener.getsockname()[1]
    except ListenError as error:
        raise CommandError(str(error)) from error
    if threads is None and replicas > 1:
        threads = max(1, (os.cpu_count() or 1) // (stages * replicas))
    worker_flags = _flags(
        coordinator=url,
        model=model,
        stages=stages,
        served_name=served_name,
        device=device,
        dtype=dtype,
        quantize=quantize,
        threads=threads,
        auto_batch_size=batch_size,
        chunk_size=chunk_size,
        cache_tokens=cache_tokens,
        channel=channel,
    )
    under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    stops = [signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])]
    for number in stops:
        signal.signal(number, signal.default_int_handler)
    children: list[Child] = []
    try:
        children.append(_start("coordinator", ["coordinator", *_flags(host=host, port=port, state=state)]))
        _wait_until_ready(Connection(url), children)
        for index in range(stages * replicas):
            children.append(_start(f"worker {index}", ["worker", *worker_flags]))
        _wait_until_ready(Connection(url), children)
        print(f"Towline is ready at {url}, serving {served_name or model}", flush=True)
        _watch(children[0], children[1:])
    except KeyboardInterrupt:
        pass
    finally:
        for number in stops:
            signal.signal(number, signal.SIG_IGN)
        stop_all(children[1:])  # first, so that they can take their leave
        stop_all(children[:1])


def _flags(**values: object) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value is not None]


def _start(name: str, arguments: list[str]) -> Child:
    return Child(name, arguments, lambda line: print(f"[{name}] {line}\n", end="", file=sys.stderr, flush=True))


def _wait_until_ready(connection: Connection, children: list[Child]) -> None:
    """Until the coordinator, which is the first child, answers and has all the others ready."""
    while True:
        for child in children:
            if child.process.poll() is not None:
                raise CommandError(child.epitaph())
        with suppress(Unavailable):
            workers = connection.call("GET", "/cluster", timeout=5).json()["workers"]
            ready = {worker["pid"] for worker in workers if worker["state"] == "ready"}
            if all(child.process.pid in ready for child in children[1:]):
                return
        time.sleep(_LOOK_SECONDS)


def _watch(coordinator: Child, workers: list[Child]) -> None:
    """Goes on without a lost worker, since its jobs can wait for one that is started by hand."""
    left = list(workers)
    while left:
        time.sleep(_LOOK_SECONDS)
        if coordinator.process.poll() is not None:
            raise CommandError(coordinator.epitaph())
        for worker in [worker for worker in left if worker.process.poll() is not None]:
            left.remove(worker)
            if worker.process.returncode and not left:
                raise CommandError(worker.epitaph())
            if worker.process.returncode:
                print(worker.epitaph(), file=sys.stderr)
