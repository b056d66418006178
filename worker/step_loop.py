"""What each rank does with a step. The loops end only by exception, when their epoch does."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import torch
from loguru import logger
from msgspec.structs import astuple, replace
from torch import Tensor

from ..comm.coordinator_link import CoordinatorLink
from ..comm.frames import BLOCK_SIZE, RingLimits, Step, StepLatency, StepOutput, Timing
from ..comm.messages import Capacity, ModelMetadata
from ..comm.ring import Arrival, RingError
from ..pipeline.checkpoint.checkpoint import Checkpoint
from ..pipeline.sampling.output_processor import OutputProcessor
from ..pipeline.scheduler.scheduler import Limits, Scheduler
from ..pipeline.spec_decode.draft_model import DraftModel, load_draft_model
from ..pipeline.spec_decode.speculator import Speculation
from ..pipeline.stage import Stage, StageOptions
from .epoch import Epoch, Jobs
from .events import Event, Progress
from .options import WorkerOptions
from .outbox import Outbox
from .stats import BusyClock, Sampler
from .stopwatch import Stopwatch
from .threads import start_thread


@dataclass(frozen=True)
class Tail:
    """The last stage's extra duties."""

    head: OutputProcessor
    outbox: Outbox


class _Work:
    """One stage's part in each step, with what that has lately cost."""

    def __init__(self, stage: Stage, tail: Tail | None) -> None:
        self._stage = stage
        self._tail = tail
        self._layers = Stopwatch(stage.device)
        self._head = Stopwatch(stage.device)

    def do(self, step: Step, inputs: Tensor | None, arrived: float | None) -> tuple[Step | StepOutput, Tensor | None]:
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
        self._tail.outbox.put(result.deltas, result.failures, step.cancelled_jobs)
        return replace(result.outcome, timing=self._timing(step, arrived)), None

    def _timing(self, step: Step, arrived: float | None) -> Timing:
        layers, head = self._layers.cost, self._head.cost
        cost = StepLatency(layers.fixed + head.fixed, layers.per_row, head.per_row)
        held = 0.0 if arrived is None else time.monotonic() - arrived
        return Timing([*step.timing.costs, cost], step.timing.held + held)


def survey(epoch: Epoch, own: RingLimits) -> RingLimits:
    """The smallest limits among the stages so far, which for rank 0 and the last rank is all of them."""
    if epoch.ring is None:
        return own
    if epoch.assignment.rank == 0:
        epoch.send(own)
    match epoch.receive():
        case Arrival(RingLimits() as earlier):
            smallest = RingLimits(*map(min, astuple(own), astuple(earlier)))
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
        for new_sequence in step.new_sequences:
            logger.debug(
                "Epoch {}, rank 0: starting {}, sequence {}", number, new_sequence.job, new_sequence.state.index
            )
        frame, hidden = work.do(step, torch.tensor(tokens) if tokens else None, arrived=None)
        if isinstance(frame, StepOutput):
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
        case Arrival(StepOutput() as outcome) if departures:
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


# MERGED: Sets a loaded stage up for its rank's role in an epoch, and plays it.


DraftModelFactory = Callable[[], DraftModel]


def load_drafter(options: WorkerOptions, device: torch.device, metadata: ModelMetadata) -> DraftModelFactory | None:
    """Any worker may become rank 0, which drafts."""
    if options.draft_model is None:
        return None
    if not options.speculation:
        logger.warning("Not loading the draft model {}, because speculation is off", options.draft_model)
        return None
    logger.info("Loading the draft model {}", options.draft_model)
    checkpoint = Checkpoint(options.draft_model, trust_code=options.trust_remote_code)
    wanted = StageOptions(device, options.dtype, quantize=options.quantize)
    return load_draft_model(checkpoint, metadata, wanted, lambda _, detail: logger.debug(detail))


class StepLoop:
    def __init__(
        self, options: WorkerOptions, device: torch.device, link: CoordinatorLink, tell: Callable[[Event], None]
    ) -> None:
        self._options = options
        self._link = link
        self._tell = tell
        self._sampler = Sampler(device, sharded=options.tensor_parallel > 1)
        start_thread("vitals", lambda: self._sampler.run(tell), tell)

    def run(
        self, epoch: Epoch, stage: Stage, metadata: ModelMetadata, own: RingLimits, drafter: DraftModelFactory | None
    ) -> NoReturn:
        """The ring is connected. `own` holds this worker's limits."""
        place, model = epoch.assignment, epoch.model
        smallest = survey(epoch, own)
        tail = self._tail(epoch, stage, metadata, smallest.num_blocks) if place.rank == place.world_size - 1 else None
        if place.rank > 0:
            self._tell(Progress(place.epoch, "ready"))
            with self._sampler.watching(place.epoch, model, None) as busy:
                follow(epoch, stage, tail, busy)
        limits = Limits(smallest.num_blocks, smallest.max_num_sequences, smallest.chunk_size, stages=place.world_size)
        self._tell(Progress(place.epoch, "ready", capacity=Capacity(limits.sequences, limits.blocks * BLOCK_SIZE)))
        scheduler = Scheduler(limits, self._speculation(drafter))
        with self._sampler.watching(place.epoch, model, scheduler) as busy:
            lead(epoch, stage, scheduler, tail, busy)

    def _speculation(self, drafter: DraftModelFactory | None) -> Speculation | None:
        if not self._options.speculation:
            return None
        return Speculation(drafter() if drafter else None)

    def _tail(self, epoch: Epoch, stage: Stage, metadata: ModelMetadata, blocks: int) -> Tail:
        outbox = Outbox(epoch.assignment.epoch, self._link.deliver, epoch.ended)
        start_thread("outbox", outbox.run, self._tell)
        return Tail(OutputProcessor(stage.logits, metadata, blocks), outbox)
