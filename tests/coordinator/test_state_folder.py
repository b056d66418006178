"""Who can read a state folder, and what becomes of a damaged one."""

import os
import stat
from pathlib import Path

import pytest
from sqlalchemy.exc import OperationalError

from towline.coordinator.store.database import open_database

PRIVATE = dict.fromkeys(["lock", "towline.db", "towline.db-shm", "towline.db-wal"], 0o600)


@pytest.fixture
def folder(tmp_path):
    before = os.umask(0o022)
    tmp_path.chmod(0o755)
    yield tmp_path
    os.umask(before)


def modes(folder):
    return {file.name: stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()}


def test_files_in_a_folder_that_all_can_read_are_private(folder):
    with open_database(folder):
        assert modes(folder) == PRIVATE
    assert stat.S_IMODE(folder.stat().st_mode) == 0o755  # it may hold other things


def test_readable_files_that_a_crash_left_become_private_and_lose_nothing(folder):
    with open_database(folder) as engine:
        with engine.begin() as db:
            db.exec_driver_sql("CREATE TABLE kept AS SELECT 'a prompt'")
        left = {file: file.read_bytes() for file in folder.iterdir()}
    for file, content in left.items():
        file.write_bytes(content)
        file.chmod(0o644)
    with open_database(folder) as engine, engine.connect() as db:
        assert db.exec_driver_sql("SELECT * FROM kept").scalar() == "a prompt"
        assert modes(folder) == PRIVATE


def test_a_file_system_without_modes_still_holds_a_store(folder, monkeypatch):
    def refuse(*_):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(Path, "chmod", refuse)
    with open_database(folder) as engine, engine.connect() as db:
        assert db.exec_driver_sql("SELECT count(*) FROM jobs").scalar() == 0


def test_damage_counts_as_an_outage_of_the_store(folder):
    with open_database(folder) as engine:
        engine.dispose()
        with (folder / "towline.db").open("r+b") as file:
            file.seek(4096)
            file.write(b"\xff" * 65536)
        with pytest.raises(OperationalError, match="malformed"), engine.connect() as db:
            db.exec_driver_sql("SELECT * FROM jobs").all()
