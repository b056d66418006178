"""The options that a launch passes on, checked by the worker's own parser before anything starts."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

import typer

from ...comm.secrets import API_KEY
from ..console import CommandError
from ..model_flags import pair_up
from ..options import parse_size
from ..worker import worker

_SET_BY_LAUNCH = ("--coordinator", "--join-token-file", "--ca-file")
_OF_ONE_WORKER = ("--id", "--advertise")
_BLANKED = (API_KEY, f"{API_KEY}_FILE", "TOWLINE_DATABASE", "PGPASSWORD", "TOWLINE_ID", "TOWLINE_ADVERTISE")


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


def plan_workers(options: Sequence[str], variables: Sequence[str]) -> WorkerPlan:
    """Workers get the `variables` that are named, and those that stand for their options."""
    for name in (option.partition("=")[0] for option in options):
        if name in _SET_BY_LAUNCH:
            raise CommandError(f"{name} is an option of launch itself. Put it before the `--`.")
        if name in _OF_ONE_WORKER:
            raise CommandError(f"{name} differs between workers, so launch cannot give it. Use `towline worker`.")
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command()(worker)
    command = typer.main.get_command(app)
    given = command.make_context("towline worker", list(options)).params
    pair_up(given["model"], given["served_name"], given["revision"], given["draft_model"])
    if given["max_memory"] is not None:
        parse_size(given["max_memory"])
    if any("=" in name for name in variables):
        raise CommandError("--env takes only a name, so that no secret shows in a process list. Export the value.")
    if unset := [name for name in variables if name not in os.environ]:
        raise CommandError(f"--env names {unset[0]}, which is not set here. Export it, or leave it out.")
    implied = [str(option.envvar) for option in command.params if option.opts[0] not in _SET_BY_LAUNCH]
    env = {name: os.environ[name] for name in (*implied, *variables) if name in os.environ}
    return WorkerPlan(
        options=list(options),
        env=env | dict.fromkeys(_BLANKED, ""),
        stages=given["stages"],
        device=given["device"],
        tensor_parallel=given["tensor_parallel"],
        threads=given["threads"],
        port=given["port"],
    )
