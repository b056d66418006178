"""Who may call the coordinator: users with an API key, and workers with the join token."""

import hashlib
import hmac
from collections.abc import Sequence

from ..comm.secrets import API_KEY, JOIN_TOKEN
from .listener import ListenError


class Secrets:
    """The secrets that open one door. With none, it is open."""

    def __init__(self, name: str, variable: str, values: Sequence[str]) -> None:
        self.name = name
        self.source = f"{variable} or --{variable.removeprefix('TOWLINE_').lower().replace('_', '-')}-file"
        self._digests = [_digest(value) for value in values]

    def __bool__(self) -> bool:
        return bool(self._digests)

    def __contains__(self, given: str) -> bool:
        # Digests are all of one length, and all are compared, so the time tells nothing of any secret.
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
        """For a listener that other machines can reach."""
        missing = [f"no {door.name} ({door.source})" for door in (self.users, self.workers) if not door]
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
