"""Jobs under random faults, held against a calm run; and how long a stream pauses when its pipeline loses a rank.

The first part makes network namespaces, so it needs root and iproute2.
"""

import argparse
import random
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import psutil

from tests.support.cluster import Cluster
from tests.support.models import save_tiny_model
from tests.support.network import Network
from tests.support.replies import Said, said, stream
from towline.client.request import Submission
from towline.client.routes import Routes, follow

from .faults import COORDINATOR_FAULT, SILENCE_SECONDS, WORKER_FAULTS, Site
from .harness import print_goal, print_machine, use_two_cores
from .workloads import MODEL

WAVE = 25  # jobs that are under way for each fault


@dataclass(frozen=True)
class Call:
    way: str  # how its user gets the answer
    body: dict


def make_call(dice: random.Random, ways: list[str]) -> Call:
    prompt = dice.choices(range(3, 500), k=dice.randint(4, 120))
    body = {"model": "tiny", "prompt": prompt, "max_tokens": dice.randint(16, 80), "seed": dice.randrange(2**31)}
    extras = [{}, {"n": 2}, {"echo": True}, {"temperature": 0}, {"stop": ["the", "an"]}, {"frequency_penalty": 1}]
    return Call(dice.choice(ways), body | {"logprobs": 0} | dice.choice(extras))


def answer(cluster: Cluster, call: Call) -> dict[int, Said]:
    if call.way == "OpenAI stream":
        return said(*stream(cluster, **call.body))
    routes = Routes(cluster.url)
    job = routes.submit(Submission.of(call.body))
    if call.way == "events":
        *events, end = follow(routes, job)
        assert end.data["status"] == "finished", end.data["error"]
        return said(*(event.data for event in events if event.name == "tokens"))
    while (shown := routes.job(job, wait=20))["ended_at"] is None:
        pass
    assert shown["status"] == "finished", shown["error"]
    return said(shown["result"])


def run_wave(site: Site, answers: list[Future], fault: str, dice: random.Random) -> list[str]:
    """Strikes while the wave's jobs run, and sometimes again during the recovery. Returns the faults that landed."""
    landed = []

    def ended() -> int:
        return sum(future.done() for future in answers)

    def strike(fault: str) -> bool:
        jobs = site.cluster.view()["jobs"]
        if not jobs["running"] + jobs["submitted"]:
            return ended() == len(answers)
        if done := site.strike(fault, dice):
            print(f"  {done}; {jobs['running']} jobs running, {jobs['submitted']} queued", flush=True)
            landed.append(fault)
        return bool(done)

    first, again = dice.randint(1, len(answers) // 3), dice.random() < 0.3
    site.wait(lambda: ended() >= first, "the first answers")
    site.wait(lambda: strike(fault), "a worker to harm")
    if again:
        due, second = time.monotonic() + dice.uniform(0, SILENCE_SECONDS + 1), dice.choice(WORKER_FAULTS)
        site.wait(lambda: ended() == len(answers) or (time.monotonic() > due and strike(second)), "a second fault")
    site.wait(lambda: ended() == len(answers), "the jobs to end")
    return landed


def usage(pid: int) -> tuple[float, int, int]:
    process = psutil.Process(pid)
    return process.memory_info().rss / 1e6, process.num_threads(), process.num_fds()


def print_usage(name: str, samples: list[tuple[float, int, int]]) -> None:
    """Peaks, because a worker has more threads and descriptors in some ranks than in others."""
    third = max(1, len(samples) // 3)
    early, late = (map(max, zip(*part, strict=True)) for part in (samples[:third], samples[-third:]))
    changes = zip(early, late, ("MB", "threads", "descriptors"), strict=True)
    print(f"  {name}, over {len(samples)} waves: " + ", ".join(f"{a:.0f} -> {b:.0f} {unit}" for a, b, unit in changes))


def storm(site: Site, waves: int, seed: int) -> bool:
    dice, cluster = random.Random(seed), site.cluster
    # The coordinator dies only early on, which leaves a long stretch to measure. OpenAI calls would die with it.
    early = max(1, waves // 3)
    faults = [WORKER_FAULTS[wave % len(WORKER_FAULTS)] for wave in range(waves)]
    dice.shuffle(faults)
    for wave in dice.sample(range(early), max(1, early // 3)):
        faults[wave] = COORDINATOR_FAULT
    ways = [["events", "polling"] + ["OpenAI stream"] * (wave >= early) for wave in range(waves)]
    calls = [make_call(dice, ways[number // WAVE]) for number in range(waves * WAVE)]

    pool = ThreadPoolExecutor(WAVE)
    calm = list(pool.map(lambda call: said(cluster.complete(**call.body)), calls))
    answers: list[Future] = []
    landed: Counter[str] = Counter()
    samples = defaultdict(list)
    for wave, fault in enumerate(faults):
        answers += [pool.submit(answer, cluster, call) for call in calls[wave * WAVE :][:WAVE]]
        landed.update(run_wave(site, answers[-WAVE:], fault, random.Random(f"{seed} {wave}")))
        watched = {node.name: node.worker for node in site.nodes if node.long_lived}
        for name, each in (watched | ({"coordinator": cluster.coordinator} if wave >= early else {})).items():
            samples[name].append(usage(each.process.pid))
    site.mend()

    lost = [future.exception() for future in answers if future.exception()]
    got = [(future.result(), calm[number]) for number, future in enumerate(answers) if not future.exception()]
    doubled = max(0, sum(cluster.view()["jobs"].values()) - 2 * len(calls))  # the calm run made as many
    doubled += sum(any(len(choice.endings) > 1 for choice in result.values()) for result, _ in got)
    different = sum(result != expected for result, expected in got)
    print(f"{landed.total()} faults: " + ", ".join(f"{fault} {count}" for fault, count in landed.items()))
    print(f"{len(calls)} jobs: {len(lost)} lost, {doubled} doubled, {different} different from the calm run")
    for error in lost:
        print(f"  lost: {error!r}")
    print(f"{cluster.view()['pipelines'][0]['epoch']} epochs. Peaks of the first and last thirds:")
    for name, series in samples.items():
        print_usage(name, series)
    return not (lost or doubled or different)


def jobs_under_faults(jobs: int, seed: int, verbose: bool) -> bool:
    with (
        tempfile.TemporaryDirectory() as folder,
        Network() as network,
        Cluster(Path(folder, "state"), benchmark=not verbose) as cluster,
    ):
        return storm(Site(cluster, network, save_tiny_model(Path(folder, "model"))), -(-jobs // WAVE), seed)


def pauses() -> bool:
    """Each spare is a new process that holds no weights, though they are on its disk."""
    body = {"prompt": "Once upon a time", "max_tokens": 64, "seed": 1, "ignore_eos": True}
    unchanged = True
    with tempfile.TemporaryDirectory() as state, Cluster(state, benchmark=True) as cluster:
        cluster.start_coordinator()
        ranks = cluster.start_pipeline(MODEL, 2)
        calm = said(cluster.complete(**body))
        for fault, number, goal in (("kill", signal.SIGKILL, 5), ("freeze", signal.SIGSTOP, 15)):
            for rank in range(2):
                *ranks, spare = cluster.ready([*ranks, cluster.start_worker(MODEL, 2)])
                chunks, arrivals = [], []
                for chunk in stream(cluster, **body):
                    chunks.append(chunk)
                    arrivals.append(time.perf_counter())
                    if len(chunks) == 16:
                        ranks[rank].process.send_signal(number)
                ranks[rank].process.kill()
                ranks[rank] = spare
                pause = max(after - before for before, after in pairwise(arrivals))
                print_goal(f"pause after a {fault} of rank {rank}", pause, " s", most=goal)
                unchanged &= said(*chunks) == calm
    print(f"the streams were {'the same as' if unchanged else 'DIFFERENT from'} a calm one")
    return unchanged


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["faults", "pauses"])
    parser.add_argument("--jobs", type=int, default=1000, help=f"with a fault or two for each {WAVE}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="show what the processes of the first part log")
    options = parser.parse_args()
    use_two_cores()
    print_machine()
    clean = options.only == "pauses" or jobs_under_faults(options.jobs, options.seed, options.verbose)
    clean &= options.only == "faults" or pauses()
    sys.exit(not clean)
