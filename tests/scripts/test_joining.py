"""How a worker gets its invite, and keeps it to itself."""

import os
import pty
import select
import subprocess
import sys
import termios
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event
from types import SimpleNamespace

import pytest

from tests.support.command import towline
from towline.comm.http import TowlineError
from towline.comm.invite import Invite
from towline.scripts import invite_prompt, joining
from towline.scripts.console import CommandError

INVITE = Invite("https://127.0.0.1:1", bytes(range(16)), "ab" * 32)
TEXT = INVITE.encode()


@pytest.fixture
def find(tmp_path, monkeypatch):
    monkeypatch.setenv("TOWLINE_STATE", str(tmp_path / "state"))
    return lambda file=None, url=None: joining.find_coordinator(file, url, None, None, None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_a_file_in_any_encoding_wins_over_the_variable(find, tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("TOWLINE_INVITE", Invite("http://other", bytes(16)).encode())
    (file := tmp_path / "invite").write_text(f"Voil\u00e0: \u201c{TEXT}\u201d\r\n", encoding)
    found = find(file)
    assert (found.invite, found.connection.target.pin) == (INVITE, INVITE.pin)
    assert "TOWLINE_INVITE" not in os.environ
    assert INVITE.token.hex() not in repr([found, found.connection.target])


@pytest.mark.parametrize(
    ("file", "complaint"), [("absent", "No such file"), (os.devnull, "holds no invite"), ("/dev/zero", "too large")]
)
def test_a_file_that_will_not_do_is_named(find, file, complaint):
    with pytest.raises(TowlineError, match=f"{file}.*{complaint}"):
        find(Path(file))


def test_a_machine_keeps_one_private_key_or_says_that_it_cannot(find, tmp_path, capsys):
    (file := tmp_path / "invite").write_text(TEXT)
    with ThreadPoolExecutor(8) as pool:
        assert len({each.connection.target.secret for each in pool.map(find, [file] * 8)}) == 1
    (key,) = (tmp_path / "state").iterdir()
    assert key.stat().st_mode & 0o777 == 0o600 and not capsys.readouterr().err
    key.write_text("")
    assert find(file).machine_key != find(file).machine_key
    assert "it is damaged" in capsys.readouterr().err


def test_coordinator_can_only_name_another_way_to_the_pinned_key(find, tmp_path, monkeypatch):
    (file := tmp_path / "invite").write_text(TEXT)
    target = find(file, "127.0.0.2:2").connection.target
    assert (target.url, target.pin) == ("https://127.0.0.2:2", INVITE.pin)
    for url in ("http://127.0.0.2:2", f"https://127.0.0.2:2#sha256={'0' * 64}"):
        with pytest.raises(CommandError, match="Leave --coordinator out"):
            find(file, url)
    monkeypatch.setenv("TOWLINE_COORDINATOR", "http://127.0.0.2:2")
    assert find(file, "http://127.0.0.2:2").connection.url == INVITE.url


@pytest.mark.parametrize(
    ("arguments", "variable"),
    [
        (["worker", TEXT], None),
        (["worker", f"--invite={TEXT[:40]}"], None),
        (["doctor", "--invite-file", TEXT], None),
        (["worker", "--coordinator", TEXT], None),
        (["invite", "--revoke", TEXT], None),
        (["worker"], "TOWLINE_COORDINATOR"),
        (["worker"], "TOWLINE_INVITE_FILE"),
    ],
    ids=["argument", "option", "file", "coordinator", "revoke", "coordinator's variable", "file's variable"],
)
def test_one_in_the_wrong_place_is_refused_unquoted(arguments, variable, monkeypatch):
    if variable:
        monkeypatch.setenv(variable, TEXT)
    outcome = towline(SimpleNamespace(url=INVITE.url), *arguments)
    assert outcome.code == 1 and "--invite-file" in outcome.err
    assert TEXT[16:30] not in outcome.out + outcome.err


_RESTARTS = """
import os, subprocess, sys
from pathlib import Path
from towline.scripts import joining
from towline.scripts.processes import children

found = joining.find_coordinator(Path("-") if sys.argv[1] == "pipe" else None, None, None, None, None)
shown = subprocess.check_output(f"cat /proc/{os.getpid()}/environ /proc/{os.getpid()}/cmdline; env", shell=True)
print(found.connection.target.secret, found.invite.encode()[16:40].encode() in shown, flush=True)
if len(sys.argv) < 3:
    children._COMMAND, sys.argv = [sys.executable, sys.argv[0]], [*sys.argv, "again"]
    found.restart()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("source", ["pipe", "variable"])
def test_it_survives_a_restart_and_shows_in_no_process_list(tmp_path, source):
    """With no folder for the machine's key, so that must survive too."""
    (script := tmp_path / "restarts.py").write_text(_RESTARTS)
    env = os.environ | {"TOWLINE_STATE": os.devnull, "TOWLINE_INVITE": TEXT if source == "variable" else ""}
    done = subprocess.run([sys.executable, script, source], input=TEXT, env=env, text=True, capture_output=True)
    before, after = done.stdout.splitlines()
    assert before == after and before.endswith(" False"), done.stderr


class Keyboard:
    """A terminal as this process's stdin and stderr, and a worker that looks for its coordinator on it."""

    def __init__(self, end, far, find, pool):
        self.end, self.far, self.local_coordinator = end, far, Event()
        self.start = lambda: pool.submit(find)

    def screen(self, seconds=60):
        return os.read(self.end, 4096).decode() if select.select([self.end], [], [], seconds)[0] else ""


@pytest.fixture
def keyboard(find, monkeypatch):
    end, far = pty.openpty()
    with open(far, "w") as screen, ThreadPoolExecutor() as pool:  # noqa: PTH123

        def find_on_terminal():
            monkeypatch.setattr(sys, "stderr", screen)  # not before the test, when pytest puts its own back
            return find()

        keyboard = Keyboard(end, far, find_on_terminal, pool)
        monkeypatch.setattr(invite_prompt, "_STDIN", far)
        monkeypatch.setattr(invite_prompt, "_LOOK_SECONDS", 0.01)
        monkeypatch.setattr(joining, "_has_local_coordinator", keyboard.local_coordinator.is_set)
        yield keyboard
        keyboard.local_coordinator.set()
        assert termios.tcgetattr(far)[3] & termios.ECHO
    os.close(end)


def test_the_prompt_takes_a_wrapped_paste_and_shows_none_of_it(keyboard):
    worker = keyboard.start()
    assert "Paste an invite" in keyboard.screen()
    assert keyboard.start().result(60).invite is None  # a second worker leaves the terminal to the first
    os.write(keyboard.end, f"{TEXT[:72]}\r\n{TEXT[72:]}\n".encode())
    assert worker.result(60).invite == INVITE
    assert keyboard.screen().strip() == ""


def test_the_prompt_gives_way_to_a_local_coordinator(keyboard):
    worker = keyboard.start()
    assert "Paste an invite" in keyboard.screen()
    keyboard.local_coordinator.set()
    assert worker.result(60).invite is None
    keyboard.screen()
    assert keyboard.start().result(60).invite is None and not keyboard.screen(0)


def test_a_worker_with_a_join_token_is_not_asked(keyboard, monkeypatch):
    monkeypatch.setenv("TOWLINE_JOIN_TOKEN", "token")
    assert keyboard.start().result(60).connection.target.secret == "token"
    assert not keyboard.screen(0)
