"""Filtering the list of jobs, on both kinds of store."""

import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product

import pytest
from sqlalchemy import event

from tests.support.cluster import wait_for
from towline.coordinator.protocol.job import Job
from towline.coordinator.store.batches import Batch, BatchOptions, BatchStore, Progress
from towline.coordinator.store.database import open_database
from towline.coordinator.store.files import FileStore
from towline.coordinator.store.jobs import JobStore, Submission

PREVIEWS = ["The Capital", "capitals\0After", "100% é_", "a\\303", "é"]


def add(store, previews, **fields):
    store.add([Submission(Job(id=f"id {text}", model="m", created=0, **fields), b"{}", text) for text in previews])


def test_a_search_finds_an_id_or_a_part_of_a_preview_and_takes_every_character_as_itself(engine):
    store = JobStore(engine)
    add(store, PREVIEWS)
    add(store, ["capital of a batch"], batch="b")

    def found(text, after=None, batch=None):
        return [record.preview for record in store.page(None, None, after, 10, batch, text)]

    assert found("CAPITAL") == ["capital of a batch", "capitals\0After", "The Capital"]
    assert found("capital", after="id capitals\0After") == ["The Capital"]
    assert found("capital", batch="b") == found(None, batch="b") == ["capital of a batch"]
    assert found("\0after") == ["capitals\0After"]
    assert found("%") == found("_") == ["100% é_"]
    assert found("303") == found("\\") == ["a\\303"]
    assert found("é") == ["é", "100% é_"]


def test_a_search_finds_a_part_of_an_id_and_text_across_a_line_break(engine):
    store = JobStore(engine)
    store.add([Submission(Job(id="job-78ae76e784cc", model="m", created=0), b"{}", "Dear Ann,\r\n\r\n\tThe\xa0boat")])
    add(store, ["other"])
    for text in ("76e784", "76E784", "job-78", "Ann, the boat"):
        assert [record.id for record in store.page(None, None, None, 10, None, text)] == ["job-78ae76e784cc"]
    assert store.page(None, None, None, 10, None, "7") == []


def test_counts_follow_the_lists_filters(engine):
    store = JobStore(engine)
    add(store, ["a horse", "a mule"], batch="b")
    add(store, ["two horses"], batch="b", status="failed")
    add(store, ["one horse"], status="finished")
    assert store.counts() == {"submitted": 2, "failed": 1, "finished": 1}
    assert store.counts(batch="b") == {"submitted": 2, "failed": 1}
    assert store.counts(search="horse") == {"submitted": 1, "failed": 1, "finished": 1}
    assert store.counts(model="other") == {}


def test_each_filter_keeps_to_one_owner(engine):
    store = JobStore(engine)
    options = BatchOptions(endpoint="/v1/completions", window="", created=0, expires=1, metadata=None, output_seconds=1)
    for owner in ("ann", "bob", ""):
        BatchStore(engine).add(Batch(f"of {owner}", "file", options, Progress(), owner=owner))
        job = Job(id=f"job of {owner}", model="m\0", created=0.0, owner=owner, batch=f"of {owner}")
        store.add([Submission(job, b"{}", "text", "same key")])
    for owner in ("ann", "bob", ""):
        for model, batch, search in [("m\0", None, None), (None, f"of {owner}", None), (None, None, "text")]:
            assert [record.owner for record in store.page(None, model, None, 10, batch, search, owner)] == [owner]
            assert store.counts(search, model, batch, owner) == {"submitted": 1}
        assert store.record_by_key("same key", owner).id == f"job of {owner}"
        assert [batch.owner for batch in BatchStore(engine).page(None, 10, owner)] == [owner]
    assert store.counts(batch="of ann", owner="bob") == store.counts(owner="\0") == {}


def hold_lists(mark):
    """Runs in the coordinator. A list makes the file `mark`, and waits for it to go."""
    page = JobStore.page

    def held(*arguments):
        mark.touch()
        wait_for(lambda: not mark.exists())
        return page(*arguments)

    JobStore.page = held


def test_jobs_are_taken_while_a_search_is_under_way(cluster, tmp_path):
    mark = tmp_path / "searching"
    cluster.start_coordinator(before=partial(hold_lists, mark))
    with ThreadPoolExecutor() as pool:
        search = pool.submit(cluster.get, "/jobs?search=needle")
        wait_for(mark.exists)
        id = cluster.submit(prompt="A needle")
        mark.unlink()
        assert [job["id"] for job in search.result().json()["data"]] == [id]


@pytest.fixture
def explained(tmp_path):
    """A store, and the steps of SQLite's plans for the queries that it runs."""
    with open_database(tmp_path) as engine:
        plans = []

        @event.listens_for(engine, "before_cursor_execute")
        def explain(_, cursor, statement, parameters, *__):
            plans.extend(row[-1] for row in cursor.execute(f"EXPLAIN QUERY PLAN {statement}", parameters).fetchall())

        yield engine, plans


def test_every_filter_but_the_search_uses_an_index(explained):
    engine, plans = explained
    for status, model, batch in [("failed", None, None), (None, "m", None), (None, None, "b"), ("failed", "m", "b")]:
        JobStore(engine).page(status, model, None, 10, batch)
    assert plans
    assert [step for step in plans if step.startswith("SCAN")] == []


def test_one_users_lists_read_no_other_users_rows(explained):
    engine, plans = explained
    for status, model, after, batch, search in product(*([None, value] for value in ("failed", "m", "j", "b", "text"))):
        JobStore(engine).page(status, model, after, 10, batch, search, "ann")
        JobStore(engine).counts(search, model, batch, "ann")
    FileStore(engine).page("batch", "f", True, 10, 0, "ann")
    BatchStore(engine).page("b", 10, "ann")
    reads = {step for step in plans if step.startswith(("SCAN", "SEARCH"))}
    assert any("owner=?" in step for step in reads)
    # A batch is looked up under its owner first.
    assert {step for step in reads if not re.search(r"\((owner|id|rowid|batch)=\?", step)} == set()


def test_on_postgres_an_old_users_lists_pass_over_no_newer_rows(postgres, tmp_path):
    rows = "CASE WHEN n <= 1500 THEN 'ann' WHEN n % 2 = 0 THEN 'al' ELSE 'bob' END FROM generate_series(1, 3000) n"
    with open_database(tmp_path, postgres.url) as engine:
        postgres.execute(f"""
            SET session_replication_role = replica;  -- no triggers
            INSERT INTO jobs (id, status, checked, bulk, attached, created, generated_tokens, preview, request, owner)
                SELECT n, 'failed', true, false, false, 0, 0, '', '', {rows};
            INSERT INTO files (id, name, purpose, size, created, listed, owner)
                SELECT 10000 + n, '', '', 0, 0, true, {rows};
            ANALYZE jobs, files
        """)
        plans = []

        @event.listens_for(engine, "before_cursor_execute")
        def explain(_, cursor, statement, parameters, *__):
            plans.extend(row[0] for row in cursor.execute(f"EXPLAIN ANALYZE {statement}", parameters).fetchall())

        pages = [JobStore(engine).page(status, None, None, 2, owner="ann") for status in (None, "failed")]
        pages.append(FileStore(engine).page(None, None, True, 2, 0, "ann"))
        event.remove(engine, "before_cursor_execute", explain)
    assert [[each.id for each in page] for page in pages] == [["1500", "1499"]] * 2 + [["11500", "11499"]]
    assert plans and [step for step in plans if "Rows Removed" in step] == []
