"""Deletes data that is older than `--keep-days`. Any thread may search for it; only the core's writes."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import Column, ColumnElement, Delete, Engine, Update, and_, exists, func, or_, select

from .schema import batches, epochs, files, jobs, long_plans


@dataclass(frozen=True)
class _Kind:
    key: Column[Any]
    is_old: ColumnElement[bool]
    removal: Delete | Update
    at_once: int = 100


class Retention:
    """Searching can take long, so it is separate from deleting, which takes one short transaction."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def next_removal(self, before: float) -> Delete | Update | None:
        """A statement that deletes a slice of what ended before that time."""
        with self._engine.connect() as db:
            for kind in _kinds(before):
                if keys := db.scalars(select(kind.key).where(kind.is_old).limit(kind.at_once)).all():
                    return kind.removal.where(kind.key.in_(keys), kind.is_old)  # a new batch may want a file by then
        return None

    def remove(self, removal: Delete | Update) -> None:
        with self._engine.begin() as db:
            db.execute(removal)


def _kinds(before: float) -> list[_Kind]:
    unneeded = or_(jobs.c.batch.is_(None), jobs.c.batch.not_in(select(batches.c.id).where(batches.c.active)))
    unnamed = files.c.id.not_in(select(batches.c.input_file))
    undated = and_(files.c.listed, files.c.expires.is_(None))
    blob = and_(~files.c.listed, files.c.expires.is_(None), files.c.purpose != "", files.c.created < before)
    jobless = ~exists().where(jobs.c.id == files.c.purpose)
    newest = select(func.max(epochs.c.epoch)).correlate(None).scalar_subquery()
    return [
        _Kind(jobs.c.number, and_(jobs.c.ended < before, unneeded), jobs.delete()),
        _Kind(long_plans.c.job, ~exists().where(jobs.c.id == long_plans.c.job), long_plans.delete(), at_once=4),
        _Kind(batches.c.id, batches.c.ended < before, batches.delete()),
        # Expiring it leaves its chunks to `FileStore.sweep`, which waits for downloads.
        _Kind(files.c.id, and_(undated, files.c.created < before, unnamed), files.update().values(expires=0)),
        _Kind(files.c.id, and_(blob, jobless), files.update().values(expires=0)),
        _Kind(epochs.c.epoch, and_(epochs.c.pipeline.is_(None), epochs.c.epoch < newest), epochs.delete()),
    ]
