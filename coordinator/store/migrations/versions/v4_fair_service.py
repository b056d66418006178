"""Each job's lane in the queue and the identity of its model, a table for long plans, and the cluster's incidents."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Integer, LargeBinary, Text

revision = "4"
down_revision = "3"


def upgrade() -> None:
    number = Integer().with_variant(BigInteger(), "postgresql")
    string = Text().with_variant(Text(collation="C"), "postgresql")
    op.add_column("jobs", Column("lane", number, nullable=False, server_default="0"))
    # Left null: the earlier fingerprints only sampled the weights, and left the precision out.
    op.add_column("jobs", Column("fingerprint", string))
    op.create_index("jobs_by_lane", "jobs", ["status", "checked", "model", "lane", "number"])
    op.create_table("long_plans", Column("job", string, primary_key=True), Column("plan", LargeBinary, nullable=False))
    op.create_table(
        "incidents",
        Column("number", number, primary_key=True),
        Column("time", Double, nullable=False),
        Column("message", LargeBinary, nullable=False),
    )
