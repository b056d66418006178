"""Asks for an invite on the terminal, without showing what is pasted."""

import fcntl
import os
import select
import sys
import termios
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_STDIN = 0
_PROMPT = "Paste an invite and press Enter (it is not shown), or start a coordinator on this machine: "
_PASTE_SECONDS = 0.2  # a paste of several lines has no longer pause
_LOOK_SECONDS = 0.5
_END_OF_FILE = b"\x04"


def prompt_for_invite(is_needless: Callable[[], bool]) -> str:
    """What was pasted. It is empty if nobody can be asked, or once `is_needless`, so that no script hangs here."""
    with _own_terminal() as ours:
        if not ours or is_needless():
            return ""
        before = termios.tcgetattr(_STDIN)
        try:
            tty.setcbreak(_STDIN, termios.TCSANOW)
            print(_PROMPT, end="", file=sys.stderr, flush=True)
            return _read_paste(is_needless).decode(errors="replace").strip()
        finally:
            termios.tcsetattr(_STDIN, termios.TCSAFLUSH, before)  # flushed, or the shell would show the rest
            print(file=sys.stderr, flush=True)


def _read_paste(is_needless: Callable[[], bool]) -> bytes:
    pasted = b""
    while True:
        entered = pasted.endswith((b"\n", b"\r", _END_OF_FILE))
        if select.select([_STDIN], [], [], _PASTE_SECONDS if entered else _LOOK_SECONDS)[0]:
            if not (more := os.read(_STDIN, 4096)):
                return pasted
            pasted += more
        elif entered:
            return pasted.replace(_END_OF_FILE, b"")
        elif is_needless():
            return b""


@contextmanager
def _own_terminal() -> Iterator[bool]:
    """Whether this process may prompt. Of workers started together only one does, or echo could stay off."""
    if not (os.isatty(_STDIN) and sys.stderr.isatty()) or _is_in_background():
        yield False
        return
    try:
        lock = os.open(os.ttyname(_STDIN), os.O_RDONLY | os.O_NOCTTY)
    except OSError:  # after `su`, the device is another user's
        lock = os.dup(_STDIN)
    try:
        yield _try_lock(lock)
    finally:
        os.close(lock)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)  # some systems cannot lock a device
    return True


def _is_in_background() -> bool:
    """The kernel would stop a background job that touched the terminal."""
    try:
        return os.tcgetpgrp(_STDIN) != os.getpgrp()
    except OSError:  # it is not this process's controlling terminal
        return False
