"""What splitting a model gains and costs, on two CPU cores: throughput, readiness, idling and memory."""

import argparse
import statistics
import subprocess
import sys
import time

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.cluster import Cluster

from .baseline import generate_rate
from .harness import in_turns, peak_bytes, print_goal, print_machine, towline, use_two_cores
from .workloads import MODEL, Request, Target, requests_of

LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
CACHE_TOKENS = 2048


def throughput(runs: int) -> None:
    torch.set_num_threads(2)
    whole = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    generate_rate(whole, [Request([5] * 16, 4)])
    with towline(MODEL, 2, 1, "--verbose") as split, towline(MODEL, 1, 1) as unsplit:
        targets = [Target(split.url), Target(unsplit.url)]
        for target in targets:
            target.warm_up()
        rates = {
            "mixed, 2 stages x 1 thread": lambda seed: targets[0].rate("mixed", seed),
            "mixed, 1 stage x 1 thread": lambda seed: targets[1].rate("mixed", seed),
            "mixed, transformers, 2 threads": lambda seed: generate_rate(whole, requests_of("mixed", seed)),
        }
        two, one, stock = map(statistics.median, in_turns(rates, runs, "tokens/s").values())
        print_goal("two stages over transformers", two / stock, "x", least=2)
        print_goal("two stages over one", two / one, "x", least=1.5)
        readiness(split)
        idling(split)


def readiness(cluster: Cluster) -> None:
    """From sending a job until rank 0 says that it is starting the job's first step."""
    (pid,) = (worker["pid"] for worker in cluster.view()["workers"] if worker["rank"] == 0)
    (first,) = (worker for worker in cluster.workers if worker.process.pid == pid)
    target, waits = Target(cluster.url), []
    for token in range(10, 50):
        time.sleep(0.1)
        sent = time.monotonic()
        id = target.complete(Request([token], 1))["id"]
        waits.append(first.heard[first.lines.index(first.says(id))] - sent)
    print_goal("a job's start on an idle pipeline, median of 40", 1000 * statistics.median(waits), " ms", most=20)


def idling(cluster: Cluster) -> None:
    workers = [psutil.Process(worker.process.pid) for worker in cluster.workers]
    for worker in workers:
        worker.cpu_percent()
    time.sleep(10)
    print_goal("the busiest idle worker", max(worker.cpu_percent() for worker in workers), "% of a core", most=2)


def memory() -> None:
    config = AutoConfig.from_pretrained(LARGER_MODEL)
    with torch.device("meta"):
        whole = 4 * AutoModelForCausalLM.from_config(config).num_parameters()
    imports = "import towline.scripts.app, towline.worker.daemon, transformers.models.llama.modeling_llama"
    command = [sys.executable, "-c", f"{imports}; print(flush=True); input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        empty = peak_bytes(process.pid)
        process.communicate(b"\n")
    with towline(LARGER_MODEL, 3, 1, "--cache-tokens", CACHE_TOKENS) as cluster:
        Target(cluster.url, LARGER_MODEL).rate("mixed", 0)  # fills the whole cache
        (middle,) = (worker for worker in cluster.view()["workers"] if worker["rank"] == 1)
        peak = peak_bytes(middle["pid"])
    first, end = middle["layers"]
    cache = CACHE_TOKENS * (end - first) * 2 * config.num_key_value_heads * config.head_dim * 4
    sizes = {"peak": peak, "empty process": empty, "KV cache": cache, "whole model in float32": whole}
    print(f"middle of three, {end - first} layers:", ", ".join(f"{k} {v / 1e6:.0f} MB" for k, v in sizes.items()))
    print_goal("its peak, less process and cache", 100 * (peak - empty - cache) / whole, "% of the model", most=40)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs = parser.parse_args().runs
    use_two_cores()
    print_machine()
    throughput(runs)
    memory()
