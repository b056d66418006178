"""What each rank does with a step. The loops end only by exception, when their epoch does."""

from dataclasses import dataclass
from typing import NoReturn

import torch
from loguru import logger
from msgspec.structs import astuple
from torch import Tensor

from ..comm.frames import Outcome, Step, Survey
from ..comm.ring import Arrival, RingError
from ..pipeline.head import Head
from ..pipeline.model.stage import Stage
from ..pipeline.scheduler import Scheduler
from .epoch import Epoch, Jobs
from .outbox import Outbox


@dataclass(frozen=True)
class Tail:
    """The last stage's extra duties."""

    head: Head
    outbox: Outbox

    def finish(self, step: Step, hidden: Tensor | None) -> Outcome:
        result = self.head.process(step, hidden)
        self.outbox.put(result.deltas, result.failures, step.closings)
        return result.outcome


def survey(epoch: Epoch, own: Survey) -> Survey:
    """The smallest limits among the stages so far, which for rank 0 and the last rank is all of them."""
    if epoch.ring is None:
        return own
    if epoch.assignment.rank == 0:
        epoch.send(own)
    match epoch.receive():
        case Arrival(Survey() as earlier):
            smallest = Survey(*map(min, astuple(own), astuple(earlier)))
        case other:
            raise _out_of_turn(other)
    if epoch.assignment.rank > 0:
        epoch.send(smallest)
    return smallest


def lead(epoch: Epoch, stage: Stage, scheduler: Scheduler, tail: Tail | None) -> NoReturn:
    """Rank 0: take in all that has arrived, then start a step if there is one to start."""
    while True:
        scheduled = None if epoch.has_mail else scheduler.schedule()
        if scheduled is None:
            _take_in(epoch.receive(), scheduler)
            continue
        step, tokens = scheduled
        for opening in step.openings:
            logger.debug("Starting {}, sequence {}", opening.job, opening.resume.index)
        hidden = stage.forward(step.spans, torch.tensor(tokens)) if tokens else None
        if tail is not None:
            scheduler.complete(tail.finish(step, hidden))
        else:
            epoch.send(step, hidden)


def follow(epoch: Epoch, stage: Stage, tail: Tail | None) -> NoReturn:
    """Every other rank: obey each step, and pass on its activations or, at the end, its outcome."""
    while True:
        match epoch.receive():
            case Arrival(Step() as step, inputs):
                hidden = None if inputs is None else stage.forward(step.spans, inputs)
            case other:
                raise _out_of_turn(other)
        if tail is not None:
            epoch.send(tail.finish(step, hidden))
        else:
            epoch.send(step, hidden)


def _take_in(message: Arrival | Jobs, scheduler: Scheduler) -> None:
    match message:
        case Arrival(Outcome() as outcome):
            scheduler.complete(outcome)
        case Jobs(leases, dropped):
            for job in dropped:
                scheduler.drop(job)
            for lease in leases:
                scheduler.add(lease)
        case _:
            raise _out_of_turn(message)


def _out_of_turn(message: Arrival | Jobs) -> RingError:
    kind = type(message.frame if isinstance(message, Arrival) else message).__name__
    return RingError(f"A {kind} arrived out of turn. Do all workers run the same Towline?")
