"""The worker's options and their only parser, so that `serve`, `launch` and `doctor` refuse what a worker would."""

import os
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import typer

from ...comm.secrets import holds_secret
from ...pipeline.checkpoint.allow_list import AllowList
from ...worker.options import DRAIN_SECONDS, BackendName, Quantization, WorkerOptions
from ..console import CommandError
from .options import CaFile, Coordinator, InviteFile, JoinTokenFile, LocalState, option, parse_size

MODEL_HELP = (
    "A Hugging Face id, a folder, a GGUF file, ORG/REPO:Q4_K_M, or a URL such as s3://bucket/model. "
    "Several take turns on the device."
)
_REVISION_HELP = "The Hub's branch, tag or commit; by default the other workers'."
_ADAPTER_HELP = "A PEFT LoRA to merge in: a folder, or a Hugging Face id that may end in @REVISION."
_CONTEXT_HELP = "The most tokens in a prompt and its reply; by default the model's own context."
_MIN_CONTEXT = 16
_BITS: dict[str | None, Literal[8, 16]] = {"8": 8, "16": 16}


def no_env_split(context: typer.Context, param: typer.CallbackParam, values: list[str] | None) -> list[str] | None:
    """An environment variable holds one value. Typer would split it at the spaces in a folder's name."""
    source = context.get_parameter_source(str(param.name))
    return [os.environ[str(param.envvar)]] if source is not None and source.name == "ENVIRONMENT" else values


def _split_env_lines(context: typer.Context, param: typer.CallbackParam, values: list[str] | None) -> list[str]:
    """An environment variable holds one value on each line."""
    return [line for value in no_env_split(context, param, values) or () for line in value.splitlines() or [""]]


def _per_model_option(name: str, help: str, metavar: str) -> Any:
    return option(name, f"{help} One for each model.", metavar=metavar, callback=no_env_split)


Models = Annotated[
    list[str] | None,
    option("model", f"{MODEL_HELP} With none, it serves what is requested.", metavar="MODEL", callback=no_env_split),
]
AllowedModels = Annotated[
    list[str] | None,
    option(
        "allow-model",
        "Paths, URLs or private repositories that may be requested too, like '/models/*'. Can be repeated.",
        metavar="GLOB",
        callback=_split_env_lines,
    ),
]
ServedNames = Annotated[
    list[str] | None, _per_model_option("served-name", "The name that requests use, if not MODEL.", "NAME")
]
Revisions = Annotated[list[str] | None, _per_model_option("revision", _REVISION_HELP, "REVISION")]
DraftModels = Annotated[
    list[str] | None, _per_model_option("draft-model", "A small model with the same tokenizer, to draft with.", "MODEL")
]
MaxModelLens = Annotated[list[str] | None, _per_model_option("max-model-len", _CONTEXT_HELP, "N")]
Adapters = Annotated[list[str] | None, _per_model_option("adapter", _ADAPTER_HELP, "PATH")]
ToolParsers = Annotated[
    list[str] | None, _per_model_option("tool-parser", "The dialect of tool calls; by default the template's.", "NAME")
]
GenerationConfig = Annotated[
    Literal["api", "model"],
    option("generation-config", "Whose sampling settings fill in a request: the API's, or the model's recommended."),
]
Stages = Annotated[int, option("stages", "How many workers share the model's layers.", min=1)]
Device = Annotated[str, option("device", "cpu, cuda or cuda:N. With auto, CUDA if the machine has a GPU.")]
Backend = Annotated[
    BackendName, option("backend", "The kernels. cpu and cuda fail rather than use reference, which is plain PyTorch.")
]
AllowSlowGpu = Annotated[bool, option("allow-slow-gpu", "Serve on a GPU even if Triton cannot build kernels for it.")]
TensorParallel = Annotated[int, option("tensor-parallel", "How many local devices share each stage.", min=1)]
Dtype = Annotated[
    Literal["auto", "float32", "bfloat16", "float16", "int8"],
    option(
        "dtype",
        "The arithmetic. auto keeps the checkpoint's weights, with float32 sums on a CPU. "
        "int8 is quicker on quantised weights, on an x86 CPU, and rounds their inputs.",
    ),
]
Quantize = Annotated[
    Quantization | None,
    option("quantize", "Round 16-bit weights as they load. int4 gives 5 or 6 bits to the most sensitive."),
]
Threads = Annotated[int | None, option("threads", "CPU threads for each worker.", min=1)]
BatchSize = Annotated[
    int | None, option("auto-batch-size", "The most sequences that run at once: 64 on a CPU, 256 on a GPU.", min=1)
]
ChunkSize = Annotated[
    int | None, option("chunk-size", "The most prompt tokens in one step: 64 on a CPU, 2048 on a GPU.", min=1)
]
CacheTokens = Annotated[int | None, option("cache-tokens", "The KV cache's size; by default from free memory.", min=16)]
Revision = Annotated[str | None, option("revision", _REVISION_HELP)]
Adapter = Annotated[str | None, option("adapter", _ADAPTER_HELP, metavar="PATH")]
MaxModelLen = Annotated[int | None, option("max-model-len", _CONTEXT_HELP, min=_MIN_CONTEXT, metavar="N")]
TrustRemoteCode = Annotated[bool, option("trust-remote-code", "Run the model's own Python code on this machine.")]
MaxMemory = Annotated[
    str | None, option("max-memory", "The most that a stage may take, like 12GB; by default all free.", metavar="SIZE")
]
Encrypt = Annotated[bool, option("encrypt", "Keep this worker's activations on the encrypted link.")]
ActivationBits = Annotated[
    Literal["8", "16"] | None, option("activation-bits", "Round the activations that are sent, for a slow link.")
]
Speculation = Annotated[Literal["on", "off"], option("speculation", "Speculative decoding, when it saves round trips.")]
Channel = Annotated[
    Literal["auto", "distributed", "inline"],
    option("channel", "How activations travel: over NCCL or gloo (distributed), or on the encrypted link (inline)."),
]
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
class ModelFlags:
    model: str
    served_name: str | None
    revision: str | None
    draft_model: str | None
    max_model_len: int | None
    adapter: str | None
    tool_parser: str | None

    @property
    def name(self) -> str:
        return self.served_name or self.model


def _pair_model_flags(
    models: Sequence[str],
    names: Sequence[str] | None,
    revisions: Sequence[str] | None,
    drafts: Sequence[str] | None,
    contexts: Sequence[str] | None,
    adapters: Sequence[str] | None,
    parsers: Sequence[str] | None,
) -> list[ModelFlags]:
    refuse_secrets(*models, *drafts or (), *adapters or ())
    if not all(models):
        raise CommandError("A model's name is empty. Give a Hugging Face id, a folder, a GGUF file or a URL.")
    flags = {
        "served-name": names,
        "revision": revisions,
        "draft-model": drafts,
        "max-model-len": contexts,
        "adapter": adapters,
        "tool-parser": parsers,
    }
    if not models and (flag := next((flag for flag, values in flags.items() if values), None)):
        remedy = "" if flag == "draft-model" else ", or give it to `towline models add`"
        raise CommandError(f"--{flag} belongs to one model. Add --model{remedy}.")
    columns = [_one_per_model(flag, values, len(models)) for flag, values in flags.items()]
    paired = [
        ModelFlags(model, name, revision, draft, _parse_context(context), adapter, _parse_dialect(parser))
        for model, name, revision, draft, context, adapter, parser in zip(models, *columns, strict=True)
    ]
    served = [each.name for each in paired]
    if twice := next((name for name in served if served.count(name) > 1), None):
        raise CommandError(f"Two models would be served as {twice}. List it once, or give each its own --served-name.")
    return paired


def _one_per_model(flag: str, values: Sequence[str] | None, count: int) -> list[str | None]:
    if values and len(values) != count:
        raise CommandError(
            f"--{flag} has {len(values)} value{'s' * (len(values) > 1)} for {count} model{'s' * (count > 1)}. "
            f"Give it once for each model, in their order, or not at all. --{flag} '' skips a model."
        )
    return [value or None for value in values or [""] * count]


def refuse_secrets(*models: str | None) -> None:
    """A model's URL becomes its served name, so call this before one is shown or passed on."""
    if any(holds_secret(model or "") for model in models):
        raise CommandError(
            "A model's URL cannot hold a password, a token or a query, which would show in process lists, logs and "
            "status. Leave it out, and set the storage's own variables, such as AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or FSSPEC_SFTP_PASSWORD."
        )


@dataclass(frozen=True)
class WorkerFlags:
    models: list[ModelFlags]
    options: WorkerOptions  # common to all of its models
    invite_file: Path | None
    coordinator: str | None
    state: Path | None
    join_token_file: Path | None
    ca_file: Path | None
    verbose: bool

    def for_each_model(self) -> list[WorkerOptions]:
        """For a worker that offers its device, just the common ones, with no model."""
        return [replace(self.options, **asdict(each)) for each in self.models] or [self.options]


def read_flags(
    model: Models = None,
    allow_model: AllowedModels = None,
    invite_file: InviteFile = None,
    coordinator: Coordinator = None,
    state: LocalState = None,
    join_token_file: JoinTokenFile = None,
    ca_file: CaFile = None,
    stages: WorkerStages = None,
    layers: PinnedLayers = None,
    max_memory: MaxMemory = None,
    served_name: ServedNames = None,
    revision: Revisions = None,
    max_model_len: MaxModelLens = None,
    adapter: Adapters = None,
    tool_parser: ToolParsers = None,
    generation_config: GenerationConfig = "api",
    trust_remote_code: TrustRemoteCode = False,
    device: Device = "auto",
    backend: Backend = "auto",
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
    models = _pair_model_flags(model or [], served_name, revision, draft_model, max_model_len, adapter, tool_parser)
    if layers is not None and len(models) != 1:
        others = "With several" if models else "With no --model"
        raise CommandError(f"--layers fits only one model. {others}, limit this worker's share with --max-memory.")
    if channel == "distributed" and (encrypt or activation_bits):
        raise CommandError("--encrypt and --activation-bits need the inline channel. Leave out --channel distributed.")
    options = WorkerOptions(
        model="",
        allowed=_parse_globs(allow_model or []),
        id=id,
        trust_remote_code=trust_remote_code,
        uses_recommended=generation_config == "model",
        stages=stages,
        layers=None if layers is None else _parse_layers(layers),
        max_memory=None if max_memory is None else parse_size(max_memory),
        device=resolve_device(device, backend),
        backend=backend,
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
    return WorkerFlags(models, options, invite_file, coordinator, state, join_token_file, ca_file, verbose)


def resolve_device(device: str, backend: BackendName) -> str:
    """`--backend cpu` or `cuda` implies that kind of device, so code that counts GPUs need only read the device."""
    if backend not in ("cpu", "cuda") or device.partition(":")[0] == backend:
        return device
    if device != "auto":
        raise CommandError(f"--backend {backend} cannot run on --device {device}. Leave one of them out.")
    return backend


def parse_flags(program: str, arguments: Sequence[str]) -> WorkerFlags:
    """Reads `arguments` and the environment as `towline worker` would. A usage error names `program`."""
    parser = _parser()
    with parser.make_context(program, list(arguments)) as context:
        flags: WorkerFlags = parser.invoke(context)
    return flags


def variables() -> dict[str, str]:
    """The environment variable of each worker option."""
    return {parameter.opts[0]: str(parameter.envvar) for parameter in _parser().params if parameter.envvar}


def _parser() -> Any:
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command()(read_flags)
    return typer.main.get_command(app)


def _parse_globs(globs: Sequence[str]) -> AllowList:
    if any(re.search("://[^/]*@", glob) for glob in globs):
        raise CommandError("--allow-model takes no user name or password in a URL. Set the storage's own variables.")
    try:
        return AllowList.parse(globs)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--allow-model") from None


def _parse_dialect(name: str | None) -> str | None:
    if name is None:
        return None
    from ...coordinator.dialects.registry import DIALECTS

    if name not in DIALECTS:
        problem = f"{name!r} is no dialect. Leave it out, or choose from {', '.join(sorted(DIALECTS))}."
        raise typer.BadParameter(problem, param_hint="--tool-parser")
    return name


def _parse_context(text: str | None) -> int | None:
    if text is None:
        return None
    if not re.fullmatch(r"[0-9]{1,12}", text.strip()) or int(text) < _MIN_CONTEXT:
        problem = f"{text!r} is no context. Give a number of tokens, {_MIN_CONTEXT} or more, like 32768."
        raise typer.BadParameter(problem, param_hint="--max-model-len")
    return int(text)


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
