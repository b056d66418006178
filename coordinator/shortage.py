"""Why workers have no place, in words that complete "waiting for"."""

from itertools import combinations

from .layout import Shortfall
from .membership import Membership
from .worker import Group, Worker


def explain(
    group: Group, unplaced: list[Worker], free: list[Worker], shortfall: Shortfall | None, members: Membership
) -> str:
    model, wanted = group
    missing = (wanted or 1) - len(unplaced)
    if missing > 0:
        note = f"{missing} more worker{'s' * (missing > 1)} of {model} with --stages {wanted}"
        return note + (f", or {shortfall.reason}" if shortfall else "") + _other_wishes(group, members)
    if shortfall is None or len(free) < len(unplaced):
        return f"the workers of {model} to get ready"
    for one, other in combinations(free, 2):
        if _failed(one, other) and _failed(other, one):
            return f"a link between {_where(one)} and {_where(other)}: neither can dial the other. Open either port"
    return f"{shortfall.reason} for {model}" + _other_wishes(group, members)


def _other_wishes(group: Group, members: Membership) -> str:
    unplaced = (worker for worker in members.workers.values() if worker.place is None)
    other = next((worker for worker in unplaced if group[0] in worker.info.models and group not in worker.groups), None)
    if other is None:
        return ""
    return f" (another was started {f'with --stages {other.info.stages}' if other.info.stages else 'without --stages'})"


def _failed(dialler: Worker, peer: Worker) -> bool:
    return any(link.peer == peer.info.id and link.delay is None for link in dialler.report.links)


def _where(worker: Worker) -> str:
    return f"{worker.info.id} ({worker.info.address}, port {worker.info.port})"
