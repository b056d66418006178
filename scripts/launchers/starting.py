"""The steps of a launch, from the nodes' first reply to the model's first token."""

import time
from collections import Counter
from pathlib import Path

import msgspec

from ...comm.http import Connection
from ..console import CommandError
from ..processes.head import Head
from ..processes.supervisor import Supervisor
from .attendant import Order
from .node import Node, Worker
from .worker_options import WorkerPlan

_SETTLED = ("ready", "spare")
_STUCK_SECONDS = 90  # links that failed are tried again well within this


class _Member(msgspec.Struct):
    """A worker as the coordinator lists it."""

    id: str
    pid: int
    model: str
    state: str
    detail: str
    models: list[str] | None = None


class _Cluster(msgspec.Struct):
    workers: list[_Member]


def check_nodes(nodes: list[Node], supervisor: Supervisor) -> None:
    """Names every node that cannot be used, not only the first."""
    supervisor.wait_until(lambda: all(node.about or node.failure for node in nodes))
    if failures := [f"Cannot start workers on {node.label}. {node.failure}" for node in nodes if node.failure]:
        raise CommandError("\n".join(failures))


def check_stages(plan: WorkerPlan, workers: int) -> None:
    if plan.stages and plan.stages > workers:
        raise CommandError(
            f"--stages {plan.stages} needs as many workers, and this launch has {workers}. "
            "Ask for fewer stages, or add slots or --workers."
        )


def start_workers(nodes: list[Node], plan: WorkerPlan, head: Head, supervisor: Supervisor) -> list[Worker]:
    env = plan.env | head.worker_env
    # The stages of one pipeline share a host's cores by themselves.
    one_pipeline = plan.stages == sum(node.room for node in nodes)
    started: Counter[str] = Counter()
    workers = []
    for node in nodes:
        threads = None if one_pipeline or node.room == 1 else max(1, node.greeting.cores // node.room)
        options = {}
        for _ in range(node.room):
            name = f"worker {started.total()} on {node.host}"
            options[name] = plan.options_of(started[node.greeting.hostname], threads)
            started[node.greeting.hostname] += 1
        workers += node.start(Order(head.url_from(node.way_back), head.authority, str(Path.cwd()), env, options))
        supervisor.workers = list(workers)
    return workers


def wait_for_answer(workers: list[Worker], head: Head, supervisor: Supervisor) -> list[str]:
    """Until the first model has made a token and no worker is still loading. Returns the names of all the models.

    Models that share the workers take turns on the device, so the others load when they are first asked.
    """

    def settled() -> list[_Member]:
        """The workers, if all have joined and none is loading."""
        listed = msgspec.json.decode(head.connection.call("GET", "/cluster", timeout=5).content, type=_Cluster).workers
        ours = [member for member in listed if any(_is(member, worker) for worker in workers)]
        return ours if len(ours) >= len(workers) and all(member.state in _SETTLED for member in ours) else []

    first = supervisor.wait_until(settled)[0]
    models = first.models or [first.model]
    body = {"model": models[0], "prompt": "Hello", "max_tokens": 1}
    job = supervisor.wait_until(lambda: head.connection.call("POST", "/jobs", json=body)).json()["id"]
    stuck_at = time.monotonic() + _STUCK_SECONDS

    def answered() -> bool:
        nonlocal stuck_at
        done, ours = _has_finished(head.connection, job), settled()
        # Only a coordinator that was there before can expect other workers.
        if supervisor.coordinator is None or {member.state for member in ours} != {"spare"}:
            stuck_at = time.monotonic() + _STUCK_SECONDS
        elif time.monotonic() > stuck_at:
            raise CommandError(f"The workers cannot form a pipeline. They are {ours[0].detail}.")
        return done and bool(ours)

    supervisor.wait_until(answered)
    return models


def _is(member: _Member, worker: Worker) -> bool:
    """Hosts that are alike hand out the same pids, so the host's name counts too."""
    same_pid = worker.news is not None and member.pid == worker.news.pid
    return same_pid and member.id.startswith(f"{worker.node.greeting.hostname}-")


def _has_finished(connection: Connection, job: str) -> bool:
    view = connection.call("GET", f"/jobs/{job}", timeout=5).json()
    if view["status"] in ("failed", "cancelled"):
        cause = view["error"]["message"] if view["error"] else "It was cancelled."
        raise CommandError(f"{view['model']} did not answer its first job, {job}. {cause}")
    return bool(view["status"] == "finished")
