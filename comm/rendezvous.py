"""How the ranks of a NCCL or gloo group find each other, and nobody else.

torch's TCP store lets in whoever reaches its port. So each group has a store and a secret of its own, which its ranks
get by a way that is already safe. The secret seals every entry, and the store closes once the group is confirmed.
"""

import hmac
import os
import socket
from dataclasses import dataclass, field
from datetime import timedelta

import torch
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from torch._C._distributed_c10d import HashStore, Store, TCPStore  # only here do type checkers find them

from .address import family_of, with_port
from .edge import RingError

OPEN_PORTS_HINT = "A group needs all ports open between the workers"
_DIAL_SECONDS = 10.0
_NONCE_BYTES = 12


@dataclass(frozen=True)
class StoreAccess:
    host: str
    port: int
    secret: bytes = field(repr=False)

    def derive(self, purpose: str) -> bytes:
        return hmac.digest(self.secret, purpose.encode(), "sha256")

    def proof(self, device: torch.device) -> torch.Tensor:
        """What rank 0 sends first through the new group. gloo and NCCL do not check who connects to their ports."""
        return torch.tensor(list(self.derive("proof")), dtype=torch.uint8, device=device)

    def check_proof(self, received: torch.Tensor) -> None:
        if not hmac.compare_digest(bytes(received.tolist()), self.derive("proof")):
            raise RingError("a stranger took a rank's place in the group")


def open_store(host: str, port: int, timeout: timedelta) -> tuple[TCPStore, StoreAccess]:
    """It serves until it is garbage-collected. Ranks have their own clients, so a stuck one cannot keep it open."""
    try:
        listener = socket.create_server((host, port), family=family_of(host))  # torch's own is on every interface
    except OSError as error:
        raise RingError(f"its store cannot open at {with_port(host, port)}: {error.strerror or error}") from None
    port = listener.getsockname()[1]
    server = TCPStore(
        host, port, is_master=True, timeout=timeout, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return server, StoreAccess(host, port, os.urandom(32))


class SealedStore(Store):
    """One rank's client. Keep it for as long as the group: torch's reference does not keep a Python object alive.

    It has all the calls that gloo and NCCL make. NCCL's unique id is a secret, so entries are encrypted too.
    """

    def __init__(self, access: StoreAccess, timeout: timedelta) -> None:
        super().__init__()
        try:  # torch would retry a closed port until its timeout, and not give the cause
            socket.create_connection((access.host, access.port), _DIAL_SECONDS).close()
        except OSError as error:
            cause = f"its store at {with_port(access.host, access.port)} cannot be reached: {error.strerror or error}"
            raise RingError(f"{cause}. {OPEN_PORTS_HINT}") from None
        self._access = access
        self._timeout = timeout
        self._cipher = ChaCha20Poly1305(access.derive("entries"))
        self._store: Store = TCPStore(access.host, access.port, timeout=timeout)

    def set(self, key: str, value: str | bytes) -> None:
        nonce, data = os.urandom(_NONCE_BYTES), value.encode() if isinstance(value, str) else value
        sealed = nonce + self._cipher.encrypt(nonce, data, key.encode())
        self._store.set(self._name(key), sealed)  # type: ignore[arg-type]  # it takes bytes

    def get(self, key: str) -> bytes:
        sealed = self._store.get(self._name(key))
        try:
            return self._cipher.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], key.encode())
        except (InvalidTag, ValueError):
            raise RingError("a stranger wrote to the group's store") from None

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        self._store.wait([self._name(key) for key in keys], timeout or self._timeout)

    def check(self, keys: list[str]) -> bool:
        return self._store.check([self._name(key) for key in keys])

    def confirm(self, rank: int, size: int) -> None:
        """Each rank calls it once the proof has come through the group. Rank 0 waits for all, and may then send.

        A stranger that took a rank's connection leaves that rank without the proof, and cannot confirm in its name.
        """
        if rank:
            self.set(f"confirmed/{rank}", b"")
        else:
            for other in range(1, size):
                self.get(f"confirmed/{other}")
        self._store = HashStore()  # NCCL's watchdog writes when a transfer fails, and its monitor may poll

    def _name(self, key: str) -> str:
        """Nobody else can know it before it is written, and so cannot write it first."""
        return self._access.derive(f"key {key}").hex()
