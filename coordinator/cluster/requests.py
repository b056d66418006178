"""The models that operators have requested: which weights each name has, is moving to and has left.

A name is either requested or given to workers with `--model`, never both. The store is written before memory changes.
"""

from typing import NamedTuple

from loguru import logger
from msgspec.structs import replace

from ...comm.messages import RequestedModel, WorkerInfo, without_keys
from ..errors import ApiError, Problem, bad_request, conflict, not_found
from ..protocol.model import RegisteredModel
from ..store.requests import ModelRequest, RequestStore, Role
from .membership import Membership, Worker

MAX_NAMES = 256
_NUM_NAMED_WORKERS = 5


class Failure(NamedTuple):
    """Why a name's jobs would wait in vain."""

    problem: Problem
    calls_only: bool  # it has served before, so stored jobs wait for its workers to come back


class Requests:
    def __init__(self, store: RequestStore, models: dict[str, RegisteredModel], members: Membership) -> None:
        """`models` is the catalog's, by name. Each requested name's entry in it is kept here."""
        self.by_key: dict[str, ModelRequest] = {}  # oldest first
        self.current: dict[str, ModelRequest] = {}  # by name, like the next two
        self.replacements: dict[str, ModelRequest] = {}
        self.failures: dict[str, Failure] = {}
        self.weights: dict[str, RegisteredModel] = {}  # by key, once a worker has opened them
        self.retired = store.retired()
        self._store = store
        self._models = models
        self._members = members
        stored = store.load()
        self.weights |= {request.key: weights for request, weights in stored if weights}
        self._apply([request for request, _ in stored])

    def add(self, model: RequestedModel, replicas: int | None, replaces: bool, now: float) -> None:
        """`stages` and `replicas` stay as the name has them, unless they are given."""
        name = without_keys(model.key)
        current, pending = self.current.get(name), self.replacements.get(name)
        if current is None and len(self.current) >= MAX_NAMES:
            raise bad_request(f"There can be {MAX_NAMES} requested models at most. Remove one first.", "model")
        never_opened = current is not None and not current.has_served and name in self.failures
        if current is not None and not (replaces or never_opened):
            same = next((each for each in (current, pending) if each and _asks_for(model, each.model)), None)
            if same is None:
                message = f"{name} is already requested from {current.model.source}, or with other options."
                raise conflict(f"{message} Use --replace to move it, or another --served-name.", "model_exists")
            if same.failure is None and not (same is current and name in self.failures):  # else it is tried again
                failed = pending if pending and pending.failure else None
                self._update(*_outgoing(failed), replace(same, replicas=replicas or same.replicas))
                return
        if current is not None:
            model, replicas = replace(model, stages=model.stages or current.model.stages), replicas or current.replicas
        keeps_serving = current is not None and current.has_served
        role: Role = "replacement" if keeps_serving else "current"
        request = ModelRequest(model=model, role=role, created=now, replicas=replicas or 1)
        outgoing = _outgoing(pending, None if keeps_serving else current)
        self._store.add(request, outgoing)
        self.retired.discard(name)
        self._apply([*outgoing, request])
        logger.info("{} was requested{}, from {}", name, " anew" * (current is not None), model.source)

    def remove(self, name: str, is_known: bool) -> None:
        """`is_known` even if nothing of it is stored."""
        if not (is_known or name in self.current or name in self._models or name in self.retired):
            raise not_found(f"There is no model {name!r}. `towline models list` shows them.", "model_not_found")
        outgoing = _outgoing(self.current.get(name), self.replacements.get(name))
        self._store.retire(name, outgoing)
        self.retired.add(name)
        self._models.pop(name, None)
        self._apply(outgoing)
        logger.info("{} was removed", name)

    def gone_workers(self, name: str, action: str) -> list[Worker]:
        """Those that were started with the name and have since hung up. Raises if any is still there."""
        workers = [worker for worker in self._members.workers.values() if name in worker.info.models]
        if ids := [worker.info.id for worker in workers if not worker.disconnected]:
            more = f" and {len(ids) - _NUM_NAMED_WORKERS} more" if len(ids) > _NUM_NAMED_WORKERS else ""
            started = f"{', '.join(ids[:_NUM_NAMED_WORKERS])}{more}"
            message = f"{name} cannot be {action} while workers that were started with it by --model serve it"
            remedy = "Stop each, or run `towline drain WORKER`, which lets its jobs finish. Then try again"
            raise conflict(f"{message}: {started}. {remedy}.", "model_has_workers")
        return workers

    def admit(self, info: WorkerInfo) -> None:
        """A worker that is started with a retired name brings it back."""
        for name in info.models:
            if name != without_keys(name):
                raise reserved_name()
            if name in self.current:
                message = f"{name} is served on request, by workers that have no --model."
                raise conflict(f"{message} Start this one without, or give it another --served-name.", "model_exists")
        for name in self.retired.intersection(info.models):
            self._store.revive(name)
            self.retired.remove(name)

    def register(self, uploaded: RegisteredModel) -> None:
        """A key keeps the metadata of the first worker that opened it."""
        if (request := self.by_key.get(uploaded.key)) and request.key not in self.weights:
            self._store.put_metadata(uploaded)
            self.weights[request.key] = uploaded
            self._apply([request])

    def note_ready(self, request: ModelRequest) -> None:
        """A pipeline of it can serve. For a replacement this is the moment at which the name moves."""
        outgoing = _outgoing(self.current[request.name]) if request.role == "replacement" else []
        self._update(*outgoing, replace(request, role="current", has_served=True))
        if outgoing:
            logger.info("{} is now served from {}", request.name, request.model.source)

    def give_up(self, replacement: ModelRequest, failure: str) -> None:
        self._update(replace(replacement, failure=failure))
        logger.warning("{} keeps its weights. {}", replacement.name, failure)

    def forget(self, outgoing: ModelRequest) -> None:
        self._store.delete(outgoing.key)
        del self.by_key[outgoing.key]
        self.weights.pop(outgoing.key, None)

    def _update(self, *changed: ModelRequest) -> None:
        self._store.update(changed)
        self._apply(list(changed))

    def _apply(self, changed: list[ModelRequest]) -> None:
        self.by_key |= {request.key: request for request in changed}
        before = self.current
        self.current = {each.name: each for each in self.by_key.values() if each.role == "current"}
        self.replacements = {each.name: each for each in self.by_key.values() if each.role == "replacement"}
        for name, request in before.items():
            if name not in self.current or self.current[name].key != request.key:
                self.failures.pop(name, None)
        for name in {request.name for request in changed} & self.current.keys():
            if weights := self.weights.get(self.current[name].key):
                self._models[name] = weights
            else:
                self._models.pop(name, None)


def reserved_name() -> ApiError:
    return bad_request("A model's name cannot hold # with twelve hex digits. Choose another --served-name.")


def _asks_for(asked: RequestedModel, known: RequestedModel) -> bool:
    return replace(asked, key=known.key, stages=asked.stages or known.stages) == known


def _outgoing(*requests: ModelRequest | None) -> list[ModelRequest]:
    return [replace(request, role="outgoing") for request in requests if request is not None]
