"""A cluster across network namespaces, and the faults that the chaos benchmark does to it."""

import os
import random
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tests.support.cluster import Cluster, Process, wait_for
from tests.support.network import Host, Network

STAGES, HOSTS = 3, 5
SILENCE_SECONDS = 3
WORKER_FAULTS = ("kill", "freeze", "drain", "SIGTERM", "cut off a host", "cut a pair")
COORDINATOR_FAULT = "kill the coordinator"
_FATAL = ("kill", "drain", "SIGTERM")


@dataclass(eq=False)
class Node:
    name: str
    host: Host
    long_lived: bool  # its worker is frozen and cut off like any other, but never ended
    worker: Process | None = None
    harmed: bool = False


@dataclass
class Repair:
    is_due: Callable[[], bool]
    do: Callable[[], object]
    nodes: list[Node]


class Site:
    """One pipeline and its spares, each worker on a host of its own. Repairs are made while `wait` runs."""

    def __init__(self, cluster: Cluster, network: Network, model: Path) -> None:
        self.cluster = cluster
        self.nodes = [Node(f"host-{n}", network.add_host(), long_lived=n < 2) for n in range(HOSTS)]
        self._network = network
        self._model = model
        self._repairs: list[Repair] = []
        self._start_coordinator()
        for node in self.nodes:
            self._start_worker(node)
        self.mend()

    def wait(self, condition: Callable[[], object], what: str) -> None:
        def tend() -> object:
            for repair in [repair for repair in self._repairs if repair.is_due()]:
                self._repairs.remove(repair)
                repair.do()
                for node in repair.nodes:
                    node.harmed = False
            for node in self.nodes:
                assert node.harmed or node.worker.process.poll() is None, f"{node.name}: {node.worker.exit_report()}"
            return condition()

        wait_for(tend, what)

    def mend(self) -> None:
        """Waits until every fault is undone, and the cluster is whole."""
        self.wait(lambda: not self._repairs, "the repairs")
        self.cluster.ready([node.worker for node in self.nodes], HOSTS - STAGES)

    def strike(self, fault: str, dice: random.Random) -> str | None:
        """Harms a worker that has a place, and says what it did. None if there is none to harm just now."""
        # Some faults are over before the coordinator could notice them, and some outlast the next.
        seconds = dice.uniform(0, 3 * SILENCE_SECONDS)
        if fault == COORDINATOR_FAULT:
            self.cluster.coordinator.kill()
            self._start_coordinator()
            return fault
        ranks = {worker["id"]: worker["rank"] for worker in self.cluster.view()["workers"]}
        exposed = [node for node in self.nodes if ranks.get(node.name) is not None and not node.harmed]
        exposed = [node for node in exposed if not (node.long_lived and fault in _FATAL)]
        count = 2 if fault == "cut a pair" else 1
        if len(exposed) < count:
            return None
        victims = dice.sample(exposed, count)
        self._harm(fault, victims, time.monotonic() + seconds)
        names = " and ".join(f"{node.name} (rank {ranks[node.name]})" for node in victims)
        return f"{fault}: {names}, for {seconds:.1f} s"

    def _harm(self, fault: str, victims: list[Node], until: float) -> None:
        node, hosts = victims[0], [victim.host for victim in victims]
        process = node.worker.process

        def restart() -> None:
            assert fault == "kill" or process.returncode == 0, f"{node.name}: {node.worker.exit_report()}"
            self._start_worker(node)

        def is_due() -> bool:
            return time.monotonic() > until and (fault not in _FATAL or process.poll() is not None)

        undo = restart
        match fault:
            case "kill":
                process.kill()
            case "SIGTERM":
                process.terminate()
            case "drain":
                self.cluster.post("/cluster/drain", {"worker": node.name}).raise_for_status()
            case "freeze":
                process.send_signal(signal.SIGSTOP)
                undo = partial(process.send_signal, signal.SIGCONT)
            case _:
                self._network.cut(*hosts)
                undo = partial(self._network.heal, *hosts)
        for victim in victims:
            victim.harmed = True
        self._repairs.append(Repair(is_due, undo, victims))

    def _start_coordinator(self) -> None:
        self._network.start_coordinator(self.cluster, "--replicas", 1, "--silence-timeout", SILENCE_SECONDS)

    def _start_worker(self, node: Node) -> None:
        flags = ["--id", node.name, "--served-name", "tiny", "--auto-batch-size", 12, "--chunk-size", 32]
        # `before` makes it a fork, which spares each new worker the ten seconds of importing torch.
        node.worker = self.cluster.start_worker(self._model, STAGES, *flags, env=node.host.env, before=os.setsid)
