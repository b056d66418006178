"""Which model a request means."""

from collections.abc import Iterable

from ..errors import ApiError, Problem, bad_request, conflict, not_found
from ..text.model import Model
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
        """A model of which it has another card than the one here."""
        for name, stock in worker.report.stocks.items():
            if name not in self.models or self.models[name].card.fingerprint != stock.fingerprint:
                return name
        return None

    def holder_of(self, model: Model) -> Worker | None:
        """A worker that serves it as it is known here. After a restart only its place shows that."""
        for worker in self._members.workers.values():
            stock = worker.report.stocks.get(model.name)
            same = stock is not None and stock.fingerprint == model.card.fingerprint
            if same or (worker.place is not None and model.name in worker.info.models):
                return worker
        return None

    def check_replacement(self, model: Model) -> None:
        """A name moves to another model only while no worker serves the old one."""
        old = self.models.get(model.name)
        if old is not None and (other := self.holder_of(old)):
            raise conflict(
                f"Worker {other.info.id} serves {model.name} with another config, tokenizer or weights. Give "
                "both the same revision or copies of one folder, or this one another --served-name.",
                "model_differs",
            )

    def _unknown(self, name: str | None) -> ApiError:
        subject = "No worker has announced a model" + (f" called {name!r}" if name else "")
        remedy = f"Known models: {_listed(self.models)}" if self.models else "Start one with `towline worker`"
        return not_found(f"{subject}. {remedy}.", "model_not_found", "model")


def _listed(names: Iterable[str]) -> str:
    return ", ".join(sorted(names))
