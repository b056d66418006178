"""State folders that releases have written, which this one must open whole, as the operators'."""

import json
import shutil
import sqlite3
import time
from contextlib import closing
from functools import partial
from unittest import mock

import pytest
from alembic import command
from alembic.config import Config
from msgspec import msgpack
from sqlalchemy import MetaData, create_engine, make_url, select, text

from tests.coordinator.write_state import KEYED, LONG, STATES, answers, start_worker
from tests.support.batches import ended, openai_client, read_lines
from tests.support.users import WORKERS_TOKEN, add_user, bearer, guarded_cluster
from towline.comm.messages import Report


def set_clock(now):
    """Back to when the state was written, or one day its batch would expire and its results be pruned."""
    real, ahead = time.time, time.time() - now
    mock.patch("time.time", lambda: real() - ahead).start()


def holds(new, old):
    """A later release may say more, but nothing else."""
    if isinstance(old, dict) and isinstance(new, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    return new == old


def copy_to_postgres(database, url):
    """Its rows, in the tables of the release that wrote them."""
    source = create_engine(f"sqlite:///{database}")
    target = create_engine(make_url(url).set(drivername="postgresql+psycopg"))
    with source.connect() as old, target.begin() as new:
        config = Config(attributes={"connection": new})
        config.set_main_option("script_location", "towline.coordinator.store:migrations")
        command.upgrade(config, old.scalar(text("SELECT version_num FROM alembic_version")))
        tables = MetaData()
        tables.reflect(new)
        for name, table in tables.tables.items():
            rows = old.execute(select(table)).mappings().all()
            if rows and name not in ("alembic_version", "job_counts"):  # triggers fill the second
                new.execute(table.insert(), rows)
        new.execute(text("SELECT setval('jobs_number_seq', max(number)) FROM jobs"))
    source.dispose()
    target.dispose()


def say_goodbye(cluster, database):
    """In the name of the worker that ran when the state was written."""
    with closing(sqlite3.connect(f"file:{database}?immutable=1", uri=True)) as db:
        (pipeline,) = db.execute("SELECT pipeline FROM epochs WHERE epoch = 2").fetchone()
    incarnation = msgpack.decode(pipeline)["workers"][0]["incarnation"]
    report = msgpack.encode(Report(worker="only", incarnation=incarnation, serial=0, state="spare"))
    assert cluster.post("/workers/leave", data=report, headers=bearer(WORKERS_TOKEN)).ok


@pytest.fixture
def cluster(tmp_path):
    with guarded_cluster(tmp_path / "state") as cluster:
        yield cluster


@pytest.mark.parametrize(
    ("release", "store"), [*((folder.name, "sqlite") for folder in sorted(STATES.iterdir())), ("0.1.0", "postgres")]
)
def test_all_is_there_and_the_unfinished_work_completes(request, cluster, release, store):
    folder, flags = STATES / release, ["--silence-timeout", 120]
    known = json.loads((folder / "known.json").read_text())
    jobs, before = known["jobs"], known["answers"]
    cluster.state.mkdir()
    shutil.copy(folder / "towline.db", cluster.state)
    if store == "postgres":
        flags += ["--database", url := request.getfixturevalue("postgres").url]
        copy_to_postgres(cluster.state / "towline.db", url)
        (cluster.state / "towline.db").unlink()
    written = max(answer["created_at"] for answer in before.values())
    client = openai_client(cluster.start_coordinator(*flags, before=partial(set_clock, written)))

    half, found = before[f"/jobs/{jobs['half']}"], answers(cluster)
    del half["progress"]["completion_tokens"]  # its last epoch's tokens were still on the worker
    assert found.keys() == before.keys()
    for path, answer in before.items():
        answer.pop("waiting_for", None)
        assert holds(found[path], answer | {"user": None}), path
    assert 0 < cluster.job(jobs["half"])["progress"]["completion_tokens"] < LONG["max_tokens"]
    view = cluster.view()
    assert view["jobs"] == {"submitted": 5, "running": 1, "finished": 5, "failed": 1, "cancelled": 1}
    assert [(pipeline["epoch"], pipeline["workers"]) for pipeline in view["pipelines"]] == [(2, ["only"])]
    assert cluster.post("/tokenize", {"prompt": "Hello"}).json()["tokens"]
    assert cluster.post("/jobs", KEYED, headers={"Idempotency-Key": "kept"}).json()["id"] == jobs["keyed"]
    assert "event: tokens" in cluster.get(f"/jobs/{jobs['chat']}/events").text
    user = add_user(cluster, "ann")
    assert answers(user) == {}
    assert {user.get(path).status_code for path in before} == {404}
    assert user.post("/jobs", KEYED, headers={"Idempotency-Key": "kept"}).json()["id"] != jobs["keyed"]

    if store == "postgres":  # or its successor would wait for its id
        say_goodbye(cluster, folder / "towline.db")
    start_worker(cluster, folder / "model")
    assert cluster.view()["pipelines"][0]["epoch"] == 3
    for unfinished, twin in (("half", "undisturbed"), ("queued", "chat")):
        assert cluster.result(jobs[unfinished])["choices"] == cluster.result(jobs[twin])["choices"]
    batch = ended(client, client.batches.list().data[0])
    assert [line["custom_id"] for line in read_lines(client, batch.output_file_id)] == ["r0", "r1", "r2"]
    assert cluster.job(jobs["unchecked"])["status"] == "submitted"
