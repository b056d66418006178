from typing import Annotated

from ..comm.http import DEFAULT_PORT
from ..coordinator.listener import ListenError
from .console import CommandError, start_log
from .options import DEFAULT_STATE, Host, Port, State, option


def coordinator(
    host: Host = "127.0.0.1",
    port: Port = DEFAULT_PORT,
    state: State = DEFAULT_STATE,
    replicas: Annotated[int | None, option("replicas", "The most pipelines to form for each model.", min=1)] = None,
) -> None:
    """Run the coordinator, which keeps the jobs and forms workers into pipelines."""
    from ..coordinator.server import run_coordinator
    from ..coordinator.store.database import StoreError

    start_log()
    try:
        run_coordinator(host, port, state.expanduser(), replicas)
    except (ListenError, StoreError) as error:
        raise CommandError(str(error)) from error
