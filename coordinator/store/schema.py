"""The tables. A change here needs a migration; a test compares the two."""

from typing import Any, TypeVar

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    Dialect,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Select,
    Table,
    Text,
    TypeDecorator,
    true,
)

Query = TypeVar("Query", bound=Select[*tuple[Any, ...]])


class _WithNul(TypeDecorator[str]):
    """PostgreSQL's text cannot hold NUL. This escaping of it keeps the sort order."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and value.replace("\1", "\1\2").replace("\0", "\1\1")

    def process_result_value(self, value: str | None, dialect: Dialect) -> str | None:
        return value and value.replace("\1\1", "\0").replace("\1\2", "\1")


# Column types under which PostgreSQL behaves as SQLite does.
String = Text().with_variant(_WithNul(collation="C"), "postgresql")  # any text, in the order of its bytes
Number = Integer().with_variant(BigInteger(), "postgresql")  # 64 bits


def owned_by(table: Table, owner: str | None) -> ColumnElement[bool]:
    """None stands for every owner."""
    return true() if owner is None else table.c.owner == owner


def listed_for(owner: str | None, query: Query, order: Column[Any], descending: bool = True) -> Query:
    """One owner's rows or everyone's, sorted so that no index in order of `order` alone can serve an owner's.

    Given `owner = x`, PostgreSQL drops the owner from the sort, and may then filter its way through all others' rows.
    """
    columns = [order]
    if owner is not None:
        query, columns = query.where(order.table.c.owner.in_([owner, owner])), [order.table.c.owner, order]
    return query.order_by(*(column.desc() if descending else column for column in columns))


metadata = MetaData()

jobs = Table(
    "jobs",
    metadata,
    Column("number", Number, primary_key=True),  # the order of submission
    Column("id", String, nullable=False),
    Column("status", String, nullable=False),
    Column("model", String),
    Column("checked", Boolean, nullable=False),  # has a `JobSpec`
    Column("bulk", Boolean, nullable=False),  # has a batch
    Column("batch", String),
    Column("attached", Boolean, nullable=False),
    Column("idempotency_key", String),
    Column("epoch", Number),
    Column("created", Double, nullable=False),
    Column("started", Double),
    Column("ended", Double),
    Column("prompt_tokens", Number),
    Column("generated_tokens", Number, nullable=False),
    Column("preview", LargeBinary, nullable=False),  # UTF-8; users' text can hold NUL, which not every database takes
    Column("problem", LargeBinary),  # MessagePack, like `plan` and `transcript`
    Column("request", LargeBinary, nullable=False),  # JSON, as it was sent
    Column("plan", LargeBinary),  # its `JobSpec`, unless that is in `long_plans`
    Column("transcript", LargeBinary),  # the tokens delivered when its last epoch ended
    Column("result", LargeBinary),  # JSON
    Column("lane", Number, nullable=False, server_default="0"),  # see `lane_of`
    Column("fingerprint", String),  # of the model that it was checked against
    Column("owner", String, nullable=False, server_default=""),  # a user's name, or `OPERATORS`
    Index("jobs_by_id", "id", unique=True),
    Index("jobs_by_idempotency_key", "idempotency_key", "owner", unique=True),
    Index("jobs_by_owner", "owner", "number"),
    Index("jobs_by_owner_and_status", "owner", "status", "number"),
    Index("jobs_queue", "status", "checked", "model", "bulk", "owner", "number"),
    Index("jobs_by_lane", "status", "checked", "model", "lane", "owner", "number"),
    Index("jobs_by_batch", "batch", "status"),
    Index("jobs_by_status", "status", "number"),
    Index("jobs_by_model", "model", "number"),
    Index("jobs_by_end", "ended"),
    sqlite_autoincrement=True,
)

# Long specs are kept apart from their jobs, since SQLite copies all of a row at each change.
long_plans = Table(
    "long_plans",
    metadata,
    Column("job", String, primary_key=True),
    Column("plan", LargeBinary, nullable=False),
)

# Triggers on `jobs` keep this true.
job_counts = Table(
    "job_counts",
    metadata,
    Column("status", String, primary_key=True),
    Column("bulk", Boolean, primary_key=True),
    Column("jobs", BigInteger, nullable=False),
)

api_keys = Table(
    "api_keys",
    metadata,
    Column("name", String, primary_key=True),
    Column("role", String, nullable=False),
    Column("digest", LargeBinary, nullable=False),
    Column("created", Double, nullable=False),
)

identity = Table(
    "identity",
    metadata,
    Column("name", String, primary_key=True),
    Column("value", LargeBinary, nullable=False),
)

# Each owner's waiting jobs, those of batches aside. Triggers keep this true too.
queue_lengths = Table(
    "queue_lengths",
    metadata,
    Column("owner", String, primary_key=True),
    Column("jobs", BigInteger, nullable=False),
)

invites = Table(
    "invites",
    metadata,
    Column("id", String, primary_key=True),
    Column("digest", LargeBinary, nullable=False),  # of its token
    Column("url", String, nullable=False),
    Column("created", Double, nullable=False),
    Column("expires", Double),
    Column("revoked", Double),
)

# The workers and relays that have joined by an invite, which may come back after it has expired.
admissions = Table(
    "admissions",
    metadata,
    Column("number", Number, primary_key=True),
    Column("invite", String, nullable=False),
    Column("credential", LargeBinary, nullable=False),  # a digest
    Column("worker", String, nullable=False),
)

models = Table(
    "models",
    metadata,
    Column("name", String, primary_key=True),
    Column("created", Double, nullable=False),
    Column("card", LargeBinary, nullable=False),  # `ModelMetadata` as MessagePack
)

# One row for each set of weights that an operator has requested, until they have finished their last job.
model_requests = Table(
    "model_requests",
    metadata,
    Column("key", String, primary_key=True),
    Column("request", LargeBinary, nullable=False),  # `ModelRequest` as MessagePack
    Column("card", LargeBinary),  # as in `models`, once a worker has opened it
)

retired_models = Table("retired_models", metadata, Column("name", String, primary_key=True))

# The newest row is never deleted, so no epoch's number is used twice.
epochs = Table(
    "epochs",
    metadata,
    Column("epoch", Number, primary_key=True, autoincrement=False),
    Column("pipeline", LargeBinary),  # MessagePack; null once it has ended
)

incidents = Table(
    "incidents",
    metadata,
    Column("number", Number, primary_key=True),
    Column("time", Double, nullable=False),
    Column("message", LargeBinary, nullable=False),  # UTF-8
)

files = Table(
    "files",
    metadata,
    Column("id", String, primary_key=True),
    Column("listed", Boolean, nullable=False),  # all its chunks are there
    Column("name", LargeBinary, nullable=False),  # UTF-8
    Column("purpose", String, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("created", Double, nullable=False),
    Column("expires", Double),
    Column("owner", String, nullable=False, server_default=""),
    Index("files_by_expiry", "expires"),
    Index("files_by_owner", "owner", "id"),
)

file_chunks = Table(
    "file_chunks",
    metadata,
    Column("file", String, primary_key=True),
    Column("start", BigInteger, primary_key=True, autoincrement=False),
    Column("data", LargeBinary, nullable=False),
)

batches = Table(
    "batches",
    metadata,
    Column("id", String, primary_key=True),
    Column("input_file", String, nullable=False),
    Column("active", Boolean, nullable=False),
    Column("ordered", LargeBinary, nullable=False),  # MessagePack, like `progress` and `stop`
    Column("progress", LargeBinary, nullable=False),
    Column("stop", LargeBinary),
    Column("ended", Double),
    Column("owner", String, nullable=False, server_default=""),
    Index("batches_active", "active"),
    Index("batches_by_owner", "owner", "id"),
)

# The requests that have been read from a batch's input file, and are not yet in its output or error file.
batch_entries = Table(
    "batch_entries",
    metadata,
    Column("batch", String, primary_key=True),
    Column("line", Number, primary_key=True, autoincrement=False),
    Column("custom_id", LargeBinary),  # UTF-8
    Column("job", String),
    Column("problem", LargeBinary),  # MessagePack
    Index("batch_entries_by_custom_id", "batch", "custom_id", "line"),
)
