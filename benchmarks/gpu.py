"""Llama-3-8B's shape on one GPU, through HTTP: one stream against the memory's speed, many against transformers.

It also gives 256 streams and a long prompt, and all of it again at 4 bits. The weights are random, so it needs no
network: only 17 GB in the temporary folder, and a GPU of 24 GB or more. It exits with 1 if a goal is missed.
"""

import argparse
import gc
import random
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel

from tests.support.cluster import Cluster
from tests.support.models import tiny_tokenizer

from .baseline import generate_rate
from .harness import print_goal, print_machine, print_runs, towline
from .workloads import Request, Target

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
TINY = {
    "vocab_size": 2048,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
STREAM_TOKENS, STREAMS, LONG_PROMPT = 256, 256, 8000
LEAST_SHARE, LEAST_RATIO = 0.7, 3


def random_model(shape: dict[str, int], device: torch.device) -> PreTrainedModel:
    config = LlamaConfig(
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


def bytes_per_token(cluster: Cluster) -> int:
    """Every weight but the embedding, of which a token reads one row. The cache would add about a percent at most."""
    (worker,) = cluster.get("/cluster", params={"detail": True}).json()["workers"]
    return sum(worker["profile"]["layer_bytes"]) + worker["profile"]["head_bytes"]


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


def mixed(seed: int, vocab_size: int) -> list[Request]:
    """The lengths of the workload of that name, with random ids for text."""
    ids, lengths = random.Random(seed), random.Random(0)
    shapes = [(lengths.randint(16, 256), lengths.randint(16, 128)) for _ in range(32)]
    return [Request(ids.choices(range(3, vocab_size), k=prompt), new) for prompt, new in shapes]


def alike(name: str, count: int, length: int, new_tokens: int) -> list[Request]:
    """Each name has prompts of its own, so that none is found in the prefix cache."""
    ids = random.Random(name)
    return [Request(ids.choices(range(3, 500), k=length), new_tokens) for _ in range(count)]


def output_rate(target: Target, requests: list[Request], concurrency: int) -> float:
    start = time.perf_counter()
    with ThreadPoolExecutor(concurrency) as pool:
        tokens = sum(reply["usage"]["completion_tokens"] for reply in pool.map(target.complete, requests))
    return tokens / (time.perf_counter() - start)


def decode_rate(target: Target, seed: int) -> float:
    """A long stream's time less a one-token stream's. Most ids have no text, so the first chunk marks nothing."""
    seconds = []
    for new_tokens in (1, 1 + STREAM_TOKENS):
        (request,), start = alike(f"stream {seed} {new_tokens}", 1, 64, new_tokens), time.perf_counter()
        seconds.append(target.arrivals(request)[-1] - start)
    return STREAM_TOKENS / (seconds[1] - seconds[0])


def measure_towline(
    folder: str, device: torch.device, weights: str, loads: list[list[Request]], scale: int
) -> tuple[float, float]:
    """Returns the bytes a second that one stream reads, and the rate on `mixed`. The first load warms up."""
    flags, start = [] if weights == "bfloat16" else ["--quantize", weights], time.perf_counter()
    with towline(folder, 1, 1, "--device", device, "--served-name", "random", *flags) as cluster:
        (worker,) = cluster.view()["workers"]
        ready = f"{weights}: backend {worker['backend']}, ready in {time.perf_counter() - start:.0f} s"
        print(ready, *worker["slow_paths"], sep="\n")
        target, num_streams, length = Target(cluster.url, "random"), STREAMS // scale, LONG_PROMPT // scale
        rates: dict[str, Callable[[int], float]] = {
            "mixed": lambda run: output_rate(target, loads[run], 16),
            "one stream": lambda run: decode_rate(target, run),
            f"{num_streams} streams": lambda run: output_rate(
                target, alike(f"many {run}", num_streams, 16, STREAM_TOKENS // scale), num_streams
            ),
            f"a prompt of {length}": lambda run: length * output_rate(target, alike(f"long {run}", 1, length, 1), 1),
        }
        medians = {
            name: print_runs(f"{name}, {weights}", [rate(run) for run in range(len(loads))][1:], "tokens/s")
            for name, rate in rates.items()
        }
        return medians["one stream"] * bytes_per_token(cluster), medians["mixed"]


def measure(shape: dict[str, int], device: torch.device, runs: int) -> tuple[float, float]:
    """Returns one stream's share of the bandwidth, and the ratio to transformers, both in bfloat16."""
    limit = bandwidth(device)
    print(f"memory bandwidth: {limit / 1e9:.0f} GB/s", flush=True)
    loads = [mixed(seed, shape["vocab_size"]) for seed in range(runs + 1)]
    with tempfile.TemporaryDirectory() as folder:
        model = random_model(shape, device)
        model.save_pretrained(folder, max_shard_size="4GB")
        tiny_tokenizer().save_pretrained(folder)
        generate_rate(model, loads[0][:16])
        stock = print_runs("mixed, transformers", [generate_rate(model, load) for load in loads[1:]], "tokens/s")
        # The worker sizes its cache from what is free, so they take the GPU in turn.
        del model
        gc.collect()
        torch.cuda.empty_cache()
        found = {}
        for weights in ("bfloat16", "int4"):
            read, rate = measure_towline(folder, device, weights, loads, scale=16 if shape is TINY else 1)
            print(f"{weights}: {read / limit:.1%} of the bandwidth, {rate / stock:.2f}x transformers", flush=True)
            found[weights] = read / limit, rate / stock
    return found["bfloat16"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.add_argument("--tiny", action="store_true", help="a tiny shape, to try the benchmark itself")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    on_gpu = options.device.type == "cuda"
    if on_gpu and not torch.cuda.is_available():
        print("decode, on a GPU: not measured\nmixed, on a GPU: not measured\n(torch sees no CUDA device)")
        return 0
    if not on_gpu and not options.tiny:
        parser.error("--device cpu needs --tiny")
    print_machine()
    if on_gpu:
        print(torch.cuda.get_device_name(options.device))
    share, ratio = measure(TINY if options.tiny else LLAMA_3_8B, options.device, options.runs)
    if options.tiny:
        print("With the tiny shape, the goals are not measured.")
        return 0
    print_goal("one stream's share of the memory bandwidth", 100 * share, "%", least=100 * LEAST_SHARE)
    print_goal("mixed, over transformers", ratio, "x", least=LEAST_RATIO)
    return int(share < LEAST_SHARE or ratio < LEAST_RATIO)


if __name__ == "__main__":
    sys.exit(main())
