"""Owners of jobs, files and batches; users' keys, invites, the coordinator's own secrets, and requested models."""

from alembic import op
from sqlalchemy import Column, Double, LargeBinary, Text

revision = "5"
down_revision = "4"

string = Text().with_variant(Text(collation="C"), "postgresql")


def upgrade() -> None:
    for table in ("jobs", "files", "batches"):  # what is there already belongs to the operators
        op.add_column(table, Column("owner", string, nullable=False, server_default=""))
    op.drop_index("jobs_by_idempotency_key", "jobs")
    op.create_index("jobs_by_idempotency_key", "jobs", ["idempotency_key", "owner"], unique=True)
    op.create_index("jobs_by_owner", "jobs", ["owner", "number"])
    op.create_index("jobs_by_owner_and_status", "jobs", ["owner", "status", "number"])
    op.create_index("files_by_owner", "files", ["owner", "id"])
    op.create_index("batches_by_owner", "batches", ["owner", "id"])
    op.create_table(
        "api_keys",
        Column("name", string, primary_key=True),
        Column("role", string, nullable=False),
        Column("digest", LargeBinary, nullable=False),
        Column("created", Double, nullable=False),
    )
    op.create_table("identity", Column("name", string, primary_key=True), Column("value", LargeBinary, nullable=False))
