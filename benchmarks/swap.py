"""How soon a model that shares its nodes answers: when it must be loaded, and when it comes back from host memory.

Run `python -m benchmarks.swap`. Both times are for one token, from a request that finds another model idle. Loads and
swaps alternate, and a load has every advantage: its files are in the disk's cache, and its kernels are compiled. On a
CPU a swap moves no weights, so this says nothing of the copy to a GPU. It exits with 1 if the goal is missed.
"""

import argparse
import sys
import tempfile
import time

from benchmarks.harness import print_goal, print_machine, print_runs, use_two_cores
from tests.support.cluster import Cluster

STAGES = 2
_IDLE_SECONDS = 3.0  # after which the model on the device gives way at once


def answer(cluster: Cluster, model: str, offloaded: bool) -> tuple[float, str]:
    """The seconds that it took, and its text."""
    time.sleep(_IDLE_SECONDS)
    # Short of memory, a worker drops a model, and its load would pass for a swap.
    assert [model in each["offloaded"] for each in cluster.view()["workers"]] == [offloaded] * STAGES, model
    started = time.perf_counter()
    reply = cluster.complete(model=model, prompt="The capital of France is", max_tokens=1, temperature=0)
    return time.perf_counter() - started, reply["choices"][0]["text"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--runs", type=int, default=3, help="each keeps another copy of the model in memory")
    options = parser.parse_args()
    use_two_cores()
    print_machine()
    # A worker loads each name only once, so every load is of the same model under a new one.
    copies = [f"copy {number}" for number in range(options.runs)]
    flags = ["--speculation", "off", "--served-name", "first"]
    flags += [word for name in copies for word in ("--model", options.model, "--served-name", name)]
    with tempfile.TemporaryDirectory() as state, Cluster(state, benchmark=True) as cluster:
        cluster.start(options.model, STAGES, *flags)
        _, expected = answer(cluster, "first", offloaded=False)
        runs = [(answer(cluster, name, offloaded=False), answer(cluster, "first", offloaded=True)) for name in copies]
    assert {text for run in runs for _, text in run} == {expected}
    print(f"{options.model} on {STAGES} stages of one thread")
    loading = print_runs("Loaded", [seconds for (seconds, _), _ in runs], "s")
    swapping = print_runs("Swapped back", [seconds for _, (seconds, _) in runs], "s")
    print_goal("Loading against a swap back", loading / swapping, "x", least=1)
    return int(loading < swapping)


if __name__ == "__main__":
    sys.exit(main())
