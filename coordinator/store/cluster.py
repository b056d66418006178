"""The stored state of the cluster: model metadata, epochs and incidents."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from loguru import logger
from msgspec import Struct, msgpack
from sqlalchemy import Engine, func, select
from sqlalchemy.exc import DBAPIError

from ...comm.messages import Assignment, ModelMetadata, WorkerInfo, without_keys
from ..protocol.model import RegisteredModel
from .errors import cause_of
from .schema import epochs, incidents, models

_NUM_KEPT_INCIDENTS = 20
_LONGEST_MESSAGE = 4000


class Pipeline(Struct, frozen=True):
    """One epoch. It is stored, so a new field needs a default."""

    name: str
    epoch: int
    model: str  # its name, or a requested model's key
    workers: list[WorkerInfo]  # by rank
    assignments: list[Assignment]
    stages: int | None = None  # that were wanted, if not by its workers' own `--stages`

    @property
    def served_name(self) -> str:
        return without_keys(self.model)

    @property
    def group(self) -> tuple[str, int | None]:
        return self.model, self.stages or self.workers[0].stages

    @property
    def shrunk(self) -> bool:
        return len(self.workers) < (self.group[1] or 0)


class ClusterStore:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def models(self) -> list[RegisteredModel]:
        with self._engine.connect() as db:
            rows = db.execute(select(models).order_by(models.c.created)).all()
        return [RegisteredModel(row.name, msgpack.decode(row.card, type=ModelMetadata), row.created) for row in rows]

    def put_model(self, model: RegisteredModel) -> None:
        stored = msgpack.encode(model.metadata)
        with self._engine.begin() as db:
            db.execute(models.delete().where(models.c.name == model.name))
            db.execute(models.insert().values(name=model.name, created=model.created, card=stored))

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


@dataclass(frozen=True)
class Incident:
    time: float
    message: str


class Incidents:
    """The latest things that went wrong, oldest first, as status and the page list them."""

    def __init__(self, engine: Engine, clock: Callable[[], float]) -> None:
        self._engine = engine
        self._clock = clock
        with engine.connect() as db:
            rows = db.execute(select(incidents).order_by(incidents.c.number))
            self._latest = deque((Incident(row.time, row.message.decode()) for row in rows), _NUM_KEPT_INCIDENTS)

    def __iter__(self) -> Iterator[Incident]:
        return iter(self._latest)

    def note(self, message: str) -> None:
        message = without_keys(message)
        logger.warning("{}", message)
        self._latest.append(incident := Incident(self._clock(), message[:_LONGEST_MESSAGE]))
        newest = select(incidents.c.number).order_by(incidents.c.number.desc()).limit(_NUM_KEPT_INCIDENTS)
        try:
            with self._engine.begin() as db:
                db.execute(incidents.insert().values(time=incident.time, message=incident.message.encode()))
                db.execute(incidents.delete().where(incidents.c.number.not_in(newest)))
        except DBAPIError as error:  # the recovery that it reports must still go ahead
            logger.error("The incident could not be stored: {}", cause_of(error))

    def note_once(self, message: str) -> None:
        """For a message that may recur often enough to push out all the others."""
        if all(incident.message != message[:_LONGEST_MESSAGE] for incident in self._latest):
            self.note(message)
