"""Models with recurrent layers or windows, on two CPU cores: throughput, a chat's second turn, and tokens held.

The models have random weights, in the shapes of real ones.
"""

import argparse
import random
import statistics
import tempfile
from functools import partial
from pathlib import Path

import torch
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoModelForCausalLM, AutoTokenizer, Gemma3TextConfig, PreTrainedConfig, Qwen3_5TextConfig

from tests.support.cluster import Cluster, wait_for

from .baseline import generate_rate
from .harness import in_turns, print_machine, towline, use_two_cores
from .workloads import MODEL, Request, Target, passages_of, requests_of

CONTEXT = 16384
WORKER_MEMORY = "1GB"

# Qwen3.5-0.8B, with a fifth of its vocabulary.
HYBRID = {
    "num_hidden_layers": 24,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": True,
}
# Gemma 3 4B, with its layers and its window, at an eighth of each width.
WINDOWED = {
    "num_hidden_layers": 34,
    "sliding_window": 1024,
    "hidden_size": 320,
    "intermediate_size": 1280,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 128,
}


def save_random(folder: Path, kind: type[PreTrainedConfig], **shape: object) -> str:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    config = kind(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **shape)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    print(f"{folder.name}: {model.num_parameters() / 1e6:.0f}M parameters, random", flush=True)
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


class PrefixCounts:
    """Of the prompts that a cluster has been sent since the last call of `take`."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._before = self._read()

    def take(self, num_prompt_tokens: int) -> int:
        """How many of them were cached. Rank 0 reports with its next poll."""
        wait_for(lambda: self._read()[0] - self._before[0] >= num_prompt_tokens, "the prefix cache's counters")
        before, self._before = self._before, self._read()
        return self._before[1] - before[1]

    def _read(self) -> list[int]:
        families = text_string_to_metric_families(self._cluster.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        names = (f"towline_prefix_cache_{kind}_tokens_total" for kind in ("queried", "hit"))
        return [int(sum(sample.value for sample in samples if sample.name == name)) for name in names]


def hybrid(folder: Path, runs: int) -> None:
    model = save_random(folder / "hybrid", Qwen3_5TextConfig, **HYBRID)
    torch.set_num_threads(2)
    peers = [AutoModelForCausalLM.from_pretrained(model, dtype=dtype) for dtype in (torch.float32, torch.bfloat16)]
    trial = [Request(each.prompt[:16], 8) for each in requests_of("mixed", -1)[:16]]
    whole = max(peers, key=lambda peer: max(generate_rate(peer, trial) for _ in range(2)))
    del peers
    with towline(model, 2, 1, "--served-name", MODEL) as cluster:
        second_turn(cluster)
        rates = {
            "mixed, 2 stages x 1 thread": partial(Target(cluster.url).rate, "mixed"),
            f"mixed, transformers in {whole.dtype}, 2 threads": lambda seed: generate_rate(
                whole, requests_of("mixed", seed)
            ),
        }
        ours, stock = map(statistics.median, in_turns(rates, runs, "tokens/s").values())
    print(f"two stages over transformers: {ours / stock:.2f}x")


def second_turn(cluster: Cluster) -> None:
    """A random model's reply is no text that its tokenizer would write, so little of it is found again."""
    tokenizer, counts = AutoTokenizer.from_pretrained(MODEL), PrefixCounts(cluster)
    (document,), questions = passages_of("document", 1, 800), passages_of("questions", 2, 24)
    messages = [{"role": "system", "content": tokenizer.decode(document)}]
    for turn, question in enumerate(questions, 1):
        messages.append({"role": "user", "content": tokenizer.decode(question)})
        body = {"model": MODEL, "messages": messages, "max_tokens": 64, "ignore_eos": True, "seed": 0}
        reply = cluster.post("/v1/chat/completions", body).json()
        messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
        length = reply["usage"]["prompt_tokens"]
        computed = length - counts.take(length)
        print(f"chat, turn {turn}: computed {computed} of {length} prompt tokens ({computed / length:.0%})", flush=True)


def windows(folder: Path) -> None:
    flags = "--served-name", MODEL, "--max-memory", WORKER_MEMORY, "--max-model-len", CONTEXT
    full = WINDOWED | {"layer_types": ["full_attention"] * WINDOWED["num_hidden_layers"]}
    with towline(save_random(folder / "no windows", Gemma3TextConfig, **full), 2, 1, *flags) as cluster:
        whole = cluster.pipeline(2)["cache_tokens"]
    with towline(save_random(folder / "windows", Gemma3TextConfig, **WINDOWED), 2, 1, *flags) as cluster:
        held = cluster.pipeline(2)["cache_tokens"]
        print(f"two workers of {WORKER_MEMORY}: {held:,} tokens, and {whole:,} if every layer keeps all of them")
        print(f"tokens held, over that: {held / whole:.2f}x", flush=True)
        counts, target, length = PrefixCounts(cluster), Target(cluster.url), CONTEXT - 1
        prompts = [random.Random(seed).choices(range(100, 40_000), k=length) for seed in range(held // CONTEXT)]
        for _ in range(2):
            for prompt in prompts:
                target.complete(Request(prompt, 1))
            cached = counts.take(len(prompts) * length)
        print(f"{len(prompts)} prompts of {length:,} tokens, sent again: {cached:,} tokens were in the cache")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", choices=["hybrid", "windows"])
    given = parser.parse_args()
    use_two_cores()
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        if given.only != "windows":
            hybrid(Path(scratch), given.runs)
        if given.only != "hybrid":
            windows(Path(scratch))
