"""How commands speak to the terminal."""

import signal
import sys
from typing import NoReturn

from .display.plain import one_line

INTERRUPTED = 130  # as shells report Ctrl-C


class CommandError(Exception):
    """A command cannot do as it was asked, for a reason that its user can mend."""


def fail(message: str) -> NoReturn:
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(1)


def unwind_on_signals() -> None:
    """Makes a hang-up or a SIGTERM tidy up as Ctrl-C does, unless it is being ignored, as under nohup."""
    for number in (signal.SIGHUP, signal.SIGTERM):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))


def start_log(verbose: bool = False) -> None:
    from loguru import logger

    logger.remove()
    # Names and causes come from other machines, and must neither forge a line nor drive the terminal.
    logger.configure(patcher=lambda record: record.update({"message": one_line(record["message"])}))
    # `diagnose` would print variables, and so prompts, beside a traceback.
    logger.add(
        sys.stderr,
        level="DEBUG" if verbose else "INFO",
        format="<dim>{time:HH:mm:ss}</dim> <level>{message}</level>",
        diagnose=False,
    )
