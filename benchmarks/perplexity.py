"""What `--quantize int8` costs in perplexity, in this process, on the CPU.

    python -m benchmarks.perplexity [--model NAME] [--text FILE] [--tokens 8192]

The default text is Python's own reference, as `help()` shows it.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoConfig, AutoTokenizer

from towline.comm.frames import BLOCK_SIZE, Span
from towline.pipeline.model.checkpoint import Checkpoint
from towline.pipeline.model.stage import Stage, StageOptions, load_stage

WINDOW = 512


def perplexity(stage: Stage, windows: torch.Tensor) -> float:
    span = Span(0, 0, WINDOW, list(range(WINDOW // BLOCK_SIZE)))
    losses = [
        float(torch.nn.functional.cross_entropy(stage.logits(stage.forward([span], ids)[:-1]), ids[1:]))
        for ids in windows
    ]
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

    layers = (0, AutoConfig.from_pretrained(arguments.model).get_text_config().num_hidden_layers)
    results = []
    for quantize in (None, "int8"):
        options = StageOptions(torch.device("cpu"), cache_tokens=WINDOW, quantize=quantize)
        results.append(perplexity(load_stage(Checkpoint(arguments.model), layers, options, lambda *_: None), windows))
    stored, int8 = results
    print(f"{windows.numel()} tokens: {stored:.3f} as stored, {int8:.3f} with int8, {int8 / stored - 1:+.2%}")


if __name__ == "__main__":
    main()
