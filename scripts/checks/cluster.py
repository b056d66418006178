"""`towline doctor`'s checks of the network and the coordinator. None of them joins the cluster."""

from contextlib import closing
from urllib.parse import urlsplit

from ...comm.http import Connection, Refused, TowlineError, Unavailable, is_loopback
from ...comm.local import connect
from ...comm.messages import PROTOCOL, WorkerInfo
from ..flags.options import connect_worker
from ..flags.worker import WorkerFlags
from ..joining import find_invite
from .report import Finding

_REPLY_SECONDS = 10


class ClusterChecks:
    """Each check assumes that those in its `Check.needs` have passed."""

    def __init__(self, flags: WorkerFlags) -> None:
        self._flags = flags
        self._options = flags.options
        invited = find_invite(flags.invite_file, flags.coordinator, flags.state, flags.join_token_file, flags.ca_file)
        self._invited = invited and invited.connection
        self._anonymous = self._invited or connect(flags.coordinator, None, flags.ca_file, flags.state, needs=None)
        self._source = "the invite's URL" if invited else "--coordinator"
        self._protocol: int | None = None
        self.info: WorkerInfo | None = None  # what a worker would send when it joins

    def coordinator(self) -> Finding:
        url = self._anonymous.url
        try:
            if self._anonymous.call("GET", "/health", timeout=_REPLY_SECONDS).json()["status"] == "ok":
                return Finding("ok", f"{url} answers.")
        except Unavailable as error:
            remedy = (
                f"Check {self._source}, and that it is running. For other machines it needs --host 0.0.0.0, "
                "and its port open in any firewall."
            )
            return Finding("FAIL", f"{error} {remedy}")
        except Refused as error:
            if not error.status:  # an untrusted certificate
                raise
        except (ValueError, KeyError, TypeError):
            pass
        return Finding("FAIL", f"What answers at {url} is not a Towline coordinator. Check {self._source}'s port.")

    def token(self) -> Finding:
        if self._invited:
            self._protocol = _ask_protocol(self._invited)
            return Finding("ok", "The invite is accepted.")
        flags = self._flags
        try:
            connection = connect_worker(flags.coordinator, flags.state, flags.join_token_file, flags.ca_file)
        except TowlineError as error:
            return Finding("FAIL", f"{error} Give --join-token-file a copy of the coordinator's token.")
        self._protocol = _ask_protocol(connection)
        try:
            _ask_protocol(self._anonymous)
        except Refused:
            return Finding("ok", "The join token is accepted.")
        return Finding("ok", "The coordinator asks for no join token.")

    def protocol(self) -> Finding:
        if self._protocol == PROTOCOL:
            return Finding("ok", f"This node and the coordinator both speak protocol {PROTOCOL}.")
        mismatch = f"This node speaks protocol {PROTOCOL}, and the coordinator speaks {self._protocol}."
        return Finding("FAIL", f"{mismatch} Install the same version of Towline on both.")

    def interface(self) -> Finding:
        from ...comm.address import interface_of
        from ...comm.route import find_route

        url = self._anonymous.url
        address = find_route(url, self._options.net_interface).address
        found = f"{interface_of(address) or 'This node'} has the address {address}"
        if is_loopback(address) and self._options.net_interface and not is_loopback(urlsplit(url).hostname or ""):
            return Finding("warn", f"{found}, which no other machine can dial. Choose another --net-interface.")
        return Finding("ok", f"{found}.")

    def port(self) -> Finding:
        import torch

        from ...comm.address import with_port
        from ...comm.endpoint import Endpoint
        from ...pipeline.backends.registry import create_platform
        from ...worker.identity import describe

        with closing(Endpoint(self._options.port)) as endpoint:
            cpu = create_platform(torch.device("cpu"))
            info = self.info = describe("doctor", self._options, self._anonymous.target, cpu, endpoint)
            endpoint.listen(info.address)
        fixed = self._options.port or info.port != endpoint.port
        where = with_port(info.address, info.port) if fixed else f"a free port of {info.address}"
        return Finding(
            "ok",
            f"A worker can listen, and would be dialled at {where}. A firewall between nodes cannot be seen from "
            "here: once it has joined, `towline status` names any link that fails.",
        )


def _ask_protocol(connection: Connection) -> int:
    return int(connection.call("GET", "/workers/protocol", timeout=_REPLY_SECONDS).json()["protocol"])
