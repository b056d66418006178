"""What a second replica gains, and what frames and flows cost beside the batch API, on two CPU cores."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import pandas

from tests.support.batches import ENDED, openai_client, read_lines, request_line, start_batch
from tests.support.cluster import Cluster
from towline.client import Client, Flow, Step

from .harness import in_turns, print_goal, print_machine, use_two_cores
from .workloads import MODEL, Target, passages_of

PROMPT_TOKENS, NEW_TOKENS = 24, 12
OPTIONS = {"model": MODEL, "max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
Prompts = list[list[int]]


@contextmanager
def fleet(replicas: int) -> Iterator[Cluster]:
    """Of one-stage, one-thread pipelines."""
    with tempfile.TemporaryDirectory() as state, Cluster(state, benchmark=True) as cluster:
        cluster.start_coordinator()
        for _ in range(replicas):
            cluster.start_worker(MODEL, 1, "--speculation", "off")
        cluster.ready(cluster.workers)
        list(Client(cluster.url).map(passages_of("warm", 8, 16), model=MODEL, max_tokens=4))
        yield cluster


def ratio(ours: list[float], theirs: list[float]) -> float:
    return statistics.median(one / other for one, other in zip(ours, theirs, strict=True))


def replicas(pair: Cluster, runs: int, small: bool) -> None:
    """Each replica gets what `mixed` gives one: the pair has twice the requests, and twice as many at once."""

    def rate(cluster: Cluster, count: int) -> Callable[[int], float]:
        if small:
            return lambda run: rows_rate(by_predict, cluster, 4 * count, run)
        return lambda run: Target(cluster.url).rate("mixed", run, scale=count, concurrency=16 * count)

    load = "short prompts" if small else "mixed"
    with fleet(1) as single:
        rates = {f"{load}, 1 replica": rate(single, 1), f"{load} twice over, 2 replicas": rate(pair, 2)}
        one, two = in_turns(rates, runs, "tokens/s", rotate=True).values()
    print_goal("two replicas over one", ratio(two, one), "x", least=1.7)


def clients(pair: Cluster, runs: int, small: bool) -> None:
    """On both cores, so that whatever a client spends is taken from the workers. Short rows make that count most."""
    count, ways = 8 if small else 128, {"batch API": by_batch, "predict": by_predict, "one-step flow": by_flow}
    for way in ways.values():
        rows_rate(way, pair, 2, -1)  # imports and connections
    rates = {name: lambda run, way=way: rows_rate(way, pair, count, run) for name, way in ways.items()}
    found = in_turns(rates, runs, "tokens/s", rotate=True)
    for name in ("predict", "one-step flow"):
        print_goal(f"{name} over the batch API", 100 * ratio(found[name], found["batch API"]), "%", least=90)


def rows_rate(way: Callable[[Cluster, Prompts], list[str]], cluster: Cluster, count: int, run: int) -> float:
    prompts = passages_of(f"{way.__name__} {count} {run}", count, PROMPT_TOKENS)
    start = time.perf_counter()
    texts = way(cluster, prompts)
    seconds = time.perf_counter() - start
    assert len(texts) == count and all(isinstance(text, str) for text in texts), f"{way.__name__} lost rows"
    return count * NEW_TOKENS / seconds


def by_batch(cluster: Cluster, prompts: Prompts) -> list[str]:
    client = openai_client(cluster)
    lines = (request_line(f"r{n}", prompt=prompt, **OPTIONS) for n, prompt in enumerate(prompts))
    batch = start_batch(client, b"\n".join(lines))
    while batch.status not in ENDED:
        time.sleep(0.1)
        batch = client.batches.retrieve(batch.id)
    return [line["response"]["body"]["choices"][0]["text"] for line in read_lines(client, batch.output_file_id)]


def by_predict(cluster: Cluster, prompts: Prompts) -> list[str]:
    frame = pandas.DataFrame({"prompt": prompts})
    return list(Client(cluster.url).predict(frame, input_column="prompt", output_column="text", **OPTIONS)["text"])


def by_flow(cluster: Cluster, prompts: Prompts) -> list[str]:
    flow = Flow(inputs="prompt", steps={"text": Step(lambda prompt: prompt, **OPTIONS)})
    return [row["text"] for row in Client(cluster.url).run(flow, prompts)]


if __name__ == "__main__":
    parts = {"replicas": replicas, "clients": clients}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--small", action="store_true", help="a few rows, to see that it runs; the figures mean little")
    options = parser.parse_args()
    use_two_cores()
    print_machine()
    with fleet(2) as pair:
        for name in [options.only] if options.only else parts:
            parts[name](pair, options.runs, options.small)
