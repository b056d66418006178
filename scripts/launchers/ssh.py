"""Hostfiles, and both ends of the ssh connection to each host's node agent.

Each request and reply is a line of JSON. Options and secrets travel in those lines, so no shell parses them and no
process list shows the secrets.
"""

import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import sysconfig
import threading
from collections import deque
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from tempfile import TemporaryFile

import msgspec

from ...comm.paths import expand_home
from ..console import CommandError
from .node_agent import Node, NodeAgent, NodeError, Reply, Request

# Neither part may start with a dash, which ssh would take for an option.
_USER = re.compile(r"\w[\w.@-]*", re.ASCII)
_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_SLOTS = re.compile(r"slots\s*=\s*([0-9]{1,4})", re.IGNORECASE)
_SILENCE_SECONDS = 60  # after which each end treats the other as lost
_FIRST_REPLY_SECONDS = 120
_REPLY_PREFIX = b"towline-reply:"  # a shell's start-up files may print too
_SSH_FAILED = 255
# ssh keeps the first value that it is given, so the user's own options come before these.
_OPTIONS = (
    *("BatchMode=yes", "ConnectTimeout=20", "ServerAliveInterval=10", "ServerAliveCountMax=6"),
    # An older ssh lacks some of those below. Listing them would replace the config's own list, such as UseKeychain.
    "IgnoreUnknown=*",
    # What a config sets for logins or tunnels would replace our command, or close its input.
    *("RemoteCommand=none", "SessionType=default", "StdinNull=no", "ForkAfterAuthentication=no"),
)


@dataclass(frozen=True)
class Host:
    name: str  # as ssh takes it, perhaps with `user@`
    num_workers: int
    source: str  # its file and line


def read_hostfile(file: Path, slots_per_worker: int) -> list[Host]:
    """Reads `host slots=N` lines, the format of DeepSpeed and Open MPI."""
    try:
        text = expand_home(file).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise CommandError(f"Cannot read {file}: {error.strerror}.") from None
    except UnicodeError:
        raise CommandError(f"{file} is not UTF-8. Save it as UTF-8.") from None
    hosts: dict[str, Host] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if entry := line.partition("#")[0].strip():
            host = _parse_host(entry, slots_per_worker, f"{file}, line {number}")
            first = hosts.setdefault(host.name.lower(), host)
            if first is not host:
                raise CommandError(f"{host.source}: {host.name} is also in {first.source}. Give it one line.")
    if not hosts:
        raise CommandError(f"{file} names no host. Write a line for each, like: alpha slots=2")
    return list(hosts.values())


def _parse_host(entry: str, slots_per_worker: int, source: str) -> Host:
    name, *rest = entry.split(maxsplit=1)
    if not _is_destination(name):
        hint = " Give a port in ssh's config, or with --ssh 'ssh -p PORT'." if re.search(r":\d+$", name) else ""
        raise CommandError(f"{source}: {name!r} is not a host. Write HOST slots=N or USER@HOST slots=N.{hint}")
    found = _SLOTS.fullmatch(rest[0] if rest else "slots=1")
    if not found or not (slots := int(found[1])):
        raise CommandError(f"{source}: after the host comes only slots=N, with N from 1 to 9999, not {rest[0]!r}.")
    if slots % slots_per_worker:
        raise CommandError(
            f"{source}: {name} has slots={slots}, and with --tensor-parallel each worker takes {slots_per_worker}. "
            "Give it a multiple of that."
        )
    return Host(name, slots // slots_per_worker, source)


def _is_destination(name: str) -> bool:
    user, at, host = name.rpartition("@")
    if at and not _USER.fullmatch(user):
        return False
    if ":" not in host:
        return bool(_NAME.fullmatch(host))
    try:
        ip_address(host)
    except ValueError:
        return False
    return "%" not in host  # an IPv6 zone could hold any text


def open_hosts(hosts: list[Host], ssh: str, towline: str | None, stack: ExitStack) -> list[Node]:
    """`towline` is shell text. By default it is the command at the same path as here, or else on the host's PATH."""
    try:
        program = shlex.split(ssh) or ["ssh"]
    except ValueError as error:
        raise CommandError(f"--ssh is not a command line: {error}.") from None
    # Through sh, since the login shell may be another kind.
    search = f'PATH={shlex.quote(sysconfig.get_path("scripts"))}:"$PATH" exec towline attend'
    command = f"{towline} attend" if towline else shlex.join(["sh", "-c", search])
    nodes = []
    for host in hosts:
        arguments = [*program, "-T", *(f"-o{option}" for option in _OPTIONS), "--", host.name, command]
        session = stack.enter_context(closing(_Session(arguments, host)))
        node = Node(f"{host.name} ({host.source})", session.ask, host.num_workers, socket.gethostname(), host.name)
        nodes.append(stack.enter_context(closing(node)))
    return nodes


class _Session:
    def __init__(self, arguments: list[str], host: Host) -> None:
        self._host = host
        self._has_replied = False
        self._errors = TemporaryFile()  # noqa: SIM115
        try:
            # In a session of its own, so that Ctrl-C reaches only the launcher.
            self._ssh = subprocess.Popen(
                arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._errors, start_new_session=True
            )
        except OSError as error:
            raise CommandError(
                f"Cannot run {arguments[0]}: {error.strerror}. Install OpenSSH's client, or name it with --ssh."
            ) from None
        self._kill_timer = threading.Timer(_FIRST_REPLY_SECONDS, self._ssh.kill)
        self._kill_timer.daemon = True
        self._kill_timer.start()

    def ask(self, request: Request) -> Reply:
        assert self._ssh.stdin is not None and self._ssh.stdout is not None
        with suppress(BrokenPipeError):  # it has ended, as the read will show
            self._ssh.stdin.write(msgspec.json.encode(request) + b"\n")
            self._ssh.stdin.flush()
        for line in self._ssh.stdout:
            if reply := line.partition(_REPLY_PREFIX)[2]:
                self._kill_timer.cancel()
                self._has_replied = True
                try:
                    return msgspec.json.decode(reply, type=Reply)
                except msgspec.DecodeError as error:
                    raise NodeError(f"Its reply cannot be read ({error}). Has it the same Towline?") from None
        raise NodeError(self._failure_reason())

    def close(self) -> None:
        assert self._ssh.stdin is not None
        self._ssh.terminate()
        with suppress(OSError):
            self._ssh.stdin.close()
        self._ssh.wait()

    def _failure_reason(self) -> str:
        code = self._ssh.wait()
        self._errors.seek(0)
        said = [line.decode(errors="replace").strip().rstrip(".") for line in deque(self._errors, maxlen=3)]
        cause = "".join(f"{line}. " for line in said if line)
        if self._has_replied:
            return f"{cause}The SSH connection ended."
        if code == _SSH_FAILED:
            return f"{cause}Check that `ssh {self._host.name}` logs in without asking anything."
        return f"{cause}Towline did not answer there. Install it, or say how to run it with --remote-command."


def run_agent() -> None:
    """The remote end. Its workers stop when the connection closes or falls silent."""
    agent = NodeAgent(caller=os.environ.get("SSH_CONNECTION", "").partition(" ")[0] or None)
    signal.signal(signal.SIGALRM, signal.default_int_handler)  # sshd may take hours to notice a dead network
    try:
        for line in sys.stdin.buffer:
            signal.alarm(0)  # time spent on a request does not count as silence
            reply = agent.answer(msgspec.json.decode(line, type=Request))
            signal.alarm(_SILENCE_SECONDS)
            sys.stdout.buffer.write(_REPLY_PREFIX + msgspec.json.encode(reply) + b"\n")
            sys.stdout.buffer.flush()
    finally:
        signal.alarm(0)
        agent.answer("stop")
