"""Who may call the coordinator: operators, users and workers, each known by a secret."""

import hashlib
import hmac
from collections.abc import Sequence
from dataclasses import dataclass

from ..comm.secrets import API_KEY, JOIN_TOKEN
from .listener import ListenError

OPERATORS = ""  # the owner of what any operator stores. No user has this name


@dataclass(frozen=True)
class Caller:
    """Whom a request's secret names."""

    user: str = OPERATORS
    invite: str | None = None  # the id of the one that a worker joined by


class Secrets:
    """The secrets that admit one kind of caller. With none, anyone is admitted."""

    def __init__(self, name: str, variable: str, values: Sequence[str]) -> None:
        self.name = name
        self.source = f"{variable} or --{variable.removeprefix('TOWLINE_').lower().replace('_', '-')}-file"
        self._digests = [_digest(value) for value in values]

    def __bool__(self) -> bool:
        return bool(self._digests)

    def __contains__(self, given: str) -> bool:
        # Digests have one length and all are compared, so the timing reveals nothing about any secret.
        digest = _digest(given)
        return sum(hmac.compare_digest(digest, known) for known in self._digests) > 0


class Access:
    def __init__(self, api_keys: Sequence[str], join_tokens: Sequence[str], insecure: bool) -> None:
        if set(api_keys) & set(join_tokens):
            raise ListenError("The join token is also an API key, so users could join as workers. Make them differ.")
        self.users = Secrets("API key", API_KEY, api_keys)
        self.workers = Secrets("join token", JOIN_TOKEN, join_tokens)
        self.insecure = insecure

    def check_exposure(self, host: str) -> None:
        """Refuses to listen without secrets on an address that other machines can reach."""
        missing = [f"no {secrets.name} ({secrets.source})" for secrets in (self.users, self.workers) if not secrets]
        if missing and not self.insecure:
            raise ListenError(
                f"Other machines can reach {host}, and there is {' and '.join(missing)}. "
                "Make each with `openssl rand -hex 32`, or pass --insecure on a network that you trust."
            )

    def warnings(self, exposed: bool, encrypted: bool) -> list[str]:
        found = []
        anyone = "anyone who can reach the port" if exposed else "any program on this machine"
        if not self.users and (exposed or self.workers):
            found.append(f"There is no API key: {anyone} can submit and read jobs.")
        if not self.workers and (exposed or self.users):
            found.append(f"There is no join token: {anyone} can join as a worker, and so read prompts.")
        if exposed and not encrypted and (self.users or self.workers):
            found.append("Without --tls-cert, secrets and prompts cross the network in plain text.")
        return found


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode()).digest()
