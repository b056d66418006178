"""The step loop: rank 0 schedules, every rank runs its layers, and the last samples. It ends only by exception."""

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import torch
from loguru import logger
from msgspec.structs import astuple, replace
from torch import Tensor

from ..comm.frames import BLOCK_SIZE, RingLimits, Step, StepLatency, StepOutput, Timing
from ..comm.messages import Capacity, ModelMetadata
from ..comm.ring import Arrival, RingError
from ..pipeline.backends.base import Platform
from ..pipeline.sampling.output_processor import OutputProcessor
from ..pipeline.scheduler.cache_manager import Limits
from ..pipeline.scheduler.microbatch import LatencyModel
from ..pipeline.scheduler.scheduler import Scheduler
from ..pipeline.spec_decode.draft_model import DraftModelFactory
from ..pipeline.spec_decode.mtp import MtpProposer
from ..pipeline.spec_decode.speculator import Speculator
from ..pipeline.stage import Stage
from .coordinator_client import CoordinatorClient
from .epoch import Epoch, JobChanges
from .events import Event, Progress, start_thread
from .options import WorkerOptions
from .outbox import Outbox
from .stats import BusyClock, StatsMonitor


class _LastStage(NamedTuple):
    processor: OutputProcessor
    outbox: Outbox
    mtp: MtpProposer | None


class StepLoop:
    def __init__(
        self, options: WorkerOptions, platform: Platform, coordinator: CoordinatorClient, tell: Callable[[Event], None]
    ) -> None:
        self._options, self._coordinator, self._tell = options, coordinator, tell
        self._stats = StatsMonitor(platform)
        start_thread("stats", lambda: self._stats.run(tell), tell)

    def run(
        self, epoch: Epoch, stage: Stage, metadata: ModelMetadata, own: RingLimits, draft: DraftModelFactory | None
    ) -> NoReturn:
        """Serves an epoch whose ring is connected. `own` holds this worker's limits."""
        assignment, last = epoch.assignment, None
        limits = Limits.of(_exchange_limits(epoch, own), stage.cache_shape, assignment.world_size)
        if assignment.rank == assignment.world_size - 1:
            outbox = Outbox(assignment.epoch, self._coordinator.deliver, epoch.ended)
            start_thread("outbox", outbox.run, self._tell)
            processor = OutputProcessor(stage.logits, metadata, limits.num_blocks, sampler=stage.sampler)
            head = stage.mtp_head
            mtp = MtpProposer(head, processor, limits, metadata.context_limit) if head else None
            last = _LastStage(processor, outbox, mtp)
        if assignment.rank > 0:
            self._tell(Progress(assignment.epoch, "ready"))
            with self._stats.serving(assignment.epoch, epoch.model, None) as busy:
                _Rank(epoch, stage, last, busy).relay_steps()
        capacity = Capacity(limits.max_num_sequences, limits.num_blocks * BLOCK_SIZE)
        self._tell(Progress(assignment.epoch, "ready", capacity=capacity))
        speculator = Speculator(draft() if draft else None) if self._options.speculation else None
        scheduler = Scheduler(limits, speculator)
        with self._stats.serving(assignment.epoch, epoch.model, scheduler) as busy:
            _Rank(epoch, stage, last, busy).schedule_steps(scheduler, speculator)


class _Rank:
    def __init__(self, epoch: Epoch, stage: Stage, last: _LastStage | None, busy: BusyClock) -> None:
        self._epoch, self._stage, self._last, self._busy = epoch, stage, last, busy
        self._layers_model, self._head_model = LatencyModel(), LatencyModel()
        self._layers_timer = stage.platform.step_timer(self._layers_model.add)
        self._head_timer = stage.platform.step_timer(self._head_model.add)
        self._sent_at: deque[float] = deque()  # on rank 0, for each step in flight

    def schedule_steps(self, scheduler: Scheduler, speculator: Speculator | None) -> NoReturn:
        """Rank 0's loop: handle all that has arrived, then start a step if there is one to start."""
        prefix = f"Epoch {self._epoch.assignment.epoch}, rank 0:"
        while True:
            while self._epoch.has_messages:
                self._update(scheduler)
            if speculator and speculator.run_draft_model(scheduler):
                continue
            if (scheduled := scheduler.schedule()) is None:
                if not self._sent_at and (num_drafts := scheduler.num_drafts):
                    logger.debug(
                        "{} idle. {} of {} drafts were accepted", prefix, scheduler.num_accepted_drafts, num_drafts
                    )
                self._update(scheduler)
                continue
            step, tokens = scheduled
            for new_sequence in step.new_sequences:
                logger.debug("{} starting {}, sequence {}", prefix, new_sequence.job, new_sequence.state.index)
            frame, hidden = self._run_step(step, torch.tensor(tokens) if tokens else None, arrived=None)
            if isinstance(frame, StepOutput):  # this is the only stage
                scheduler.complete(frame)
            else:
                self._sent_at.append(time.monotonic())
                self._epoch.send(frame, hidden)

    def relay_steps(self) -> NoReturn:
        """Every other rank's loop."""
        while True:
            match self._receive():
                case Arrival(Step() as step, inputs) as arrival:
                    self._epoch.send(*self._run_step(step, inputs, arrival.at))
                case other:
                    raise _out_of_turn(other)

    def _run_step(
        self, step: Step, inputs: Tensor | None, arrived: float | None
    ) -> tuple[Step | StepOutput, Tensor | None]:
        """Returns what to send on: the step with its activations or, from the last stage, the sampled tokens."""
        hidden = None
        if self._last:
            step, inputs = self._last.processor.skip_rejected_drafts(step, inputs)
        if inputs is not None:
            self._layers_timer.start()
            hidden = self._stage.forward(step.spans, inputs)
            self._layers_timer.stop(len(inputs))
        if not self._last:
            self._layers_timer.wait()  # this stage's one device sync, or its work would count as network time
            return replace(step, timing=self._timing(step, arrived)), hidden
        self._head_timer.start()
        result = self._last.processor.process(step, hidden)
        self._head_timer.stop(result.num_samples)
        self._last.outbox.put(result.deltas, result.failures, step.cancelled_jobs)
        output = self._last.mtp.add_chains(step, result.output) if self._last.mtp else result.output
        return replace(output, timing=self._timing(step, arrived)), None

    def _timing(self, step: Step, arrived: float | None) -> Timing:
        self._layers_timer.poll()
        self._head_timer.poll()
        layers, head = self._layers_model.latency, self._head_model.latency
        latency = StepLatency(layers.fixed + head.fixed, layers.per_row, head.per_row)
        held = 0.0 if arrived is None else time.monotonic() - arrived
        return Timing([*step.timing.latencies, latency], step.timing.stage_seconds + held)

    def _update(self, scheduler: Scheduler) -> None:
        """Waits for a step's output or for a change of jobs, and gives it to the scheduler."""
        match self._receive():
            case Arrival(StepOutput() as output) as arrival if self._sent_at:
                scheduler.complete(output, round_trip_seconds=arrival.at - self._sent_at.popleft())
            case JobChanges(leases, dropped, promoted):
                for job in dropped:
                    scheduler.drop(job)
                for lease in leases:
                    scheduler.add(lease)
                for job in promoted:
                    scheduler.promote(job)
            case other:
                raise _out_of_turn(other)

    def _receive(self) -> Arrival | JobChanges:
        self._busy.stop(time.monotonic())
        message = self._epoch.receive()
        self._busy.start(time.monotonic())
        return message


def _exchange_limits(epoch: Epoch, own: RingLimits) -> RingLimits:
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


def _out_of_turn(message: Arrival | JobChanges) -> RingError:
    kind = type(message.frame if isinstance(message, Arrival) else message).__name__
    return RingError(f"A {kind} arrived out of turn. Do all workers run the same Towline?")
