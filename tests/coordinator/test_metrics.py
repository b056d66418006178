"""What is counted, on the core with invented workers. `end_to_end/test_watching.py` has real ones."""

import pytest
import torch

from tests.support.messages import make_profile, make_worker
from tests.support.scratch_store import scratch_store
from tests.support.world import World
from towline.comm.messages import Counters, ModelStatus, StageLoad, WorkerStats
from towline.coordinator.api.cluster import read_cluster
from towline.coordinator.cluster.stats import StatsTracker, link_delay, progress
from towline.coordinator.protocol.job import Job
from towline.coordinator.store.jobs import Submission
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.checkpoint.progress import show_progress
from towline.pipeline.stage import StageOptions, load_stage


@pytest.fixture
def world(tmp_path):
    with scratch_store(tmp_path) as engine:
        world = World(engine)
        world.pipeline()
        yield world


def value(world, name, **labels):
    return world.core.metrics.registry.get_sample_value(f"towline_{name}", {"model": "m"} | labels)


def ranks(world):
    (pipeline,) = world.core.members.pipelines.values()
    return world.core.members.of(pipeline)


def running(world, **body):
    """A job that has been leased, and its epoch."""
    job, first = world.submit(**body), ranks(world)[0]
    world.poll(first.info.id)
    return job, first.assignment.epoch


def stats(*counts, load=None):
    return WorkerStats(memory_used=1, memory_limit=2, counters={"m": Counters(*counts)} if counts else {}, load=load)


def test_repeated_overlapping_and_stale_deltas_count_once(world):
    job, epoch = running(world, max_tokens=6)
    for number, text in [(0, b"ab"), (0, b"ab"), (1, b"bc"), (5, b"f")]:
        world.post(epoch, job, number, text)
    world.post(epoch + 1, job, 3, b"d")
    assert (value(world, "generated_tokens_total"), value(world, "prompt_tokens_total")) == (3, 3)
    for _ in range(2):
        world.post(epoch, job, 3, b"def", ends=True)
    assert (value(world, "generated_tokens_total"), value(world, "jobs_ended_total", status="finished")) == (6, 1)


def test_latencies_and_history_follow_the_clock(world):
    history, start = world.core.metrics.history, world.now
    history.close_interval(start, 0)
    job, epoch = running(world, max_tokens=5)
    world.now += 1.5
    world.post(epoch, job, 0, b"a")
    world.now += 1
    world.post(epoch, job, 1, b"bcde", ends=True)
    history.close_interval(start + 2.5, 7)
    history.close_interval(start + 4.5, 0)

    names = ("time_to_first_token", "time_per_output_token", "job_duration")
    assert [value(world, f"{name}_seconds_sum", kind="streamed") for name in names] == [1.5, 0.25, 2.5]
    samples = [(s.tokens_per_second, s.queue_length, s.first_token_seconds) for s in history.samples]
    assert samples[1:] == [(2, 7, 1.5), (0, 0, None)]


def test_a_model_that_only_a_job_names_makes_no_series(world):
    jobs = world.core.jobs
    for name in ("x", "y"):
        jobs.cancel([jobs.submit(Submission(Job(id=name, model=name, created=0), b"{}", "")).id])
    assert {s.labels["model"] for family in world.core.metrics.registry.collect() for s in family.samples} == {""}
    assert value(world, "jobs_ended_total", model="", status="cancelled") == 2


def test_a_workers_counts_are_taken_once_whatever_becomes_of_its_polls(world):
    tracker, worker = StatsTracker(world.core.metrics), ranks(world)[0]
    early, late = stats(10, 0, 4, 1), stats(30, 16, 9, 5)
    for each in (None, early, early, late, early, None, late):
        tracker.update(worker, each)
    names = ("prefix_cache_queried_tokens", "prefix_cache_hit_tokens", "drafts", "drafts_accepted")
    assert [value(world, f"{name}_total") for name in names] == [30, 16, 9, 5]

    world.restart()  # what was counted before it must not come as a burst
    tracker, worker = StatsTracker(world.core.metrics), ranks(world)[0]
    for each in (late, stats(31, 16, 11, 8)):
        tracker.update(worker, each)
    assert [value(world, f"{name}_total") for name in names] == [1, 0, 2, 3]


@pytest.mark.parametrize(
    ("busy", "worked", "age", "slowest"),
    [((0.4, 0.9), (9, 5), 0, 1), ((0, 0.01), (9, 5), 0, 0), ((0, 0), (0, 0), 0, None), ((0.4, 0.9), (9, 5), 1, None)],
    ids=["at work", "at rest", "before any work", "in an earlier epoch"],
)
def test_the_slowest_stage_is_the_busiest(world, busy, worked, age, slowest):
    tracker = StatsTracker(world.core.metrics)
    for worker, *times in zip(ranks(world), busy, worked, strict=True):
        tracker.update(worker, stats(load=StageLoad(worker.assignment.epoch - age, *times, None)))
    assert tracker.slowest(ranks(world)) == slowest


def test_each_worker_shows_its_backend_its_precision_and_its_slow_paths(world):
    slow = ["The LM head runs on the reference backend: it failed its check."]
    status = ModelStatus("f", make_profile(), backend="cuda", dtype="bfloat16", quantization="int8", slow_paths=slow)
    world.say("a", model_statuses={"m": status})
    world.core.join(make_worker("starting"))
    shown = read_cluster(world.core, StatsTracker(world.core.metrics), detail=False)["workers"]
    assert [[each[name] for name in ("backend", "dtype", "quantization", "slow_paths")] for each in shown] == [
        ["cuda", "bfloat16", "int8", slow],
        ["reference", "float32", None, []],
        [None, None, None, []],
    ]


def test_a_worker_that_is_silent_since_its_ring_broke_is_not_shown_as_waiting(world):
    world.say("a", state="failed", detail="the link closed")
    world.obey("a")
    shown = read_cluster(world.core, StatsTracker(world.core.metrics), detail=False)["workers"]
    assert [each["id"] for each in shown if "not heard from" in each["detail"]] == ["b"]


def test_after_a_restart_a_worker_is_shown_as_silent_until_it_reports(world):
    world.restart()
    world.say("a")
    shown = read_cluster(world.core, StatsTracker(world.core.metrics), detail=False)["workers"]
    assert [each["detail"] for each in shown] == ["", "not heard from since the coordinator started"]


def test_a_link_that_only_one_end_can_dial_has_a_delay(world):
    world.cut.add(("a", "b"))
    world.probe("a")
    assert [link_delay(worker) for worker in ranks(world)] == [1e-4, 1e-4]


def test_progress_is_read_from_what_a_download_says():
    said = []
    with show_progress("Downloading", "m", {"file": 4 * 10**9}, said.append) as meter:
        for lacking, holdup in [(4 * 10**9, ""), (36 * 10**8, ""), (10**9, "trying again"), (0, "")]:
            meter.update("file", lacking, holdup)
    assert [progress("downloading", detail) for detail in said] == [0, 0.1, 0.75, 1]
    assert progress("failed", said[1]) is None


def test_progress_is_read_from_what_a_load_says(tiny_model):
    def stop_at_a_layer(state, detail):
        if (share := progress(state, detail)) is not None and state == "loading":
            raise InterruptedError(share)

    with pytest.raises(InterruptedError, match=r"^0\.0$"):
        load_stage(Checkpoint(str(tiny_model)), (1, 3), StageOptions(torch.device("cpu")), stop_at_a_layer)
    assert progress("loading", "layer 4 of 12") == 0.25
