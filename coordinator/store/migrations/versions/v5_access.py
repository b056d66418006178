"""Owners of jobs, files and batches; users' keys, invites, the coordinator's own secrets, and requested models."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Integer, LargeBinary, Text

revision = "5"
down_revision = "4"

string = Text().with_variant(Text(collation="C"), "postgresql")


def upgrade() -> None:
    for table in ("jobs", "files", "batches"):  # what is there already belongs to the operators
        op.add_column(table, Column("owner", string, nullable=False, server_default=""))
    op.drop_index("jobs_by_idempotency_key", "jobs")
    op.create_index("jobs_by_idempotency_key", "jobs", ["idempotency_key", "owner"], unique=True)
    _queue_by_owner()
    op.create_index("jobs_by_owner", "jobs", ["owner", "number"])
    op.create_index("jobs_by_owner_and_status", "jobs", ["owner", "status", "number"])
    op.create_index("files_by_owner", "files", ["owner", "id"])
    op.create_index("batches_by_owner", "batches", ["owner", "id"])
    op.create_table(
        "model_requests",
        Column("key", string, primary_key=True),
        Column("request", LargeBinary, nullable=False),
        Column("card", LargeBinary),
    )
    op.create_table("retired_models", Column("name", string, primary_key=True))
    op.create_table(
        "api_keys",
        Column("name", string, primary_key=True),
        Column("role", string, nullable=False),
        Column("digest", LargeBinary, nullable=False),
        Column("created", Double, nullable=False),
    )
    op.create_table("identity", Column("name", string, primary_key=True), Column("value", LargeBinary, nullable=False))
    op.create_table(
        "invites",
        Column("id", string, primary_key=True),
        Column("digest", LargeBinary, nullable=False),
        Column("url", string, nullable=False),
        Column("created", Double, nullable=False),
        Column("expires", Double),
        Column("revoked", Double),
    )
    op.create_table(
        "admissions",
        Column("number", Integer().with_variant(BigInteger(), "postgresql"), primary_key=True),
        Column("invite", string, nullable=False),
        Column("credential", LargeBinary, nullable=False),
        Column("worker", string, nullable=False),
    )


def _queue_by_owner() -> None:
    for name, lane in (("jobs_queue", "bulk"), ("jobs_by_lane", "lane")):
        op.drop_index(name, "jobs")
        op.create_index(name, "jobs", ["status", "checked", "model", lane, "owner", "number"])
    op.create_table(
        "queue_lengths", Column("owner", string, primary_key=True), Column("jobs", BigInteger, nullable=False)
    )
    op.execute("INSERT INTO queue_lengths SELECT '', jobs FROM job_counts WHERE status = 'submitted' AND NOT bulk")
    add = """INSERT INTO queue_lengths VALUES (NEW.owner, 1)
        ON CONFLICT (owner) DO UPDATE SET jobs = queue_lengths.jobs + 1;"""
    subtract = "UPDATE queue_lengths SET jobs = jobs - 1 WHERE owner = OLD.owner;"
    for name, change, row, body in (
        ("queue_new_job", "INSERT", "NEW", add),
        ("queue_returned_job", "UPDATE OF status", "NEW", add),
        ("unqueue_changed_job", "UPDATE OF status", "OLD", subtract),
        ("unqueue_deleted_job", "DELETE", "OLD", subtract),
    ):
        action = f"BEGIN {body} END"
        if op.get_bind().dialect.name == "postgresql":
            op.execute(f"CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN {body} RETURN NULL; END'")
            action = f"EXECUTE FUNCTION {name}()"
        waits = f"{row}.status = 'submitted' AND NOT {row}.bulk"
        op.execute(f"CREATE TRIGGER {name} AFTER {change} ON jobs FOR EACH ROW WHEN ({waits}) {action}")
