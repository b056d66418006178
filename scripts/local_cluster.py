"""The processes of `towline serve`: started in order, watched, and stopped together."""

import signal
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from ..comm.http import Connection, Unavailable
from .children import Child, stop_all
from .console import CommandError

_LOOK_SECONDS = 0.2


@dataclass(frozen=True)
class Command:
    """Secrets go in `env`, since anyone on the machine can read `flags`. A flag that is None or False is left out."""

    name: str
    flags: Mapping[str, object]
    env: Mapping[str, str] = field(repr=False)

    def start(self, label: str) -> Child:
        flags = [
            f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
            for name, value in self.flags.items()
            if value is not None and value is not False
        ]

        def show(line: str) -> None:
            print(f"[{label}] {line}\n", end="", file=sys.stderr, flush=True)

        return Child(label, [self.name, *flags], show, self.env)


def run_cluster(coordinator: Command, worker: Command, workers: int, connection: Connection, model: str) -> None:
    under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    stops = [signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])]
    for number in stops:
        signal.signal(number, signal.default_int_handler)
    children: list[Child] = []
    try:
        children.append(coordinator.start("coordinator"))
        _wait_until_ready(connection, children)
        for index in range(workers):
            children.append(worker.start(f"worker {index}"))
        _wait_until_ready(connection, children)
        print(f"Towline is ready at {connection.url}, serving {model}", flush=True)
        _watch(children[0], children[1:])
    except KeyboardInterrupt:
        pass
    finally:
        for number in stops:
            signal.signal(number, signal.SIG_IGN)
        stop_all(children[1:])  # first, so that they can take their leave
        stop_all(children[:1])


def _wait_until_ready(connection: Connection, children: list[Child]) -> None:
    """Until the coordinator, which is the first child, answers and has all the others ready."""
    while True:
        for child in children:
            if child.process.poll() is not None:
                raise CommandError(child.epitaph())
        with suppress(Unavailable):
            workers = connection.call("GET", "/cluster", timeout=5).json()["workers"]
            ready = {worker["pid"] for worker in workers if worker["state"] == "ready"}
            if all(child.process.pid in ready for child in children[1:]):
                return
        time.sleep(_LOOK_SECONDS)


def _watch(coordinator: Child, workers: list[Child]) -> None:
    """Goes on without a lost worker, since its jobs can wait for one that is started by hand."""
    left = list(workers)
    while left:
        time.sleep(_LOOK_SECONDS)
        if coordinator.process.poll() is not None:
            raise CommandError(coordinator.epitaph())
        for worker in [worker for worker in left if worker.process.poll() is not None]:
            left.remove(worker)
            if worker.process.returncode and not left:
                raise CommandError(worker.epitaph())
            if worker.process.returncode:
                print(worker.epitaph(), file=sys.stderr)
