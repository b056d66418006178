"""Stored model cards, epochs and incidents."""

from msgspec import msgpack
from sqlalchemy import Engine, func, select

from ...comm.messages import ModelMetadata
from ..cluster.membership import Pipeline
from ..protocol.model import Model
from .schema import epochs, incidents, models


class ClusterStore:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def models(self) -> list[Model]:
        with self._engine.connect() as db:
            rows = db.execute(select(models).order_by(models.c.created)).all()
        return [Model(row.name, msgpack.decode(row.card, type=ModelMetadata), row.created) for row in rows]

    def put_model(self, model: Model) -> None:
        with self._engine.begin() as db:
            db.execute(models.delete().where(models.c.name == model.name))
            db.execute(
                models.insert().values(name=model.name, created=model.created, card=msgpack.encode(model.metadata))
            )

    def pipelines(self) -> list[Pipeline]:
        with self._engine.connect() as db:
            stored = db.scalars(select(epochs.c.pipeline).where(epochs.c.pipeline.is_not(None)))
            return [msgpack.decode(pipeline, type=Pipeline) for pipeline in stored]

    def next_epoch(self) -> int:
        with self._engine.connect() as db:
            return int(db.scalar(select(func.max(epochs.c.epoch))) or 0) + 1

    def begin_epoch(self, pipeline: Pipeline) -> None:
        with self._engine.begin() as db:
            db.execute(epochs.insert().values(epoch=pipeline.epoch, pipeline=msgpack.encode(pipeline)))

    def end_epoch(self, epoch: int) -> None:
        with self._engine.begin() as db:
            db.execute(epochs.update().where(epochs.c.epoch == epoch).values(pipeline=None))

    def incidents(self) -> list[tuple[float, str]]:
        """Their times and messages, oldest first."""
        with self._engine.connect() as db:
            return [
                (row.time, row.message.decode()) for row in db.execute(select(incidents).order_by(incidents.c.number))
            ]

    def add_incident(self, time: float, message: str, keep: int) -> None:
        newest = select(incidents.c.number).order_by(incidents.c.number.desc()).limit(keep)
        with self._engine.begin() as db:
            db.execute(incidents.insert().values(time=time, message=message.encode()))
            db.execute(incidents.delete().where(incidents.c.number.not_in(newest)))
