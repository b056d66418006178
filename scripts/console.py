"""What every command shares: its errors, its log, signal handling, and escaping of untrusted text."""

import re
import signal
import sys
from importlib.util import find_spec
from typing import NoReturn

INTERRUPTED = 130  # as shells report Ctrl-C
# A terminal would obey these in text from users, models or workers: control characters other than tab and newline,
# line separators, bidirectional marks, and lone surrogates.
_UNSAFE = r"\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff"


class CommandError(Exception):
    """An error that the user can fix. It is printed without a traceback."""


def fail(message: str) -> NoReturn:
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(1)


def unwind_on_signals() -> None:
    """Makes SIGHUP and SIGTERM run cleanup as Ctrl-C does, unless the signal is ignored, as under nohup."""
    for number in (signal.SIGHUP, signal.SIGTERM):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))


def start_log(verbose: bool = False) -> None:
    from loguru import logger

    logger.remove()
    # Names and causes come from other machines, and must not forge a log line or control the terminal.
    logger.configure(patcher=lambda record: record.update({"message": escape_line(record["message"])}))
    # `diagnose` would print variables, and so prompts, beside a traceback.
    logger.add(
        sys.stderr,
        level="DEBUG" if verbose else "INFO",
        format="<dim>{time:HH:mm:ss}</dim> <level>{message}</level>",
        diagnose=False,
    )


def escape_line(text: str) -> str:
    return re.sub(rf"[\t\n{_UNSAFE}]", _escape, text)


def escape_text(text: str) -> str:
    return re.sub(f"[{_UNSAFE}]", _escape, text.replace("\r\n", "\n"))


def note(message: str) -> None:
    """Prints to stderr, apart from the command's output."""
    print(escape_line(message), file=sys.stderr, flush=True)


def _escape(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()


def require_engine() -> None:
    if not all(map(find_spec, ("torch", "transformers", "zmq", "netifaces"))):
        install = 'pip install --constraint constraints.txt ".[worker]"'
        raise CommandError(f"This needs the engine's packages. In Towline's folder, run: {install}")
