"""Why workers have no place, in words that complete "waiting for"."""

from ..placement.costs import Network
from .membership import Membership
from .placer import links_among
from .worker import Group, Worker


def explain(
    group: Group, unplaced: list[Worker], free: list[Worker], shortfall: str | None, members: Membership
) -> str:
    model, wanted = group
    missing = (wanted or 1) - len(unplaced)
    if missing > 0:
        note = f"{missing} more worker{'s' * (missing > 1)} of {model} with --stages {wanted}"
        return note + (f", or {shortfall}" if shortfall else "") + _other_wishes(group, members)
    if shortfall is None or len(free) < len(unplaced):
        return f"the workers of {model} to get ready"
    links, by_id = links_among(free), {worker.info.id: worker for worker in free}
    network = Network(links)
    for one, other in links:
        if not network.joins(one, other):
            ends = f"{_where(by_id[one])} and {_where(by_id[other])}"
            return f"a link between {ends}: neither can dial the other. Open either port"
    return f"{shortfall} for {model}" + _other_wishes(group, members)


def _other_wishes(group: Group, members: Membership) -> str:
    unplaced = (worker for worker in members.workers.values() if worker.place is None)
    other = next((worker for worker in unplaced if group[0] in worker.info.models and group not in worker.groups), None)
    if other is None:
        return ""
    return f" (another was started {f'with --stages {other.info.stages}' if other.info.stages else 'without --stages'})"


def _where(worker: Worker) -> str:
    return f"{worker.info.id} ({worker.info.address}, port {worker.info.port})"
