"""`towline worker`: runs the worker daemon in this process."""

import os
import signal
import sys
from functools import wraps
from typing import Any

from ...worker.options import WorkerError
from ..console import CommandError, require_engine, start_log
from ..flags.worker import read_flags
from ..joining import find_coordinator


@wraps(read_flags, assigned=["__annotations__"])  # Typer takes the options from its signature
def worker(**given: Any) -> None:
    """Run a worker, which holds one stage of a model. Start one on each node."""
    flags = read_flags(**given)
    require_engine()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # unwinds, so that a prompt restores the terminal
    joining = find_coordinator(flags.invite_file, flags.coordinator, flags.state, flags.join_token_file, flags.ca_file)
    # Importing the engine takes seconds, in which there is nothing to clean up.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: os._exit(0))
    joining.check()
    start_log(flags.verbose)
    from loguru import logger

    from ...worker.coordinator_client import CoordinatorClient
    from ...worker.daemon import run_worker

    try:
        end = run_worker(flags.for_each_model(), CoordinatorClient(joining.connection))
    except WorkerError as error:
        raise CommandError(str(error)) from error
    if end.restart:
        logger.error("Restarting: {}", end.reason)
        joining.restart()
    if end.failed:
        print(f"Error: {end.reason}", file=sys.stderr, flush=True)
    else:
        logger.info("Stopped: {}", end.reason)
    # The engine may be inside a native call that cannot be interrupted, and that would crash a normal exit.
    os._exit(int(end.failed))
