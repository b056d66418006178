"""The options that a launch passes on, checked by the worker's own parser before anything starts."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..console import CommandError
from ..flags.worker import parse_flags, variables

_SET_BY_LAUNCH = ("--coordinator", "--join-token-file", "--ca-file")
_OF_ONE_WORKER = ("--id", "--advertise")


@dataclass(frozen=True)
class WorkerPlan:
    options: list[str]
    env: dict[str, str] = field(repr=False)
    stages: int | None
    device: str
    tensor_parallel: int
    threads: int | None
    port: int

    def options_of(self, place: int, threads: int | None) -> list[str]:
        """For the worker that is number `place` on its host. Of two equal options the later one holds."""
        own = [f"--port={self.port + place}"] if self.port else []
        return self.options + own + ([f"--threads={threads}"] if threads and not self.threads else [])


def plan_workers(options: Sequence[str], names: Sequence[str]) -> WorkerPlan:
    """Workers get the variables in `names`, and those that stand for their options."""
    for name in (option.partition("=")[0] for option in options):
        if name in _SET_BY_LAUNCH:
            raise CommandError(f"{name} is an option of launch itself. Put it before the `--`.")
        if name in _OF_ONE_WORKER:
            raise CommandError(f"{name} differs between workers, so launch cannot give it. Use `towline worker`.")
    given = parse_flags("towline worker", options).options
    if any("=" in name for name in names):
        raise CommandError("--env takes only a name, so that no secret shows in a process list. Export the value.")
    if unset := [name for name in names if name not in os.environ]:
        raise CommandError(f"--env names {unset[0]}, which is not set here. Export it, or leave it out.")
    variable_of = variables()
    implied = [name for option, name in variable_of.items() if option not in _SET_BY_LAUNCH]
    env = {name: os.environ[name] for name in (*implied, *names) if name in os.environ}
    return WorkerPlan(
        options=list(options),
        env=env | {variable_of[option]: "" for option in _OF_ONE_WORKER},
        stages=given.stages,
        device=given.device,
        tensor_parallel=given.tensor_parallel,
        threads=given.threads,
        port=given.port,
    )
