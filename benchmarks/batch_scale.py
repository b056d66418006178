"""How a batch's time, the coordinator's memory and its responsiveness grow with the batch. Linux only.

Run `python -m benchmarks.batch_scale`. It exits with 1 if a limit is missed.
"""

import argparse
import http.client
import multiprocessing
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from tests.support.batches import ENDED, numbered_requests, openai_client, read_lines, start_batch
from tests.support.cluster import Cluster

from .harness import peak_bytes

MOST_MEGABYTES = 300
MOST_RATIO = 12
MOST_HEALTH_MS = 100


@dataclass(frozen=True)
class Figures:
    requests: int
    seconds: float
    megabytes: float
    health_ms: list[float]  # sorted

    def __str__(self):
        return (
            f"{self.requests:>6,} requests: {self.seconds:6.1f} s, coordinator's peak {self.megabytes:.0f} MB, "
            f"/health worst {self.health_ms[-1]:.1f} ms, "
            f"99th percentile {self.health_ms[len(self.health_ms) * 99 // 100]:.1f} ms of {len(self.health_ms):,} calls"
        )


def probe(port, pipe):
    """In a process of its own, so that it times the coordinator and not this script's other work."""
    connection = http.client.HTTPConnection("127.0.0.1", port)
    times = []
    pipe.send("ready")
    while not pipe.poll(0.01):
        start = time.perf_counter()
        connection.request("GET", "/health")
        response = connection.getresponse()
        response.read()
        assert response.status == 200
        times.append((time.perf_counter() - start) * 1000)
    pipe.send(sorted(times))


def measure(model, count, stages):
    """On a fresh cluster, from the start of the upload to the end of the download."""
    content = numbered_requests(count, max_tokens=1)
    with tempfile.TemporaryDirectory() as state, Cluster(Path(state), benchmark=True) as cluster:
        client = openai_client(cluster.start(model, stages, "--served-name", "tiny"))
        cluster.complete(prompt="Warm up", max_tokens=1)
        pipe, far_end = multiprocessing.Pipe()
        multiprocessing.get_context("spawn").Process(target=probe, args=(cluster.port, far_end), daemon=True).start()
        far_end.close()
        pipe.recv()
        start = time.perf_counter()
        batch = start_batch(client, content)
        while batch.status not in ENDED:
            time.sleep(0.25)
            batch = client.batches.retrieve(batch.id)
        results = read_lines(client, batch.output_file_id)
        seconds = time.perf_counter() - start
        pipe.send("stop")
        assert [result["custom_id"] for result in results] == [f"r{n}" for n in range(count)], batch
        return Figures(count, seconds, peak_bytes(cluster.coordinator.process.pid) / 1e6, pipe.recv())


def main():
    from tests.support.models import save_tiny_model  # here, so that the probe's process does not load torch

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=50_000, help="in the large batch; the small one has a tenth")
    parser.add_argument("--stages", type=int, default=2)
    options = parser.parse_args()
    runs = []
    with tempfile.TemporaryDirectory() as folder:
        model = save_tiny_model(folder)
        for count in (options.requests // 10, options.requests):
            runs.append(measure(model, count, options.stages))
            print(runs[-1], flush=True)
    small, large = runs
    checks = [
        ("peak memory, MB", large.megabytes, MOST_MEGABYTES),
        ("time, large over small", large.seconds / small.seconds, MOST_RATIO),
        ("worst /health, ms", max(run.health_ms[-1] for run in runs), MOST_HEALTH_MS),
    ]
    for name, value, limit in checks:
        print(f"{name}: {value:.1f} (limit {limit}) {'ok' if value <= limit else 'MISSED'}")
    return int(any(value > limit for _, value, limit in checks))


if __name__ == "__main__":
    sys.exit(main())
