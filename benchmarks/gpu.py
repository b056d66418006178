"""Llama-3-8B's shape on one GPU, through HTTP: one stream against the memory's speed, many against transformers.

The weights are random, so it needs no network: only 17 GB in the temporary folder, and a GPU of 24 GB or more.
It exits with 1 if a goal is missed.
"""

import argparse
import gc
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel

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
STREAM_TOKENS = 256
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


def bytes_per_token(model: PreTrainedModel) -> int:
    """Every weight but the embedding, of which a token reads one row. The cache would add a third of a percent."""
    return sum(weight.nbytes for weight in model.parameters()) - model.get_input_embeddings().weight.nbytes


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


def mixed_rate(target: Target, requests: list[Request]) -> float:
    start = time.perf_counter()
    with ThreadPoolExecutor(16) as pool:
        tokens = sum(reply["usage"]["completion_tokens"] for reply in pool.map(target.complete, requests))
    return tokens / (time.perf_counter() - start)


def decode_rate(target: Target, seed: int) -> float:
    """A long stream's time less a one-token stream's. Most ids have no text, so the first chunk marks nothing."""
    ids, seconds = random.Random(f"stream {seed}"), []
    for new_tokens in (1, 1 + STREAM_TOKENS):
        request, start = Request(ids.choices(range(3, 500), k=64), new_tokens), time.perf_counter()
        seconds.append(target.arrivals(request)[-1] - start)
    return STREAM_TOKENS / (seconds[1] - seconds[0])


def measure(shape: dict[str, int], device: torch.device, runs: int) -> tuple[float, float]:
    """Returns one stream's share of the bandwidth, and the ratio to transformers."""
    limit = bandwidth(device)
    print(f"memory bandwidth: {limit / 1e9:.0f} GB/s", flush=True)
    warm_up, *loads = (mixed(seed, shape["vocab_size"]) for seed in range(runs + 1))
    with tempfile.TemporaryDirectory() as folder:
        model = random_model(shape, device)
        model.save_pretrained(folder, max_shard_size="4GB")
        tiny_tokenizer().save_pretrained(folder)
        token_bytes = bytes_per_token(model)
        generate_rate(model, warm_up[:16])
        stock = print_runs("mixed, transformers", [generate_rate(model, load) for load in loads], "tokens/s")
        # The worker sizes its cache from what is free, so the two take the GPU in turn.
        del model
        gc.collect()
        torch.cuda.empty_cache()
        with towline(folder, 1, 1, "--device", device, "--served-name", "random") as cluster:
            (worker,) = cluster.view()["workers"]
            print(f"backend {worker['backend']}", *worker["slow_paths"], sep="\n")
            target = Target(cluster.url, "random")
            mixed_rate(target, warm_up)
            single = print_runs("one stream, Towline", [decode_rate(target, seed) for seed in range(runs)], "tokens/s")
            many = print_runs("mixed, Towline", [mixed_rate(target, load) for load in loads], "tokens/s")
    return single * token_bytes / limit, many / stock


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
        print(f"tiny shape: {share:.2%} of the bandwidth, {ratio:.2f}x transformers. The goals are not measured.")
        return 0
    print_goal("one stream's share of the memory bandwidth", 100 * share, "%", least=100 * LEAST_SHARE)
    print_goal("mixed, over transformers", ratio, "x", least=LEAST_RATIO)
    return int(share < LEAST_SHARE or ratio < LEAST_RATIO)


if __name__ == "__main__":
    sys.exit(main())
