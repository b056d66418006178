"""How quickly a coordinator answers with many workers, open streams and queued jobs. The workers are simulated.

Run `python -m benchmarks.coordinator_load`, or with `--scale 0.1` for a tenth of each. It exits with 1 if a goal is
missed.
"""

import argparse
import asyncio
import http.client
import json
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.simulated_workers import Fleet, Line
from tests.support.cluster import Cluster
from tests.support.messages import make_metadata
from towline.coordinator.protocol.bodies import parse_body
from towline.coordinator.protocol.job import Job
from towline.coordinator.protocol.job_spec import make_spec
from towline.coordinator.protocol.model import RegisteredModel
from towline.coordinator.store.cluster import ClusterStore
from towline.coordinator.store.database import open_database
from towline.coordinator.store.jobs import JobStore, Submission

WORKERS, STREAMS, QUEUED = 500, 1000, 100_000
STAGES = 4
BATCH_SIZE = 8  # with which a pipeline is leased 10 jobs, so a fifth of the leases work through the queue
MOST_MS = 100
MODEL = "simulated"
SHORT = {"model": MODEL, "prompt": "Tell me about towing a boat along a canal. " * 4, "max_tokens": 32}
LONG = SHORT | {"max_tokens": 4000}
VOCABULARY = {"type": "BPE", "vocab": {chr(byte): byte for byte in range(256)}, "merges": []}
METADATA = make_metadata(context_limit=8192, tokenizer_json=json.dumps({"model": VOCABULARY}))


def job_id(number):
    return f"job-{number * 2654435761 % 2**32:020x}"  # scattered, as real ones are


def fill_queue(state, database, streams, jobs):
    """Straight into the store, which is quicker than submitting them. The oldest are long, and will be streamed."""
    with open_database(state, database) as engine:
        model = RegisteredModel(MODEL, METADATA, time.time())
        ClusterStore(engine).put_model(model)
        for body, numbers in ((LONG, range(streams)), (SHORT, range(streams, jobs))):
            spec, raw = make_spec(parse_body(body), model), json.dumps(body).encode()
            for first in range(0, len(numbers), 5000):
                made = [Job(id=job_id(n), model=MODEL, created=time.time(), _spec=spec) for n in numbers[first:][:5000]]
                JobStore(engine).add([Submission(job, raw, body["prompt"]) for job in made])


def probe(port, jobs, seconds):
    """In a process of its own. Calls are timed from when they were due, so a stall counts for each that it delays."""

    def calls(per_second, request):
        connection, times, start = http.client.HTTPConnection("127.0.0.1", port), [], time.perf_counter()
        for number in range(int(seconds * per_second)):
            due = start + number / per_second
            time.sleep(max(0, due - time.perf_counter()))
            connection.request(*request(number))
            response = connection.getresponse()
            assert response.read() and response.status in (200, 202), response.status
            times.append((time.perf_counter() - due) * 1000)
            if time.perf_counter() > start + seconds:
                break
        return sorted(times)

    body, chosen = json.dumps(SHORT), random.Random(0)
    kinds = {  # calls a second, chosen not to keep step with each other or with the workers
        "POST /jobs": (9.7, lambda n: ("POST", "/jobs", body, {"Idempotency-Key": f"key {n}"})),
        "GET /jobs/{id}": (10.3, lambda _: ("GET", f"/jobs/{job_id(chosen.randrange(jobs))}")),
        "GET /cluster": (1.9, lambda _: ("GET", "/cluster")),
        "GET /jobs?status=": (1.3, lambda n: ("GET", f"/jobs?status={('submitted', 'running', 'finished')[n % 3]}")),
    }
    with ThreadPoolExecutor(len(kinds)) as threads:
        return dict(zip(kinds, threads.map(lambda kind: calls(*kind), kinds.values()), strict=True))


async def read_stream(port, number, events):
    line = Line(port)
    reader, _ = await line.send("GET", f"/jobs/{job_id(number)}/events")
    while data := await reader.read(65536):
        events[number] += data.count(b"event: tokens")
    raise AssertionError("a stream was closed")


async def measure(cluster, options, workers, streams, jobs):
    fleet, events = Fleet(cluster.port, MODEL, METADATA, STAGES, BATCH_SIZE, options.rate), [0] * streams
    coordinator, start = psutil.Process(cluster.coordinator.process.pid), time.perf_counter()
    async with asyncio.TaskGroup() as group:
        tasks = []
        for number in range(workers):
            tasks.append(group.create_task(fleet.work(number)))
            await asyncio.sleep(0.03)
        async with asyncio.timeout(60):
            while any(each["state"] != "ready" for each in (await asyncio.to_thread(cluster.view))["workers"]):
                await asyncio.sleep(0.5)
            print(f"{workers} workers in pipelines of {STAGES}: ready after {time.perf_counter() - start:.1f} s")
            tasks += [group.create_task(read_stream(cluster.port, number, events)) for number in range(streams)]
            while not all(count > 1 for count in events):
                await asyncio.sleep(0.5)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as prober:
            await asyncio.wrap_future(prober.submit(probe, cluster.port, jobs, 0))  # its imports
            before, first, start = list(events), await asyncio.to_thread(cluster.view), time.perf_counter()
            coordinator.cpu_percent()
            times = await asyncio.wrap_future(prober.submit(probe, cluster.port, jobs, options.seconds))
            seconds, busy = time.perf_counter() - start, coordinator.cpu_percent()
            rates = [(now - then) / seconds for now, then in zip(events, before, strict=True)]
        last = await asyncio.to_thread(cluster.view)
        for task in tasks:
            task.cancel()
    assert not last["incidents"], last["incidents"]
    print(f"{streams:,} streams: {sum(rates):,.0f} tokens/s in all, the slowest {min(rates):.1f} of {options.rate:g}")
    finished = (last["jobs"]["finished"] - first["jobs"]["finished"]) / seconds
    print(f"queued jobs: {first['jobs']['submitted']:,}, then {last['jobs']['submitted']:,}; {finished:.0f} ended/s")
    print(f"coordinator: {busy:.0f}% of a core, {coordinator.memory_info().rss / 1e6:.0f} MB")
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--seconds", type=float, default=45, help="of measuring")
    parser.add_argument("--rate", type=float, default=1, help="tokens a second for each running job")
    parser.add_argument("--database", metavar="URL", help="an empty PostgreSQL database, in place of SQLite")
    options = parser.parse_args()
    workers = STAGES * round(WORKERS * options.scale / STAGES)
    streams = workers * STREAMS // WORKERS
    jobs = round(QUEUED * options.scale) + 2 * streams  # so that the whole number still waits while some run
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with tempfile.TemporaryDirectory() as state, Cluster(Path(state), benchmark=True) as cluster:
        fill_queue(Path(state), options.database, streams, jobs)
        cluster.start_coordinator(env={"TOWLINE_DATABASE": options.database} if options.database else None)
        resource.setrlimit(resource.RLIMIT_NOFILE, (8192, hard))  # only now: the coordinator must raise its own
        times = asyncio.run(measure(cluster, options, workers, streams, jobs))
    worst = {name: each[len(each) * 99 // 100] for name, each in times.items()}
    for name, each in times.items():
        print(
            f"{name:<18} {len(each):>4} calls, median {each[len(each) // 2]:5.1f} ms, 99th percentile "
            f"{worst[name]:5.1f} ms (goal: under {MOST_MS}, {'met' if worst[name] < MOST_MS else 'MISSED'})"
        )
    return int(max(worst.values()) >= MOST_MS)


if __name__ == "__main__":
    sys.exit(main())
