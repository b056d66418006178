import os
import re
import signal
import sys
from dataclasses import asdict, replace
from importlib.util import find_spec
from typing import Annotated, Literal
from urllib.parse import urlsplit

import typer

from ..comm.http import DEFAULT_URL, Connection
from ..worker.options import DRAIN_SECONDS, WorkerError, WorkerOptions
from .children import restart
from .console import CommandError, start_log
from .model_flags import DraftModels, Models, Revisions, ServedNames, pair_up
from .options import (
    ActivationBits,
    BatchSize,
    CacheTokens,
    Channel,
    ChunkSize,
    Coordinator,
    Device,
    Dtype,
    Encrypt,
    MaxMemory,
    Quantize,
    Speculation,
    TensorParallel,
    Threads,
    TrustRemoteCode,
    option,
    parse_size,
)
from .secrets import CaFile, JoinTokenFile, read_join_token

_BITS: dict[str | None, Literal[8, 16]] = {"8": 8, "16": 16}

WorkerStages = Annotated[
    int | None, option("stages", "How many workers share the model; by default as few as hold it well.", min=1)
]
PinnedLayers = Annotated[
    str | None, option("layers", "The only layers to hold: 0:12 is the first twelve.", metavar="FIRST:END")
]
# TOWLINE_PORT is the coordinator's.
WorkerPort = Annotated[
    int, option("port", "The one port that other workers dial.", envvar="TOWLINE_WORKER_PORT", min=0, max=65535)
]
Advertise = Annotated[
    str | None, option("advertise", "Where other workers reach this one, behind NAT.", metavar="HOST[:PORT]")
]
NetInterface = Annotated[str | None, option("net-interface", "The interface that other workers reach.")]


def worker(
    model: Models,
    coordinator: Coordinator = DEFAULT_URL,
    join_token_file: JoinTokenFile = None,
    ca_file: CaFile = None,
    stages: WorkerStages = None,
    layers: PinnedLayers = None,
    max_memory: MaxMemory = None,
    served_name: ServedNames = None,
    revision: Revisions = None,
    trust_remote_code: TrustRemoteCode = False,
    device: Device = "auto",
    tensor_parallel: TensorParallel = 1,
    dtype: Dtype = "auto",
    quantize: Quantize = None,
    threads: Threads = None,
    batch_size: BatchSize = None,
    chunk_size: ChunkSize = None,
    cache_tokens: CacheTokens = None,
    speculation: Speculation = "on",
    draft_model: DraftModels = None,
    channel: Channel = "auto",
    encrypt: Encrypt = False,
    activation_bits: ActivationBits = None,
    port: WorkerPort = 0,
    advertise: Advertise = None,
    net_interface: NetInterface = None,
    id: Annotated[str | None, option("id", "This worker's name; by default the host's and a number.")] = None,
    step_timeout: Annotated[
        float | None, option("step-timeout", "Restart after a step of so many seconds; by default 30 or more.", min=1)
    ] = None,
    drain_timeout: Annotated[
        float, option("drain-timeout", "The most seconds to spend handing over after SIGTERM.", min=0)
    ] = DRAIN_SECONDS,
    verbose: Annotated[bool, option("verbose", "Log each sequence that starts.")] = False,
) -> None:
    """Run a worker, which holds one stage of a model. Start one on each node."""
    models = pair_up(model, served_name, revision, draft_model)
    require_engine()
    if layers is not None and len(models) > 1:
        raise CommandError("--layers fits only one model. With several, limit this worker's share with --max-memory.")
    if channel == "distributed" and (encrypt or activation_bits):
        raise CommandError("--encrypt and --activation-bits need the inline channel. Leave out --channel distributed.")
    connection = Connection(coordinator, read_join_token(join_token_file), ca_file)
    options = WorkerOptions(
        model=model[0],
        id=id,
        trust_remote_code=trust_remote_code,
        stages=stages,
        layers=None if layers is None else parse_layers(layers),
        max_memory=None if max_memory is None else parse_size(max_memory),
        device=device,
        tensor_parallel=tensor_parallel,
        dtype=dtype,
        quantize=quantize,
        threads=threads,
        batch_size=batch_size,
        chunk_size=chunk_size,
        cache_tokens=cache_tokens,
        net_interface=net_interface,
        advertise=None if advertise is None else parse_address(advertise),
        port=port,
        channel=channel,
        encrypt=encrypt,
        activation_bits=_BITS.get(activation_bits),
        speculation=speculation == "on",
        step_timeout=step_timeout,
        drain_timeout=drain_timeout,
    )
    # Importing the engine takes seconds, in which there is nothing to clean up.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: os._exit(0))
    start_log(verbose)
    from loguru import logger

    from ..comm.coordinator_link import CoordinatorLink
    from ..worker.daemon import run_worker

    try:
        end = run_worker([replace(options, **asdict(each)) for each in models], CoordinatorLink(connection))
    except WorkerError as error:
        raise CommandError(str(error)) from error
    if end.restart:
        logger.error("Restarting: {}", end.reason)
        restart()
    if end.failed:
        print(f"Error: {end.reason}", file=sys.stderr, flush=True)
    else:
        logger.info("Stopped: {}", end.reason)
    # The engine may be inside a native call that cannot be interrupted, and that would crash a normal exit.
    os._exit(int(end.failed))


def parse_layers(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d{1,6}):(\d{1,6})", text.strip())
    if not found or int(found[1]) >= int(found[2]):
        raise typer.BadParameter(f"{text!r} is no range. Write FIRST:END, like 0:12 and 12:30.", param_hint="--layers")
    return int(found[1]), int(found[2])


def parse_address(text: str) -> tuple[str, int | None]:
    try:
        parts = urlsplit(f"//[{text}]" if text.count(":") > 1 and "[" not in text else f"//{text}")
        if parts.hostname and parts.hostname not in ("0.0.0.0", "::") and not parts.path and parts.port != 0:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise typer.BadParameter(f"{text!r} is no address to dial. Write HOST or HOST:PORT.", param_hint="--advertise")


def require_engine() -> None:
    if not all(map(find_spec, ("torch", "transformers", "zmq", "netifaces"))):
        raise CommandError("A worker needs the engine's packages. In Towline's folder, run: pip install \".[worker]\"")
