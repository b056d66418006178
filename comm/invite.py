"""The invite: one string with a coordinator's URL, a token and the pin of its key. No error here quotes one."""

import base64
import hmac
import re
import zlib
from dataclasses import dataclass, field

from .http import TowlineError

INVITE = "TOWLINE_INVITE"
TOKEN_BYTES = 16
MAX_URL_BYTES = 200  # so that one byte holds an invite's length
BEARER_PREFIX = "towline-invite."

# The rest is base32, which no shell, URL or mail program gives a meaning to. The digit is the format's version.
_PREFIX = "towline_invite_1"
_MARK = _PREFIX.replace("_", "")
_PIN_BYTES, _CHECKSUM_BYTES = 32, 4
_BEARER = re.compile(rf"{re.escape(BEARER_PREFIX)}([0-9a-f]{{{2 * TOKEN_BYTES}}})\.[0-9a-f]{{64}}")


@dataclass(frozen=True)
class Invite:
    url: str
    token: bytes = field(repr=False)
    pin: str | None = None  # the SHA-256 of the certificate's public key, in hex

    def encode(self) -> str:
        """Its length, the token, the pin's length, the pin, the URL, and a checksum of them all."""
        pin = bytes.fromhex(self.pin or "")
        fields = self.token + bytes([len(pin)]) + pin + self.url.encode()
        data = bytes([len(fields)]) + fields
        return _PREFIX + base64.b32encode(data + _checksum(data)).decode().rstrip("=").lower()

    def bearer(self, machine_key: bytes) -> str:
        """What a worker sends: the token, and a proof by which the coordinator knows its machine again."""
        return f"{BEARER_PREFIX}{self.token.hex()}.{hmac.new(machine_key, self.token, 'sha256').hexdigest()}"


def token_in(bearer: str) -> str | None:
    """The token of an invite's bearer, in hex."""
    found = _BEARER.fullmatch(bearer)
    return found[1] if found else None


def holds_invite(text: str) -> bool:
    """Whether the text has even the start of one, and so must not be shown."""
    return re.search(f"{_PREFIX}[a-z2-7]{{8}}", text, re.IGNORECASE) is not None


def parse_invite(text: str, source: str) -> Invite:
    """Finds the invite in a text, whatever line breaks, quotes or words surround it. `source` names the text."""
    candidates = re.sub("[^a-z0-9]", "", text.lower()).split(_MARK)[1:]
    if not candidates:
        raise TowlineError(f"{source} holds no invite. One starts with {_PREFIX}, and `towline invite` prints it.")
    found = {invite for candidate in candidates if (invite := _decode(candidate))}
    if len(found) > 1:
        raise TowlineError(f"{source} holds {len(found)} different invites. Leave only one.")
    if not found:
        fault = "cut short" if len(candidates[0]) < _num_characters(candidates[0]) else "damaged"
        raise TowlineError(f"{source} holds an invite that is {fault}. Copy the whole of it again.")
    return found.pop()


def _decode(characters: str) -> Invite | None:
    data = _from_base32(characters[: _num_characters(characters)])
    data, checksum = data[:-_CHECKSUM_BYTES], data[-_CHECKSUM_BYTES:]
    if len(data) < 2 + TOKEN_BYTES or checksum != _checksum(data) or data[1 + TOKEN_BYTES] not in (0, _PIN_BYTES):
        return None
    token, pin_size, rest = data[1 : 1 + TOKEN_BYTES], data[1 + TOKEN_BYTES], data[2 + TOKEN_BYTES :]
    return Invite(rest[pin_size:].decode(errors="replace"), token, rest[:pin_size].hex() or None)


def _num_characters(characters: str) -> int:
    """How long the invite that starts with these says that it is."""
    num_bytes = 1 + int.from_bytes(_from_base32(characters[:2])) + _CHECKSUM_BYTES
    return -(-num_bytes * 8 // 5)


def _from_base32(characters: str) -> bytes:
    try:
        return base64.b32decode(characters + "=" * (-len(characters) % 8), casefold=True)
    except ValueError:
        return b""


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM_BYTES)
