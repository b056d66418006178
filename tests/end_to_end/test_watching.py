"""Metrics, stats and logs of a real cluster."""

import sqlite3
from contextlib import closing

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from tests.support.cluster import wait_for
from tests.support.command import towline
from tests.support.replies import stream
from tests.support.rig import DECODE, NEW_TOKENS, PROMPT_TOKENS, Rig, request
from towline.comm.secrets import API_KEY

SECRET = "xyzzy"
ODD_NAME = 'a"b\\c\n\x1b[2J'


@pytest.fixture(scope="module")
def rig(tmp_path_factory, tiny_model):
    with Rig(tmp_path_factory.mktemp("watched"), tiny_model, None, stages=2) as rig:
        rig.start_coordinator()
        for _ in range(2):
            rig.add_worker("--verbose", "--step-timeout", 200)
        yield rig


def scrape(cluster):
    response = cluster.get("/metrics")
    assert response.headers["Content-Type"].startswith("text/plain; version=0.0.4")
    return [sample for family in text_string_to_metric_families(response.text) for sample in family.samples]


def total(cluster, name):
    return sum(sample.value for sample in scrape(cluster) if sample.name == f"towline_{name}")


def until(condition, what):
    """Vitals come once a second at most."""
    return wait_for(condition, what, pause=0.3)


def log_of(*commands):
    return "\n".join(line for command in commands for line in command.lines)


def test_token_counters_equal_the_sum_of_usage(rig):
    rig.muster()
    names = ("generated_tokens_total", "prompt_tokens_total", "time_to_first_token_seconds_count")
    before = [total(rig, name) for name in names]
    plain = request(max_tokens=40)
    first = rig.complete(**plain)
    replies = [
        first,
        rig.complete(**plain, stop=first["choices"][0]["text"][20:26], min_tokens=1),
        rig.complete(**request(n=2, best_of=3, echo=True)),
        rig.complete(**request(max_tokens=0, echo=True)),
        rig.result(rig.submit(messages=[{"role": "user", "content": "Hello"}], max_tokens=5)),
        list(stream(rig, **request(), stream_options={"include_usage": True}))[-1],
    ]
    used = [sum(reply["usage"][kind] for reply in replies) for kind in ("completion_tokens", "prompt_tokens")]
    assert [total(rig, name) - old for name, old in zip(names, before, strict=True)] == [*used, len(replies)]
    until(lambda: total(rig, "prefix_cache_hit_tokens_total") >= 32, "the repeated prompt's hits")

    def samples():
        return [each for each in rig.get("/cluster/history").json()["samples"] if each["tokens_per_second"]]

    assert until(samples, "a sample of the work")[0]["first_token_seconds"] > 0
    assert len(rig.get("/cluster/history?limit=1").json()["samples"]) == 1


def test_a_stuck_stage_shows_and_its_loss_changes_no_count(rig):
    first, last = rig.muster()
    generated, recoveries = total(rig, "generated_tokens_total"), total(rig, "recoveries_total")
    last.trap.hold(DECODE)
    job = rig.submit(**request())
    last.trap.wait_until_sprung()
    until(lambda: rig.shown(last)["busy"] == 1, "the stuck stage to be all busy")
    until(lambda: rig.pipeline(2)["kv_use"] and rig.shown(first)["busy"] == 0, "the other to be idle, with the job")
    until(lambda: rig.shown(last)["link_delay"], "the link to be measured")

    pipeline, shown = rig.pipeline(2), rig.shown(last)
    assert (pipeline["slowest"], shown["progress"]) == (1, None)
    assert 0 < shown["memory_used"] < shown["memory_limit"]
    busy = {s.labels["rank"]: s.value for s in scrape(rig) if s.name == "towline_stage_busy_ratio"}
    assert (busy, total(rig, "running_jobs"), total(rig, "queue_length")) == ({"0": 0, "1": 1}, 1, 0)
    assert [line.split()[1] for line in towline(rig, "status").out.splitlines() if "100%*" in line] == [last.id]
    assert 0 < total(rig, "generated_tokens_total") - generated < NEW_TOKENS
    queried = total(rig, "prefix_cache_queried_tokens_total")

    last.kill()
    assert rig.result(job)["usage"]["completion_tokens"] == total(rig, "generated_tokens_total") - generated
    assert total(rig, "recoveries_total") > recoveries
    until(lambda: total(rig, "prefix_cache_queried_tokens_total") == queried + PROMPT_TOKENS, "the second reading")
    until(lambda: {s.labels.get("worker") for s in scrape(rig)} == {None, first.id}, "the lost worker's series to go")
    until(lambda: rig.pipeline(1)["kv_use"] == 0, "the cache to be free")
    rig.coordinator.says(f"Epoch {pipeline['epoch']} gave back {job}")
    rig.coordinator.says(f"{job} finished in epoch {rig.pipeline(1)['epoch']}")
    first.says(f"Epoch {pipeline['epoch']}, rank 0: starting {job}")


def test_logs_of_failures_hold_no_prompt(rig):
    worker = rig.ready(rig.living())[0]
    worker.trap.exhaust_memory(0)
    rig.result(rig.submit(prompt=SECRET, max_tokens=2, stop=SECRET))
    worker.says(", rank 0: a step failed")
    worker.says("Traceback")
    refused = rig.submit(prompt=SECRET, model=SECRET)
    rig.post(f"/jobs/{refused}/cancel")
    rig.coordinator.says(f"{refused} cancelled in the queue")

    with closing(sqlite3.connect(rig.state / "towline.db", timeout=60, isolation_level=None)) as db:
        db.execute("CREATE TRIGGER refuse BEFORE INSERT ON jobs BEGIN SELECT RAISE(ABORT, 'damaged'); END")
        assert rig.post("/jobs", {"prompt": SECRET}).status_code == 500
        db.execute("DROP TRIGGER refuse")
    rig.coordinator.says("SQL parameters hidden")
    assert SECRET not in log_of(rig.coordinator, *rig.workers)


def test_metrics_need_the_key_and_a_workers_name_stays_text(cluster, tiny_model):
    cluster.start_coordinator(env={API_KEY: "key-1", "TOWLINE_JOIN_TOKEN": "token-1"})
    assert requests.get(f"{cluster.url}/metrics", timeout=60).status_code == 401
    cluster.headers["Authorization"] = "Bearer key-1"
    cluster.submit(prompt="Hello")
    assert total(cluster, "queue_length") == 1
    cluster.start_worker(tiny_model, 2, "--id", ODD_NAME, env={"TOWLINE_JOIN_TOKEN": "token-1"})
    until(lambda: ODD_NAME in {sample.labels.get("worker") for sample in scrape(cluster)}, "its memory")
    cluster.coordinator.says(r'a"b\c\n\x1b[2J')
