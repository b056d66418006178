"""The coordinator's options, which `serve` and `launch` take too."""

from pathlib import Path
from typing import Annotated

from .options import option

Host = Annotated[str, option("host", "The address to listen on. Other machines need 0.0.0.0.")]
Port = Annotated[int, option("port", "The port to listen on; 0 picks a free one.", min=0, max=65535)]
State = Annotated[Path, option("state", "The folder that keeps jobs across restarts.", metavar="DIR")]
Database = Annotated[
    str | None,
    option("database", "Keep state in PostgreSQL. Give a URL with a password by the variable.", metavar="URL"),
]
MaxQueue = Annotated[int, option("max-queue", "The most jobs that one user may have waiting.", min=1)]
KeepDays = Annotated[float, option("keep-days", "How long results are kept; 0 keeps them all.", min=0)]
SilenceTimeout = Annotated[
    float, option("silence-timeout", "A worker that is silent for so long is lost.", min=3, metavar="SECONDS")
]
SwapWait = Annotated[
    float, option("swap-wait", "How long a model waits for nodes that another keeps busy.", min=1, metavar="SECONDS")
]
MostReplicas = Annotated[int | None, option("replicas", "The most pipelines to form for each model.", min=1)]
PublicUrls = Annotated[
    list[str] | None,
    option("public-url", "The name, address or URL by which other machines reach it. Can be repeated.", metavar="URL"),
]
NoRelay = Annotated[bool, option("no-relay", "Do not relay for workers of which neither can dial the other.")]
