import time
from typing import Annotated

import typer

from ...comm.http import DEFAULT_URL, Refused
from ..display.plain import one_line
from ..flags.options import Coordinator
from ..flags.secrets import ApiKeyFile, CaFile, read_api_key

_LOOK_SECONDS = 0.25


def drain(
    worker: Annotated[str, typer.Argument(help="A worker's name, as `towline status` shows it.")],
    coordinator: Coordinator = DEFAULT_URL,
    api_key_file: ApiKeyFile = None,
    ca_file: CaFile = None,
) -> None:
    """Have a worker hand its work over and stop. This waits until it has."""
    from ...client.routes import Routes

    routes = Routes(coordinator, api_key=read_api_key(api_key_file), ca_file=ca_file)
    routes.drain(worker)
    print(f"Draining {one_line(worker)}. It goes on if you stop waiting.", flush=True)
    try:
        while True:
            time.sleep(_LOOK_SECONDS)
            routes.drain(worker)  # again, because a coordinator that restarts forgets it
    except Refused as error:
        if error.code != "worker_not_found":
            raise
    print(f"{one_line(worker)} has left.")
