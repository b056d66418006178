"""Two stages under pressure: a long queue, a long prompt beside a stream, and scoring a whole context."""

import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path

from tests.support.cluster import Cluster

from .harness import in_turns, peak_bytes, print_machine, towline, use_two_cores
from .workloads import MODEL, Request, Target, requests_of

CACHE_TOKENS = 8192


def random_prompt(length: int) -> list[int]:
    return random.Random(length).choices(range(100, 40_000), k=length)


def seconds_for_twelve(cluster: Cluster, seed: int, scale: int) -> float:
    """From the 4th job's end to the 16th's. That is the same work at any scale, as long as others are still queued."""
    before = cluster.view()["jobs"]["finished"]
    settings = {"temperature": 0, "ignore_eos": True}
    requests = requests_of("mixed", seed, scale)
    jobs = [cluster.submit(prompt=each.prompt, max_tokens=each.new_tokens, **settings) for each in requests]
    while cluster.view()["jobs"]["finished"] < before + 16:
        time.sleep(0.5)
    shown = [cluster.post(f"/jobs/{job}/cancel").json() for job in reversed(jobs)]
    ends = sorted(job["ended_at"] for job in shown if job["status"] == "finished")
    return ends[15] - ends[3]


def long_queue(cluster: Cluster) -> None:
    """Short turns, because the machine's speed drifts over the minutes that the whole of a long queue would take."""
    queues = {f"{32 * scale} queued": partial(seconds_for_twelve, cluster, scale=scale) for scale in (2, 20)}
    short, long = map(statistics.median, in_turns(queues, 3, "s").values())
    print(f"the cost of a token at ten times the requests: {long / short:.2f}x")


def long_prompt(target: Target) -> None:
    with ThreadPoolExecutor() as pool:
        stream = pool.submit(target.arrivals, Request(random_prompt(32), 400))
        time.sleep(2)
        start = time.perf_counter()
        target.complete(Request(random_prompt(4096), 1))
        end = time.perf_counter()
        arrivals = stream.result()
    assert arrivals[-1] > end, "the stream ended before the prompt was read"
    calm = statistics.median(after - before for before, after in pairwise(arrivals) if after < start)
    gaps = [after - before for before, after in pairwise(arrivals) if after > start and before < end]
    print(f"a 4,096-token prompt took {end - start:.1f} s, in which a running stream got {len(gaps)} tokens")
    print(f"its gaps: median {statistics.median(gaps):.3f} s, longest {max(gaps):.3f} s, and {calm:.3f} s when alone")


def whole_context(target: Target, last_stage: int) -> None:
    """The cache is already full from the runs before, so any growth is the scoring's own."""
    Path(f"/proc/{last_stage}/clear_refs").write_text("5")  # forgets the earlier peak
    before = peak_bytes(last_stage)
    target.complete(Request(random_prompt(CACHE_TOKENS), 0), echo=True, logprobs=5)
    growth = peak_bytes(last_stage) - before
    print(f"scoring {CACHE_TOKENS} tokens raised the last stage's peak by {growth / 1e6:.0f} MB")


if __name__ == "__main__":
    use_two_cores()
    print_machine()
    with towline(MODEL, 2, 1, "--auto-batch-size", 16, "--cache-tokens", CACHE_TOKENS) as cluster:
        target = Target(cluster.url)
        target.warm_up()
        long_queue(cluster)
        long_prompt(target)
        whole_context(target, next(worker["pid"] for worker in cluster.view()["workers"] if worker["rank"] == 1))
