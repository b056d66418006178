"""The stored requests for models, and the names that have been retired."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct, msgpack
from sqlalchemy import Connection, Engine, select

from ...comm.messages import ModelMetadata, RequestedModel, without_keys
from ..protocol.model import RegisteredModel
from .schema import model_requests, models, retired_models

Role = Literal["current", "replacement", "outgoing"]  # outgoing weights only finish the jobs that they began


class ModelRequest(Struct, frozen=True, kw_only=True):
    """One set of weights for a name. It is stored, so a new field needs a default."""

    model: RequestedModel
    role: Role
    created: float
    replicas: int = 1
    has_served: bool = False  # a pipeline of it has been ready
    failure: str | None = None  # why a replacement was given up

    @property
    def key(self) -> str:
        return self.model.key

    @property
    def name(self) -> str:
        return without_keys(self.model.key)


class RequestStore:
    """Each method is one transaction, so a name is on its old weights or its new ones whenever the coordinator dies."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def load(self) -> list[tuple[ModelRequest, RegisteredModel | None]]:
        """Oldest first, each with its metadata if a worker has uploaded that."""
        with self._engine.connect() as db:
            rows = db.execute(select(model_requests)).all()
        found = []
        for row in rows:
            request = msgpack.decode(row.request, type=ModelRequest)
            metadata = msgpack.decode(row.card, type=ModelMetadata) if row.card else None
            found.append((request, RegisteredModel(request.key, metadata, request.created) if metadata else None))
        return sorted(found, key=lambda each: each[0].created)

    def retired(self) -> set[str]:
        with self._engine.connect() as db:
            return set(db.scalars(select(retired_models.c.name)))

    def add(self, request: ModelRequest, changed: Sequence[ModelRequest]) -> None:
        with self._engine.begin() as db:
            _clear(db, request.name)
            _update(db, changed)
            db.execute(model_requests.insert().values(key=request.key, request=msgpack.encode(request)))

    def update(self, changed: Sequence[ModelRequest]) -> None:
        with self._engine.begin() as db:
            _update(db, changed)

    def put_metadata(self, model: RegisteredModel) -> None:
        with self._engine.begin() as db:
            db.execute(model_requests.update().filter_by(key=model.key).values(card=msgpack.encode(model.metadata)))

    def delete(self, key: str) -> None:
        with self._engine.begin() as db:
            db.execute(model_requests.delete().filter_by(key=key))

    def retire(self, name: str, changed: Sequence[ModelRequest]) -> None:
        with self._engine.begin() as db:
            _clear(db, name)
            _update(db, changed)
            db.execute(retired_models.insert().values(name=name))

    def revive(self, name: str) -> None:
        with self._engine.begin() as db:
            _clear(db, name)


def _clear(db: Connection, name: str) -> None:
    """Forgets that the name was retired, and the metadata of workers that were started with it."""
    for table in (retired_models, models):
        db.execute(table.delete().filter_by(name=name))


def _update(db: Connection, changed: Sequence[ModelRequest]) -> None:
    for request in changed:
        db.execute(model_requests.update().filter_by(key=request.key).values(request=msgpack.encode(request)))
