"""Attendants as Ray actors, one for each bundle of a placement group. Both end with the launcher, however it ends."""

import os
import signal
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from ..console import CommandError
from .attendant import Attendant, Reply, Request
from .node import Node, NodeError
from .worker_options import WorkerPlan

_PLACING_SECONDS = 60


def open_actors(plan: WorkerPlan, workers: int | None, without_gpus: int, held: ExitStack) -> list[Node]:
    """By default a worker for each free GPU, or for each --tensor-parallel of them."""
    _connect(held)
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    on_gpus = plan.device != "cpu" and (plan.device != "auto" or "GPU" in ray.cluster_resources())
    kind, each = ("GPU", plan.tensor_parallel) if on_gpus else ("CPU", plan.threads or plan.tensor_parallel)
    free = int(ray.available_resources().get(kind, 0))
    room = min(free // each, sum(int(node["Resources"].get(kind, 0)) // each for node in ray.nodes() if node["Alive"]))
    workers = workers or (max(room, 1) if on_gpus else without_gpus)
    shortage = (
        f"The Ray cluster has too few {kind}s: {workers} worker{'s need' if workers > 1 else ' needs'} {each} each, "
        f"on one node, and {free} {'is' if free == 1 else 'are'} free. Add nodes, or ask for less with --workers or "
        f"{'--tensor-parallel' if on_gpus else '--threads'}."
    )
    if workers > room:
        raise CommandError(shortage)
    # GPUs gain from being near each other, and CPUs from each having a memory bus.
    group = ray.util.placement_group([{kind: each}] * workers, "PACK" if on_gpus else "SPREAD")
    if not group.wait(_PLACING_SECONDS):
        raise CommandError(shortage)
    # Ray gives an actor's processes its GPUs and its count of threads, through their variables.
    actors: Any = ray.remote(num_cpus=0 if on_gpus else each, num_gpus=each if on_gpus else 0)(Attendant)
    nodes = []
    for index in range(workers):
        actor = actors.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, index)).remote()
        node = Node(f"Ray actor {index}", partial(_ask, actor), 1, ray.util.get_node_ip_address())
        nodes.append(held.enter_context(closing(node)))
    return nodes


def _connect(held: ExitStack) -> None:
    address = os.environ.get("RAY_ADDRESS", "")
    if address == "local" or "://" in address:  # Ray would start a cluster, or go through a client's proxy
        raise CommandError("RAY_ADDRESS must be the HOST:PORT of a Ray cluster of which this machine is a node.")
    # On any system. Or Ray swaps a loopback RAY_ADDRESS for this machine's address on its route to a public DNS server.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # or a call that comes after the shutdown would start a new Ray
    os.environ.setdefault("RAY_NUM_REDIS_GET_RETRIES", "1")  # each try at a wrong address takes 40 s
    try:
        import ray
    except ImportError:
        raise CommandError('--ray needs Ray. In Towline\'s folder, run: pip install ".[ray]"') from None
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init("auto", logging_level="ERROR", log_to_driver=False)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise CommandError(
            "Cannot join a Ray cluster. Start one with `ray start --head`, and run this on one of its nodes, with "
            f"RAY_ADDRESS set if there are several.\n{error}"
        ) from None
    finally:
        signal.signal(signal.SIGTERM, handler)  # Ray puts in its own
    held.callback(ray.shutdown)


def _ask(actor: Any, request: Request) -> Reply:
    import ray

    try:
        reply: Reply = ray.get(actor.answer.remote(request))
    except ray.exceptions.RayError as error:
        hint = "\nEvery Ray node needs the same Towline as this one, with [worker]." if request == "greet" else ""
        raise NodeError(f"{error}{hint}") from None
    return reply
