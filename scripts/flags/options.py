"""Options that several commands share. Each can also come from its TOWLINE_ variable."""

import os
import re
from typing import Annotated, Any, Literal

import typer


def option(name: str, help: str, **settings: Any) -> Any:
    settings.setdefault("envvar", f"TOWLINE_{name.upper().replace('-', '_')}")
    return typer.Option(f"--{name}", help=help, **settings)


def drop_service_links() -> None:
    """For a service named towline or towline-worker, Kubernetes sets our port's variable to tcp://ADDRESS:PORT."""
    for name, value in list(os.environ.items()):
        if re.fullmatch(r"TOWLINE_(\w+_)?PORT", name) and value.startswith(("tcp://", "udp://", "sctp://")):
            del os.environ[name]


def parse_size(text: str) -> int:
    """Bytes. GB is 10^9 and GiB 2^30. A bare number is refused, since 12 would mean gigabytes to most."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:b|([kmgt])(i?)b?)", text.strip().lower())
    size = found and float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ")
    if not size or size >= 2**63:
        raise typer.BadParameter(f"{text!r} is not a size. Write it like 12GB, 1.5GiB or 800MB.")
    return int(size)


Coordinator = Annotated[str, option("coordinator", "The coordinator's URL.", metavar="URL")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ModelName = Annotated[str | None, option("model", "The model's name, if there are several.", metavar="NAME")]
Temperature = Annotated[float | None, option("temperature", "0 takes the likeliest token; 1 by default.", min=0, max=2)]
Seed = Annotated[int | None, option("seed", "Makes sampling repeatable.")]

Stages = Annotated[int, option("stages", "How many workers share the model's layers.", min=1)]
Device = Annotated[str, option("device", "cpu, cuda or cuda:N. With auto, CUDA if the machine has a GPU.")]
AllowSlowGpu = Annotated[bool, option("allow-slow-gpu", "Serve on a GPU even if Triton cannot build kernels for it.")]
TensorParallel = Annotated[int, option("tensor-parallel", "How many local devices share each stage.", min=1)]
Dtype = Annotated[
    Literal["auto", "float32", "bfloat16", "float16"],
    option("dtype", "The arithmetic. auto keeps the checkpoint's weights, with float32 sums on a CPU."),
]
Quantize = Annotated[Literal["int8"] | None, option("quantize", "Round the weights to 8 bits as they load.")]
Threads = Annotated[int | None, option("threads", "CPU threads for each worker.", min=1)]
BatchSize = Annotated[
    int | None, option("auto-batch-size", "The most sequences that run at once: 64 on a CPU, 256 on a GPU.", min=1)
]
ChunkSize = Annotated[
    int | None, option("chunk-size", "The most prompt tokens in one step: 64 on a CPU, 2048 on a GPU.", min=1)
]
CacheTokens = Annotated[int | None, option("cache-tokens", "The KV cache's size; by default from free memory.", min=16)]
Revision = Annotated[str | None, option("revision", "The Hub's branch, tag or commit; by default the other workers'.")]
TrustRemoteCode = Annotated[bool, option("trust-remote-code", "Run the model's own Python code on this machine.")]
MaxMemory = Annotated[
    str | None, option("max-memory", "The most that a stage may take, like 12GB; by default all free.", metavar="SIZE")
]
Encrypt = Annotated[bool, option("encrypt", "Keep this worker's activations on the encrypted link.")]
ActivationBits = Annotated[
    Literal["8", "16"] | None, option("activation-bits", "Round the activations that are sent, for a slow link.")
]
Speculation = Annotated[Literal["on", "off"], option("speculation", "Guess tokens ahead, when that saves laps.")]
Channel = Annotated[
    Literal["auto", "distributed", "inline"],
    option("channel", "How activations travel: over NCCL or gloo (distributed), or on the encrypted link (inline)."),
]
