"""What each rank does with a step. The loops end only by exception, when their epoch does."""

import time
from collections import deque
from dataclasses import dataclass
from typing import NoReturn

import torch
from loguru import logger
from msgspec.structs import astuple, replace
from torch import Tensor

from ..comm.frames import Cost, Outcome, Step, Survey, Timing
from ..comm.ring import Arrival, RingError
from ..pipeline.head import Head
from ..pipeline.model.stage import Stage
from ..pipeline.scheduler import Scheduler
from .epoch import Epoch, Jobs
from .outbox import Outbox
from .stopwatch import Stopwatch
from .vitals import BusyClock


@dataclass(frozen=True)
class Tail:
    """The last stage's extra duties."""

    head: Head
    outbox: Outbox


class _Work:
    """One stage's part in each step, with what that has lately cost."""

    def __init__(self, stage: Stage, tail: Tail | None) -> None:
        self._stage = stage
        self._tail = tail
        self._layers = Stopwatch(stage.device)
        self._head = Stopwatch(stage.device)

    def do(self, step: Step, inputs: Tensor | None, arrived: float | None) -> tuple[Step | Outcome, Tensor | None]:
        """What to pass on: the step with its activations or, at the end, its outcome."""
        hidden = None
        if self._tail is not None:
            step, inputs = self._tail.head.prune(step, inputs)
        if inputs is not None:
            self._layers.start()
            hidden = self._stage.forward(step.spans, inputs)
            self._layers.stop(len(inputs))
        if self._tail is None:
            self._layers.wait()  # this stage's one wait for its device, whose work would otherwise pass for the wire's
            return replace(step, timing=self._timing(step, arrived)), hidden
        self._head.start()
        result = self._tail.head.process(step, hidden)
        self._head.stop(result.draws)
        self._tail.outbox.put(result.deltas, result.failures, step.closings)
        return replace(result.outcome, timing=self._timing(step, arrived)), None

    def _timing(self, step: Step, arrived: float | None) -> Timing:
        layers, head = self._layers.cost, self._head.cost
        cost = Cost(layers.fixed + head.fixed, layers.per_row, head.per_row)
        held = 0.0 if arrived is None else time.monotonic() - arrived
        return Timing([*step.timing.costs, cost], step.timing.held + held)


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


def lead(epoch: Epoch, stage: Stage, scheduler: Scheduler, tail: Tail | None, busy: BusyClock) -> NoReturn:
    """Rank 0: take in all that has arrived, then start a step if there is one to start."""
    work = _Work(stage, tail)
    departures: deque[float] = deque()
    number = epoch.assignment.epoch
    while True:
        while epoch.has_mail:
            _take_in(_receive(epoch, busy), scheduler, departures)
        if scheduler.think():
            continue
        if (scheduled := scheduler.schedule()) is None:
            if not departures and scheduler.drafts_made:
                held, made = scheduler.drafts_accepted, scheduler.drafts_made
                logger.debug("Epoch {}, rank 0: idle. {} of {} drafts have held", number, held, made)
            _take_in(_receive(epoch, busy), scheduler, departures)
            continue
        step, tokens = scheduled
        for opening in step.openings:
            logger.debug("Epoch {}, rank 0: starting {}, sequence {}", number, opening.job, opening.resume.index)
        frame, hidden = work.do(step, torch.tensor(tokens) if tokens else None, arrived=None)
        if isinstance(frame, Outcome):
            scheduler.complete(frame)
        else:
            departures.append(time.monotonic())
            epoch.send(frame, hidden)


def follow(epoch: Epoch, stage: Stage, tail: Tail | None, busy: BusyClock) -> NoReturn:
    """Every other rank obeys each step."""
    work = _Work(stage, tail)
    while True:
        match _receive(epoch, busy):
            case Arrival(Step() as step, inputs) as arrival:
                epoch.send(*work.do(step, inputs, arrival.at))
            case other:
                raise _out_of_turn(other)


def _receive(epoch: Epoch, busy: BusyClock) -> Arrival | Jobs:
    busy.stop(time.monotonic())
    message = epoch.receive()
    busy.start(time.monotonic())
    return message


def _take_in(message: Arrival | Jobs, scheduler: Scheduler, departures: deque[float]) -> None:
    match message:
        case Arrival(Outcome() as outcome) if departures:
            scheduler.complete(outcome, lap=message.at - departures.popleft())
        case Jobs(leases, dropped, promoted):
            for job in dropped:
                scheduler.drop(job)
            for lease in leases:
                scheduler.add(lease)
            for job in promoted:
                scheduler.promote(job)
        case _:
            raise _out_of_turn(message)


def _out_of_turn(message: Arrival | Jobs) -> RingError:
    kind = type(message.frame if isinstance(message, Arrival) else message).__name__
    return RingError(f"A {kind} arrived out of turn. Do all workers run the same Towline?")
