"""The steps of a launch: validate the workers' options, open the nodes, start workers, and wait for a first token."""

import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from ...comm.http import Connection
from ...worker.options import WorkerOptions
from ..console import CommandError, require_engine
from ..flags.worker import parse_flags, variables
from ..processes.children import Supervisor
from ..processes.cluster import CoordinatorHandle
from .node_agent import Node, NodeAgent, RemoteWorker, StartWorkers

_SET_BY_LAUNCH = ("--coordinator", "--state", "--join-token-file", "--invite-file", "--ca-file")
_PER_WORKER = ("--id", "--advertise")
_SETTLED = ("ready", "spare")
_STUCK_SECONDS = 90  # failed links are retried well within this


@dataclass(frozen=True)
class WorkerSpec:
    """How to start each worker."""

    arguments: list[str]
    options: WorkerOptions  # as a worker will parse them, for its first model if it has one
    env: dict[str, str] = field(repr=False)

    def arguments_for(self, index: int, threads: int | None) -> list[str]:
        """For the worker with this index on its host. If an option is given twice, the later value wins."""
        own = [f"--port={self.options.port + index}"] if self.options.port else []
        return self.arguments + own + ([f"--threads={threads}"] if threads and not self.options.threads else [])


def read_worker_spec(arguments: Sequence[str], names: Sequence[str]) -> WorkerSpec:
    """Workers get the environment variables in `names`, and those of the worker's options."""
    for name in (argument.partition("=")[0] for argument in arguments):
        if name in _SET_BY_LAUNCH:
            raise CommandError(f"{name} is an option of launch itself. Put it before the `--`.")
        if name in _PER_WORKER:
            raise CommandError(f"{name} differs between workers, so launch cannot give it. Use `towline worker`.")
    options = parse_flags("towline worker", arguments).for_each_model()[0]
    if any("=" in name for name in names):
        raise CommandError("--env takes only a name, so that no secret shows in a process list. Export the value.")
    if unset := [name for name in names if name not in os.environ]:
        raise CommandError(f"--env names {unset[0]}, which is not set here. Export it, or leave it out.")
    variable_of = variables()
    implied = [name for option, name in variable_of.items() if option not in _SET_BY_LAUNCH]
    env = {name: os.environ[name] for name in (*implied, *names) if name in os.environ}
    return WorkerSpec(list(arguments), options, env | {variable_of[option]: "" for option in _PER_WORKER})


def open_local(spec: WorkerSpec, workers: int | None, num_without_gpus: int, stack: ExitStack) -> list[Node]:
    """By default a worker for each GPU, or for each --tensor-parallel of them."""
    require_engine()
    if workers is None:
        num_gpus = _count_gpus() if spec.options.device in ("auto", "cuda") else 0
        per_worker = spec.options.tensor_parallel
        if 0 < num_gpus < per_worker:
            raise CommandError(f"--tensor-parallel is {per_worker}, and this machine's GPUs are only {num_gpus}.")
        workers = num_gpus // per_worker or num_without_gpus
    return [stack.enter_context(closing(Node("this machine", NodeAgent().answer, workers, "127.0.0.1")))]


def _count_gpus() -> int:
    """Asks torch, as workers will, but in a subprocess, so that the long-lived launcher never loads it."""
    script = "import torch; print(torch.cuda.device_count())"
    done = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise CommandError(f"torch cannot count this machine's GPUs:\n{done.stderr.strip()}")
    return int(done.stdout.split()[-1])


class _Member(msgspec.Struct):
    """A worker as the coordinator lists it."""

    id: str
    pid: int
    models: list[str]
    state: str
    detail: str


def check_nodes(nodes: list[Node], supervisor: Supervisor) -> None:
    """Names every node that cannot be used, not only the first."""
    supervisor.wait_until(lambda: all(node.about or node.failure for node in nodes))
    if failures := [f"Cannot start workers on {node.label}. {node.failure}" for node in nodes if node.failure]:
        raise CommandError("\n".join(failures))


def check_stages(spec: WorkerSpec, num_workers: int) -> None:
    if spec.options.stages and spec.options.stages > num_workers:
        raise CommandError(
            f"--stages {spec.options.stages} needs as many workers, and this launch has {num_workers}. "
            "Ask for fewer stages, or add slots or --workers."
        )


def start_workers(
    nodes: list[Node], spec: WorkerSpec, handle: CoordinatorHandle, supervisor: Supervisor
) -> list[RemoteWorker]:
    env = spec.env | handle.worker_env
    # Stages of a single pipeline already divide a host's cores among themselves.
    one_pipeline = spec.options.stages == sum(node.num_workers for node in nodes)
    started: Counter[str] = Counter()
    workers = []
    for node in nodes:
        threads = None if one_pipeline or node.num_workers == 1 else max(1, node.info.cores // node.num_workers)
        options = {}
        for _ in range(node.num_workers):
            name = f"worker {started.total()} on {node.host}"
            options[name] = spec.arguments_for(started[node.info.hostname], threads)
            started[node.info.hostname] += 1
        url = handle.url_from(node.launcher_address)
        workers += node.start(StartWorkers(url, handle.ca_pem, str(Path.cwd()), env, options))
        supervisor.workers = list(workers)
    return workers


def wait_for_workers(workers: list[RemoteWorker], handle: CoordinatorHandle, supervisor: Supervisor) -> None:
    supervisor.wait_until(lambda: _settled(workers, handle))


def wait_for_answer(workers: list[RemoteWorker], handle: CoordinatorHandle, supervisor: Supervisor) -> list[str]:
    """Waits until the first model has generated a token and no worker is loading. Returns all the models' names.

    Models that share the workers take turns on the device, so the others load when they are first asked.
    """
    models = supervisor.wait_until(lambda: _settled(workers, handle))[0].models
    body = {"model": models[0], "prompt": "Hello", "max_tokens": 1}
    job = supervisor.wait_until(lambda: handle.connection.call("POST", "/jobs", json=body)).json()["id"]
    stuck_at = time.monotonic() + _STUCK_SECONDS

    def answered() -> bool:
        nonlocal stuck_at
        done, ours = _has_finished(handle.connection, job), _settled(workers, handle)
        # Under a coordinator that we did not start, other workers may still join.
        if supervisor.coordinator is None or {member.state for member in ours} != {"spare"}:
            stuck_at = time.monotonic() + _STUCK_SECONDS
        elif time.monotonic() > stuck_at:
            raise CommandError(f"The workers cannot form a pipeline. They are {ours[0].detail}.")
        return done and bool(ours)

    supervisor.wait_until(answered)
    return models


def _settled(workers: list[RemoteWorker], handle: CoordinatorHandle) -> list[_Member]:
    """The workers, if all have joined and none is loading."""
    listed = msgspec.convert(handle.connection.call("GET", "/cluster", timeout=5).json()["workers"], list[_Member])
    ours = [member for member in listed if any(_is_same_worker(member, worker) for worker in workers)]
    return ours if len(ours) >= len(workers) and all(member.state in _SETTLED for member in ours) else []


def _is_same_worker(member: _Member, worker: RemoteWorker) -> bool:
    """Identical hosts often assign the same pids, so the hostname is compared too."""
    same_pid = worker.status is not None and member.pid == worker.status.pid
    return same_pid and member.id.startswith(f"{worker.node.info.hostname}-")


def _has_finished(connection: Connection, job: str) -> bool:
    view = connection.call("GET", f"/jobs/{job}", timeout=5).json()
    if view["status"] in ("failed", "cancelled"):
        cause = view["error"]["message"] if view["error"] else "It was cancelled."
        raise CommandError(f"{view['model']} did not answer its first job, {job}. {cause}")
    return bool(view["status"] == "finished")
