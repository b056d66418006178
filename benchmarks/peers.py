"""Towline and each peer that is given, in turn, on two CPU cores. Each peer runs at the fastest of its settings.

The smallest model meets every peer on every workload. The larger ones run these rows, against llama.cpp:

    split     Q4_K_M, one stream, 2 stages x 1 thread, against two RPC servers
    batch     Q4_K_M, 8 requests at once, 2 stages x 1 thread, against it unsplit
    unsplit   Q4_K_M, one stream, 1 stage x 2 threads, against it unsplit
    batch16   16 bits, 8 requests at once, 2 stages x 1 thread, against it unsplit
"""

import argparse
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from .ceilings import ceilings
from .harness import print_machine, print_runs, proportional_bytes, towline, use_two_cores, wait_until_idle
from .peer_servers import (
    LLAMA_CPP_BY_TENSOR,
    LLAMA_CPP_RPC_TRIALS,
    LLAMA_CPP_SETTINGS,
    LLAMA_CPP_TRIALS,
    VLLM_DTYPES,
    Server,
    llama_cpp,
    vllm,
)
from .workloads import MODEL, MODELS, UNITS, Target

LAYOUTS = {1: "1 stage x 2 threads", 2: "2 stages x 1 thread"}
ROWS = ("split", "batch", "unsplit", "batch16")


@dataclass(frozen=True)
class Effort:
    """How much of the machine's time goes to settings and repeats."""

    kept_share: float  # of its system's best rate in the trial, that a setting needs for a full run
    max_settings: int | None  # that get a full run
    # In seconds. A long run already averages over the host's noise, so it is not repeated. Nor is a setting that is no
    # row's best peer, unless its run is short.
    short_run: float
    long_run: float


THOROUGH = Effort(kept_share=0.5, max_settings=None, short_run=10, long_run=75)
BRIEF = Effort(kept_share=0.9, max_settings=2, short_run=20, long_run=30)


@dataclass(frozen=True)
class System:
    name: str
    servers: Mapping[str, AbstractContextManager[Server]]  # by setting; entering one starts it
    workloads: list[str]
    files: list[Path] = field(default_factory=list)  # that it needs
    is_peer: bool = True
    is_quantised: bool = False


@dataclass(frozen=True, eq=False)
class Entrant:
    """A system that is running at one of its settings, and a workload to time on it."""

    system: System
    setting: str
    server: Server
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


@dataclass(frozen=True)
class Lineup:
    """Chooses the systems. Each list of them is up at one time, in the order of its turns.

    Close rivals are adjacent, so that the host has little time to drift.
    """

    options: argparse.Namespace

    def on_workloads(self, workloads: list[str]) -> list[System]:
        def llama(weights: str, workloads: list[str], *, split: bool = False) -> list[System]:
            return self._llama(weights, workloads, LLAMA_CPP_SETTINGS[weights], split=split)

        model = self.options.model
        systems = [
            *self._vllm(list(UNITS)),
            self._ours("Towline", model, list(UNITS), 2),
            *llama("F16", ["single"], split=True),
            *llama("F16", ["single", "mixed", "short"]),  # it cannot return a prompt's logprobs, so it does not score
            self._ours("Towline", model, ["single"], 1),
            self._ours("Towline int8", model, ["mixed"], 2, "--quantize", "int8"),
            *llama("Q8_0", ["mixed"]),
        ]
        chosen = [replace(each, workloads=[name for name in workloads if name in each.workloads]) for each in systems]
        return [each for each in chosen if each.workloads]

    def on_rows(self, rows: list[str]) -> Iterator[list[System]]:
        """Peers start first, so that the settings that lose their trial are gone before Towline takes its memory."""
        small_cache = "--cache-tokens", "4096"

        def llama(weights: str, workload: str, *, split: bool = False) -> list[System]:
            settings = LLAMA_CPP_RPC_TRIALS if split else LLAMA_CPP_TRIALS[workload]
            return self._llama(weights, [workload], settings, split=split)

        def ours(workloads: list[str], stages: int) -> list[System]:
            file = self._gguf("Q4_K_M")
            return [
                self._ours(" ".join(["Towline Q4_K_M", *flags]), file, workloads, stages, *small_cache, *flags)
                for flags in ([], ["--dtype", "int8"])
            ]

        peers = llama("Q4_K_M", "short") if "batch" in rows else []
        if "split" in rows:
            by_tensor = self._llama("Q4_K_M", ["single"], [LLAMA_CPP_BY_TENSOR], split=True)
            peers += llama("Q4_K_M", "single", split=True)
            peers += [replace(each, name=f"{each.name}, by tensor") for each in by_tensor]
        if workloads := [workload for row, workload in (("split", "single"), ("batch", "short")) if row in rows]:
            yield peers + ours(workloads, 2)
        if "unsplit" in rows:
            yield llama("Q4_K_M", "single") + ours(["single"], 1)
        if "batch16" in rows:
            stored = self._ours("Towline 16-bit", self.options.model, ["short"], 2, *small_cache)
            yield [*self._vllm(["short"]), *llama("F16", "short"), stored]

    def _ours(self, name: str, weights: str | Path, workloads: list[str], stages: int, *flags: str) -> System:
        servers = {"default": _towline(str(weights), stages, "--served-name", self.options.model, *flags)}
        files = [weights] if isinstance(weights, Path) else []
        is_quantised = bool(files) or "--quantize" in flags
        return System(f"{name}, {LAYOUTS[stages]}", servers, workloads, files, is_peer=False, is_quantised=is_quantised)

    def _llama(self, weights: str, workloads: list[str], settings: list[str], *, split: bool) -> list[System]:
        if not (folder := self.options.llama_cpp):
            return []
        file = self._gguf(weights)
        servers = {flags: llama_cpp(folder, file, flags, split=split) for flags in settings}
        name = f"llama.cpp {weights}{' on two RPC servers' if split else ''}"
        files = [file, folder / "llama-server", *([folder / "ggml-rpc-server"] if split else [])]
        return [System(name, servers, workloads, files, is_quantised=weights != "F16")]

    def _vllm(self, workloads: list[str]) -> list[System]:
        if not (python := self.options.vllm):
            return []
        servers = {dtype: vllm(python, self.options.model, dtype) for dtype in VLLM_DTYPES}
        return [System("vLLM", servers, workloads, [python])]

    def _gguf(self, weights: str) -> Path:
        return Path(self.options.gguf, f"{self.options.model.partition('/')[2]}-{weights}.gguf").absolute()


@contextmanager
def _towline(weights: str, stages: int, *flags: str) -> Iterator[Server]:
    with towline(weights, stages, 2 // stages, *flags) as cluster:
        yield Server(cluster.url, [each.process.pid for each in (cluster.coordinator, *cluster.workers)])


def start(system: System, model: str, effort: Effort, running: ExitStack) -> list[Entrant]:
    """Starts every setting, and drops those that are behind in a short trial. Towline's trial is its warm-up."""
    stacks = {setting: running.enter_context(ExitStack()) for setting in system.servers}
    with ThreadPoolExecutor() as pool:  # together, because vLLM takes minutes to start, mostly on one core
        servers = {name: pool.submit(stacks[name].enter_context, each) for name, each in system.servers.items()}
    trials: dict[Entrant, float] = {}
    for setting, started in servers.items():
        try:
            server = started.result()
            target = Target(server.url, model)
            target.warm_up()
            wait_until_idle()
            trials |= {Entrant(system, setting, server, target, each): target.trial(each) for each in system.workloads}
        except Exception as error:
            if not system.is_peer:
                raise
            print(f"{system.name} ({setting}) does not run on this host: {error}", flush=True)
    entrants = []
    for each, rate in trials.items():
        ranked = sorted((trials[other] for other in trials if other.workload == each.workload), reverse=True)
        # The trial's short contexts can misorder close settings, and one stream's is too brief to trust.
        is_close = rate >= ranked[0] * effort.kept_share or each.workload == "single"
        if is_close and rate in ranked[: effort.max_settings]:
            entrants.append(each)
        else:
            unit = UNITS[each.workload]
            print(f"{each}: dropped after a trial, at {rate:.2f} {unit} against {ranked[0]:.2f}", flush=True)
    for setting in stacks.keys() - {each.setting for each in entrants}:
        stacks[setting].close()
    return entrants


def measure(entrants: list[Entrant], runs: int, effort: Effort, unit: str) -> dict[Entrant, float]:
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
    limits = {each: effort.long_run if each in decisive else effort.short_run for each in entrants}
    repeated = [each for each in entrants if seconds[each] < limits[each]]
    for run in range(1, runs):
        for each in repeated:
            found[each].append(each.rate(run))
            if run == runs - 1:
                rates[each] = print_runs(str(each), found[each], unit)
    return rates


def rivals(ours: Entrant, rates: Mapping[Entrant, float]) -> list[Entrant]:
    """Each peer at its fastest setting, best first. Quantised peers are less accurate, so they meet only their like."""
    fastest: dict[str, Entrant] = {}
    for each in sorted(rates, key=rates.__getitem__, reverse=True):
        if each.system.is_peer and (ours.system.is_quantised or not each.system.is_quantised):
            fastest.setdefault(each.system.name, each)
    return list(fastest.values())


def ratios(rates: Mapping[Entrant, float], limits: Mapping[str, float]) -> Iterator[str]:
    """The lines of the summary for one workload, which has just run."""
    memory = {each: proportional_bytes(each.server.pids) for each in rates}

    def figures(each: Entrant) -> str:
        return f"{rates[each]:.2f} {UNITS[each.workload]} in {memory[each] / 1e9:.2f} GB"

    for ours in (each for each in rates if not each.system.is_peer):
        yield f"{ours}: {figures(ours)}"
        for place, peer in enumerate(rivals(ours, rates)):
            side = "ahead of" if rates[ours] >= rates[peer] else "behind"
            which = "the best peer, " if place == 0 else ""
            yield f"    {rates[ours] / rates[peer]:.2f}x, {side} {which}{peer.name}: {figures(peer)}"
        is_lone = ours.workload == "single" and ours.name.endswith(LAYOUTS[2])
        if not ours.system.is_quantised and (limit := limits.get("single, split" if is_lone else ours.workload)):
            yield f"    {rates[ours] / limit:.0%} of the ceiling of {limit:.3g}"


def main() -> None:
    models = {model.partition("/")[2]: model for model in MODELS}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=lambda name: models.get(name, name), choices=MODELS, default=MODEL)
    parser.add_argument("--llama-cpp", type=Path, metavar="DIR", help="holds llama-server and ggml-rpc-server")
    files = "NAME-F16.gguf, NAME-Q8_0.gguf and NAME-Q4_K_M.gguf"
    parser.add_argument("--gguf", type=Path, default=Path(), metavar="DIR", help=f"holds those needed of {files}")
    parser.add_argument("--vllm", type=Path, metavar="PYTHON", help="the interpreter of an environment with vLLM")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--only", choices=UNITS, action="append", metavar="WORKLOAD", help=", ".join(UNITS))
    choice.add_argument("--rows", choices=ROWS, nargs="+", metavar="ROW", help=f"{', '.join(ROWS)}; for any model")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    by_rows = bool(options.rows) or (options.model != MODEL and not options.only)
    if by_rows:
        effort, rounds = BRIEF, list(Lineup(options).on_rows(options.rows or list(ROWS)))
    else:
        effort, rounds = THOROUGH, [Lineup(options).on_workloads(list(dict.fromkeys(options.only or UNITS)))]
    # A mistyped path would otherwise look like a peer that cannot run here, and leave a weaker one as the best.
    if missing := {str(file) for systems in rounds for each in systems for file in each.files if not file.is_file()}:
        parser.error(f"cannot find {', '.join(sorted(missing))}")

    use_two_cores()
    print_machine()
    limits = ceilings() if options.model == MODEL and not by_rows else {}
    summary = []
    try:
        for systems in rounds:
            with ExitStack() as running:
                entrants = [each for system in systems for each in start(system, options.model, effort, running)]
                for workload, unit in UNITS.items():
                    own = [each for each in entrants if each.workload == workload]
                    summary += ratios(measure(own, options.runs, effort, unit), limits)
    finally:  # the rows that have run took minutes, whatever becomes of the next
        print(f"\n{options.model}", *summary, sep="\n", flush=True)


if __name__ == "__main__":
    main()
