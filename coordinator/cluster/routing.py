"""Which edges go through which relay, from what workers have probed. No store, no sockets, no clock."""

from collections.abc import Iterator, Sequence

from ...comm.messages import Link, RelayedEdge
from ..placement import Links
from ..placement.costs import Network
from ..store.cluster import Pipeline
from .membership import Worker
from .relays import Relays


def links_among(workers: Sequence[Worker]) -> Links:
    return {(worker.info.id, link.peer): link for worker in workers for link in worker.report.links}


def relay_links(worker: Worker, relays: Relays) -> tuple[Link, ...]:
    """Those that placement may use: to live relays, from a worker that is cut off from some peer."""
    live = tuple(link for link in worker.report.relay_links if link.peer in relays.live)
    return live if live and worker.is_cut_off else ()


def network_of(workers: Sequence[Worker], relays: Relays) -> Network:
    return Network(links_among(workers), {worker.info.id: relay_links(worker, relays) for worker in workers})


def ring_edges(ring: Sequence[Worker]) -> Iterator[tuple[Worker, Worker]]:
    """By source rank, with the edge back to rank 0."""
    return zip(ring, [*ring[1:], ring[0]] if len(ring) > 1 else (), strict=False)


def relayed_edges(ring: Sequence[Worker], relays: Relays) -> dict[int, RelayedEdge]:
    network = network_of(ring, relays)
    detours = (network.detour(source.info.id, target.info.id) for source, target in ring_edges(ring))
    return {rank: RelayedEdge(relays.live[detour.relay]) for rank, detour in enumerate(detours) if detour}


def has_needless_relay(pipeline: Pipeline, ring: Sequence[Worker]) -> bool:
    """Whether one end of a relayed edge has since dialled the other."""
    if not (relayed := pipeline.assignments[0].relayed):
        return False
    network, edges = Network(links_among(ring), {}), enumerate(ring_edges(ring))
    return any(network.is_direct(source.info.id, target.info.id) for rank, (source, target) in edges if rank in relayed)
