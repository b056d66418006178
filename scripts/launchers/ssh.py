"""Both ends of the connection to an attendant over ssh: a line of JSON for each request, and one for each reply.

Options and secrets travel in those lines, so no shell parses them and no process list shows the secrets.
"""

import os
import shlex
import signal
import socket
import subprocess
import sys
import sysconfig
import threading
from collections import deque
from contextlib import ExitStack, closing, suppress
from tempfile import TemporaryFile

import msgspec

from ..console import CommandError
from .attendant import Attendant, Reply, Request
from .hostfile import Host
from .node import Node, NodeError

_SILENCE_SECONDS = 60  # after which each end takes the other for gone
_GREETING_SECONDS = 120
_MARK = b"towline-reply:"  # a shell's start-up files may print too
_SSH_FAILED = 255
# ssh keeps the first value that it is given, so the user's own options come before these.
_OPTIONS = (
    *("BatchMode=yes", "ConnectTimeout=20", "ServerAliveInterval=10", "ServerAliveCountMax=6"),
    # An older ssh lacks some of those below. A list of them would displace the config's own, such as UseKeychain.
    "IgnoreUnknown=*",
    # What a config sets for logins or tunnels would replace our command, or take away its input.
    *("RemoteCommand=none", "SessionType=default", "StdinNull=no", "ForkAfterAuthentication=no"),
)


def open_hosts(hosts: list[Host], ssh: str, towline: str | None, held: ExitStack) -> list[Node]:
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
        session = held.enter_context(closing(_Session(arguments, host)))
        node = Node(f"{host.name} ({host.source})", session.ask, host.workers, socket.gethostname(), host.name)
        nodes.append(held.enter_context(closing(node)))
    return nodes


class _Session:
    def __init__(self, arguments: list[str], host: Host) -> None:
        self._host = host
        self._greeted = False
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
        self._patience = threading.Timer(_GREETING_SECONDS, self._ssh.kill)
        self._patience.daemon = True
        self._patience.start()

    def ask(self, request: Request) -> Reply:
        assert self._ssh.stdin is not None and self._ssh.stdout is not None
        with suppress(BrokenPipeError):  # it has ended, as the read will show
            self._ssh.stdin.write(msgspec.json.encode(request) + b"\n")
            self._ssh.stdin.flush()
        for line in self._ssh.stdout:
            if reply := line.partition(_MARK)[2]:
                self._patience.cancel()
                self._greeted = True
                try:
                    return msgspec.json.decode(reply, type=Reply)
                except msgspec.DecodeError as error:
                    raise NodeError(f"Its reply cannot be read ({error}). Has it the same Towline?") from None
        raise NodeError(self._why())

    def close(self) -> None:
        assert self._ssh.stdin is not None
        self._ssh.terminate()
        with suppress(OSError):
            self._ssh.stdin.close()
        self._ssh.wait()

    def _why(self) -> str:
        code = self._ssh.wait()
        self._errors.seek(0)
        said = [line.decode(errors="replace").strip().rstrip(".") for line in deque(self._errors, maxlen=3)]
        cause = "".join(f"{line}. " for line in said if line)
        if self._greeted:
            return f"{cause}The SSH connection ended."
        if code == _SSH_FAILED:
            return f"{cause}Check that `ssh {self._host.name}` logs in without asking anything."
        return f"{cause}Towline did not answer there. Install it, or say how to run it with --remote-command."


def attend_caller() -> None:
    """The far end. Its workers stop when the connection closes or falls silent."""
    attendant = Attendant(caller=os.environ.get("SSH_CONNECTION", "").partition(" ")[0] or None)
    signal.signal(signal.SIGALRM, signal.default_int_handler)  # sshd may take hours to notice a dead network
    try:
        for line in sys.stdin.buffer:
            signal.alarm(0)  # time spent here is not the caller's silence
            reply = attendant.answer(msgspec.json.decode(line, type=Request))
            signal.alarm(_SILENCE_SECONDS)
            sys.stdout.buffer.write(_MARK + msgspec.json.encode(reply) + b"\n")
            sys.stdout.buffer.flush()
    finally:
        signal.alarm(0)
        attendant.answer("stop")
