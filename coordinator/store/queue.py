"""Reads the waiting jobs by owner. No query's cost grows with their number.

Each seeks to a (lane, owner) in `jobs_queue` or `jobs_by_lane` and reads on, maybe into the next owner's rows. Asked
for an equal lane and owner, PostgreSQL may take another index that is in order of `number`, and filter all of that.
"""

import random
from collections.abc import Generator
from itertools import takewhile
from typing import Any

from sqlalchemy import ColumnElement, Connection, Engine, Row, Select, Text, bindparam, case, literal, select, tuple_

from ..access import OPERATORS
from ..protocol.job import BATCH_LANE, Lane
from .schema import String, jobs


class _Queries:
    """Over one index, whose `column` takes the parameter "key". Built once, as that costs more than running them."""

    def __init__(self, column: ColumnElement[Any], checked: bool = True, has_model: bool = True) -> None:
        key, position = bindparam("key", type_=column.type), tuple_(column, jobs.c.owner)
        model = jobs.c.model == bindparam("model") if has_model else jobs.c.model.is_(None)

        def ordered(*columns: Any) -> Select[*tuple[Any, ...]]:
            waiting = select(*columns).where(jobs.c.status == "submitted", jobs.c.checked == checked, model)
            return waiting.order_by(jobs.c.model, column, jobs.c.owner, jobs.c.number)

        owner = bindparam("owner", type_=String)
        is_own = ((column == key) & (jobs.c.owner == owner)).label("is_own")
        wanted = ordered(jobs.c.id, jobs.c.prompt_tokens, is_own) if checked else ordered(jobs, is_own)
        self.oldest = wanted.where(position >= tuple_(key, owner)).limit(bindparam("limit"))

        # A loose index scan, which seeks from each owner to the next. It gives null after the last.
        one = ordered(case((column == key, jobs.c.owner))).limit(1)
        first = one.where(position >= tuple_(key, literal(OPERATORS, String))).scalar_subquery()
        found = select(first.label("owner")).cte(recursive=True)
        after = found.c.owner.concat(literal("\1", Text))  # with `>`, SQLite would step through that owner's rows
        following = one.where(position >= tuple_(key, after)).correlate(found).scalar_subquery()
        found = found.union_all(select(following).where(found.c.owner.is_not(None)))
        self.owners = select(found.c.owner).where(found.c.owner.is_not(None))


_BY_BULK, _BY_LANE = _Queries(jobs.c.bulk), _Queries(jobs.c.lane)
_UNCHECKED = {has_model: _Queries(jobs.c.bulk, False, has_model) for has_model in (False, True)}


class QueueStore:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def owners(self, model: str, lane: Lane) -> list[str]:
        queries, key = _index_for(lane)
        with self._engine.connect() as db:
            return list(db.scalars(queries.owners, {"model": model, "key": key}))

    def oldest(self, model: str, lane: Lane, owner: str, limit: int) -> dict[str, int]:
        """Their ids, each with its number of prompt tokens."""
        queries, key = _index_for(lane)
        with self._engine.connect() as db:
            rows = db.execute(queries.oldest, {"model": model, "key": key, "owner": owner, "limit": limit})
            return {row.id: row.prompt_tokens for row in rows if row.is_own}


def unchecked_rows(db: Connection, model: str | None, limit: int) -> Generator[Row[*tuple[Any, ...]]]:
    """Each owner's oldest, and batch work only if there is no other. Shuffled, since a reader may stop early."""
    queries = _UNCHECKED[model is not None]
    for bulk in (False, True):
        key = {"model": model, "key": bulk}
        owners = list(db.scalars(queries.owners, key))
        for owner in random.sample(owners, min(limit, len(owners))):
            own = key | {"owner": owner, "limit": max(1, limit // len(owners))}
            with db.execute(queries.oldest.execution_options(yield_per=4), own) as rows:
                yield from takewhile(lambda row: row.is_own, rows)
        if owners:
            return


def _index_for(lane: Lane) -> tuple[_Queries, int]:
    return (_BY_LANE, lane) if lane else (_BY_BULK, lane == BATCH_LANE)
