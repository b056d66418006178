"""The real queue feeding the real scheduler, in round trips of an invented clock."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.counting_ring import CountingRing
from tests.support.messages import make_metadata
from tests.support.scratch_store import scratch_store
from tests.support.world import World
from towline.comm.frames import BLOCK_SIZE
from towline.comm.messages import Results
from towline.coordinator.protocol.bodies import parse_body
from towline.coordinator.protocol.job import Job
from towline.coordinator.protocol.job_spec import make_spec
from towline.coordinator.protocol.model import RegisteredModel
from towline.coordinator.store.jobs import Submission
from towline.pipeline.scheduler.cache_manager import Limits

FEW_LAPS = 6
CACHE_TOKENS = 32_768
MODEL = RegisteredModel("m", make_metadata(context_limit=CACHE_TOKENS), 0.0)


class Service:
    def __init__(self, engine, batch_size):
        self.world = World(engine)
        self.world.pipeline(sequences=batch_size, cache_tokens=CACHE_TOKENS)
        self.world.core.catalog.models["m"] = MODEL
        self.ring = CountingRing(Limits(CACHE_TOKENS // BLOCK_SIZE, batch_size, chunk_size=64, num_stages=2))
        self.held = set()
        self._submitted = 0

    @property
    def jobs(self):
        return self.world.core.jobs

    def submit(self, kind, count=1, prompt=3, max_tokens=4, n=1, owner=""):
        """`kind` is "call" for an OpenAI call, "job", "batch", or "watched" for a job that someone waits for.

        `owner` is one for all, or a list.
        """
        spec = make_spec(parse_body({"prompt": [7] * prompt, "max_tokens": max_tokens, "n": n}), MODEL)
        ids = [f"job-{self._submitted + number}" for number in range(count)]
        owners = [owner] * count if isinstance(owner, str) else owner
        fields = {"model": "m", "created": 0.0, "attached": kind == "call", "batch": "b" if kind == "batch" else None}
        jobs = [Job(id=id, owner=each, **fields) for id, each in zip(ids, owners, strict=True)]
        self._submitted += count
        for job in jobs:
            job.set_spec(spec)
        self.jobs.store.add([Submission(job, b"{}", "") for job in jobs])
        self.jobs.announce(jobs)
        for id in ids if kind == "watched" else ():
            self.jobs.make_interactive(self.jobs.find(id))
        return ids

    def run(self, round_trips=1):
        scheduler = self.ring.scheduler
        for _ in range(round_trips):
            if instruction := self.world.poll("a", self.held):
                self.held = (self.held | {lease.job for lease in instruction.leases}) - set(instruction.dropped)
                for job in instruction.dropped:
                    scheduler.drop(job)
                for lease in instruction.leases:
                    scheduler.add(lease)
                for job in instruction.promoted:
                    scheduler.promote(job)
            self.world.deliver(Results(1, self.ring.run(), []))

    def laps_to_first_token(self, job):
        start = self.ring.now
        while not self.ring.tokens[job] and self.ring.now - start < 50:
            self.run()
        return self.ring.now - start


@contextmanager
def fresh_service(batch_size):
    with tempfile.TemporaryDirectory() as folder, scratch_store(Path(folder)) as engine:
        yield Service(engine, batch_size)


def crowds(kinds, counts, prompts, lengths, choices):
    fields = {"kind": kinds, "count": counts, "prompt": prompts, "max_tokens": lengths, "n": choices}
    return st.lists(st.fixed_dictionaries({k: st.sampled_from(v) for k, v in fields.items()}), min_size=1, max_size=3)


@settings(max_examples=25)
@given(
    batch_size=st.sampled_from([1, 8, 32]),
    others=crowds(["call", "job", "watched"], [1, 60], [3, 2000], [100, 3000], [1, 100]),
    head_start=st.integers(0, 20),
    kind=st.sampled_from(["call", "watched"]),
)
def test_a_short_request_gets_its_first_token_within_a_few_laps_whatever_is_queued(
    batch_size, others, head_start, kind
):
    with fresh_service(batch_size) as service:
        for crowd in others:
            service.submit(**crowd)
        service.run(head_start)
        assert service.laps_to_first_token(*service.submit(kind, prompt=8, max_tokens=8)) <= FEW_LAPS


@settings(max_examples=10)
@given(
    batch_size=st.sampled_from([1, 8]),
    others=crowds(["call", "job", "watched"], [1, 3], [3, 300], [1, 20], [1, 3]),
    flood=st.sampled_from(["call", "job", "watched"]),
)
def test_no_job_starves_while_short_ones_keep_the_queue_full(batch_size, others, flood):
    with fresh_service(batch_size) as service:
        service.submit(flood, 3 * batch_size)
        waiting = {id for crowd in others for id in service.submit(**crowd)}
        while waiting := {id for id in waiting if service.world.status(id) != "finished"}:
            assert service.ring.now < 2000, f"{waiting} starved"
            if service.jobs.store.queue_length() < 3 * batch_size + len(waiting):
                service.submit(flood, 2 * batch_size)
            service.run(4)


@pytest.mark.parametrize("kind", ["call", "watched"])
def test_a_request_does_not_wait_behind_thousands_of_jobs_of_its_own_size(engine, kind):
    service = Service(engine, batch_size=16)
    service.submit("job", 3000, max_tokens=200)
    service.run(5)
    assert service.laps_to_first_token(*service.submit(kind, max_tokens=200)) <= FEW_LAPS


@pytest.mark.parametrize("max_tokens", [500, 16_384, None])
def test_a_chat_that_may_run_long_does_not_wait_behind_wide_ones(max_tokens):
    with fresh_service(batch_size=64) as service:
        service.submit("call", 3, max_tokens=30_000, n=64)
        service.submit("call", 6, max_tokens=30_000, n=3)
        service.run(5)
        assert service.laps_to_first_token(*service.submit("call", max_tokens=max_tokens)) <= FEW_LAPS


def test_a_wide_call_for_one_token_does_not_wait_behind_long_wide_ones():
    with fresh_service(batch_size=16) as service:
        service.submit("call", 10, max_tokens=500, n=128)
        service.run(5)
        assert service.laps_to_first_token(*service.submit("call", max_tokens=1, n=128)) <= FEW_LAPS


def test_a_short_job_that_nobody_watches_passes_long_ones(engine):
    service = Service(engine, batch_size=16)
    service.submit("job", 500, max_tokens=200)
    service.run(5)
    assert service.laps_to_first_token(*service.submit("job", max_tokens=1)) <= FEW_LAPS


def test_a_job_that_is_watched_once_it_runs_is_promoted_on_rank_0():
    with fresh_service(batch_size=4) as service:
        (job,) = service.submit("job")
        assert [lease.interactive for lease in service.world.poll("a").leases] == [False]
        service.jobs.make_interactive(service.jobs.find(job))
        assert service.world.poll("a", held=[job]).promoted == [job]
        assert service.world.poll("a", held=[job]) is None


def test_a_watched_job_keeps_its_lane_through_a_restart(engine):
    service = Service(engine, batch_size=4)
    service.submit("job", 20)
    (job,) = service.submit("watched")
    service.world.restart()
    service.world.pipeline(sequences=4)
    assert [lease.job for lease in service.world.poll("a").leases if lease.interactive] == [job]


def test_a_pipeline_is_leased_only_so_many_prompt_tokens():
    with fresh_service(batch_size=64) as service:
        service.submit("job", 80, prompt=30_000, n=4)
        for _ in range(5):
            service.held |= {lease.job for lease in getattr(service.world.poll("a", service.held), "leases", [])}
        assert 1 << 20 <= len(service.held) * 4 * 30_000 <= 1.5 * (1 << 20)


def test_watching_each_job_that_runs_makes_no_room_for_more():
    with fresh_service(batch_size=4) as service:
        service.submit("job", 40, max_tokens=200)
        service.run()
        leased = set(service.held)
        for _ in range(5):
            for job in service.held:
                service.jobs.make_interactive(service.jobs.find(job))
            service.run()
        assert service.held == leased
