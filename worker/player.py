"""Sets a loaded stage up for its rank's role in an epoch, and plays it."""

from collections.abc import Callable
from typing import NoReturn

import torch

from ..comm.coordinator_link import CoordinatorLink
from ..comm.frames import BLOCK_SIZE, Survey
from ..comm.messages import Capacity, ModelCard
from ..pipeline.head import Head
from ..pipeline.model.stage import Stage
from ..pipeline.scheduler import Limits, Scheduler
from . import roles
from .epoch import Epoch
from .events import Event, Progress
from .options import WorkerOptions
from .outbox import Outbox
from .threads import start_thread


class Player:
    def __init__(
        self, options: WorkerOptions, device: torch.device, link: CoordinatorLink, tell: Callable[[Event], None]
    ) -> None:
        self._link = link
        self._tell = tell

    def prepare(self, card: ModelCard) -> None:
        """Called once, before the worker measures its free memory."""

    def play(self, epoch: Epoch, stage: Stage, card: ModelCard, own: Survey) -> NoReturn:
        """The ring is connected. `own` holds this worker's limits."""
        place = epoch.assignment
        smallest = roles.survey(epoch, own)
        tail = self._tail(epoch, stage, card, smallest.blocks) if place.rank == place.world_size - 1 else None
        if place.rank > 0:
            self._tell(Progress(place.epoch, "ready"))
            roles.follow(epoch, stage, tail)
        limits = Limits(smallest.blocks, smallest.sequences, smallest.chunk, depth=place.world_size)
        self._tell(Progress(place.epoch, "ready", capacity=Capacity(limits.sequences, limits.blocks * BLOCK_SIZE)))
        roles.lead(epoch, stage, Scheduler(limits), tail)

    def _tail(self, epoch: Epoch, stage: Stage, card: ModelCard, blocks: int) -> roles.Tail:
        outbox = Outbox(epoch.assignment.epoch, self._link.deliver, epoch.ended)
        start_thread("outbox", outbox.run, self._tell)
        return roles.Tail(Head(stage.logits, card, blocks), outbox)
