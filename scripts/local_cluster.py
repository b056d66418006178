"""The processes of `towline serve`: started in order, watched, and stopped together."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..comm.http import Connection
from .children import Child
from .supervisor import Supervisor


@dataclass(frozen=True)
class Command:
    """Secrets go in `env`, since anyone on the machine can read `flags`. A flag that is None or False is left out.

    One whose value is a list is repeated.
    """

    name: str
    flags: Mapping[str, object]
    env: Mapping[str, str] = field(repr=False)

    def start(self, label: str) -> Child:
        flags = [
            f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
            for name, values in self.flags.items()
            for value in (values if isinstance(values, list) else [values])
            if value is not None and value is not False
        ]

        def show(line: str) -> None:
            print(f"[{label}] {line}\n", end="", file=sys.stderr, flush=True)

        return Child(label, [self.name, *flags], show, self.env)


def run_cluster(coordinator: Command, worker: Command, workers: int, connection: Connection, model: str) -> None:
    pids: set[int] = set()

    def all_ready() -> bool:
        """Whether the coordinator answers, and has all the workers that were started so far ready."""
        listed = connection.call("GET", "/cluster", timeout=5).json()["workers"]
        return pids <= {each["pid"] for each in listed if each["state"] == "ready"}

    with Supervisor() as supervisor:
        supervisor.coordinator = coordinator.start("coordinator")
        supervisor.wait_until(all_ready)
        for index in range(workers):
            supervisor.workers.append(child := worker.start(f"worker {index}"))
            pids.add(child.process.pid)
        supervisor.wait_until(all_ready)
        print(f"Towline is ready at {connection.url}, serving {model}", flush=True)
        supervisor.watch()
