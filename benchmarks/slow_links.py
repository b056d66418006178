"""What slow links and unequal workers cost, and what speculation wins back. Each figure is a ratio from one run."""

import argparse
import json
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, redirect_stdout
from functools import cached_property, partial
from pathlib import Path

if not __package__:  # run as a script
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from benchmarks import texts
from benchmarks.harness import in_turns, print_goal, print_machine, use_two_cores
from benchmarks.rigs import Rig, Unequal, delayed, unequal
from benchmarks.workloads import MODEL, Request, Target, passages_of
from tests.support.forwarder import Link

LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
GOALS = {"throughput_kept": 0.85, "lookup_speedup": 2.5, "draft_speedup": 1.8, "placement_speedup": 1.7}
KEYS = [*GOALS, "chat_speedup", "speculation_cost"]
NO_DELAY, NEAR, FAR = Link(), Link(0.05, 100e6), Link(0.1, 100e6)  # a round trip crosses two links
PLAIN = ("--speculation", "off")
EVEN_SPLIT = ("0:17", "17:30")  # equal work, with the head, so it does not matter which half is the slow one's
PLAIN_TOKENS = 12  # without drafts every token takes one round trip, so a few of each answer give the rate


class Bench:
    """Each public method measures one key, and returns it with the figures behind it."""

    def __init__(self, options: argparse.Namespace, stack: ExitStack) -> None:
        self._options = options
        self._stack = stack
        passages = texts.read_texts(options.passages, "text") if options.passages else texts.PASSAGES
        questions = texts.read_texts(options.questions, "question") if options.questions else texts.QUESTIONS
        self._edits, self._questions = texts.about(passages)[: options.prompts], questions[: options.prompts]

    def throughput_kept(self) -> dict:
        rates = []
        for link in NO_DELAY, NEAR:
            self._plain.use(link)
            prompts = passages_of(f"throughput {link}", self._options.streams, 32)
            rates.append(_batch_rate(self._plain, [Request(prompt, self._options.tokens) for prompt in prompts]))
            print(f"{len(prompts)} streams, {1000 * link.delay:g} ms each way: {rates[-1]:.1f} tokens/s")
        return {"throughput_kept": rates[1] / rates[0]}

    def lookup_speedup(self) -> dict:
        return {"lookup_speedup": self._speedup(self._plain, self._drafting, self._edits)}

    def draft_speedup(self) -> dict:
        with delayed(LARGER_MODEL, *PLAIN) as plain, delayed(LARGER_MODEL, "--draft-model", MODEL) as drafting:
            return {"draft_speedup": self._speedup(_warm(plain), _warm(drafting), self._questions)}

    def chat_speedup(self) -> dict:
        """Default options, and nothing to copy. The gain is small, so both sides are timed over whole answers."""
        prompts = texts.CHAT[: self._options.prompts]
        # A new pipeline, because the shared one may have learned its acceptance rates from copying.
        with delayed(MODEL) as default:
            speedup = self._speedup(self._plain, _warm(default), prompts, self._options.tokens)
        print(f"chat_speedup: {speedup:.2f}x", flush=True)
        return {"chat_speedup": speedup}

    def placement_speedup(self) -> dict:
        with ExitStack() as stack:
            rigs = {"measured split": stack.enter_context(unequal(MODEL, (1 / 3, PLAIN), (1, PLAIN)))}
            slow, fast = rigs["measured split"].layers
            halves = [(*PLAIN, "--layers", layers) for layers in EVEN_SPLIT]
            in_that_order = (1 / 3, halves[slow > fast]), (1, halves[slow < fast])
            rigs["even split"] = stack.enter_context(unequal(MODEL, *in_that_order))
            rigs["fast worker alone"] = stack.enter_context(unequal(MODEL, (1, PLAIN)))
            rates = {f"mixed, {name}, layers {rig.layers}": partial(_mixed_rate, rig) for name, rig in rigs.items()}
            measured, even, alone = map(statistics.median, in_turns(rates, self._options.turns, "tokens/s").values())
        print_goal("placement_over_fast_alone", measured / alone, "x", least=1)
        return {"placement_speedup": measured / even, "placement_over_fast_alone": measured / alone}

    def speculation_cost(self) -> dict:
        """The share of the rate that is lost. Sampled text seldom repeats itself, and at temperature 2 never."""
        cases = {"random_text": (FAR, 1, 12, 2.0), "fast_link": (NO_DELAY, 1, 32, 1.0), "busy": (NO_DELAY, 32, 16, 1.0)}
        costs = {}
        for case, (link, streams, tokens, temperature) in cases.items():
            seconds = [0.0, 0.0]
            for turn in range(4):  # taking turns spreads the host's drift over both
                requests = [Request(prompt, tokens) for prompt in passages_of(f"{case} {turn}", streams, 8)]
                for side in (0, 1) if turn % 2 else (1, 0):
                    rig = (self._plain, self._drafting)[side]
                    rig.use(link)
                    seconds[side] += 1 / _batch_rate(rig, requests, temperature=temperature, seed=turn)
            costs[case] = 1 - seconds[0] / seconds[1]
            print_goal(f"speculation_cost, {case}", 100 * costs[case], "%", most=5)
        return {"speculation_cost": max(costs.values()), "speculation_costs": costs}

    @cached_property
    def _plain(self) -> Rig:
        return _warm(self._stack.enter_context(delayed(MODEL, "--auto-batch-size", 128, *PLAIN)))

    @cached_property
    def _drafting(self) -> Rig:
        return _warm(self._stack.enter_context(delayed(MODEL, "--auto-batch-size", 128, "--speculation", "on")))

    def _speedup(self, plain: Rig, drafting: Rig, prompts: list[str], plain_tokens: int = PLAIN_TOKENS) -> float:
        rates, answers = [], []
        for name, rig, most in ("no drafts", plain, plain_tokens), ("drafts", drafting, self._options.tokens):
            rig.use(FAR)
            said, counts, seconds = zip(*(_stream(rig, prompt, most) for prompt in prompts), strict=True)
            rates.append(sum(counts) / sum(seconds))
            answers.append(said)
            each = ", ".join(f"{count} in {took:.1f} s" for count, took in zip(counts, seconds, strict=True))
            print(f"{rig.model}, 200 ms round trip, {name}: {rates[-1]:.2f} tokens/s ({each})")
        for short, long in zip(*answers, strict=True):
            short = short.rstrip("\N{REPLACEMENT CHARACTER}")
            assert long.startswith(short) or short.startswith(long), f"drafts changed {short!r} to {long!r}"
        return rates[1] / rates[0]


def _warm(rig: Rig) -> Rig:
    Target(rig.cluster.url, rig.model).warm_up()
    return rig


def _batch_rate(rig: Rig, requests: list[Request], **settings: object) -> float:
    target, start = Target(rig.cluster.url, rig.model), time.perf_counter()
    with ThreadPoolExecutor(len(requests)) as pool:
        replies = list(pool.map(lambda request: target.complete(request, **settings), requests))
    return sum(reply["usage"]["completion_tokens"] for reply in replies) / (time.perf_counter() - start)


def _stream(rig: Rig, prompt: str, most: int) -> tuple[str, int, float]:
    """A greedy answer, the number of its tokens that came after the first chunk, and the seconds that those took."""
    body = {"model": rig.model, "messages": [{"role": "user", "content": prompt}], "max_tokens": most}
    choices, num_tokens, seconds = rig.stream("/v1/chat/completions", body | {"temperature": 0})
    return "".join(choice["delta"].get("content") or "" for choice in choices), num_tokens, seconds


def _mixed_rate(rig: Unequal, seed: int) -> float:
    target = Target(rig.cluster.url)
    with rig.slowed():
        target.warm_up()
        return target.rate("mixed", seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object, with progress on stderr")
    parser.add_argument("--only", choices=KEYS, action="append", metavar="KEY", help=", ".join(KEYS))
    parser.add_argument("--passages", type=Path, metavar="FILE", help="JSON lines with a `text`")
    parser.add_argument("--questions", type=Path, metavar="FILE", help="JSON lines with a `question`")
    parser.add_argument("--prompts", type=int, default=4, help="how many passages, questions or chats to use (4)")
    parser.add_argument("--streams", type=int, default=128, help="for throughput_kept (128)")
    parser.add_argument("--tokens", type=int, default=128, help="the most new tokens in an answer (128)")
    parser.add_argument("--turns", type=int, default=3, help="runs of each split, for placement_speedup (3)")
    options = parser.parse_args()
    if min(options.prompts, options.streams, options.turns) < 1 or options.tokens < PLAIN_TOKENS:
        parser.error(f"--prompts, --streams and --turns must be at least 1, and --tokens at least {PLAIN_TOKENS}")
    results = {}
    with redirect_stdout(sys.stderr if options.json else sys.stdout), ExitStack() as stack:
        bench = Bench(options, stack)
        use_two_cores()
        print_machine()
        for key in options.only or KEYS:
            results |= getattr(bench, key)()
            if key in GOALS:
                print_goal(key, results[key], "x", least=GOALS[key])
    if options.json:
        print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
