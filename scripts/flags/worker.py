"""The worker's options and their one reader, so that `serve`, `launch` and `doctor` refuse what a worker would."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import typer

from ...comm.http import DEFAULT_URL
from ...worker.options import DRAIN_SECONDS, WorkerOptions
from ..console import CommandError
from .models import DraftModels, ModelFlags, Models, Revisions, ServedNames, pair_up
from .options import (
    ActivationBits,
    AllowSlowGpu,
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
from .secrets import CaFile, JoinTokenFile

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


@dataclass(frozen=True)
class WorkerFlags:
    models: list[ModelFlags]
    options: WorkerOptions  # those that its models have in common
    coordinator: str
    join_token_file: Path | None
    ca_file: Path | None
    verbose: bool

    def for_each_model(self) -> list[WorkerOptions]:
        return [replace(self.options, **asdict(each)) for each in self.models]


def read_flags(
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
    allow_slow_gpu: AllowSlowGpu = False,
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
) -> WorkerFlags:
    models = pair_up(model or [], served_name, revision, draft_model)
    if layers is not None and len(models) > 1:
        raise CommandError("--layers fits only one model. With several, limit this worker's share with --max-memory.")
    if channel == "distributed" and (encrypt or activation_bits):
        raise CommandError("--encrypt and --activation-bits need the inline channel. Leave out --channel distributed.")
    options = WorkerOptions(
        model="",
        id=id,
        trust_remote_code=trust_remote_code,
        stages=stages,
        layers=None if layers is None else _parse_layers(layers),
        max_memory=None if max_memory is None else parse_size(max_memory),
        device=device,
        allow_slow_gpu=allow_slow_gpu,
        tensor_parallel=tensor_parallel,
        dtype=dtype,
        quantize=quantize,
        threads=threads,
        batch_size=batch_size,
        chunk_size=chunk_size,
        cache_tokens=cache_tokens,
        net_interface=net_interface,
        advertise=None if advertise is None else _parse_address(advertise),
        port=port,
        channel=channel,
        encrypt=encrypt,
        activation_bits=_BITS.get(activation_bits),
        speculation=speculation == "on",
        step_timeout=step_timeout,
        drain_timeout=drain_timeout,
    )
    return WorkerFlags(models, options, coordinator, join_token_file, ca_file, verbose)


def parse_flags(program: str, arguments: Sequence[str], needs_model: bool = True) -> WorkerFlags:
    """As `towline worker` would read `arguments` and the variables. A usage error names `program`."""
    parser = _parser()
    for parameter in parser.params:
        parameter.required &= needs_model
    with parser.make_context(program, list(arguments)) as context:
        flags: WorkerFlags = parser.invoke(context)
    return flags


def variables() -> dict[str, str]:
    """The one that stands for each option."""
    return {parameter.opts[0]: str(parameter.envvar) for parameter in _parser().params}


def _parser() -> Any:
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command()(read_flags)
    return typer.main.get_command(app)


def _parse_layers(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d{1,6}):(\d{1,6})", text.strip())
    if not found or int(found[1]) >= int(found[2]):
        raise typer.BadParameter(f"{text!r} is no range. Write FIRST:END, like 0:12 and 12:30.", param_hint="--layers")
    return int(found[1]), int(found[2])


def _parse_address(text: str) -> tuple[str, int | None]:
    try:
        parts = urlsplit(f"//[{text}]" if text.count(":") > 1 and "[" not in text else f"//{text}")
        if parts.hostname and parts.hostname not in ("0.0.0.0", "::") and not parts.path and parts.port != 0:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise typer.BadParameter(f"{text!r} is no address to dial. Write HOST or HOST:PORT.", param_hint="--advertise")
