"""Pipelines on this machine that stand for worse ones: with slow links, or with a slow worker."""

import json
import os
import signal
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from tests.support.cluster import Cluster, free_port
from tests.support.forking import as_a_fork
from tests.support.forwarder import Forwarder, Link

_BURST = 0.003  # seconds for which a slowed worker runs at a time, which is well under a step


@dataclass(frozen=True)
class Rig:
    cluster: Cluster
    model: str
    forwarders: list[Forwarder]

    def use(self, link: Link) -> None:
        for forwarder in self.forwarders:
            forwarder.link = link

    def stream(self, path: str, body: dict[str, Any]) -> tuple[list[dict[str, Any]], int, float]:
        """The chunks' choices, the number of tokens that came after the first chunk, and the seconds those took."""
        body = body | {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
        with self.cluster.post(path, body, stream=True) as response:
            assert response.ok, response.text
            lines = (line[6:] for line in response.iter_lines(chunk_size=None) if line.startswith(b"data: {"))
            chunks = [(time.perf_counter(), json.loads(line)) for line in lines]
        (start, first), (end, last) = chunks[0], chunks[-1]
        num_tokens = last["usage"]["completion_tokens"] - first["usage"]["completion_tokens"]
        return [choice for _, chunk in chunks for choice in chunk["choices"]], num_tokens, end - start


@contextmanager
def delayed(model: str, *flags: object) -> Iterator[Rig]:
    """Two stages, each reached only through a forwarder. The links start with no delay."""
    with _cluster() as cluster, ExitStack() as stack:
        forwarders = []
        for _ in range(2):
            port = free_port()
            forwarders.append(stack.enter_context(Forwarder(port)))
            reach = ("--port", port, "--advertise", f"127.0.0.1:{forwarders[-1].port}", "--channel", "inline")
            cluster.start_worker(model, 2, *reach, *flags, before=as_a_fork)
        cluster.ready(cluster.workers)
        yield Rig(cluster, model, forwarders)


@dataclass(frozen=True)
class Unequal:
    cluster: Cluster
    speeds: list[float]  # of its workers, as shares of a core's

    @contextmanager
    def slowed(self) -> Iterator[None]:
        """Only for a while, because the slowing itself would disturb another rig's turn."""
        with ExitStack() as stack:
            for worker, speed in zip(self.cluster.workers, self.speeds, strict=True):
                if speed < 1:
                    stack.enter_context(_slowed(worker.process.pid, speed))
            yield

    @property
    def layers(self) -> list[list[int]]:
        held = {worker["pid"]: worker["layers"] for worker in self.cluster.view()["workers"]}
        return [held[worker.process.pid] for worker in self.cluster.workers]


@contextmanager
def unequal(model: str, *workers: tuple[float, Sequence[object]]) -> Iterator[Unequal]:
    """One pipeline of workers that each have a speed and flags."""
    with _cluster() as cluster:
        for _, flags in workers:
            cluster.start_worker(model, len(workers), *flags, before=as_a_fork)
        rig = Unequal(cluster, [speed for speed, _ in workers])
        with rig.slowed():
            cluster.ready(cluster.workers)
        yield rig


@contextmanager
def _cluster() -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory() as state, Cluster(state, benchmark=True) as cluster:
        yield cluster.start_coordinator()


@contextmanager
def _slowed(pid: int, speed: float) -> Iterator[None]:
    """Stops and continues a process, so that it runs for this share of the time."""
    done = threading.Event()

    def alternate() -> None:
        start, ran = time.monotonic(), 0.0
        with suppress(ProcessLookupError):
            while not done.is_set():
                continued = time.monotonic()
                time.sleep(_BURST)
                os.kill(pid, signal.SIGSTOP)
                ran += time.monotonic() - continued
                time.sleep(max(0.0, start + ran / speed - time.monotonic()))  # so that oversleeping does not add up
                os.kill(pid, signal.SIGCONT)

    thread = threading.Thread(target=alternate, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
