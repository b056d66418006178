"""One GPU through HTTP, with random weights: one stream against the memory's speed, 256 streams, and a long prompt.

It serves Llama-3-8B's shape in bfloat16, at 4 bits, and as two stages over NCCL, and then a quarter of the layers of
Qwen3-30B-A3B's. It needs no network: only 17 GB in the temporary folder, and a GPU of 24 GB or more. It exits with 1
if a goal is missed.
"""

import argparse
import gc
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from tests.support.cluster import Cluster
from tests.support.models import tiny_tokenizer

from .baseline import generate_rate
from .harness import print_goal, print_machine, print_runs
from .workloads import Request, Target

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
QWEN3_30B_A3B = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
}
TINY = {
    "vocab_size": 2048,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
SHAPES = {"llama": LLAMA_3_8B, "qwen3_moe": QWEN3_30B_A3B | {"num_hidden_layers": 12}}
TINY_SHAPES = {"llama": TINY, "qwen3_moe": TINY | {"moe_intermediate_size": 32, "num_experts": 16}}
STREAM_TOKENS, STREAMS, LONG_PROMPT, SCORED_PROMPT = 256, 256, 8000, 512
LEAST_SHARES = {"bfloat16": 80, "int4": 60}  # of the bandwidth, in percent
LEAST_BUSY, LEAST_RATIO = 90, 3
MOST_DIFFERENCE = 0.05  # between two stages' logprobs and one's, which may take other kernels and so round differently


class Case(NamedTuple):
    architecture: str
    flags: tuple[str, ...] = ()
    num_stages: int = 1


CASES = {
    "bfloat16": Case("llama"),
    "int4": Case("llama", ("--quantize", "int4")),
    "nccl": Case("llama", ("--channel", "distributed"), num_stages=2),
    "mixture": Case("qwen3_moe"),
    "mixture-int4": Case("qwen3_moe", ("--quantize", "int4")),
}


@dataclass
class Figures:
    rates: dict[str, float]  # tokens a second, by workload
    share: float  # of the bandwidth that one stream reads, in percent
    busy: float | None  # of the time with many streams, in percent
    logprobs: list[float]  # of one prompt


def random_model(architecture: str, shape: dict[str, int], device: torch.device) -> PreTrainedModel:
    config = AutoConfig.for_model(
        architecture,
        **shape,
        max_position_embeddings=8192,
        rms_norm_eps=1e-5,
        rope_parameters={"rope_type": "default", "rope_theta": 500_000.0},
        eos_token_id=tiny_tokenizer().eos_token_id,
    )
    torch.manual_seed(0)
    with device:
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def active_share(model: PreTrainedModel) -> float:
    """Of a layer's weights, those that one token reads."""
    sizes = {name: weight.numel() for name, weight in model.model.layers[0].named_parameters()}
    if not (in_experts := sum(size for name, size in sizes.items() if ".experts." in name)):
        return 1.0
    return 1 - in_experts * (1 - model.config.num_experts_per_tok / model.config.num_experts) / sum(sizes.values())


def bandwidth(device: torch.device) -> float:
    """Bytes a second, the better of reading and of copying, over far more memory than any cache holds."""
    source = torch.ones(1 << 29 if device.type == "cuda" else 1 << 24, device=device)
    copy = torch.empty_like(source)
    rates = []
    for work, moved in [(source.sum, source.nbytes), (lambda: copy.copy_(source), 2 * source.nbytes)] * 3:
        copy[0].item()  # waits for the device
        start = time.perf_counter()
        for _ in range(20):
            work()
        copy[0].item()
        rates.append(20 * moved / (time.perf_counter() - start))
    return max(rates)


@contextmanager
def sampling_utilization(device: torch.device, samples: list[int]) -> Iterator[None]:
    """Adds the driver's own figures for the share of time in which a kernel ran, from the middle half of the work."""
    if device.type != "cuda":
        yield
        return
    uuid = torch.cuda.get_device_properties(device).uuid
    query = [f"--id=GPU-{uuid}", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=50"]
    # By lines, or what it has buffered would end with it.
    with subprocess.Popen(["stdbuf", "-oL", "nvidia-smi", *query], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield
        finally:
            process.terminate()
        found = [int(word) for word in process.communicate()[0].split() if word.isdigit()]
    samples += found[len(found) // 4 : 3 * len(found) // 4]


def mixed(seed: int, vocab_size: int) -> list[Request]:
    """The lengths of the workload of that name, with random ids for text."""
    ids, lengths = random.Random(seed), random.Random(0)
    shapes = [(lengths.randint(16, 256), lengths.randint(16, 128)) for _ in range(32)]
    return [Request(ids.choices(range(3, vocab_size), k=prompt), new) for prompt, new in shapes]


def alike(name: str, count: int, length: int, new_tokens: int) -> list[Request]:
    """Each name has prompts of its own, so that none is found in the prefix cache."""
    ids = random.Random(name)
    return [Request(ids.choices(range(3, 500), k=length), new_tokens) for _ in range(count)]


def output_rate(target: Target, requests: list[Request], concurrency: int, **sampling: float) -> float:
    start = time.perf_counter()
    with ThreadPoolExecutor(concurrency) as pool:
        replies = list(pool.map(lambda request: target.complete(request, **sampling), requests))
    return sum(reply["usage"]["completion_tokens"] for reply in replies) / (time.perf_counter() - start)


def decode_rate(target: Target, seed: int) -> float:
    """A long stream's time less a one-token stream's. Most ids have no text, so the first chunk marks nothing."""
    seconds = []
    for new_tokens in (1, 1 + STREAM_TOKENS):
        (request,), start = alike(f"stream {seed} {new_tokens}", 1, 64, new_tokens), time.perf_counter()
        seconds.append(target.arrivals(request)[-1] - start)
    return STREAM_TOKENS / (seconds[1] - seconds[0])


class Benchmark:
    def __init__(self, device: torch.device, is_tiny: bool, runs: int) -> None:
        self._device, self._runs = device, runs
        self._shapes, self._scale = (TINY_SHAPES, 16) if is_tiny else (SHAPES, 1)
        self._bandwidth = bandwidth(device)
        self.stock_rate: float | None = None  # of transformers on `mixed`, with the dense model
        print(f"memory bandwidth: {self._bandwidth / 1e9:.0f} GB/s", flush=True)

    def measure(self, names: list[str]) -> Iterator[tuple[str, Figures]]:
        for architecture, group in groupby(names, key=lambda name: CASES[name].architecture):
            loads = [mixed(seed, self._shapes[architecture]["vocab_size"]) for seed in range(self._runs + 1)]
            with tempfile.TemporaryDirectory() as folder:
                active = self._save_model(architecture, folder, loads)
                # The worker sizes its cache from what is free, so they take the GPU in turn.
                gc.collect()
                torch.cuda.empty_cache()
                for name in group:
                    with self._serving(name, folder) as cluster:
                        figures = self._measure_case(name, cluster, loads, active)
                    yield name, figures

    def _save_model(self, architecture: str, folder: str, loads: list[list[Request]]) -> float:
        """Returns its `active_share`."""
        model = random_model(architecture, self._shapes[architecture], self._device)
        model.save_pretrained(folder, max_shard_size="4GB")
        tiny_tokenizer().save_pretrained(folder)
        if (active := active_share(model)) == 1:
            generate_rate(model, loads[0][:16])
            rates = [generate_rate(model, load) for load in loads[1:]]
            self.stock_rate = print_runs("mixed, transformers", rates, "tokens/s")
        return active

    @contextmanager
    def _serving(self, name: str, folder: str) -> Iterator[Cluster]:
        case, start = CASES[name], time.perf_counter()
        flags = ["--device", self._device, "--served-name", "random", "--speculation", "off", *case.flags]
        with tempfile.TemporaryDirectory() as state, Cluster(state, benchmark=True) as cluster:
            cluster.start_coordinator()
            # NCCL takes two ranks on one GPU only if they seem to be on different hosts.
            hosts = [{"NCCL_HOSTID": f"host{rank}"} for rank in range(case.num_stages)]
            cluster.ready([cluster.start_worker(folder, case.num_stages, *flags, env=host) for host in hosts])
            view = cluster.view()
            channels = view["pipelines"][0]["channels"]
            print(f"{name}: ready in {time.perf_counter() - start:.0f} s, channels {channels}")
            for worker in view["workers"]:
                print(f"backend {worker['backend']}, {worker['dtype']}", *worker["slow_paths"], sep="\n")
            assert "inline" not in channels, view["incidents"]
            yield cluster

    def _measure_case(self, name: str, cluster: Cluster, loads: list[list[Request]], active: float) -> Figures:
        """The first run of each workload warms up."""
        target, num_streams, length = Target(cluster.url, "random"), STREAMS // self._scale, LONG_PROMPT // self._scale
        busy: list[int] = []

        def many_streams(run: int) -> float:
            requests = alike(f"many {run}", num_streams, 16, STREAM_TOKENS // self._scale)
            with sampling_utilization(self._device, busy if run else []):
                return output_rate(target, requests, num_streams, temperature=0.8, top_p=0.95)

        workloads: dict[str, Callable[[int], float]] = {
            "mixed": lambda run: output_rate(target, loads[run], 16),
            "one stream": lambda run: decode_rate(target, run),
            f"{num_streams} streams": many_streams,
            f"a prompt of {length}": lambda run: length * output_rate(target, alike(f"long {run}", 1, length, 1), 1),
        }
        rates = {
            workload: print_runs(f"{workload}, {name}", [rate(run) for run in range(len(loads))][1:], "tokens/s")
            for workload, rate in workloads.items()
        }
        # A token reads one row of the embedding, and its cache would add about a percent at most.
        profile = cluster.get("/cluster", params={"detail": True}).json()["workers"][0]["profile"]
        read = rates["one stream"] * (active * sum(profile["layer_bytes"]) + profile["head_bytes"])
        (scored,) = target.complete(alike("scored", 1, SCORED_PROMPT, 0)[0], echo=True, logprobs=0)["choices"]
        logprobs = scored["logprobs"]["token_logprobs"][1:]
        return Figures(rates, 100 * read / self._bandwidth, statistics.mean(busy) if busy else None, logprobs)


def report(name: str, found: dict[str, Figures], stock_rate: float | None, has_goals: bool) -> bool:
    """Prints what follows from one case's figures. False if they miss a goal."""
    figures, met = found[name], []

    def show(what: str, value: float, unit: str, **goal: float | None) -> None:
        if has_goals and any(goal.values()):
            met.append(print_goal(f"{name}: {what}", value, unit, **goal))
        else:
            print(f"{name}: {what}: {value:.2f}{unit}", flush=True)

    is_main = name == "bfloat16"
    show("one stream's share of the bandwidth", figures.share, "%", least=LEAST_SHARES.get(name))
    if figures.busy is None:
        print(f"{name}: GPU busy with many streams: not measured")
        met.append(not (has_goals and is_main))
    else:
        show("GPU busy with many streams", figures.busy, "%", least=LEAST_BUSY if is_main else None)
    if stock_rate and CASES[name].architecture == "llama":
        show("mixed, over transformers", figures.rates["mixed"] / stock_rate, "x", least=is_main * LEAST_RATIO)
    if CASES[name].num_stages > 1 and (whole := found.get("bfloat16")):
        for workload, rate in figures.rates.items():
            show(f"{workload}, over one stage", rate / whole.rates[workload], "x")
        differences = (abs(split - one) for split, one in zip(figures.logprobs, whole.logprobs, strict=True))
        show("mean difference from one stage's logprobs", statistics.mean(differences), "", most=MOST_DIFFERENCE)
    return all(met)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.add_argument("--tiny", action="store_true", help="tiny shapes, to try the benchmark itself")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    on_gpu = options.device.type == "cuda"
    if on_gpu and not torch.cuda.is_available():
        print("Not measured: torch sees no CUDA device.")
        return 0
    if not on_gpu and not options.tiny:
        parser.error("--device cpu needs --tiny")
    print_machine()
    if on_gpu:
        print(torch.cuda.get_device_name(options.device))
    benchmark, found, met = Benchmark(options.device, options.tiny, options.runs), dict[str, Figures](), []
    for name, figures in benchmark.measure([name for name in CASES if name in options.cases]):
        found[name] = figures
        met.append(report(name, found, benchmark.stock_rate, has_goals=not options.tiny))
    if options.tiny:
        print("With the tiny shapes, the goals are not measured.")
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
