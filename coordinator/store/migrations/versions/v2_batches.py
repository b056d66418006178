"""Files and batches."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, LargeBinary, Text

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.create_table(
        "files",
        Column("id", Text, primary_key=True),
        Column("listed", Boolean, nullable=False),
        Column("name", LargeBinary, nullable=False),
        Column("purpose", Text, nullable=False),
        Column("size", BigInteger, nullable=False),
        Column("created", Double, nullable=False),
        Column("expires", Double),
    )
    op.create_index("files_by_expiry", "files", ["expires"])
    op.create_table(
        "file_chunks",
        Column("file", Text, primary_key=True),
        Column("start", BigInteger, primary_key=True, autoincrement=False),
        Column("data", LargeBinary, nullable=False),
    )
    op.create_table(
        "batches",
        Column("id", Text, primary_key=True),
        Column("input_file", Text, nullable=False),
        Column("active", Boolean, nullable=False),
        Column("ordered", LargeBinary, nullable=False),
        Column("progress", LargeBinary, nullable=False),
        Column("stop", LargeBinary),
    )
    op.create_index("batches_active", "batches", ["active"])
    op.create_table(
        "batch_entries",
        Column("batch", Text, primary_key=True),
        Column("line", Integer, primary_key=True, autoincrement=False),
        Column("custom_id", LargeBinary),
        Column("job", Text),
        Column("problem", LargeBinary),
    )
    op.create_index("batch_entries_by_custom_id", "batch_entries", ["batch", "custom_id", "line"])
