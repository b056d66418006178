import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from towline.coordinator.store.database import StoreError, open_database
from towline.coordinator.store.schema import metadata


def test_the_migrations_build_the_schema(tmp_path):
    with open_database(tmp_path) as engine, engine.connect() as db:
        assert compare_metadata(MigrationContext.configure(db), metadata) == []


def test_a_folder_serves_one_coordinator_at_a_time(tmp_path):
    with open_database(tmp_path), pytest.raises(StoreError, match="Another coordinator"), open_database(tmp_path):
        pass


def test_a_newer_releases_folder_is_left_alone(tmp_path):
    with open_database(tmp_path) as engine, engine.begin() as db:
        db.exec_driver_sql("UPDATE alembic_version SET version_num = '999'")
    with pytest.raises(StoreError, match="newer Towline"), open_database(tmp_path):
        pass


def test_a_file_that_is_no_database_is_named_and_kept(tmp_path):
    (tmp_path / "towline.db").write_text("notes" * 100)
    with pytest.raises(StoreError, match="not a database"), open_database(tmp_path):
        pass
    assert (tmp_path / "towline.db").read_text() == "notes" * 100
