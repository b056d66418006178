"""The model registry: which model a request means, and which workers may serve it."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from ...comm.messages import Identity, without_keys
from ..errors import ApiError, Problem, bad_request, conflict, not_found
from ..protocol.job_spec import is_legacy_fingerprint
from ..protocol.model import RegisteredModel
from .membership import Membership, Worker
from .requests import Failure, Requests


class Catalog:
    def __init__(self, models: dict[str, RegisteredModel], members: Membership, requests: Requests) -> None:
        self.models = models  # by name: each whose metadata was ever uploaded, until it is removed
        self._members = members
        self._requests = requests

    def names(self) -> set[str]:
        """All that the coordinator has stored, even if their metadata is yet to come or they are retired."""
        return {*self.models, *self._requests.current, *self._requests.retired}

    def requested_names(self) -> set[str]:
        """With any that has been removed, while its weights finish their jobs."""
        return {request.name for request in self._requests.by_key.values()}

    def started_names(self) -> list[str]:
        """Those that workers are or were started with."""
        names = dict.fromkeys([*self.models, *self._members.listed])
        return [name for name in names if name == without_keys(name) and name not in self._requests.current]

    def key_of(self, name: str | None) -> str | None:
        """What workers call the weights that a name has now. With no name, those of the default model, if any."""
        name = self.default() if name is None else name
        return self._requests.current[name].key if name in self._requests.current else name

    def weights(self, key: str) -> RegisteredModel | None:
        return self._requests.weights.get(key) or self.models.get(key)

    def find(self, name: str | None, fingerprint: str) -> RegisteredModel | None:
        model = self.models.get(name or "")
        return model if model and model.metadata.fingerprint == fingerprint else self.outgoing(name, fingerprint)

    def outgoing(self, name: str | None, fingerprint: str) -> RegisteredModel | None:
        """Weights that the name has left, while they finish the jobs that they began."""
        requests = self._requests
        outgoing = (model for key, model in requests.weights.items() if requests.by_key[key].role == "outgoing")
        return next((it for it in outgoing if (it.name, it.metadata.fingerprint) == (name, fingerprint)), None)

    def default(self) -> str | None:
        return next(iter(served)) if len(served := self._served()) == 1 else None

    def refusal(self, name: str | None) -> Failure | None:
        """Why jobs for the name, or else for the default model, must not wait."""
        name = self.default() if name is None else name
        if name in self._requests.retired:
            problem = Problem(404, f"The model {name!r} has been removed.", "model_not_found", "model")
            return Failure(problem, calls_only=False)
        return self._requests.failures.get(name or "")

    def listing(self) -> list[RegisteredModel]:
        """Those with workers come first, since clients take the first as their default."""
        return sorted(self.models.values(), key=lambda model: model.key not in self._members.listed)

    def resolve(self, name: str | None, announced: bool) -> RegisteredModel | None:
        """The named model, or else the only one. None while its metadata has yet to be uploaded.

        With `announced`, a model that no worker has listed is an error rather than something to wait for.
        """
        served = self._served()
        if name is None:
            candidates = served or (self.models.keys() if announced else set())
            if len(candidates) > 1:
                raise bad_request(f"`model` is required, since there are several: {_listed(candidates)}.", "model")
            name = next(iter(candidates), None)
        if (failure := self.refusal(name)) and not failure.calls_only:
            raise ApiError(failure.problem)
        if announced and name not in served and name not in self.models and name not in self._requests.current:
            raise self._unknown(name)
        return None if name is None else self.models.get(name)

    def require(self, name: str | None) -> RegisteredModel:
        model = self.resolve(name, announced=True)
        if model is None:
            raise ApiError(Problem(503, "The model's workers are still starting. Try again shortly.", "starting"))
        return model

    def sharing_nodes_with(self, name: str) -> list[str]:
        key = self.key_of(name)
        workers = self._members.workers.values() if key in self._members.shared else ()
        return sorted({without_keys(other) for w in workers if key in w.models for other in w.models} - {name})

    def missing_metadata(self, worker: Worker) -> str | None:
        """One of the worker's models whose registered metadata is missing, has another fingerprint, or is outdated."""
        if worker.info.offers:
            opened = (key for key in worker.requested or () if key in worker.report.model_statuses)
            return next((key for key in opened if key in self._requests.by_key and not self.weights(key)), None)
        for name, model_status in worker.report.model_statuses.items():
            if name not in self.models or not model_status.serves(self.models[name].metadata):
                return name
            if not model_status.agrees_with(self.models[name].metadata) and not self._keeper(self.models[name]):
                return name
        return None

    def entry_for(self, worker: Worker, offered: RegisteredModel) -> RegisteredModel | None:
        """What to register when a worker uploads its metadata. None if the name keeps what it has."""
        old, status = self.models.get(offered.name), worker.report.model_statuses.get(offered.name)
        if old is None:
            return offered
        if not old.serves_as(offered) and not (status and status.serves(old.metadata)):
            self._check_replacement(old, offered)
            return offered
        if offered.metadata.settings == old.metadata.settings or self._keeper(old):
            return None
        if old.serves_as(offered):
            return offered
        # It serves under its alias, and the fingerprint of a running pipeline never changes.
        metadata = replace(offered.metadata, fingerprint=old.metadata.fingerprint, identity=old.metadata.identity)
        return RegisteredModel(old.name, metadata, old.created)

    def overruled(self, worker: Worker) -> Iterator[str]:
        """A warning for each of its models whose settings are not those in force."""
        for name, status in worker.report.model_statuses.items():
            if (model := self.models.get(name)) is None or not status.serves(model.metadata):
                continue
            if not status.agrees_with(model.metadata) and (keeper := self._keeper(model)):
                yield (
                    f"Workers {worker.info.id} and {keeper.info.id} differ in --tool-parser, --generation-config or "
                    f"the tool template of {name}. Those of {keeper.info.id} hold for as long as a worker has them."
                )

    def is_served(self, model: RegisteredModel) -> bool:
        """If not, its next workers may have other weights."""
        return any(not worker.disconnected for worker in self.holders(model))

    def _check_replacement(self, old: RegisteredModel, model: RegisteredModel) -> None:
        """A name moves to other metadata only while no worker serves the old, except spares that can serve both."""
        for other in sorted(self.holders(old), key=lambda worker: worker.disconnected):
            model_status = other.report.model_statuses.get(model.name)
            if other.assignment is None and model_status is not None and model_status.serves(model.metadata):
                continue
            if other.disconnected:  # as when all of a model's workers are killed, and started with new weights
                message = f"Worker {other.info.id} serves another {model.name}, but it may be gone soon."
                raise ApiError(Problem(503, message, "starting"))
            raise conflict(_refusal(other, old, model), "model_differs")

    def holders(self, model: RegisteredModel) -> Iterator[Worker]:
        """The workers that serve the model with this fingerprint. After a restart only assignments show that."""
        if is_legacy_fingerprint(model.metadata.fingerprint):
            return
        for worker in self._members.workers.values():
            status, listed = worker.report.model_statuses.get(model.key), (worker.model, *worker.info.models)
            if (status and status.serves(model.metadata)) or (worker.assignment and model.key in listed):
                yield worker

    def _keeper(self, model: RegisteredModel) -> Worker | None:
        """A worker that has the model's settings, or may. While one does, workers that disagree cannot change them."""
        for worker in self.holders(model):
            if (status := worker.report.model_statuses.get(model.name)) is None or status.agrees_with(model.metadata):
                return worker
        return None

    def _served(self) -> set[str]:
        """The names that a request without one may mean. One that may never open must not make that ambiguous."""
        requested = self._requests.current
        started = {name for name in self._members.listed if name == without_keys(name)}
        return started | {name for name, request in requested.items() if request.has_served} or set(requested)

    def _unknown(self, name: str | None) -> ApiError:
        subject = "No worker has announced a model" + (f" called {name!r}" if name else "")
        remedy = "Start one with `towline worker`, and give it --model or run `towline models add`"
        if known := {*self.models, *self._requests.current}:
            remedy = f"Known models: {_listed(known)}"
        return not_found(f"{subject}. {remedy}.", "model_not_found", "model")


def _refusal(holder: Worker, served: RegisteredModel, offered: RegisteredModel) -> str:
    theirs, ours = served.metadata.identity, offered.metadata.identity
    remedy = "Give both the same revision or copies of one folder"
    if theirs is None or ours is None:
        difference = "with another config, tokenizer or weights"
    elif (theirs.source == "bucket") != (ours.source == "bucket"):
        difference = "from another source, and weights in a bucket cannot be compared with a folder's or the Hub's"
        remedy = "Give both the same --model"
    elif theirs.adapter and ours.adapter and theirs.adapter != ours.adapter:
        difference = "with another adapter, or with an earlier save of this one"
        remedy = "To serve the new one, stop all of its workers first. Otherwise give both the same --adapter"
    elif theirs.adapter != ours.adapter:
        difference, remedy = f"with {'an' if theirs.adapter else 'no'} adapter", "Give both the same --adapter"
    elif parts := _differing_files(theirs, ours):
        difference = f"with {' and '.join(parts)}"
    elif (context := served.metadata.context_limit) != offered.metadata.context_limit:
        difference = f"with a context of {context:,} tokens, and this one has {offered.metadata.context_limit:,}"
        remedy = "Give both the same --max-model-len"
    else:
        difference = f"with {_precision(theirs)}, and this one has {_precision(ours)}"
        remedy = "Give both the same precision"
    return f"Worker {holder.info.id} serves {served.name} {difference}. {remedy}, or this one another --served-name."


def _differing_files(theirs: Identity, ours: Identity) -> list[str]:
    differs = {
        "other weights": theirs.weights != ours.weights,
        "another config": theirs.config != ours.config,
        "another tokenizer or chat template": theirs.tokenizer != ours.tokenizer,
        "other code (--trust-remote-code)": theirs.code != ours.code,
    }
    return [part for part, differing in differs.items() if differing]


def _precision(identity: Identity) -> str:
    options = {
        "--dtype": identity.dtype,
        "--quantize": identity.quantize,
        "--activation-bits": identity.activation_bits,
    }
    return " ".join(f"{flag} {value}" for flag, value in options.items() if value) or "the default precision"


def _listed(names: Iterable[str]) -> str:
    return ", ".join(sorted(names))
