"""Which invites admit which workers, and for whom a caller may speak.

A worker's credential is its invite's token with a proof that only its machine can make. Joining records the credential
with the worker's id, and that pair outlives the invite's expiry.
"""

import secrets
from collections.abc import Callable

from ...comm.invite import TOKEN_BYTES, token_in
from ...comm.messages import WorkerInfo
from ...comm.secrets import digest_of
from ..access import Caller
from ..errors import ApiError, Problem, not_found
from ..store.invites import InviteStore, IssuedInvite
from .membership import Membership

_ASK = "Ask its operator for a new one, which `towline invite` prints."


class Invites:
    """`identify` and `check` only read memory, so the event loop may call them."""

    def __init__(self, store: InviteStore, members: Membership, clock: Callable[[], float]) -> None:
        self._store = store
        self._members = members
        self._clock = clock
        self.by_id = {invite.id: invite for invite in store.all()}
        self._by_digest = {invite.digest: invite for invite in self.by_id.values()}

    def issue(self, url: str, expires_in: float | None) -> tuple[IssuedInvite, bytes]:
        """The new invite, and its token, which is not kept."""
        token, now = secrets.token_bytes(TOKEN_BYTES), self._clock()
        expires = None if expires_in is None else now + expires_in
        invite = IssuedInvite(f"inv-{secrets.token_hex(5)}", digest_of(token.hex()), url, now, expires)
        self._store.add(invite)
        self.by_id[invite.id] = self._by_digest[invite.digest] = invite
        return invite, token

    def revoke(self, id: str) -> IssuedInvite:
        if (invite := self.by_id.get(id)) is None:  # not quoted, since it may be an invite itself
            raise not_found("No invite has that id. `towline invite --list` shows them.", "invite_not_found")
        if invite.revoked is None:
            self._store.revoke(id, now := self._clock())
            invite.revoked, invite.admitted = now, {}
        return invite

    def is_revoked(self, id: str | None) -> bool:
        return id is not None and self.by_id[id].revoked is not None

    def is_expired(self, invite: IssuedInvite) -> bool:
        return invite.expires is not None and self._clock() >= invite.expires

    def workers(self) -> dict[str | None, list[str]]:
        """The ids of those in the cluster, by the invite that each joined by."""
        found: dict[str | None, list[str]] = {}
        for worker in self._members.workers.values():
            found.setdefault(worker.info.invite, []).append(worker.info.id)
        return found

    def identify(self, bearer: str) -> Caller:
        if (invite := self._by_digest.get(digest_of(token_in(bearer) or ""))) is None:
            message = "The invite is wrong: this coordinator did not issue it, or has since lost its state."
            raise ApiError(Problem(401, f"{message} {_ASK}", "invalid_invite"))
        self.check(caller := Caller(invite=invite.id, credential=digest_of(bearer)))
        return caller

    def check(self, caller: Caller, joining_as: str | None = None) -> None:
        """Refuses a revoked invite, and an expired one unless it has admitted this machine, under any id given."""
        if caller.invite is None:
            return
        invite = self.by_id[caller.invite]
        if invite.revoked is not None:
            raise ApiError(Problem(401, f"Invite {invite.id} was revoked at the coordinator. {_ASK}", "invite_revoked"))
        ids = invite.admitted.get(caller.credential, ())
        if self.is_expired(invite) and not (ids and (joining_as is None or joining_as in ids)):
            only = f"no new worker from this machine, only {', '.join(sorted(ids))}" if ids else "no new machine"
            raise ApiError(Problem(401, f"Invite {invite.id} has expired, and admits {only}. {_ASK}", "invite_expired"))

    def seat_for(self, info: WorkerInfo) -> str:
        """The id under which a worker is admitted: its own, or after expiry that of an absent one from its machine.

        A default id has the host's name and lowest free number, either of which can change in a restart.
        """
        invite = self.by_id.get(info.invite or "")
        if invite is None or not info.has_default_id or not self.is_expired(invite):
            return info.id
        ids = invite.admitted.get(info.credential, frozenset())
        same_machine = (w for w in self._members.workers.values() if w.info.credential == info.credential)
        others = {worker.info.id for worker in same_machine if not worker.disconnected} - {info.id}
        return info.id if info.id in ids or len(others) >= len(ids) else min(ids - others)

    def admit(self, caller: Caller, id: str) -> None:
        """Lets a worker or a relay join as `id`, now and after the invite has expired."""
        self.check(caller, id)
        if caller.invite is None:
            return
        admitted = self.by_id[caller.invite].admitted
        if id not in (ids := admitted.get(caller.credential, frozenset())):
            self._store.admit(caller.invite, caller.credential, id)
            admitted[caller.credential] = ids | {id}

    def check_speaker(self, caller: Caller, id: str) -> None:
        """Refuses a message in the name of a worker that joined with another secret."""
        self.check(caller)  # again, as it may have been revoked since the request came in
        worker = self._members.workers.get(id)
        if worker is not None and worker.info.credential != caller.credential:
            message = f"Worker {id} joined with another secret, or from another machine. Give each its own --id."
            raise ApiError(Problem(403, message, "other_worker"))

    def check_results(self, caller: Caller, epoch: int) -> None:
        """Only its last stage speaks for an epoch. One that has ended has no jobs left to alter."""
        if (pipeline := self._members.pipelines.get(epoch)) is None:
            self.check(caller)
        else:
            self.check_speaker(caller, pipeline.workers[-1].id)
