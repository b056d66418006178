"""What a coordinator has made for itself and must keep through a restore or a move: its join token and TLS files."""

from typing import Literal

from sqlalchemy import Engine, select

from .schema import identity

Part = Literal["join-token", "tls-key", "certificate", "owner-key"]


class IdentityStore:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def get(self, part: Part) -> bytes | None:
        with self._engine.connect() as db:
            return db.execute(select(identity.c.value).filter_by(name=part)).scalar()

    def put(self, part: Part, value: bytes) -> bytes:
        with self._engine.begin() as db:
            db.execute(identity.delete().filter_by(name=part))
            db.execute(identity.insert(), {"name": part, "value": value})
        return value

    def delete(self, *parts: Part) -> bool:
        with self._engine.begin() as db:
            return db.execute(identity.delete().where(identity.c.name.in_(parts))).rowcount > 0
