"""Which model a request means, and which workers may serve it."""

from collections.abc import Iterable, Iterator

from ...comm.messages import Identity
from ..errors import ApiError, Problem, bad_request, conflict, not_found
from ..protocol.model import Model
from ..protocol.plan import is_sampled
from .membership import Membership
from .worker import Worker


class Catalog:
    def __init__(self, stored: list[Model], members: Membership) -> None:
        self.models = {model.name: model for model in stored}  # every one whose card has ever come
        self._members = members

    def put(self, model: Model) -> None:
        self.models[model.name] = model

    def listing(self) -> list[Model]:
        """Those with workers come first, since clients take the first as their default."""
        return sorted(self.models.values(), key=lambda model: model.name not in self._members.listed)

    def resolve(self, name: str | None, announced: bool) -> Model | None:
        """The named model, or else the only one. None while its card has yet to come.

        With `announced`, a model that no worker has told of is an error rather than something to wait for.
        """
        served = self._members.listed.keys()
        if name is None:
            candidates = served or (self.models.keys() if announced else set())
            if len(candidates) > 1:
                raise bad_request(f"`model` is required, since there are several: {_listed(candidates)}.", "model")
            name = next(iter(candidates), None)
        if announced and name not in served and name not in self.models:
            raise self._unknown(name)
        return None if name is None else self.models.get(name)

    def require(self, name: str | None) -> Model:
        model = self.resolve(name, announced=True)
        if model is None:
            raise ApiError(Problem(503, "The model's workers are still starting. Try again shortly.", "starting"))
        return model

    def sharing_nodes_with(self, name: str) -> list[str]:
        workers = self._members.workers.values() if name in self._members.shared else ()
        return sorted({other for w in workers if name in w.info.models for other in w.info.models} - {name})

    def missing_card(self, worker: Worker) -> str | None:
        """A model whose card here, if there is one, it cannot serve."""
        for name, model_status in worker.report.model_statuses.items():
            if name not in self.models or not model_status.serves(self.models[name].metadata):
                return name
        return None

    def holder_of(self, model: Model) -> Worker | None:
        """A worker that serves it as it is known here. After a restart only its place shows that."""
        return next(self._holders(model), None)

    def is_served(self, model: Model) -> bool:
        """If not, its next workers may have other weights."""
        return any(not worker.hung_up for worker in self._holders(model))

    def check_replacement(self, model: Model) -> None:
        """A name moves to another card only while no worker serves the old one, bar spares that can serve both."""
        if (old := self.models.get(model.name)) is None:
            return
        for other in sorted(self._holders(old), key=lambda worker: worker.hung_up):
            model_status = other.report.model_statuses.get(model.name)
            if other.place is None and model_status is not None and model_status.serves(model.metadata):
                continue
            if other.hung_up:  # as when all of a model's workers are killed, and started with new weights
                message = f"Worker {other.info.id} serves another {model.name}, but it may be gone soon."
                raise ApiError(Problem(503, message, "starting"))
            raise conflict(_refusal(other, old, model), "model_differs")

    def _holders(self, model: Model) -> Iterator[Worker]:
        if is_sampled(model.metadata.fingerprint):
            return
        for worker in self._members.workers.values():
            model_status = worker.report.model_statuses.get(model.name)
            if (model_status and model_status.serves(model.metadata)) or (
                worker.place is not None and model.name in worker.info.models
            ):
                yield worker

    def _unknown(self, name: str | None) -> ApiError:
        subject = "No worker has announced a model" + (f" called {name!r}" if name else "")
        remedy = f"Known models: {_listed(self.models)}" if self.models else "Start one with `towline worker`"
        return not_found(f"{subject}. {remedy}.", "model_not_found", "model")


def _refusal(holder: Worker, served: Model, offered: Model) -> str:
    theirs, ours = served.metadata.identity, offered.metadata.identity
    remedy = "Give both the same revision or copies of one folder"
    if theirs is None or ours is None:
        difference = "with another config, tokenizer or weights"
    elif (theirs.source == "bucket") != (ours.source == "bucket"):
        difference = "from another source, and weights in a bucket cannot be compared with a folder's or the Hub's"
        remedy = "Give both the same --model"
    elif parts := _differing_files(theirs, ours):
        difference = f"with {' and '.join(parts)}"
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
