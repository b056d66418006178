"""Towline and each peer that is given, in turn, on two CPU cores. Each peer runs at the fastest of its settings."""

import argparse
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from .ceilings import ceilings
from .harness import print_machine, print_runs, towline, use_two_cores, wait_until_idle
from .peer_servers import LLAMA_CPP_SETTINGS, VLLM_DTYPES, llama_cpp, vllm
from .workloads import MODEL, UNITS, Target

SPLIT = "Towline, 2 stages x 1 thread"
# In seconds. A long run already averages over the host's noise, so it is not repeated. Nor is a setting that is no
# row's best peer, unless its run is short.
SHORT_RUN, LONG_RUN = 10, 75


@dataclass(frozen=True)
class System:
    name: str
    servers: Mapping[str, AbstractContextManager[str]]  # by setting; entering one starts it and gives its URL
    workloads: list[str]
    is_peer: bool = True
    is_quantised: bool = False


@dataclass(frozen=True, eq=False)
class Entrant:
    """A system that is running at one of its settings, and a workload to time on it."""

    system: System
    setting: str
    target: Target
    workload: str

    def __str__(self) -> str:
        return f"{self.workload}, {self.name}"

    @property
    def name(self) -> str:
        return f"{self.system.name} ({self.setting})" if self.system.is_peer else self.system.name

    def rate(self, seed: int) -> float:
        wait_until_idle()
        return self.target.rate(self.workload, seed)


def systems(options: argparse.Namespace) -> Iterator[System]:
    """In the order of their turns. Close rivals are adjacent, so that the host has little time to drift."""

    def ours(name: str, workloads: list[str], stages: int, *flags: str) -> System:
        servers = {"default": _towline(stages, *flags)}
        return System(name, servers, workloads, is_peer=False, is_quantised="--quantize" in flags)

    def llama(weights: str, workloads: list[str], *, split: bool = False) -> System:
        file, settings = options.gguf / f"{weights}.gguf", LLAMA_CPP_SETTINGS[weights]
        servers = {flags: llama_cpp(options.llama_cpp, file, flags, split=split) for flags in settings}
        name = f"llama.cpp {weights}{' on two RPC servers' if split else ''}"
        return System(name, servers, workloads, is_quantised=weights != "f16")

    if options.vllm:
        yield System("vLLM", {dtype: vllm(options.vllm, dtype) for dtype in VLLM_DTYPES}, list(UNITS))
    yield ours(SPLIT, list(UNITS), 2)
    if options.llama_cpp:  # it cannot return a prompt's logprobs, so it does not score
        yield llama("f16", ["single"], split=True)
        yield llama("f16", ["single", "mixed"])
    yield ours("Towline, 1 stage x 2 threads", ["single"], 1)
    yield ours("Towline int8, 2 stages x 1 thread", ["mixed"], 2, "--quantize", "int8")
    if options.llama_cpp:
        yield llama("q8_0", ["mixed"])


@contextmanager
def _towline(stages: int, *flags: str) -> Iterator[str]:
    with towline(MODEL, stages, 2 // stages, *flags) as cluster:
        yield cluster.url


def start(system: System, running: ExitStack) -> list[Entrant]:
    """Starts every setting, and drops those that are far behind in a short trial. Towline's trial is its warm-up."""
    stacks = {setting: running.enter_context(ExitStack()) for setting in system.servers}
    with ThreadPoolExecutor() as pool:  # together, because vLLM takes minutes to start, mostly on one core
        urls = {setting: pool.submit(stacks[setting].enter_context, each) for setting, each in system.servers.items()}
    trials: dict[Entrant, float] = {}
    for setting, url in urls.items():
        try:
            target = Target(url.result())
            target.warm_up()
            wait_until_idle()
            trials |= {Entrant(system, setting, target, each): target.trial(each) for each in system.workloads}
        except Exception as error:
            if not system.is_peer:
                raise
            print(f"{system.name} ({setting}) does not run on this host: {error}", flush=True)
    entrants = []
    for each, rate in trials.items():
        best = max(trials[other] for other in trials if other.workload == each.workload)
        # The trial's short contexts can misorder close settings, and one stream's is too brief to trust.
        if rate >= best / 2 or each.workload == "single":
            entrants.append(each)
        else:
            print(f"{each}: dropped after a trial, at {rate:.2f} {UNITS[each.workload]} against {best:.2f}", flush=True)
    for setting in stacks.keys() - {each.setting for each in entrants}:
        stacks[setting].close()
    return entrants


def measure(entrants: list[Entrant], runs: int, unit: str) -> dict[Entrant, float]:
    """Median rates. All stay up and take turns, because a shared host drifts by more than some of the gaps."""
    found: dict[Entrant, list[float]] = {}
    seconds: dict[Entrant, float] = {}
    for each in entrants:
        began = time.monotonic()
        found[each] = [each.rate(0)]
        seconds[each] = time.monotonic() - began
        print(f"{each}, first run: {found[each][0]:.2f} {unit}", flush=True)
    rates = {each: found[each][0] for each in entrants}
    ours = [each for each in entrants if not each.system.is_peer]
    decisive = {*ours, *(best for each in ours for best in rivals(each, rates)[:1])}
    repeated = [each for each in entrants if seconds[each] < (LONG_RUN if each in decisive else SHORT_RUN)]
    for run in range(1, runs):
        for each in repeated:
            found[each].append(each.rate(run))
            if run == runs - 1:
                rates[each] = print_runs(str(each), found[each], unit)
    return rates


def rivals(ours: Entrant, rates: Mapping[Entrant, float]) -> list[Entrant]:
    """Each peer at its fastest setting, best first. Quantised peers are less accurate, so they meet only our int8."""
    fastest: dict[str, Entrant] = {}
    for each in sorted(rates, key=rates.__getitem__, reverse=True):
        if each.system.is_peer and (ours.system.is_quantised or not each.system.is_quantised):
            fastest.setdefault(each.system.name, each)
    return list(fastest.values())


def print_ratios(ours: Entrant, rates: Mapping[Entrant, float], limits: Mapping[str, float]) -> None:
    for place, peer in enumerate(rivals(ours, rates)):
        side = "ahead of" if rates[ours] >= rates[peer] else "behind"
        which = "the best peer, " if place == 0 else ""
        print(f"{ours}: {rates[ours] / rates[peer]:.2f}x, {side} {which}{peer.name}", flush=True)
    if not ours.system.is_quantised:
        limit = limits["single, split" if (ours.workload, ours.name) == ("single", SPLIT) else ours.workload]
        print(f"{ours}: {rates[ours] / limit:.0%} of the ceiling of {limit:.3g}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, metavar="DIR", help="holds llama-server and ggml-rpc-server")
    parser.add_argument("--gguf", type=Path, default=Path(), metavar="DIR", help="holds f16.gguf and q8_0.gguf")
    parser.add_argument("--vllm", type=Path, metavar="PYTHON", help="the interpreter of an environment with vLLM")
    parser.add_argument("--only", choices=UNITS, action="append", metavar="WORKLOAD", help=", ".join(UNITS))
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    # A mistyped path would otherwise look like a peer that cannot run here, and leave a weaker one as the best.
    files = [options.vllm] if options.vllm else []
    if options.llama_cpp:
        files += [options.llama_cpp / name for name in ("llama-server", "ggml-rpc-server")]
        files += [options.gguf / name for name in ("f16.gguf", "q8_0.gguf")]
    if missing := [str(file) for file in files if not file.is_file()]:
        parser.error(f"cannot find {', '.join(missing)}")
    workloads = [workload for workload in UNITS if workload in (options.only or UNITS)]

    use_two_cores()
    print_machine()
    limits = ceilings()
    with ExitStack() as running:
        entrants: list[Entrant] = []
        for system in systems(options):
            if wanted := [workload for workload in workloads if workload in system.workloads]:
                entrants += start(replace(system, workloads=wanted), running)
        for workload in workloads:
            rates = measure([each for each in entrants if each.workload == workload], options.runs, UNITS[workload])
            for ours in (each for each in rates if not each.system.is_peer):
                print_ratios(ours, rates, limits)


if __name__ == "__main__":
    main()
