"""The workloads, and how each is sent to any server that has /v1/completions."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pydoc_data.topics import topics

from tokenizers import Tokenizer

from towline.comm.http import Connection

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = (MODEL, "HuggingFaceTB/SmolLM2-1.7B-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct")
UNITS = {
    "single": "tokens/s",
    "mixed": "tokens/s",
    "short": "tokens/s",  # the first 8 requests of `mixed`, all at once
    "score": "requests/s",
    "score_unshared": "requests/s",
}
SHARED_TOKENS = 384


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    new_tokens: int


@cache
def _corpus(model: str) -> list[int]:
    """Real English that every Python has: the sentences of its language reference."""
    paragraphs = [" ".join(block.split()) for _, topic in sorted(topics.items()) for block in topic.split("\n\n")]
    sentences = [text for text in paragraphs if len(text) > 120 and text.endswith(".") and not set(text) & set("|=*>")]
    return Tokenizer.from_pretrained(model).encode("\n".join(dict.fromkeys(sentences))).ids


def requests_of(workload: str, seed: int, scale: int = 1, model: str = MODEL) -> list[Request]:
    """Each seed has text of its own, so that no run finds an earlier one's prompts cached. The lengths are fixed."""
    places, lengths = random.Random(f"{workload} {seed} {scale}"), random.Random(0)
    corpus = _corpus(model)

    def passage(length: int) -> list[int]:
        start = places.randrange(len(corpus) - length)
        return corpus[start : start + length]

    match workload:
        case "single":
            return [Request(passage(64), 96)]
        case "mixed" | "short":
            count = 32 if workload == "mixed" else 8
            shapes = [(lengths.randint(16, 256), lengths.randint(16, 128)) for _ in range(count)]
            return [Request(passage(prompt), new) for prompt, new in shapes * scale]
        case "score_unshared":
            return [Request(passage(SHARED_TOKENS + 24), 1) for _ in range(8 * scale)]
        case _:
            shared = passage(SHARED_TOKENS)
            return [Request(shared + passage(24), 1) for _ in range(48 * scale)]


def passages_of(name: str, count: int, length: int) -> list[list[int]]:
    """Each name has passages of its own."""
    starts = random.Random(name).sample(range(len(_corpus(MODEL)) - length), count)
    return [_corpus(MODEL)[start : start + length] for start in starts]


def _generates(workload: str) -> bool:
    return UNITS[workload] == "tokens/s"


class Target:
    """A running server. `rate` and `trial` take their prompts from the tokenizer of `model`."""

    def __init__(self, server: str | Connection, model: str = MODEL) -> None:
        self._connection = Connection(server) if isinstance(server, str) else server
        self._model = model

    def warm_up(self) -> None:
        self.complete(Request(list(range(100, 140)), 8))

    def rate(self, workload: str, seed: int, scale: int = 1, concurrency: int | None = None) -> float:
        return self._rate(workload, requests_of(workload, seed, scale, self._model), concurrency)

    def trial(self, workload: str) -> float:
        """The rate on a few requests of a quarter of the length. It warms a server up, and shows one that is slow."""
        requests = requests_of(workload, seed=-1, model=self._model)[: 16 if _generates(workload) else 2]
        short = [Request(each.prompt[-len(each.prompt) // 4 :], max(1, each.new_tokens // 4)) for each in requests]
        return self._rate(workload, short)

    def _rate(self, workload: str, requests: list[Request], concurrency: int | None = None) -> float:
        if workload == "single":
            arrivals = self.arrivals(requests[0])
            return (requests[0].new_tokens - 1) / (arrivals[-1] - arrivals[0])
        extra = {} if _generates(workload) else {"echo": True, "logprobs": 1}
        start = time.perf_counter()
        with ThreadPoolExecutor(concurrency or (16 if _generates(workload) else 8)) as pool:
            replies = list(pool.map(lambda request: self.complete(request, **extra), requests))
        seconds = time.perf_counter() - start
        if _generates(workload):
            return sum(reply["usage"]["completion_tokens"] for reply in replies) / seconds
        for request, reply in zip(requests, replies, strict=True):
            assert len(reply["choices"][0]["logprobs"]["token_logprobs"]) > len(request.prompt), "no prompt scores"
        return len(replies) / seconds

    def complete(self, request: Request, **extra: object) -> dict:
        return self._post(request, extra).json()

    def arrivals(self, request: Request) -> list[float]:
        """When each chunk of a stream came."""
        with self._post(request, {"stream": True, "stream_options": {"include_usage": True}}, stream=True) as response:
            lines = (line[6:] for line in response.iter_lines(chunk_size=None) if line.startswith(b"data: {"))
            chunks = [(time.perf_counter(), json.loads(line)) for line in lines]
        assert chunks[-1][1]["usage"]["completion_tokens"] == request.new_tokens, "the stream stopped early"
        return [when for when, chunk in chunks if chunk["choices"]]

    def _post(self, request: Request, extra: dict, stream: bool = False):
        body = {"model": self._model, "prompt": request.prompt, "max_tokens": request.new_tokens}
        body |= {"temperature": 0, "ignore_eos": True} | extra
        return self._connection.call("POST", "/v1/completions", json=body, timeout=900, stream=stream)
