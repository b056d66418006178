"""Node agents as Ray actors, one for each bundle of a placement group. Both end with the launcher, however it ends."""

import os
import signal
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from ..console import CommandError
from .node_agent import Node, NodeAgent, NodeError, Reply, Request
from .startup import WorkerSpec

_PLACEMENT_SECONDS = 60


def open_actors(spec: WorkerSpec, num_workers: int | None, num_without_gpus: int, stack: ExitStack) -> list[Node]:
    """By default a worker for each free GPU, or for each --tensor-parallel of them."""
    _connect(stack)
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    device, num_shards = spec.options.device, spec.options.tensor_parallel
    on_gpus = device != "cpu" and (device != "auto" or "GPU" in ray.cluster_resources())
    kind, per_worker = ("GPU", num_shards) if on_gpus else ("CPU", spec.options.threads or num_shards)
    num_free = int(ray.available_resources().get(kind, 0))
    per_node = [int(node["Resources"].get(kind, 0)) // per_worker for node in ray.nodes() if node["Alive"]]
    capacity = min(num_free // per_worker, sum(per_node))
    num_workers = num_workers or (max(capacity, 1) if on_gpus else num_without_gpus)
    shortage = (
        f"The Ray cluster has too few {kind}s: {num_workers} worker{'s need' if num_workers > 1 else ' needs'} "
        f"{per_worker} each, on one node, and {num_free} {'is' if num_free == 1 else 'are'} free. Add nodes, or ask "
        f"for less with --workers or {'--tensor-parallel' if on_gpus else '--threads'}."
    )
    if num_workers > capacity:
        raise CommandError(shortage)
    # Pack GPU workers for fast links. Spread CPU workers, which are limited by memory bandwidth.
    group = ray.util.placement_group([{kind: per_worker}] * num_workers, "PACK" if on_gpus else "SPREAD")
    if not group.wait(_PLACEMENT_SECONDS):
        raise CommandError(shortage)
    # Ray sets an actor's GPUs and thread count in environment variables, which the workers inherit.
    actors: Any = ray.remote(num_cpus=0 if on_gpus else per_worker, num_gpus=per_worker if on_gpus else 0)(NodeAgent)
    nodes = []
    for index in range(num_workers):
        actor = actors.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, index)).remote()
        node = Node(f"Ray actor {index}", partial(_ask, actor), 1, ray.util.get_node_ip_address())
        nodes.append(stack.enter_context(closing(node)))
    return nodes


def _connect(stack: ExitStack) -> None:
    address = os.environ.get("RAY_ADDRESS", "")
    if address == "local" or "://" in address:  # Ray would start a cluster, or go through a client's proxy
        raise CommandError("RAY_ADDRESS must be the HOST:PORT of a Ray cluster of which this machine is a node.")
    # Needed on every OS, or Ray replaces a loopback RAY_ADDRESS with our address on the route to a public DNS server.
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
        signal.signal(signal.SIGTERM, handler)  # Ray installs its own
    stack.callback(ray.shutdown)


def _ask(actor: Any, request: Request) -> Reply:
    import ray

    try:
        reply: Reply = ray.get(actor.answer.remote(request))
    except ray.exceptions.RayError as error:
        hint = "\nEvery Ray node needs the same Towline as this one, with [worker]." if request == "greet" else ""
        raise NodeError(f"{error}{hint}") from None
    return reply
