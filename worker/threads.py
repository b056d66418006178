"""Threads whose failure ends the worker with its cause, rather than leaving it half alive."""

import threading
from collections.abc import Callable

from loguru import logger

from ..comm.http import TowlineError
from ..pipeline.errors import ModelError
from .events import Event, Exit
from .options import WorkerError


def start_thread(name: str, work: Callable[[], None], tell: Callable[[Event], None]) -> None:
    def run() -> None:
        try:
            work()
        except (ModelError, WorkerError, TowlineError) as error:
            tell(Exit(str(error), failed=True))
        except Exception as error:
            logger.exception("The {} thread failed", name)
            tell(Exit(f"{type(error).__name__}: {error}", failed=True))

    threading.Thread(target=run, name=name, daemon=True).start()
