"""What this machine's arithmetic and memory allow on each workload, for 16-bit weights and float32 sums."""

import time
from collections.abc import Callable

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from towline.pipeline.backends.cpu.linear import PackedLinearMethod

from .workloads import MODEL, SHARED_TOKENS, requests_of


def ceilings() -> dict[str, float]:
    """`single, split` is for stages of one thread, only one of which can work on a lone stream at a time."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL))
    head = model.lm_head.weight.numel()
    layers = model.num_parameters(exclude_embeddings=True)
    # The better of stock torch and our own kernel counts, so that a share of the ceiling cannot flatter.
    square, large = torch.randn(2048, 2048), torch.ones(2**17, 2048, dtype=torch.bfloat16)
    pack = PackedLinearMethod(square.device, torch.float32).create
    small, streamed = pack(square.bfloat16()), pack(large)
    flops = 2 * 2048**3 / _best_seconds([lambda: square @ square, lambda: small.multiply(square, None)], threads=2)
    reads = [large.view(torch.float32).sum, lambda: streamed.multiply(square[:1], None)]
    one, two = (large.nbytes / _best_seconds(reads, threads) for threads in (1, 2))
    print(f"matmul {flops / 1e9:.0f} GFLOP/s on two cores; memory reads {one / 1e9:.1f} and {two / 1e9:.1f} GB/s")

    mixed, score = requests_of("mixed", 0), requests_of("score", 0)
    new, prompts = sum(each.new_tokens for each in mixed), sum(len(each.prompt) for each in mixed)
    scored = SHARED_TOKENS + sum(len(each.prompt) - SHARED_TOKENS for each in score)
    return {
        "single": two / (2 * (layers + head)),
        "single, split": one / (2 * (layers + head)),
        "mixed": new * flops / (2 * (layers * (prompts + new) + head * new)),
        "score": len(score) * flops / (2 * (layers + head) * scored),
        "score_unshared": flops / (2 * (layers + head) * len(score[0].prompt)),
    }


def _best_seconds(ways: list[Callable[[], object]], threads: int) -> float:
    torch.set_num_threads(threads)
    runs = []
    for work in ways * 6:
        start = time.perf_counter()
        work()
        runs.append(time.perf_counter() - start)
    return min(runs)
