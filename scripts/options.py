"""Options that several commands share. Each can also come from its TOWLINE_ variable."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

DEFAULT_STATE = Path("~/.local/state/towline")


def option(name: str, help: str, **settings: Any) -> Any:
    return typer.Option(f"--{name}", envvar=f"TOWLINE_{name.upper().replace('-', '_')}", help=help, **settings)


Coordinator = Annotated[str, option("coordinator", "The coordinator's URL.", metavar="URL")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

Host = Annotated[str, option("host", "The address to listen on. Other machines need 0.0.0.0.")]
Port = Annotated[int, option("port", "The port to listen on; 0 picks a free one.", min=0, max=65535)]
State = Annotated[Path, option("state", "The folder that keeps jobs across restarts.", metavar="DIR")]

Stages = Annotated[int, option("stages", "How many workers share the model's layers.", min=1)]
ServedName = Annotated[str | None, option("served-name", "The name that requests use, if not MODEL.")]
Device = Annotated[str, option("device", "cpu, cuda or cuda:N. With auto, CUDA if it is there.")]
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
Channel = Annotated[
    Literal["auto", "distributed", "inline"],
    option("channel", "How activations travel: over NCCL or gloo (distributed), or on the encrypted link (inline)."),
]
