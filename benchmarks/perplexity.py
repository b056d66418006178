"""What each way of saving bytes costs in perplexity and in KL divergence from the 16-bit model, on the CPU.

    python -m benchmarks.perplexity [--model NAME] [--gguf FILE] [--rows ROW ...] [--text FILE] [--tokens 8192]

The default text is Python's own reference, as `help()` shows it. The 16-bit model's logprobs stay in memory, at four
bytes for each token and each word of the vocabulary.
"""

import argparse
import gc
import math
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise, product
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from towline.comm.activation_quant import Bits, dequantize, quantize
from towline.comm.frames import BLOCK_SIZE, Span
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.memory_estimate import estimate
from towline.pipeline.stage import Stage, StageOptions, load_stage

WINDOW = 512
OPTIONS = StageOptions(torch.device("cpu"), cache_tokens=WINDOW)
ROWS = ("activations", "int8", "int4", "gguf", "gguf-int8")


@dataclass(frozen=True)
class Cost:
    perplexity: float
    rise: float  # as a share of the 16-bit model's perplexity
    rise_error: float  # one standard error, as if tokens were independent
    divergence: float  # the mean over tokens, in nats

    def __str__(self) -> str:
        return f"{self.perplexity:.4f}, {self.rise:+.3%} +/- {self.rise_error:.3%}, KL divergence {self.divergence:.3g}"


def load(model: str, bounds: list[int], options: StageOptions) -> dict[int, Stage]:
    """By their first layers."""
    gc.collect()  # the last model's weights must be gone before these come
    return {layers[0]: load_stage(Checkpoint(model), layers, options, lambda *_: None) for layers in pairwise(bounds)}


def predict(stages: dict[int, Stage], windows: Tensor, cuts: Container[int] = (), bits: Bits = 16) -> Iterator[Tensor]:
    """Each window's logprobs. Activations are narrowed on their way into each layer in `cuts`."""
    span = Span(0, 0, WINDOW, list(range(WINDOW // BLOCK_SIZE)))
    for hidden in windows:
        for first, stage in stages.items():
            if first in cuts:
                hidden = dequantize(quantize(hidden, bits), bits, hidden.dtype)
            hidden = stage.forward([span], hidden)
        yield stage.logits(hidden[:-1]).log_softmax(-1)


def compare(found: Iterable[Tensor], stored: list[Tensor], windows: Tensor) -> Cost:
    losses, rises, divergences = [], [], []
    for logprobs, expected, ids in zip(found, stored, windows, strict=True):
        gaps = expected - logprobs
        losses.append(-logprobs.gather(1, ids[1:, None]))
        rises.append(gaps.gather(1, ids[1:, None]))
        divergences.append((expected.exp() * gaps).sum(dim=1))
    loss, rise, divergence = (torch.cat(each).double() for each in (losses, rises, divergences))
    error = float(rise.std()) / math.sqrt(len(rise))
    return Cost(math.exp(loss.mean()), math.expm1(rise.mean()), error, float(divergence.mean()))


def ratio(ours: float, theirs: float) -> str:
    return f"{ours / theirs:.2f}x" if theirs > 0 else "no ratio, as the file costs nothing,"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--gguf", type=Path, metavar="FILE", help="the same model, quantised")
    parser.add_argument("--rows", choices=ROWS, nargs="+", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--text", type=Path, help="a UTF-8 file")
    parser.add_argument("--tokens", type=int, default=8192, help=f"taken from all over the text, {WINDOW} at a time")
    arguments = parser.parse_args()
    model, gguf = arguments.model, arguments.gguf
    rows = arguments.rows or [row for row in ROWS if gguf or not row.startswith("gguf")]
    if any(row.startswith("gguf") for row in rows) and not (gguf and gguf.is_file()):
        parser.error(f"cannot find {gguf}" if gguf else "the rows gguf and gguf-int8 need --gguf FILE")

    text = arguments.text.read_text(encoding="utf-8") if arguments.text else "\n".join(topics.values())
    ids = torch.tensor(AutoTokenizer.from_pretrained(model)(text, verbose=False).input_ids)
    count = min(arguments.tokens, len(ids)) // WINDOW
    if count < 1:
        parser.error(f"this needs at least {WINDOW} tokens")
    windows = ids.unfold(0, WINDOW, len(ids) // count)[:count]

    layers = AutoConfig.from_pretrained(model).get_text_config().num_hidden_layers
    cuts = {count: {layers * rank // count for rank in range(1, count)} for count in (2, 3) if "activations" in rows}
    stages = load(model, sorted({0, layers}.union(*cuts.values())), OPTIONS)
    stored = list(predict(stages, windows))
    print(f"{windows.numel()} tokens: {compare(stored, stored, windows).perplexity:.4f} as stored", flush=True)
    for bits, count in product((16, 8), cuts):
        cost = compare(predict(stages, windows, cuts[count], bits), stored, windows)
        print(f"--activation-bits {bits}, {count} stages: {cost}", flush=True)
    stages.clear()

    ways = {
        "int8": ("--quantize int8", model, replace(OPTIONS, quantize="int8")),
        "int4": ("--quantize int4", model, replace(OPTIONS, quantize="int4")),
        "gguf": (f"{gguf}", str(gguf), OPTIONS),
        "gguf-int8": (f"{gguf} with --dtype int8", str(gguf), replace(OPTIONS, dtype="int8")),
    }
    costs = {}
    for row, (what, weights, options) in ways.items():
        if row in rows:
            costs[row] = compare(predict(load(weights, [0, layers], options), windows), stored, windows)
            (profile,) = estimate(Checkpoint(weights), options, [0])
            print(f"{what}: {costs[row]}, in {profile.weight_bytes((0, layers)) / 1e6:,.1f} MB", flush=True)
    if {"int4", "gguf"} <= costs.keys():
        ours, theirs = costs["int4"], costs["gguf"]
        print(
            f"int4's cost over that of the file of {gguf.stat().st_size / 1e6:,.1f} MB: "
            f"{ratio(ours.rise, theirs.rise)} in perplexity, "
            f"{ratio(ours.divergence, theirs.divergence)} in KL divergence"
        )


if __name__ == "__main__":
    main()
