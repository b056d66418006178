"""The stored invites, and the workers that each has admitted. Only digests of their secrets are kept."""

from dataclasses import dataclass, field

from sqlalchemy import Engine, select

from .schema import admissions, invites


@dataclass
class IssuedInvite:
    id: str
    digest: bytes = field(repr=False)  # of its token
    url: str
    created: float
    expires: float | None
    revoked: float | None = None
    # The ids that have joined by it, by the digest of their machine's credential.
    admitted: dict[bytes, frozenset[str]] = field(default_factory=dict, repr=False)


class InviteStore:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def all(self) -> list[IssuedInvite]:
        with self._engine.connect() as db:
            rows = db.execute(select(invites).order_by(invites.c.created))
            by_id = {row.id: IssuedInvite(**row._asdict()) for row in rows}
            for row in db.execute(select(admissions)):
                admitted = by_id[row.invite].admitted
                admitted[row.credential] = admitted.get(row.credential, frozenset()) | {row.worker}
        return list(by_id.values())

    def add(self, invite: IssuedInvite) -> None:
        with self._engine.begin() as db:
            db.execute(invites.insert().values({column: getattr(invite, column.name) for column in invites.c}))

    def admit(self, invite: str, credential: bytes, worker: str) -> None:
        with self._engine.begin() as db:
            db.execute(admissions.insert().values(invite=invite, credential=credential, worker=worker))

    def revoke(self, invite: str, now: float) -> None:
        with self._engine.begin() as db:
            db.execute(invites.update().where(invites.c.id == invite).values(revoked=now))
            db.execute(admissions.delete().where(admissions.c.invite == invite))
