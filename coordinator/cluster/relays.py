"""The relays that are live, and which workers measure them. No store, sockets or clock."""

from ...comm.messages import BUILT_IN_RELAY, RelayAddress
from .membership import Worker


class Relays:
    def __init__(self, built_in: bool) -> None:
        # By id. The built-in one is live before its process runs, since the first connection starts that.
        self.live: dict[str, RelayAddress] = {BUILT_IN_RELAY: RelayAddress(BUILT_IN_RELAY)} if built_in else {}

    def to_measure(self, worker: Worker) -> list[RelayAddress]:
        """Empty until the worker has been cut off from a peer, so that most clusters never start a relay."""
        return list(self.live.values()) if worker.report.relays or worker.is_cut_off else []

    def are_measured(self, worker: Worker) -> bool:
        return {relay.id for relay in self.to_measure(worker)} <= {link.peer for link in worker.report.relay_links}
