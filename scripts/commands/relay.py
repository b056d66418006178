"""`towline relay`: runs a relay in this process, away from the coordinator."""

from typing import Annotated

from ...coordinator.listener import ListenError
from ..console import CommandError, start_log
from ..flags.options import CaFile, Coordinator, InviteFile, JoinTokenFile, LocalState, option
from ..joining import find_coordinator

_ADVERTISE = "The name or address at which workers reach it; by default the one from which it reaches the coordinator."


def relay(
    invite_file: InviteFile = None,
    coordinator: Coordinator = None,
    host: Annotated[str, option("host", "The address to listen on.", envvar="TOWLINE_RELAY_HOST")] = "0.0.0.0",
    port: Annotated[
        int, option("port", "The port to listen on; 0 picks a free one.", min=0, max=65535, envvar="TOWLINE_RELAY_PORT")
    ] = 5001,
    advertise: Annotated[
        str | None, option("advertise", _ADVERTISE, metavar="HOST[:PORT]", envvar="TOWLINE_RELAY_ADVERTISE")
    ] = None,
    state: LocalState = None,
    join_token_file: JoinTokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Run a relay, for workers of which neither can dial the other. The coordinator has one built in."""
    from ...coordinator.relay.standalone import run_relay

    connection = find_coordinator(invite_file, coordinator, state, join_token_file, ca_file).connection
    start_log()
    try:
        run_relay(connection, host, port, advertise)
    except ListenError as error:
        raise CommandError(str(error)) from error
