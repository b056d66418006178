"""How soon a model that shares its nodes answers: when it must be loaded, and when it comes back from host memory.

Run `python -m benchmarks.swap`. Both times are for one token, from a request that finds the other model idle.
"""

import argparse
import tempfile
import time

from benchmarks.harness import print_goal, print_machine, print_runs, use_two_cores
from tests.support.cluster import Cluster

STAGES, SWAPS = 2, 5
_IDLE_SECONDS = 2.0  # after which the model on the device gives way at once


def answer_seconds(cluster: Cluster, model: str) -> float:
    time.sleep(_IDLE_SECONDS)
    started = time.perf_counter()
    cluster.complete(model=model, prompt="The capital of France is", max_tokens=1)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--other", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    use_two_cores()
    print_machine()
    # A first load may have to download and compile, so the one that counts is of the same model under another name.
    flags = ["--model", arguments.model, "--model", arguments.other, "--speculation", "off"]
    flags += ["--served-name", "warm-up", "--served-name", "timed", "--served-name", "other"]
    with tempfile.TemporaryDirectory() as state, Cluster(state, benchmark=True) as cluster:
        cluster.start(arguments.model, STAGES, *flags)
        for model in ("warm-up", "other"):
            answer_seconds(cluster, model)
        loading, swaps = answer_seconds(cluster, "timed"), []
        for _ in range(SWAPS):
            answer_seconds(cluster, "other")
            swaps.append(answer_seconds(cluster, "timed"))
    print(f"{arguments.model} on {STAGES} stages, loaded from the disk's cache: {loading:.2f} s")
    print_goal("Loading against a swap back", loading / print_runs("Swapped back", swaps, "s"), "x", least=1)


if __name__ == "__main__":
    main()
