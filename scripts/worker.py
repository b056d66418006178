import os
import signal
import sys
from importlib.util import find_spec
from typing import Annotated

from ..comm.http import DEFAULT_URL
from ..worker.options import WorkerError, WorkerOptions
from .console import CommandError, start_log
from .options import (
    BatchSize,
    CacheTokens,
    Channel,
    ChunkSize,
    Coordinator,
    Device,
    Dtype,
    Quantize,
    ServedName,
    Stages,
    Threads,
    option,
)


def worker(
    model: Annotated[str, option("model", "A Hugging Face id, or a folder.", metavar="MODEL")],
    coordinator: Coordinator = DEFAULT_URL,
    stages: Stages = 1,
    served_name: ServedName = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    quantize: Quantize = None,
    threads: Threads = None,
    batch_size: BatchSize = None,
    chunk_size: ChunkSize = None,
    cache_tokens: CacheTokens = None,
    channel: Channel = "auto",
    net_interface: Annotated[str | None, option("net-interface", "The interface that other workers reach.")] = None,
    id: Annotated[str | None, option("id", "This worker's name; by default the host's and a number.")] = None,
    verbose: Annotated[bool, option("verbose", "Log each sequence that starts.")] = False,
) -> None:
    """Run a worker, which holds one stage of a model. Start one on each node."""
    require_engine()
    # Importing the engine takes seconds, in which there is nothing to clean up.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: os._exit(0))
    start_log(verbose)
    from loguru import logger

    from ..worker.daemon import run_worker

    options = WorkerOptions(
        coordinator=coordinator,
        model=model,
        served_name=served_name,
        id=id,
        stages=stages,
        device=device,
        dtype=dtype,
        quantize=quantize,
        threads=threads,
        batch_size=batch_size,
        chunk_size=chunk_size,
        cache_tokens=cache_tokens,
        net_interface=net_interface,
        channel=channel,
    )
    try:
        end = run_worker(options)
    except WorkerError as error:
        raise CommandError(str(error)) from error
    if end.failed:
        print(f"Error: {end.reason}", file=sys.stderr, flush=True)
    else:
        logger.info("Stopped: {}", end.reason)
    # The engine may be inside a native call that cannot be interrupted, and that would crash a normal exit.
    os._exit(int(end.failed))


def require_engine() -> None:
    if not all(map(find_spec, ("torch", "transformers", "zmq", "netifaces"))):
        raise CommandError("A worker needs the engine's packages. In Towline's folder, run: pip install \".[worker]\"")
