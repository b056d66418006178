"""Sets a loaded stage up for its rank's role in an epoch, and plays it."""

from collections.abc import Callable
from typing import NoReturn

import torch
from loguru import logger

from ..comm.coordinator_link import CoordinatorLink
from ..comm.frames import BLOCK_SIZE, Survey
from ..comm.messages import Capacity, ModelCard
from ..pipeline.draft_model import DraftModel, load_draft_model
from ..pipeline.head import Head
from ..pipeline.model.checkpoint import Checkpoint
from ..pipeline.model.stage import Stage, StageOptions
from ..pipeline.scheduler import Limits, Scheduler
from ..pipeline.speculation import Speculation
from . import roles
from .epoch import Epoch
from .events import Event, Progress
from .options import WorkerOptions
from .outbox import Outbox
from .threads import start_thread
from .vitals import Sampler

Drafter = Callable[[], DraftModel]


def load_drafter(options: WorkerOptions, device: torch.device, card: ModelCard) -> Drafter | None:
    """Any worker may become rank 0, which drafts."""
    if options.draft_model is None:
        return None
    if not options.speculation:
        logger.warning("Not loading the draft model {}, because speculation is off", options.draft_model)
        return None
    logger.info("Loading the draft model {}", options.draft_model)
    checkpoint = Checkpoint(options.draft_model, trust_code=options.trust_remote_code)
    wanted = StageOptions(device, options.dtype, quantize=options.quantize)
    return load_draft_model(checkpoint, card, wanted, lambda _, detail: logger.debug(detail))


class Player:
    def __init__(
        self, options: WorkerOptions, device: torch.device, link: CoordinatorLink, tell: Callable[[Event], None]
    ) -> None:
        self._options = options
        self._link = link
        self._tell = tell
        self._sampler = Sampler(device, sharded=options.tensor_parallel > 1)
        start_thread("vitals", lambda: self._sampler.run(tell), tell)

    def play(self, epoch: Epoch, stage: Stage, card: ModelCard, own: Survey, drafter: Drafter | None) -> NoReturn:
        """The ring is connected. `own` holds this worker's limits."""
        place, model = epoch.assignment, epoch.model
        smallest = roles.survey(epoch, own)
        tail = self._tail(epoch, stage, card, smallest.blocks) if place.rank == place.world_size - 1 else None
        if place.rank > 0:
            self._tell(Progress(place.epoch, "ready"))
            with self._sampler.watching(place.epoch, model, None) as busy:
                roles.follow(epoch, stage, tail, busy)
        limits = Limits(smallest.blocks, smallest.sequences, smallest.chunk, stages=place.world_size)
        self._tell(Progress(place.epoch, "ready", capacity=Capacity(limits.sequences, limits.blocks * BLOCK_SIZE)))
        scheduler = Scheduler(limits, self._speculation(drafter))
        with self._sampler.watching(place.epoch, model, scheduler) as busy:
            roles.lead(epoch, stage, scheduler, tail, busy)

    def _speculation(self, drafter: Drafter | None) -> Speculation | None:
        if not self._options.speculation:
            return None
        return Speculation(drafter() if drafter else None)

    def _tail(self, epoch: Epoch, stage: Stage, card: ModelCard, blocks: int) -> roles.Tail:
        outbox = Outbox(epoch.assignment.epoch, self._link.deliver, epoch.ended)
        start_thread("outbox", outbox.run, self._tell)
        return roles.Tail(Head(stage.logits, card, blocks), outbox)
