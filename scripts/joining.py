"""How a worker, a relay or `doctor` gets its connection: by an invite, or else by a URL and a join token."""

import ctypes
import os
import secrets
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from ..comm.http import Connection, Target, TowlineError, Unavailable, pinned
from ..comm.invite import INVITE, Invite, holds_invite, parse_invite
from ..comm.local import DEFAULT_STATE, STATE, connect
from ..comm.paths import expand_home
from .console import CommandError, note
from .flags.options import connect_worker, read_join_token
from .processes.children import inherited_secret, restart

_MAX_FILE_BYTES = 1 << 20
_KEY_FILE, _KEY_BYTES = "machine-key", 32
_ANSWER_SECONDS = 3
_WAYS = f"Give it to `towline worker` in {INVITE}, in a file named by --invite-file, or at the prompt."


@dataclass(frozen=True)
class Joining:
    connection: Connection
    invite: Invite | None = None
    machine_key: bytes = field(default=b"", repr=False)

    def check(self) -> None:
        """Raises the coordinator's refusal, or that of its certificate, if it answers. Call it before a slow start."""
        with suppress(Unavailable):
            self.connection.call("GET", "/workers/protocol", timeout=_ANSWER_SECONDS)

    def restart(self) -> NoReturn:
        """Re-executes this command, which could not read a prompt or a pipe again."""
        restart(self.machine_key + self.invite.encode().encode() if self.invite else b"")


def find_coordinator(
    invite_file: Path | None,
    coordinator: str | None,
    state: Path | None,
    join_token_file: Path | None,
    ca_file: Path | None,
) -> Joining:
    """For a command with those options. With none of them, it may ask for an invite on the terminal."""
    invited = find_invite(invite_file, coordinator, state, join_token_file, ca_file)
    return invited or Joining(connect_worker(coordinator, state, join_token_file, ca_file))


def find_invite(
    invite_file: Path | None,
    coordinator: str | None,
    state: Path | None,
    join_token_file: Path | None,
    ca_file: Path | None,
) -> Joining | None:
    variable, may_ask = _take_variable(), not (coordinator or state or join_token_file)
    if inherited := inherited_secret():
        key, invite = inherited[:_KEY_BYTES], parse_invite(inherited[_KEY_BYTES:].decode(), "The restart's pipe")
    elif found := _read_invite(invite_file, variable, may_ask):
        key, invite = _machine_key(state), found
    else:
        return None
    return Joining(Connection(_url_for(invite, coordinator), invite.bearer(key), ca_file), invite, key)


def refuse_misplaced_invite() -> None:
    """Before any parser, whose error would quote it."""
    if holds_invite("".join(sys.argv[1:])):
        raise CommandError(
            f"An invite cannot be an argument, which others on this machine can see. {_WAYS} "
            "To revoke one, give its id, which `towline invite --list` shows."
        )
    for name, value in os.environ.items():
        if name.startswith("TOWLINE_") and name != INVITE and holds_invite(value):
            raise CommandError(f"{name} holds an invite, which does not belong there. {_WAYS}")


def _read_invite(file: Path | None, variable: str, may_ask: bool) -> Invite | None:
    if file is not None:
        return parse_invite(_read_file(file), "Standard input" if str(file) == "-" else str(file))
    if variable:
        return parse_invite(variable, INVITE)
    if not may_ask or read_join_token(None):
        return None
    from .invite_prompt import prompt_for_invite  # it needs termios, which a client on Windows lacks

    pasted = prompt_for_invite(is_needless=_has_local_coordinator)
    return parse_invite(pasted, "What was pasted") if pasted else None


def _read_file(path: Path) -> str:
    try:
        with open(0, "rb", closefd=False) if str(path) == "-" else expand_home(path).open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise TowlineError(f"Cannot read the invite's file {path}: {error.strerror}.") from None
    if len(data) > _MAX_FILE_BYTES:
        raise TowlineError(f"{path} is too large to be an invite's file. Save the invite alone in one.")
    return data.decode("ascii", "ignore")  # only its letters and digits count, so this reads UTF-16 too


def _take_variable() -> str:
    """Removes it from the environment, which children inherit, and from the copy of that which `ps e` shows."""
    if value := os.environ.get(INVITE, ""):
        getenv = ctypes.CDLL(None).getenv
        getenv.restype = ctypes.c_void_p
        if address := getenv(INVITE.encode()):
            ctypes.memset(address, ord("x"), len(ctypes.string_at(address)))
        del os.environ[INVITE]
    return value


def _has_local_coordinator() -> bool:
    try:
        connect(needs=None).call("GET", "/health", timeout=1)
    except TowlineError:
        return False
    return True


def _url_for(invite: Invite, coordinator: str | None) -> str:
    """`--coordinator` can name another way to the same key. Its variable is left to the other commands."""
    url = invite.url
    if coordinator and coordinator != os.environ.get("TOWLINE_COORDINATOR"):
        other = Target.parse(coordinator if "://" in coordinator or not invite.pin else f"https://{coordinator}")
        if other.url != url and (not invite.pin or other.plain or other.pin not in (None, invite.pin)):
            raise CommandError(
                f"The invite is for {url}, and nothing would show that {other.url} is the same coordinator. "
                "Leave --coordinator out, or get an invite that was made with that --url."
            )
        url = other.url
    return pinned(url, invite.pin) if invite.pin else url


def _machine_key(state: Path | None) -> bytes:
    """The secret by which a coordinator knows this machine again after an invite has expired."""
    folder = state or Path(os.environ.get(STATE) or DEFAULT_STATE)
    key = secrets.token_bytes(_KEY_BYTES)
    try:
        return _keep_first(folder.expanduser() / _KEY_FILE, key)
    except (OSError, RuntimeError, ValueError) as error:  # RuntimeError: there is no home folder
        cause = getattr(error, "strerror", None) or error
        note(
            f"Cannot keep this machine's key in {folder / _KEY_FILE} ({cause}). Once the invite has expired, "
            "starting again will take a new one. To avoid that, give --state a folder that lasts."
        )
        return key


def _keep_first(path: Path, key: bytes) -> bytes:
    """Stores the key unless one is there, and returns the stored one. Workers that start together agree on it."""
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=".") as draft, suppress(FileExistsError):
            print(key.hex(), file=draft, flush=True)
            os.fsync(draft.fileno())
            path.hardlink_to(draft.name)
    with suppress(ValueError):
        if len(stored := bytes.fromhex(path.read_text())) == _KEY_BYTES:
            return stored
    raise ValueError("it is damaged: delete it")
