"""What `--activation-bits` and `--quantize int8` cost in perplexity, in this process, on the CPU.

    python -m benchmarks.perplexity [--model NAME] [--text FILE] [--tokens 8192]

The default text is Python's own reference, as `help()` shows it.
"""

import argparse
import math
from collections.abc import Container
from itertools import pairwise, product
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoConfig, AutoTokenizer

from towline.comm.activation_quant import Bits, dequantize, quantize
from towline.comm.frames import BLOCK_SIZE, Span
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.stage import Stage, StageOptions, load_stage

WINDOW = 512


def load(model: str, bounds: list[int], quantize: str | None) -> dict[int, Stage]:
    """By their first layers."""
    options = StageOptions(torch.device("cpu"), cache_tokens=WINDOW, quantize=quantize)
    return {layers[0]: load_stage(Checkpoint(model), layers, options, lambda *_: None) for layers in pairwise(bounds)}


def perplexity(stages: dict[int, Stage], windows: torch.Tensor, cuts: Container[int] = (), bits: Bits = 16) -> float:
    """Activations are narrowed on their way into each layer in `cuts`."""
    span = Span(0, 0, WINDOW, list(range(WINDOW // BLOCK_SIZE)))
    losses = []
    for ids in windows:
        hidden = ids
        for first, stage in stages.items():
            if first in cuts:
                hidden = dequantize(quantize(hidden, bits), bits, hidden.dtype)
            hidden = stage.forward([span], hidden)
        losses.append(float(torch.nn.functional.cross_entropy(stage.logits(hidden[:-1]), ids[1:])))
    return math.exp(sum(losses) / len(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="a UTF-8 file")
    parser.add_argument("--tokens", type=int, default=8192, help=f"taken from all over the text, {WINDOW} at a time")
    arguments = parser.parse_args()

    text = arguments.text.read_text(encoding="utf-8") if arguments.text else "\n".join(topics.values())
    ids = torch.tensor(AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False).input_ids)
    count = min(arguments.tokens, len(ids)) // WINDOW
    if count < 1:
        parser.error(f"this needs at least {WINDOW} tokens")
    windows = ids.unfold(0, WINDOW, len(ids) // count)[:count]

    layers = AutoConfig.from_pretrained(arguments.model).get_text_config().num_hidden_layers
    cuts = {count: {layers * rank // count for rank in range(1, count)} for count in (2, 3)}
    stages = load(arguments.model, sorted({0, layers}.union(*cuts.values())), None)
    stored = perplexity(stages, windows)
    print(f"{windows.numel()} tokens: {stored:.4f} as stored", flush=True)

    def report(what: str, value: float) -> None:
        print(f"{what}: {value:.4f}, {value / stored - 1:+.3%}", flush=True)

    for bits, count in product((16, 8), cuts):
        report(f"--activation-bits {bits}, {count} stages", perplexity(stages, windows, cuts[count], bits))
    stages.clear()
    report("--quantize int8", perplexity(load(arguments.model, [0, layers], "int8"), windows))


if __name__ == "__main__":
    main()
