from ..comm.http import DEFAULT_URL
from .display.plain import one_line
from .options import Coordinator


def stop(coordinator: Coordinator = DEFAULT_URL) -> None:
    """Stop every worker. The coordinator keeps unfinished jobs for the next ones."""
    from ..client.routes import Routes

    workers = Routes(coordinator).stop_workers()
    print(f"Told to stop: {one_line(', '.join(workers))}" if workers else "There are no workers to stop.")
