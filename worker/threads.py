import threading
from collections.abc import Callable

from loguru import logger

from ..comm.http import TowlineError
from ..pipeline.errors import ModelError
from .events import Event, Exit
from .options import WorkerError


def start_thread(name: str, work: Callable[[], None], emit: Callable[[Event], None]) -> None:
    """An exception in the thread becomes an `Exit` with its cause, so the worker is never left half alive."""

    def run() -> None:
        try:
            work()
        except (ModelError, WorkerError, TowlineError) as error:
            emit(Exit(str(error), failed=True))
        except Exception as error:
            logger.exception("The {} thread failed", name)
            emit(Exit(f"{type(error).__name__}: {error}", failed=True))

    threading.Thread(target=run, name=name, daemon=True).start()
