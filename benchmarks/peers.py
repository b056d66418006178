"""Towline and each peer that is given, in turn, on two CPU cores: rates, ratios and the share of the ceiling."""

import argparse
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median

from .ceilings import ceilings
from .harness import in_turns, print_goal, print_machine, towline, use_two_cores
from .peer_servers import llama_cpp, vllm
from .workloads import MODEL, UNITS, Target

SPLIT, WHOLE, INT8 = "Towline, 2 stages x 1 thread", "Towline, 1 stage x 2 threads", "Towline int8, 2 stages x 1 thread"
F16, RPC, Q8, VLLM = "llama.cpp f16", "llama.cpp f16, two RPC servers", "llama.cpp q8_0", "vLLM"

# Workload, our system, the peers of which the best counts, and the least ratio.
GOALS = [
    ("mixed", SPLIT, [VLLM, F16], 1.5),
    ("score", SPLIT, [VLLM], 12),
    ("single", SPLIT, [RPC], 1),
    ("single", WHOLE, [F16], 1),
    ("mixed", INT8, [Q8], 2),
]


@contextmanager
def ours(stages: int, threads: int, *flags: str) -> Iterator[str]:
    with towline(MODEL, stages, threads, *flags) as cluster:
        yield cluster.url


def systems(options: argparse.Namespace) -> Iterator[tuple[str, AbstractContextManager[str], list[str]]]:
    """Rivals stand next to each other, so that the machine has little time to change between their turns."""
    folder, gguf = options.llama_cpp, options.gguf
    if options.vllm:
        yield VLLM, vllm(options.vllm), ["mixed", "score"]
    yield SPLIT, ours(2, 1), ["mixed", "score", "single"]
    if folder:
        yield RPC, llama_cpp(folder, gguf / "f16.gguf", split=True), ["single"]
        yield F16, llama_cpp(folder, gguf / "f16.gguf"), ["mixed", "single"]
    yield WHOLE, ours(1, 2), ["single"]
    yield INT8, ours(2, 1, "--quantize", "int8"), ["mixed"]
    if folder:
        yield Q8, llama_cpp(folder, gguf / "q8_0.gguf"), ["mixed"]


def measure(options: argparse.Namespace) -> dict[tuple[str, str], float]:
    """All stay up and take turns, because a shared host's speed drifts by more than some of the gaps between them."""
    rates: dict[tuple[str, str], float] = {}
    with ExitStack() as running:
        entrants: dict[str, dict[str, Target]] = {workload: {} for workload in UNITS}
        for name, server, workloads in systems(options):
            target = Target(running.enter_context(server))
            target.warm_up()
            for workload in workloads:
                entrants[workload][name] = target
        for workload, targets in entrants.items():
            turns = {f"{workload}, {name}": partial(target.rate, workload) for name, target in targets.items()}
            found = in_turns(turns, options.runs, UNITS[workload]).values()
            rates |= {(workload, name): median(runs) for name, runs in zip(targets, found, strict=True)}
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, metavar="DIR", help="holds llama-server and ggml-rpc-server")
    parser.add_argument("--gguf", type=Path, default=Path(), metavar="DIR", help="holds f16.gguf and q8_0.gguf")
    parser.add_argument("--vllm", type=Path, metavar="PYTHON", help="the interpreter of an environment with vLLM")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()

    use_two_cores()
    print_machine()
    limits = ceilings()
    rates = measure(options)
    for workload, name, peers, least in GOALS:
        if name != INT8:
            limit = limits["single, split" if (workload, name) == ("single", SPLIT) else workload]
            print(f"{workload}, {name}: {rates[workload, name] / limit:.0%} of the ceiling of {limit:.0f}")
        if measured := [peer for peer in peers if (workload, peer) in rates]:
            best = max(measured, key=lambda peer: rates[workload, peer])
            print_goal(
                f"{workload}, {name}, over {best}", rates[workload, name] / rates[workload, best], "x", least=least
            )
        else:
            print(f"{workload}, {name}, over {' and '.join(peers)}: not measured")


if __name__ == "__main__":
    main()
