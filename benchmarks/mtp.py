"""What a checkpoint's own MTP head gains for one stream on a 200 ms round trip.

This is no real checkpoint. The benchmark trains a tiny hybrid of Qwen3.5's shape, and its head, on random walks through
the words of a few passages. So it shows what the pipeline makes of a head that is right so often, and not how often a
published head is right.
"""

import argparse
import json
import random
import re
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import redirect_stdout
from itertools import pairwise
from pathlib import Path

if not __package__:  # run as a script
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

from benchmarks import texts
from benchmarks.harness import print_machine, use_two_cores
from benchmarks.rigs import Rig, delayed
from benchmarks.slow_links import FAR, PLAIN
from tests.support.configs import tiny_config
from tests.support.models import TEXT, tiny_tokenizer
from tests.support.mtp import new_head, save_head

SHAPE = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "head_dim": 32,
    "linear_value_head_dim": 16,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "tie_word_embeddings": True,
}
BATCH_SIZE, LENGTH, LEARNING_RATE = 8, 128, 4e-3
PROMPT_TOKENS = 32


class Corpus:
    """Each word is followed by one that follows it somewhere in the benchmarks' texts."""

    def __init__(self) -> None:
        self._words = " ".join([TEXT, *texts.PASSAGES, *texts.QUESTIONS, *texts.CHAT]).split()
        self._next = defaultdict(list)
        for word, following in pairwise([*self._words, self._words[0]]):
            self._next[word].append(following)

    def walk(self, seed: str, num_tokens: int) -> list[int]:
        generator = random.Random(seed)
        words = [generator.choice(self._words)]
        while len(words) < num_tokens:
            words.append(generator.choice(self._next[words[-1]]))
        return tiny_tokenizer().encode(" ".join(words))[:num_tokens]


def train(corpus: Corpus, num_steps: int, plain: Path, with_head: Path) -> None:
    """The head also learns to read its own output, as it must for a chain. The folders differ only in the head."""
    torch.manual_seed(0)
    torch.set_flush_denormal(True)  # decayed states would be slow to compute with
    tokenizer = tiny_tokenizer()
    model = AutoModelForCausalLM.from_config(tiny_config("qwen3_5_text", eos_token_id=tokenizer.eos_token_id, **SHAPE))
    head = new_head(model)
    weights = [*model.parameters(), *head.layers.parameters()]
    optimizer = torch.optim.AdamW(weights, LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, total_steps=num_steps, pct_start=0.15)
    for step in range(num_steps):
        ids = torch.tensor([corpus.walk(f"training {step} {row}", LENGTH) for row in range(BATCH_SIZE)])
        states = [model.model(ids[:, :-1], use_cache=False).last_hidden_state]
        for depth in (1, 2):
            positions = torch.arange(depth, LENGTH - 1).expand(BATCH_SIZE, -1)
            states.append(head.forward_layer(0, states[-1][:, :-1], positions, None, input_ids=ids[:, depth:-1]))
        losses = [
            cross_entropy(model.lm_head(hidden).flatten(0, 1), ids[:, depth + 1 :].flatten())
            for depth, hidden in enumerate(states)
        ]
        (losses[0] + 0.3 * sum(losses[1:])).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    print(
        f"Trained for {num_steps} steps. Loss: {losses[0].item():.2f}, and the head's {losses[1].item():.2f}",
        flush=True,
    )
    del model.config.num_mtp_layers, model.config.mtp_layer_types  # which published configs lack
    model.save_pretrained(plain)
    tokenizer.save_pretrained(plain)
    save_head(head, shutil.copytree(plain, with_head))


def measure(folder: Path, flags: tuple[str, ...], prompts: list[list[int]], options: argparse.Namespace) -> dict:
    with delayed(str(folder), "--served-name", "trained", "--verbose", *flags) as rig:
        rig.use(FAR)
        _stream(rig, prompts[0], 24, options.temperature)  # rank 0 learns the round trip from it
        before = _count_drafts(rig)
        runs = [_stream(rig, prompt, options.tokens, options.temperature) for prompt in prompts[1:]]
        said, counts, seconds = zip(*runs, strict=True)
        accepted, sent = (now - earlier for now, earlier in zip(_count_drafts(rig), before, strict=True))
    return {"texts": said, "rate": sum(counts) / sum(seconds), "accepted": accepted, "sent": sent}


def _stream(rig: Rig, prompt: list[int], most: int, temperature: float) -> tuple[str, int, float]:
    """An answer, the number of its tokens that came after the first chunk, and the seconds that those took."""
    body = {"model": "trained", "prompt": prompt, "max_tokens": most, "temperature": temperature, "seed": sum(prompt)}
    choices, num_tokens, seconds = rig.stream("/v1/completions", body | {"ignore_eos": True})
    return "".join(choice["text"] for choice in choices), num_tokens, seconds


def _count_drafts(rig: Rig) -> tuple[int, int]:
    """Accepted and sent so far. Rank 0 logs them once its last step is back."""
    time.sleep(4 * FAR.delay)
    lines = (line for worker in rig.cluster.workers for line in worker.lines)
    found = filter(None, (re.search(r"(\d+) of (\d+) drafts were accepted", line) for line in lines))
    return max(((int(each[1]), int(each[2])) for each in found), default=(0, 0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object, with progress on stderr")
    parser.add_argument("--steps", type=int, default=300, help="of training (300)")
    parser.add_argument("--prompts", type=int, default=4, help="how many answers to time (4)")
    parser.add_argument("--tokens", type=int, default=64, help="in an answer (64)")
    parser.add_argument("--temperature", type=float, default=0.7, help="at 0 so small a model repeats itself (0.7)")
    options = parser.parse_args()
    if options.prompts < 1 or options.steps < 20 or not 12 <= options.tokens <= 400 or options.temperature < 0:
        parser.error(
            "--prompts must be at least 1, --steps at least 20, --tokens 12 to 400, and --temperature 0 or more"
        )
    with redirect_stdout(sys.stderr if options.json else sys.stdout), tempfile.TemporaryDirectory() as folder:
        use_two_cores()
        torch.set_num_threads(1)  # the matrices are too small to gain from two
        print_machine()
        print("This is no real checkpoint: the model and its head are tiny, and are trained here on generated text.")
        corpus, plain, with_head = Corpus(), Path(folder, "plain"), Path(folder, "with-head")
        train(corpus, options.steps, plain, with_head)
        prompts = [corpus.walk(f"held out {number}", PROMPT_TOKENS) for number in range(1 + options.prompts)]
        sides = {"no drafts": (with_head, PLAIN), "n-grams": (plain, ()), "MTP head and n-grams": (with_head, ())}
        found = []
        for name, (model, flags) in sides.items():
            found.append(side := measure(model, flags, prompts, options))
            drafts = f"{side['accepted']} of {side['sent']} drafts accepted"
            print(f"200 ms round trip, {name}: {side['rate']:.2f} tokens/s, {drafts}", flush=True)
            assert side["texts"] == found[0]["texts"], f"drafts changed {found[0]['texts']} to {side['texts']}"
        off, ngrams, mtp = found
        results = {
            "mtp_speedup": mtp["rate"] / off["rate"],
            "ngram_speedup": ngrams["rate"] / off["rate"],
            "mtp_over_ngrams": mtp["rate"] / ngrams["rate"],
            "mtp_acceptance": mtp["accepted"] / max(1, mtp["sent"]),
        }
        print(f"The text is the same, such as {off['texts'][0]!r}")
        for key, value in results.items():
            print(f"{key}: {value:.2f}")
    if options.json:
        print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
