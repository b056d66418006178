"""Jobs, models and epochs."""

from alembic import op
from sqlalchemy import Boolean, Column, Double, Integer, LargeBinary, Text

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "jobs",
        Column("number", Integer, primary_key=True),
        Column("id", Text, nullable=False),
        Column("status", Text, nullable=False),
        Column("model", Text),
        Column("checked", Boolean, nullable=False),
        Column("bulk", Boolean, nullable=False),
        Column("batch", Text),
        Column("attached", Boolean, nullable=False),
        Column("idempotency_key", Text),
        Column("epoch", Integer),
        Column("created", Double, nullable=False),
        Column("started", Double),
        Column("ended", Double),
        Column("prompt_tokens", Integer),
        Column("generated_tokens", Integer, nullable=False),
        Column("preview", LargeBinary, nullable=False),
        Column("problem", LargeBinary),
        Column("request", LargeBinary, nullable=False),
        Column("plan", LargeBinary),
        Column("transcript", LargeBinary),
        Column("result", LargeBinary),
        sqlite_autoincrement=True,
    )
    op.create_index("jobs_by_id", "jobs", ["id"], unique=True)
    op.create_index("jobs_by_idempotency_key", "jobs", ["idempotency_key"], unique=True)
    op.create_index("jobs_queue", "jobs", ["status", "checked", "model", "bulk", "number"])
    op.create_index("jobs_by_batch", "jobs", ["batch", "status"])
    op.create_table(
        "models",
        Column("name", Text, primary_key=True),
        Column("created", Double, nullable=False),
        Column("card", LargeBinary, nullable=False),
    )
    op.create_table(
        "epochs",
        Column("epoch", Integer, primary_key=True, autoincrement=False),
        Column("pipeline", LargeBinary),
    )
