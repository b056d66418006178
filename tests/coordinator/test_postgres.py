"""What only a database server can do to a coordinator: be absent, refuse it, restart, or lose an answer."""

import sys
import traceback
from contextlib import contextmanager
from functools import partial

import pytest
from sqlalchemy.exc import DBAPIError, OperationalError

from tests.support.cluster import free_port, wait_for
from tests.support.forwarder import Forwarder
from towline.coordinator.protocol.job import Job
from towline.coordinator.store.database import location_of, open_database
from towline.coordinator.store.errors import StoreError
from towline.coordinator.store.jobs import JobStore, Submission


def add(engine, id):
    JobStore(engine).add([Submission(Job(id=id, model="m", created=0.0), b"{}", "")])


def stored(postgres):
    return [id for (id,) in postgres.execute("SELECT id FROM jobs ORDER BY number")]


def refusal(tmp_path, url):
    with pytest.raises(StoreError) as caught, open_database(tmp_path, url):
        pass
    assert "secret" not in "".join(traceback.format_exception_only(caught.value))
    return str(caught.value)


def test_both_spellings_of_a_url_work_and_its_location_is_told_without_the_password(tmp_path, postgres):
    with open_database(tmp_path / "unused", postgres.url.replace("postgresql:", "postgres:")) as engine:
        assert location_of(engine) == f"postgresql://127.0.0.1:{postgres.port}/postgres"
    assert not (tmp_path / "unused").exists()


def test_a_server_that_cannot_be_used_is_named_with_the_cause_and_never_the_password(tmp_path, postgres_server):
    url, port = postgres_server.url, str(postgres_server.port)
    assert "password authentication failed" in refusal(tmp_path, url.replace("tow-secret", "wrong-secret"))
    assert "Connection refused" in refusal(tmp_path, url.replace(port, str(free_port())))
    assert '"absent" does not exist' in refusal(tmp_path, url.removesuffix("postgres") + "absent")
    assert "takes a URL like" in refusal(tmp_path, url.replace("postgresql:", "mysql:"))
    for password in ("a@secret", "secret/a", "1/secret", "%secret", "a/b?secret", "%ffsecret"):
        assert "%40" in refusal(tmp_path, url.replace("tow-secret", password))


def test_a_missing_driver_is_named_with_its_remedy(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    monkeypatch.delitem(sys.modules, "towline.coordinator.store.postgres", raising=False)
    assert '".[postgres]"' in refusal(tmp_path, "postgresql://towline:secret@127.0.0.1/towline")


def test_a_coordinator_that_was_replaced_while_cut_off_never_writes_again(tmp_path, postgres):
    with open_database(tmp_path, postgres.url) as old:
        postgres.cut_connections()
        with open_database(tmp_path, postgres.url) as new:
            for _ in range(2):  # on its dead connection, then on a fresh one
                with pytest.raises(OperationalError):
                    add(old, "old")
            add(new, "new")
        with pytest.raises(OperationalError, match="another coordinator has used"):
            add(old, "old")
    assert stored(postgres) == ["new"]


def test_a_commit_whose_answer_is_lost_fails_only_if_it_did_not_land(tmp_path, postgres):
    due = set()

    def cut(way, data):
        """Hangs up on the next COMMIT: "before" the server has it, or "after" it has answered."""
        if way in due and b"COMMIT" in data:
            due.remove(way)
            return b""
        return None

    with Forwarder(postgres.port, partial(cut, "after"), partial(cut, "before")) as forwarder:
        url = postgres.url.replace(str(postgres.port), str(forwarder.port))
        with open_database(tmp_path, url) as engine:
            due.add("after")
            add(engine, "landed")
            assert forwarder.breaks == 1
            due.add("before")
            with pytest.raises(OperationalError):
                add(engine, "lost")
            add(engine, "next")
    assert stored(postgres) == ["landed", "next"]


@contextmanager
def read_only(postgres):
    """As a managed server makes itself when its disk fills. Sessions that start meanwhile stay so."""
    postgres.execute("ALTER DATABASE postgres SET default_transaction_read_only = on")
    try:
        yield
    finally:
        postgres.execute("BEGIN READ WRITE; ALTER DATABASE postgres RESET default_transaction_read_only; COMMIT")


def test_a_read_only_server_is_refused_at_the_start_as_that(tmp_path, postgres):
    with read_only(postgres):
        assert "it is read-only" in (message := refusal(tmp_path, postgres.url))
    assert "primary" in message and "password" not in message


def test_a_server_that_turns_read_only_gives_503_with_the_cause_until_it_is_mended(cluster, postgres):
    def upload():
        return cluster.request("POST", "/v1/files", data={"purpose": "batch"}, files={"file": ("a.jsonl", b"{}")})

    def refused_as_read_only():
        reply = upload()
        assert reply.status_code == 503, reply.text
        return "read-only transaction" in reply.json()["error"]["message"]

    cluster.start_coordinator(env={"TOWLINE_DATABASE": postgres.url})
    with read_only(postgres):
        ours = "pg_stat_activity WHERE application_name = 'towline'"
        postgres.execute(f"SELECT pg_terminate_backend(pid, 60000) FROM {ours}")
        wait_for(refused_as_read_only, "the connections to be made anew")
        assert cluster.get("/v1/files").json()["data"] == []
    wait_for(lambda: upload().ok, "writes to work again")
    assert not any("Traceback" in line for line in cluster.coordinator.lines)


@pytest.mark.parametrize("state", ["insufficient_privilege", "data_corrupted", "unique_violation"])
def test_a_servers_refusals_count_as_an_outage_and_our_own_mistakes_do_not(tmp_path, postgres, state):
    with open_database(tmp_path, postgres.url) as engine, pytest.raises(DBAPIError) as caught, engine.begin() as db:
        db.exec_driver_sql(f"DO $$ BEGIN RAISE {state}; END $$")
    assert isinstance(caught.value, OperationalError) == (state != "unique_violation")
