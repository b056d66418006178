"""Opening a store, and what must be the same on SQLite and PostgreSQL."""

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from sqlalchemy import MetaData, Table, func, select

from tests.support.messages import make_metadata
from towline.coordinator.batches.jsonl import write_chunk
from towline.coordinator.errors import ApiError
from towline.coordinator.protocol.bodies import parse_body
from towline.coordinator.protocol.job import Job
from towline.coordinator.protocol.job_spec import make_spec
from towline.coordinator.protocol.model import RegisteredModel
from towline.coordinator.store.batches import Batch, BatchOptions, BatchStore, Entry, Progress, Stop
from towline.coordinator.store.cluster import ClusterStore
from towline.coordinator.store.database import open_database, open_sqlite
from towline.coordinator.store.errors import StoreError
from towline.coordinator.store.files import File, FileStore
from towline.coordinator.store.jobs import End, JobStore, Submission
from towline.coordinator.store.retention import Retention
from towline.coordinator.store.schema import epochs, jobs, long_plans, metadata

TEXTS = ["a\0b", "a\1\1b", "a\1\2b", "a", "B", "_", "é", "a-c", "ab", "'; --%s", "😀" * 512]


def submission(id, model="m", key=None, **fields):
    return Submission(Job(id=id, model=model, created=0.0, **fields), b"{}", model, key)


def add_file(engine, id, created=0.0, expires=None):
    store = FileStore(engine)
    store.begin(id)
    store.write(id, 0, b"data")
    store.finish(File(id, id, "batch", 4, created, expires))


def add_batch(engine, id, input_file):
    """With one request, which has finished at time 1."""
    store, job = BatchStore(engine), submission(f"job of {id}", batch=id)
    order = BatchOptions(
        endpoint="/v1/completions", window="24h", created=0, expires=9e9, metadata=None, output_seconds=None
    )
    store.add(Batch(id, input_file, order, Progress()))
    store.feed(id, [Entry(1, "only\0", job.job.id)], [job], Progress(phase="draining", total=1))
    JobStore(engine).end([End(job.job, "finished", result=b'"reply"')], now=1)


def finish_batch(engine, id, now):
    """Returns its output file."""
    store = BatchStore(engine)
    store.begin_writing(store.find(id), now)
    store.append(store.find(id), write_chunk(store.find(id), store.outcomes(id, 10), FileStore(engine).read))
    store.finish(store.find(id), now)
    return store.find(id).progress.results.file


def prune(engine, before):
    """Returns how many slices it took."""
    retention, slices = Retention(engine), 0
    while (removal := retention.next_removal(before)) is not None:
        retention.remove(removal)
        slices += 1
    while FileStore(engine).sweep(now=before):
        pass
    return slices


def file_ids(engine):
    return [file.id for file in FileStore(engine).page(None, None, False, 100, now=0)]


def test_the_migrations_build_the_schema(engine):
    options = {"include_name": lambda name, *_: name != "towline_owner"}  # which is made before they run
    with engine.connect() as db:
        assert compare_metadata(MigrationContext.configure(db, opts=options), metadata) == []


def test_a_long_spec_is_stored_replaced_and_removed_with_its_job(engine):
    def long_spec(token):
        return make_spec(
            parse_body({"prompt": [[token] * 100] * 1000, "seed": 1}), RegisteredModel("m", make_metadata(), 0)
        )

    def stored_apart():
        with engine.connect() as db:
            return db.scalars(select(long_plans.c.job)).all()

    store, long = JobStore(engine), submission("long")
    long.job.set_spec(long_spec(5))
    store.add([long, submission("short")])
    assert (store.load("long").spec, stored_apart()) == (long_spec(5), ["long"])
    store.set_specs([(long.job, "m", None)])
    assert not store.load("long").checked
    store.set_specs([(long.job, "m", long_spec(6))])
    store.end([End(long.job, "cancelled")], now=5)
    prune(engine, before=4)
    assert store.load("long").spec == long_spec(6)
    prune(engine, before=6)
    assert stored_apart() == []


def test_a_store_serves_one_coordinator_at_a_time(tmp_path, database_url):
    with open_database(tmp_path, database_url) as first:
        with pytest.raises(StoreError, match="Another coordinator"), open_database(tmp_path, database_url):
            pass
        JobStore(first).add([submission("a")])
    with open_database(tmp_path, database_url) as second:
        assert JobStore(second).counts() == {"submitted": 1}


def test_a_newer_releases_store_is_left_alone(tmp_path, database_url):
    with open_database(tmp_path, database_url) as engine, engine.begin() as db:
        db.exec_driver_sql("UPDATE alembic_version SET version_num = '999'")
    with pytest.raises(StoreError, match="newer Towline"), open_database(tmp_path, database_url):
        pass


def test_a_file_that_is_no_database_is_named_and_kept(tmp_path):
    (tmp_path / "towline.db").write_text("notes" * 100)
    with pytest.raises(StoreError, match="not a database"), open_database(tmp_path):
        pass
    assert (tmp_path / "towline.db").read_text() == "notes" * 100


def test_any_text_is_kept_found_and_ordered_by_its_bytes(engine):
    store, cluster = JobStore(engine), ClusterStore(engine)
    store.add([submission(text, model=text, key=text) for text in TEXTS])
    for number, text in enumerate(TEXTS):
        cluster.put_model(RegisteredModel(text, make_metadata(), number))
        add_file(engine, text)
        record = store.record_by_key(text)
        assert (record.id, record.model, record.preview) == (text, text, text[:100])
        assert [record.id for record in store.page(None, text, None, 10)] == [text]
    assert [model.name for model in cluster.models()] == TEXTS
    assert file_ids(engine) == sorted(TEXTS, key=str.encode)
    with pytest.raises(ApiError, match="no batch"):
        BatchStore(engine).stop("\0", Stop("cancelled", 0))


def test_numbers_go_past_32_bits(engine):
    store, first = JobStore(engine), submission("first")
    store.add([first])
    with engine.begin() as db:
        db.execute(epochs.insert().values(epoch=2**40))
        db.execute(jobs.update().values(number=2**40, prompt_tokens=2**40, generated_tokens=2**40))
        if engine.name == "postgresql":
            db.execute(select(func.setval("jobs_number_seq", 2**40)))
    store.lease([first.job], 2**40, now=0)
    store.add([submission("second")])
    assert (ClusterStore(engine).next_epoch(), store.load("first").epoch) == (2**40 + 1, 2**40)
    assert [record.id for record in store.page(None, None, None, 10)] == ["second", "first"]


def test_the_counts_follow_every_change_and_the_queues_length_leaves_batches_out(engine):
    store = JobStore(engine)
    made = [submission(f"job {n}", batch="b" if n >= 6 else None) for n in range(9)]
    store.add(made)
    assert (store.counts(), store.queue_length()) == ({"submitted": 9}, 6)
    store.lease([each.job for each in made[:5]], 1, now=0)
    store.requeue([made[0].job])
    store.end([End(made[1].job, "finished"), End(made[2].job, "failed"), End(made[8].job, "cancelled")], now=1)
    store.end([End(made[1].job, "finished")], now=3)
    assert store.counts() == {"submitted": 4, "running": 2, "finished": 1, "failed": 1, "cancelled": 1}
    prune(engine, before=2)
    assert (store.counts(), store.queue_length()) == ({"submitted": 4, "running": 2, "finished": 1}, 2)


def test_old_jobs_go_in_slices_and_unfinished_ones_stay_however_old(engine):
    store = JobStore(engine)
    old, recent = [submission(f"old {n}", key=f"key {n}") for n in range(250)], submission("recent")
    store.add([*old, recent, submission("waiting")])
    store.end([End(each.job, "finished") for each in old], now=10)
    store.end([End(recent.job, "finished")], now=30)
    assert prune(engine, before=20) == 3
    assert [record.id for record in store.page(None, None, None, 1000)] == ["waiting", "recent"]
    assert store.record_by_key("key 0") is None


def test_a_batch_keeps_what_it_needs_until_it_has_ended_and_then_goes_with_its_files(engine):
    for id, expires in (("input", None), ("unused", None), ("dated", 1000)):
        add_file(engine, id, expires=expires)
    add_batch(engine, "b", "input")
    prune(engine, before=50)
    assert file_ids(engine) == ["dated", "input"]
    output = finish_batch(engine, "b", now=60)
    prune(engine, before=55)
    assert b'"body":"reply"' in FileStore(engine).read(output, 0)
    assert (file_ids(engine), JobStore(engine).counts()) == (["dated", output, "input"], {})
    prune(engine, before=61)
    assert (file_ids(engine), BatchStore(engine).page(None, 10)) == (["dated"], [])
    assert FileStore(engine).read(output, 0) == b""


def test_ended_epochs_go_but_no_number_is_used_again(engine):
    with engine.begin() as db:
        db.execute(epochs.insert(), [{"epoch": n, "pipeline": b"running" if n == 2 else None} for n in range(1, 6)])
    prune(engine, before=0)
    with engine.connect() as db:
        assert sorted(db.scalars(select(epochs.c.epoch))) == [2, 5]
    assert ClusterStore(engine).next_epoch() == 6


def test_an_older_releases_jobs_are_counted_and_its_batches_pruned(tmp_path):
    with open_database(tmp_path) as engine:
        add_batch(engine, "b", "input")
        finish_batch(engine, "b", now=60)
        with engine.connect() as db:
            rows = {name: db.execute(select(table)).mappings().all() for name, table in metadata.tables.items()}
    older = tmp_path / "older"
    with open_sqlite(older) as engine, engine.begin() as db:
        config = Config(attributes={"connection": db})
        config.set_main_option("script_location", "towline.coordinator.store:migrations")
        command.upgrade(config, "2")
        for name in ("jobs", "batches"):
            table = Table(name, MetaData(), autoload_with=db)
            db.execute(table.insert(), [{column.name: row[column.name] for column in table.c} for row in rows[name]])
    with open_database(older) as engine:
        assert JobStore(engine).counts() == {"finished": 1}
        prune(engine, before=61)
        assert BatchStore(engine).page(None, 10) == []
