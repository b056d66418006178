"""Who may call the coordinator: operators, users and workers, each known by a secret."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal

from ..comm.invite import INVITE
from ..comm.secrets import API_KEY, JOIN_TOKEN, digest_of
from .listener import ListenError

OPERATORS = ""  # the owner of what any operator stores. No user has this name

# Whom a task or a thread is working for. Owners take turns wherever such work waits.
current_owner = ContextVar("current_owner", default=OPERATORS)

Role = Literal["operator", "user"]


@dataclass(frozen=True)
class Caller:
    """Whom a request's secret names."""

    user: str = OPERATORS
    invite: str | None = None  # the id of the one that a worker joined by
    credential: bytes = field(default=b"", repr=False)  # a digest of what it sends as that invite

    @property
    def is_operator(self) -> bool:
        return self.user == OPERATORS

    @property
    def sees(self) -> str | None:
        """The one owner whose jobs, files and batches it may see, or None for every owner."""
        return None if self.is_operator else self.user


@dataclass(eq=False)
class Grant:
    """What one secret admits. Only the event loop changes it."""

    caller: Caller
    revocable: bool = False
    revoked: bool = False
    on_revoke: set[Callable[[], None]] = field(default_factory=set)  # each ends a request that is open


class Secrets:
    """The secrets that admit one kind of caller, by their digests. Until there has been one, anyone is admitted."""

    def __init__(self, name: str, variable: str, values: Sequence[str], alternative: str = "") -> None:
        self.name = name
        self.alternative = alternative  # what else a caller who is refused can do
        self.source = f"{variable} or --{variable.removeprefix('TOWLINE_').lower().replace('_', '-')}-file"
        self._grants: dict[bytes, Grant] = {}
        self._is_guarded = False
        for value in values:
            self.guard_with(value)

    def __bool__(self) -> bool:
        return self._is_guarded

    def find(self, given: str) -> Grant | None:
        """The time of a look-up can reveal only something of a digest, which leads to no secret."""
        return self._grants.get(digest_of(given))

    def add(self, digest: bytes, caller: Caller) -> None:
        """Admits a secret from the store."""
        self._grants[digest] = Grant(caller, revocable=True)
        self._is_guarded = True

    def guard_with(self, value: str) -> None:
        """Admits a secret as if it had been given at the start."""
        self._grants[digest_of(value)] = Grant(Caller())
        self._is_guarded = True

    def revoke(self, digest: bytes) -> None:
        """Refuses the secret from now on, and ends the requests that are open with it."""
        if grant := self._grants.pop(digest, None):
            grant.revoked = True
            for end in list(grant.on_revoke):
                end()


class Access:
    def __init__(self, api_keys: Sequence[str], join_tokens: Sequence[str], insecure: bool) -> None:
        if set(api_keys) & set(join_tokens):
            raise ListenError("The join token is also an API key, so users could join as workers. Make them differ.")
        self.users = Secrets("API key", API_KEY, api_keys)
        self.workers = Secrets("join token", JOIN_TOKEN, join_tokens, f"Or give an invite in {INVITE}.")
        self.insecure = insecure

    def warnings(self, exposed: bool, encrypted: bool) -> list[str]:
        found = []
        anyone = "anyone who can reach the port" if exposed else "any program on this machine"
        if not self.users and (exposed or self.workers):
            found.append(f"There is no API key: {anyone} can submit and read jobs.")
        if not self.workers and (exposed or self.users):
            found.append(f"There is no join token: {anyone} can join as a worker, and so read prompts.")
        if exposed and not encrypted and (self.users or self.workers):
            found.append("TLS is off: secrets and prompts cross the network in plain text, unless a proxy adds it.")
        return found
