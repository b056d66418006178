"""The keys that `towline keys` makes. Only their digests are kept."""

from dataclasses import asdict, dataclass

from sqlalchemy import Engine, select

from ..access import OPERATORS, Caller, Role
from .schema import api_keys


@dataclass(frozen=True)
class Key:
    name: str
    role: Role
    digest: bytes
    created: float

    @property
    def caller(self) -> Caller:
        return Caller(self.name if self.role == "user" else OPERATORS)


class KeyStore:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def add(self, key: Key) -> None:
        with self._engine.begin() as db:
            db.execute(api_keys.insert(), asdict(key))

    def delete(self, name: str) -> None:
        with self._engine.begin() as db:
            db.execute(api_keys.delete().filter_by(name=name))

    def find(self, name: str) -> Key | None:
        with self._engine.connect() as db:
            row = db.execute(select(api_keys).filter_by(name=name)).first()
        return None if row is None else Key(**row._asdict())

    def all(self) -> list[Key]:
        with self._engine.connect() as db:
            return [Key(**row._asdict()) for row in db.execute(select(api_keys).order_by(api_keys.c.name))]
