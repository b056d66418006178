"""The relays that are live, their tickets, and whose fault a broken relayed edge is. No store, sockets or clock."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from ...comm.messages import BUILT_IN_RELAY, SILENCE_SECONDS, Assignment, RelayAddress
from ...comm.relay_protocol import RELAY_URL, CarriedEdge, EdgeTable, make_ticket
from ...comm.secrets import digest_of
from ..access import Caller
from ..errors import bad_request, conflict
from ..store.cluster import Pipeline
from .membership import Membership, Worker

MAX_RELAYS = 16  # each worker that needs one measures them all
_IN_FLIGHT_SECONDS = 1.0  # in which a message that a worker sent before it died may still arrive
_AGAIN_SECONDS = 5.0  # a pipeline that loses its relay again so soon waits before it is formed anew


@dataclass
class _Joined:
    """A `towline relay`."""

    caller: Caller
    deadline: float
    replaced: RelayAddress | None  # the process that had its address before


@dataclass(frozen=True)
class Break:
    """A relayed edge that has failed."""

    pipeline: Pipeline
    cause: str
    is_workers_fault: bool
    backs_off: bool


class Relays:
    def __init__(self, built_in: bool, silence: float = SILENCE_SECONDS, last_epoch: int = 0) -> None:
        # By id. The built-in one is live before its process runs, since the first connection starts that.
        self.live: dict[str, RelayAddress] = {BUILT_IN_RELAY: RelayAddress(BUILT_IN_RELAY)} if built_in else {}
        self._silence = silence
        self._last_epoch = last_epoch  # no ticket is newer
        self._joined: dict[str, _Joined] = {}
        self._suspected: dict[int, tuple[Worker, float]] = {}  # by epoch: who first reported a failure, and when
        self._broken_at: dict[str, float] = {}  # by the pipeline's name

    def check(self, caller: Caller, address: RelayAddress) -> None:
        """Refuses a heartbeat that may not be taken."""
        found, known = RELAY_URL.fullmatch(address.url or ""), self._joined.get(address.id)
        if found is None or found[1] != address.id or address.id == BUILT_IN_RELAY:
            raise bad_request("A relay's URL is https://HOST:PORT with a pin, and its id is that host and port.")
        if known is not None and (known.caller != caller or known.replaced == address):
            raise conflict(f"Another relay has joined at {address.id}. Check each one's --advertise.", "id_taken")
        if known is None and len(self._joined) >= MAX_RELAYS:
            raise conflict(f"This coordinator has {MAX_RELAYS} relays, and takes no more.", "too_many_relays")

    def hear_from(self, caller: Caller, address: RelayAddress, now: float) -> bool:
        """Takes a heartbeat that has been checked. Returns whether the relay is new."""
        if (before := self.live.get(address.id)) == address:
            self._joined[address.id].deadline = now + self._silence
        else:
            self._joined[address.id], self.live[address.id] = _Joined(caller, now + self._silence, before), address
        return before != address

    def extend_deadlines(self, seconds: float) -> None:
        for relay in self._joined.values():
            relay.deadline += seconds

    def drop_silent(self, now: float) -> list[str]:
        """They get no new edges. Those that they have go on, unless the workers find otherwise."""
        return self._drop([id for id, relay in self._joined.items() if now > relay.deadline])

    def drop_if(self, is_unwanted: Callable[[RelayAddress], bool]) -> list[str]:
        return self._drop([id for id in self._joined if is_unwanted(self.live[id])])

    def _drop(self, ids: list[str]) -> list[str]:
        for id in ids:
            del self._joined[id], self.live[id]
        return ids

    def to_measure(self, worker: Worker) -> list[RelayAddress]:
        """Empty until the worker has been cut off from a peer, so that most clusters never start a relay."""
        return list(self.live.values()) if worker.report.relays or worker.is_cut_off else []

    def are_measured(self, worker: Worker) -> bool:
        told, measured = worker.report.relays, {link.peer for link in worker.report.relay_links}
        return all(relay in told and relay.id in measured for relay in self.to_measure(worker))

    def with_tickets(self, assignments: list[Assignment]) -> list[Assignment]:
        """Each worker gets a ticket for its own end of each relayed edge, and no other."""

        def ticketed(assignment: Assignment) -> Assignment:
            own = assignment.rank, (assignment.rank - 1) % assignment.world_size
            relayed = {
                rank: replace(edge, ticket=make_ticket(assignment.epoch) if rank in own else "")
                for rank, edge in assignment.relayed.items()
            }
            return replace(assignment, relayed=relayed)

        if assignments[0].relayed:
            self._last_epoch = assignments[0].epoch
        return list(map(ticketed, assignments))

    def table_for(self, id: str, pipelines: Iterable[Pipeline]) -> EdgeTable:
        edges = []
        for assignments in (pipeline.assignments for pipeline in pipelines):
            for rank, edge in assignments[0].relayed.items():
                if edge.relay.id == id:
                    source, target = assignments[rank], assignments[(rank + 1) % len(assignments)]
                    digests = digest_of(source.relayed[rank].ticket), digest_of(target.relayed[rank].ticket)
                    edges.append(CarriedEdge(digests, source.silence))
        return EdgeTable(self._last_epoch, edges)

    def suspect(self, worker: Worker, now: float) -> None:
        """The worker has lost a relayed link. It cannot tell whether the relay or its neighbour is gone."""
        assert worker.assignment is not None
        self._suspected.setdefault(worker.assignment.epoch, (worker, now))

    def next_break(self, members: Membership, now: float) -> Break | None:
        """If the neighbour turns out to be alive, the relay or the way to it has failed, and no job is to blame."""
        for epoch, (worker, since) in list(self._suspected.items()):
            pipeline, failure = members.pipelines.get(epoch), worker.report.relay_failure
            if pipeline is None or failure is None or (peer := members.workers.get(failure.peer)) is None:
                del self._suspected[epoch]
                continue
            agrees = peer.report.epoch == epoch and peer.report.relay_failure is not None
            # A proxy that restarts ends a live worker's poll too, but that one soon polls again.
            if not agrees and (now if peer.disconnected else peer.heard_at) <= since + _IN_FLIGHT_SECONDS:
                continue
            del self._suspected[epoch]
            cause = f"worker {worker.info.id} reports: {worker.report.detail}"
            if peer.disconnected and not agrees:
                return Break(pipeline, cause, is_workers_fault=True, backs_off=False)
            again = now < self._broken_at.get(pipeline.name, -math.inf) + _AGAIN_SECONDS
            self._broken_at[pipeline.name] = now
            cause = f"relay {failure.relay}, or the way to it, was lost, and {cause}"
            return Break(pipeline, cause, is_workers_fault=False, backs_off=again or not failure.had_formed)
        return None
