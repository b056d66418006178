"""In the coordinator, no owner's crowd delays another's work or gets it refused."""

import asyncio
import threading
from collections import Counter
from contextvars import Context

import pytest
from sqlalchemy import event, text

from tests.coordinator.test_fair_queue import FEW_LAPS, MODEL, Service, fresh_service
from towline.comm.secrets import digest_of
from towline.coordinator.access import OPERATORS, Access, Caller, current_owner
from towline.coordinator.api.middleware import AccessMiddleware
from towline.coordinator.errors import ApiError
from towline.coordinator.protocol.bodies import parse_body
from towline.coordinator.protocol.job import BATCH_LANE, Job
from towline.coordinator.protocol.job_spec import make_spec
from towline.coordinator.protocol.json_schema import compiled, needs_compiling
from towline.coordinator.protocol.schema_compiler import Wanted
from towline.coordinator.service.admission import MAX_HELD_BYTES, Admission
from towline.coordinator.service.pools import MEDIUM_BYTES, Pools
from towline.coordinator.service.turns import FairSemaphore
from towline.coordinator.store.jobs import End, JobStore, Submission
from towline.pipeline.scheduler.cache_manager import Limits
from towline.pipeline.scheduler.scheduler import Scheduler

ENDLESS = 1000


def leases(service):
    return Counter(job.owner for job in service.jobs.leased(1).values())


def tokens_in(service, round_trips):
    before, totals = service.ring.tokens.copy(), Counter()
    service.run(round_trips)
    for job, count in (service.ring.tokens - before).items():
        totals[service.jobs.store.owner(job)] += count
    return totals


def as_owner(owner):
    (context := Context()).run(current_owner.set, owner)
    return context


@pytest.mark.parametrize("crowd", ["call", "job", "batch"])
@pytest.mark.parametrize("kind", ["call", "job", "batch"])
def test_a_first_job_does_not_wait_behind_another_users_crowd_of_its_own_size(crowd, kind):
    with fresh_service(batch_size=16) as service:
        service.submit(crowd, 100, max_tokens=ENDLESS, owner="ann")
        service.run(5)
        assert service.laps_to_first_token(*service.submit(kind, max_tokens=ENDLESS, owner="bob")) <= FEW_LAPS


@pytest.mark.parametrize("kind", ["call", "job", "batch"])
@pytest.mark.parametrize("max_tokens", [5, ENDLESS])
def test_users_with_backlogs_get_equal_service_whether_or_not_the_first_ones_jobs_end(kind, max_tokens):
    with fresh_service(batch_size=16) as service:
        service.submit(kind, 200, max_tokens=max_tokens, owner="ann")
        service.run(5)
        service.submit(kind, 60, max_tokens=max_tokens, owner="bob")
        service.run(5)
        tokens = tokens_in(service, 20)
        # Batch work is leased seven eighths of the batch, so a second user gets half of that.
        assert min(tokens["ann"], tokens["bob"]) >= tokens.total() * 7 / 16 and tokens.total() >= 200


def test_a_users_batch_yields_to_anothers_calls_at_once():
    with fresh_service(batch_size=16) as service:
        service.submit("batch", 30, max_tokens=ENDLESS, owner="ann")
        service.run(5)
        service.submit("call", 30, max_tokens=ENDLESS, owner="bob")
        service.run(5)
        assert tokens_in(service, 10) == {"ann": 40, "bob": 120}


def test_a_users_short_call_passes_its_own_long_jobs_while_another_floods_that_lane():
    with fresh_service(batch_size=16) as service:
        service.submit("job", 50, max_tokens=ENDLESS, owner="ann")
        service.submit("call", 50, max_tokens=ENDLESS, owner="bob")
        service.run(5)
        assert service.laps_to_first_token(*service.submit("call", max_tokens=ENDLESS, owner="ann")) <= FEW_LAPS


def test_a_thousand_users_each_get_a_job_before_any_gets_a_second_and_a_poll_asks_about_few(engine):
    service, statements = Service(engine, batch_size=16), []
    service.submit("job", 2, owner="first")
    service.run()
    service.submit("job", 2000, owner=[f"user{number // 2}" for number in range(2000)])
    event.listen(engine, "before_cursor_execute", lambda *_: statements.append(1))
    served = []
    for _ in range(3):
        statements.clear()
        service.world.poll("a")
        assert len(statements) < 80
        served += leases(service).elements()
        service.jobs.end([End(job, "cancelled") for job in service.jobs.leased(1).values()])
    assert served[2:] == [f"user{number}" for number in range(len(served) - 2)] and 58 <= len(served) <= 63


def test_users_with_long_prompts_cannot_overbook_a_pipeline_without_bound():
    with fresh_service(batch_size=64) as service:
        service.submit("job", 20, prompt=30_000, n=32, owner=[f"user{number}" for number in range(20)])
        for _ in range(3):
            service.held |= {lease.job for lease in getattr(service.world.poll("a", service.held), "leases", [])}
        assert len(service.held) == 5
        (small,) = service.submit("call", owner="late")
        assert [lease.job for lease in service.world.poll("a", service.held).leases] == [small]


def test_a_lease_names_its_owner_by_a_digest_that_outlives_the_coordinator_and_differs_between_stores():
    def owners(service):
        return [lease.owner for lease in service.world.poll("a").leases]

    with fresh_service(batch_size=16) as service, fresh_service(batch_size=16) as other:
        for each in (service, other):
            each.submit("job", 3, owner=["ann", "bob", ""])
        first = owners(service)
        service.world.restart()
        service.world.pipeline(sequences=16)
        assert sorted(owners(service)) == sorted(first) and len(set(first) - {"ann", "bob"}) == 3
        assert set(first) & set(owners(other)) == {""}


def test_equal_prompts_of_one_job_are_told_apart_from_a_prompts_choices():
    scheduler = Scheduler(Limits(num_blocks=64, max_num_sequences=8, chunk_size=256, num_stages=1))
    with fresh_service(batch_size=16) as service:
        service.world.submit(prompt=[[7] * 40] * 2, n=2)
        scheduler.add(*service.world.poll("a").leases)
    step, _ = scheduler.schedule()
    assert [new.num_cached for new in step.new_sequences] == [0, 0, 32, 32]


def test_each_owners_queue_length_follows_every_change(engine):
    store = JobStore(engine)
    jobs = [Job(id=str(n), model="m", created=0.0, owner="ab"[n % 2], batch="b" if n > 7 else None) for n in range(10)]
    store.add([Submission(job, b"{}", "") for job in jobs])
    store.lease(jobs[:3], 1, now=0)
    store.requeue([jobs[0], jobs[4]])
    store.end([End(jobs[1], "finished"), End(jobs[3], "cancelled"), End(jobs[9], "cancelled")], now=1)
    store.delete(jobs[5].id)
    assert [store.queue_length(owner) for owner in ("a", "b", "c", None)] == [3, 1, 0, 4]


def test_jobs_that_came_before_their_model_are_checked_for_all_owners_at_once(engine):
    store = JobStore(engine)
    owners = ["ann"] * 50 + ["bob", "bob", "bob2"]
    store.add([Submission(Job(id=str(n), model=None, created=0, owner=o), b"{}", "") for n, o in enumerate(owners)])
    assert sorted(int(job.id) for job, _ in store.unchecked([None], 9)) == [0, 1, 2, 50, 51, 52]


def test_reading_the_queue_costs_the_same_behind_any_backlog(engine):
    """In SQLite's instructions, or the pages that PostgreSQL reads, with and without statistics."""
    store = JobStore(engine)

    def add(count, owner, status="submitted", checked=True, bulk=False, lane=12):
        names = "id, status, model, checked, bulk, attached, created, generated_tokens, preview, request, lane, owner"
        numbers = f"WITH RECURSIVE s(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM s WHERE i < {count})"
        row = f"'{owner, status, checked, lane}'".replace("'", "")
        values = f"'{row}' || i, '{status}', 'm', {checked}, {bulk}, false, 0, 0, '', '', {lane}, '{owner}'"
        with engine.begin() as db:
            if engine.name == "postgresql":  # its triggers are slow in one long transaction
                db.execute(text("SET LOCAL session_replication_role = replica"))
            db.execute(text(f"{numbers} INSERT INTO jobs ({names}) SELECT {values} FROM s"))

    add(3000, "ann", "finished"), add(3000, "ann", bulk=True, lane=BATCH_LANE), add(3000, "ann")
    add(3000, "ann", checked=False, lane=BATCH_LANE), add(2, "ann", lane=31), add(2, "bob")
    queries = []

    def note(connection, cursor, statement, parameters, *_):
        queries.append((statement, parameters))

    event.listen(engine, "before_cursor_execute", note)
    assert [store.queue.owners("m", lane) for lane in (None, 0, 31, 32)] == [["ann", "bob"], ["ann"], ["ann"], []]
    wanted = [(None, "ann"), (None, "bob"), (0, "ann"), (0, "bob"), (12, "ann"), (31, "ann")]
    assert [len(store.queue.oldest("m", lane, owner, 4)) for lane, owner in wanted] == [4, 2, 4, 0, 4, 2]
    assert len(store.unchecked(["m", None], 4)) == 4
    event.remove(engine, "before_cursor_execute", note)
    with engine.connect() as db:
        for _ in range(2):
            assert max(cost(db, *query) for query in queries) < 20
            db.exec_driver_sql("ANALYZE" if engine.name == "postgresql" else "SELECT 1")


def cost(db, statement, parameters):
    if db.engine.name == "postgresql":
        plan = db.exec_driver_sql(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {statement}", parameters).scalar()
        return plan[0]["Plan"]["Shared Hit Blocks"] + plan[0]["Plan"]["Shared Read Blocks"]
    hundreds = []
    db.connection.set_progress_handler(lambda: hundreds.append(1), 100)
    db.exec_driver_sql(statement, parameters).all()
    db.connection.set_progress_handler(None, 0)
    return len(hundreds)


@pytest.mark.parametrize("size", [0, MEDIUM_BYTES, MEDIUM_BYTES + 1])
def test_owners_take_turns_in_the_pools(size):
    async def main():
        pools, release, order = Pools(), threading.Event(), []

        def work():
            release.wait()
            order.append(current_owner.get())

        async def request():
            async with pools.acquire(size):
                await pools.run(size, work)

        tasks = [asyncio.create_task(request(), context=as_owner(owner)) for owner in ["ann"] * 200 + ["bob"]]
        await asyncio.sleep(0)
        release.set()
        await asyncio.gather(*tasks)
        return order

    assert "bob" in asyncio.run(main())[:8]


def test_a_requests_work_is_done_in_its_callers_turn():
    async def app(*_):
        seen.append(await Pools().run(0, current_owner.get))

    access, seen = Access(["operator's"], [], insecure=False), []
    access.users.add(digest_of("ann's"), Caller("ann"))
    for key in (b"ann's", b"operator's"):
        scope = {"type": "http", "method": "POST", "path": "/jobs", "headers": [(b"x-api-key", key)]}
        asyncio.run(AccessMiddleware(app, access, public=())(scope, None, None))
    assert seen == ["ann", OPERATORS]


def test_a_cancelled_waiter_loses_no_turn_even_if_it_had_just_been_given_one():
    async def main():
        semaphore, entered = FairSemaphore(), []

        async def enter(number):
            async with semaphore:
                entered.append(number)

        async with semaphore:
            tasks = [asyncio.create_task(enter(number)) for number in range(4)]
            await asyncio.sleep(0)
            tasks[0].cancel()
        tasks[1].cancel()
        await asyncio.wait(tasks)
        await enter(4)
        return entered

    assert asyncio.run(asyncio.wait_for(main(), 30)) == [2, 3, 4]


def test_one_owners_large_calls_leave_room_for_anothers_within_twice_the_limit():
    admission, admitted = Admission(), []
    spec = make_spec(parse_body({"prompt": [[7] * 30_000] * 8, "max_tokens": 1}), MODEL)
    for owner in ("ann", "bob", "eve"):
        with pytest.raises(ApiError, match="large calls"):
            while True:
                admission.admit(job := Job(id="job", model="m", created=0.0, owner=owner), spec)
                admitted.append(job)
    counts = Counter(job.owner for job in admitted)
    assert counts["ann"] > counts["bob"] > counts["eve"] > 0
    assert MAX_HELD_BYTES < 4 * spec.num_prompt_tokens * len(admitted) < 2 * MAX_HELD_BYTES


def test_a_compiled_schema_is_remembered_for_its_owner_alone():
    wanted = Wanted(answer={"enum": ["only ann's"]})
    as_owner("ann").run(compiled, wanted)
    assert [as_owner(owner).run(needs_compiling, wanted) for owner in ("ann", "bob")] == [False, True]
