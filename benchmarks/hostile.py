"""Hostile neighbours: what one user's costly requests do to the coordinator's memory, and to another user.

Each case runs at its limit and at a tenth of it. Name cases to run only those. A missed goal gives exit status 1.
"""

import argparse
import math
import multiprocessing
import os
import queue
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import requests

from tests.support.cluster import Cluster, wait_for
from tests.support.models import save_tiny_model

from .harness import peak_bytes, print_machine, use_two_cores
from .hostile_cases import CASES, CONTEXT, LETTER, Neighbour, UnexpectedAnswerError

MOST_GROWTH = 150e6
MEMORY_CAP = 1 << 30  # on the coordinator's writable memory, so that a miss cannot take the machine with it
_LEFT_OVER = 25e6  # a coordinator that keeps more after a case is restarted, so that the next is not blamed for it
_GIVE_UP_SECONDS = 60


def _stream(url: str) -> Iterator[None]:
    body = {"prompt": "Hello", "max_tokens": 2000, "logit_bias": {LETTER: 100}, "stream": True}
    with requests.post(f"{url}/v1/completions", json=body, stream=True) as response:
        response.raise_for_status()
        for line in response.iter_lines(chunk_size=None):
            if line.startswith(b'data: {"error"'):
                raise requests.RequestException(line)
            if line.startswith(b"data: {"):
                yield


def _call(url: str) -> Iterator[None]:
    requests.post(f"{url}/v1/completions", json={"prompt": "Hello", "max_tokens": 1}).raise_for_status()
    yield


class Bystander:
    """Makes one request after another. It has its own process, where the neighbour's threads cannot delay it."""

    def __init__(self, url: str, ask: Callable[[str], Iterator[None]], rest: float) -> None:
        context = multiprocessing.get_context("fork")
        self._tokens = context.Queue()
        context.Process(target=self._run, args=(url, ask, rest), daemon=True).start()

    def _run(self, url: str, ask: Callable[[str], Iterator[None]], rest: float) -> None:
        parent = os.getppid()
        while os.getppid() == parent:
            since = time.monotonic()
            try:
                for _ in ask(url):
                    self._tokens.put((now := time.monotonic(), now - since))
                    since = now
            except requests.RequestException:
                self._tokens.put((time.monotonic(), math.inf))
                time.sleep(0.1)
            time.sleep(rest)

    def waits(self, end: float) -> list[float]:
        """Its wait for each token since the last call, up to the first after `end`. A failure's is infinite."""
        found, came = [], -math.inf
        while came < end:
            try:
                came, wait = self._tokens.get(timeout=_GIVE_UP_SECONDS)
            except queue.Empty:
                return [*found, math.inf]
            found.append(wait)
        return found


class Bench:
    def __init__(self, cluster: Cluster, model: Path) -> None:
        self._cluster = cluster
        self._bystanders = [Bystander(cluster.url, _stream, 0), Bystander(cluster.url, _call, 0.2)]
        flags = ["--speculation", "off", "--cache-tokens", 4 * CONTEXT, "--tool-parser", "qwen3_xml"]
        cluster.start(model, 2, "--served-name", "tiny", *flags)
        self._take_coordinator()
        end = time.monotonic() + 3
        usual = [statistics.median(each.waits(end)) for each in self._bystanders]
        self._allowed = [max(1.0, 10 * wait) for wait in usual]
        print(f"The coordinator takes {self._at_rest / 1e6:.0f} MB at rest, and may grow by {MOST_GROWTH / 1e6:.0f}.")
        for what, wait, allowed in zip(("gap in a stream", "one-token call"), usual, self._allowed, strict=True):
            print(f"The usual {what} takes {1000 * wait:.1f} ms, and may take {allowed:.1f} s.")
        print(f"\n{'case':22}{'size':>6}{'growth':>10}{'pause':>9}{'call':>9}{'took':>8}  answers")

    def run(self, name: str, scale: float) -> bool:
        """Prints a row, and returns whether it meets the goals."""
        neighbour = Neighbour(self._cluster, scale)
        self._settle()
        start, fault = time.monotonic(), ""
        with self._peak() as peak:
            try:
                CASES[name](neighbour)
                neighbour.leave()
            except (requests.RequestException, UnexpectedAnswerError) as error:
                fault = str(error)[:300]
            end = time.monotonic()
            waits = [max(each.waits(end)) for each in self._bystanders]
            growth = peak() - self._at_rest
        met = not fault and growth < MOST_GROWTH and all(map(float.__le__, waits, self._allowed))
        figures = f"{growth / 1e6:7.0f} MB{waits[0]:7.2f} s{waits[1]:7.2f} s{end - start:6.1f} s"
        print(f"{name:22}{scale:6.0%}{figures}  {fault or neighbour.answers}{'' if met else '  MISSED'}", flush=True)
        if self._cluster.coordinator.process.poll() is not None or self._used() > self._at_rest + _LEFT_OVER:
            self._cluster.coordinator.kill()
            self._cluster.start_coordinator()
            self._take_coordinator()
        if fault:
            neighbour.leave()
        return met

    def _take_coordinator(self) -> None:
        self._process = psutil.Process(self._cluster.coordinator.process.pid)
        self._process.rlimit(psutil.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
        self._cluster.complete(prompt="Hello", max_tokens=1)
        self._settle()
        self._at_rest = self._used()

    def _settle(self) -> None:
        def served() -> bool:
            return all(each.waits(time.monotonic())[-1] < math.inf for each in self._bystanders)

        wait_for(served, "the bystanders to be served")

    def _used(self) -> int:
        return self._process.memory_info().rss + self._children()

    def _children(self) -> int:
        """The coordinator compiles schemas in a child process."""
        total = 0
        with suppress(psutil.Error):
            for child in self._process.children():
                if child.cmdline() != self._process.cmdline():  # until it has started, it shares its parent's memory
                    total += child.memory_info().rss
        return total

    @contextmanager
    def _peak(self) -> Iterator[Callable[[], float]]:
        """The coordinator's own peak, plus its children's."""
        children, done = [self._children()], threading.Event()

        def watch() -> None:
            while not done.wait(0.05):
                children.append(self._children())

        def peak() -> float:
            alive = self._cluster.coordinator.process.poll() is None
            return peak_bytes(self._process.pid) + max(children) if alive else math.inf

        Path(f"/proc/{self._process.pid}/clear_refs").write_text("5")  # forgets the earlier peak
        threading.Thread(target=watch, daemon=True).start()
        try:
            yield peak
        finally:
            done.set()


def main() -> int:
    listing = "\n".join(f"  {name:22}{case.__doc__}" for name, case in CASES.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"cases:\n{listing}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", default=list(CASES))
    names = parser.parse_args().cases
    if unknown := set(names) - CASES.keys():
        parser.error(f"there is no case {min(unknown)}; --help lists them")
    use_two_cores()
    print_machine()
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder, "state"), benchmark=True) as cluster:
        shape = {"num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": CONTEXT}
        bench = Bench(cluster, save_tiny_model(Path(folder, "model"), **shape))
        missed = [f"{name} at {scale:.0%}" for name in names for scale in (0.1, 1.0) if not bench.run(name, scale)]
    print(f"\nMISSED: {', '.join(missed)}" if missed else f"\nAll {2 * len(names)} runs met the goals.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
