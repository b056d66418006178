"""Owners of jobs, files and batches; users' keys, invites, the coordinator's own secrets, and requested models."""

from alembic import op
from sqlalchemy import Column, Text

revision = "5"
down_revision = "4"

string = Text().with_variant(Text(collation="C"), "postgresql")


def upgrade() -> None:
    for table in ("jobs", "files", "batches"):  # what is there already belongs to the operators
        op.add_column(table, Column("owner", string, nullable=False, server_default=""))
