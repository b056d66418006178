"""Counts of jobs, what pruning and paging need, and PostgreSQL's column types."""

from alembic import op
from msgspec import msgpack
from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, Text, inspect, text

revision = "3"
down_revision = "2"

_ADD = """INSERT INTO job_counts VALUES (NEW.status, NEW.bulk, 1)
    ON CONFLICT (status, bulk) DO UPDATE SET jobs = job_counts.jobs + 1;"""
_SUBTRACT = "UPDATE job_counts SET jobs = jobs - 1 WHERE status = OLD.status AND bulk = OLD.bulk;"
_TRIGGERS = {
    "count_new_job": ("INSERT", _ADD),
    "count_changed_job": ("UPDATE OF status", _SUBTRACT + _ADD),
    "count_deleted_job": ("DELETE", _SUBTRACT),
}


def upgrade() -> None:
    db = op.get_bind()
    op.create_table(
        "job_counts",
        Column("status", Text, primary_key=True),
        Column("bulk", Boolean, primary_key=True),
        Column("jobs", BigInteger, nullable=False),
    )
    if db.dialect.name == "postgresql":
        _match_sqlite()
    op.execute("INSERT INTO job_counts SELECT status, bulk, count(*) FROM jobs GROUP BY status, bulk")
    for name, (change, body) in _TRIGGERS.items():
        action = f"BEGIN {body} END"
        if db.dialect.name == "postgresql":
            op.execute(f"CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN {body} RETURN NULL; END'")
            action = f"EXECUTE FUNCTION {name}()"
        op.execute(f"CREATE TRIGGER {name} AFTER {change} ON jobs FOR EACH ROW {action}")
    op.create_index("jobs_by_status", "jobs", ["status", "number"])
    op.create_index("jobs_by_model", "jobs", ["model", "number"])
    op.create_index("jobs_by_end", "jobs", ["ended"])
    op.add_column("batches", Column("ended", Double))
    for id, progress in db.execute(text("SELECT id, progress FROM batches WHERE NOT active")).all():
        ended = msgpack.decode(progress)["ended"]
        db.execute(text("UPDATE batches SET ended = :ended WHERE id = :id"), {"id": id, "ended": ended})


def _match_sqlite() -> None:
    """There every integer has 64 bits, and text is ordered by its bytes."""
    tables = ["jobs", "job_counts", "models", "epochs", "files", "file_chunks", "batches", "batch_entries"]
    for (_, table), columns in inspect(op.get_bind()).get_multi_columns(filter_names=tables).items():
        changes = [
            f'ALTER "{column["name"]}" TYPE {wider}'
            for column in columns
            for kind, wider in ((Integer, "bigint"), (Text, 'text COLLATE "C"'))
            if isinstance(column["type"], kind)
        ]
        op.execute(f"ALTER TABLE {table} {', '.join(changes)}")
    op.execute("ALTER SEQUENCE jobs_number_seq AS bigint")
