"""The step loop: rank 0 schedules, every rank runs its layers, and the last samples. It ends only by exception.

On a GPU, each rank queues its next step while the device runs this one.
"""

import time
from collections import deque
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple, NoReturn

import torch
from loguru import logger
from msgspec.structs import astuple, replace
from torch import Tensor

from ..comm.frames import BLOCK_SIZE, RingLimits, Step, StepLatency, StepOutput, Timing
from ..comm.messages import Capacity, ModelMetadata
from ..comm.ring import Arrival, RingError
from ..pipeline.backends.base import Platform
from ..pipeline.scheduler.cache_manager import Limits
from ..pipeline.scheduler.microbatch import LatencyModel
from ..pipeline.scheduler.scheduler import Scheduler
from ..pipeline.spec_decode.draft_model import DraftModelFactory
from ..pipeline.spec_decode.speculator import Speculator
from ..pipeline.stage import Stage
from .coordinator_client import CoordinatorClient
from .device_waiter import DeviceWaiter
from .epoch import DeviceDone, Epoch, JobChanges, Message
from .events import Event, Progress, start_thread
from .last_stage import LastStage, Sampling
from .options import WorkerOptions
from .outbox import Outbox
from .stats import BusyClock, StatsMonitor

_MAX_ON_DEVICE = 2  # rank 0's steps: one runs and one is queued. More would only hold up what arrives meanwhile


class _Computed(NamedTuple):
    """A step whose layers are queued on the device."""

    step: Step
    hidden: Tensor | None
    arrived: float | None  # None on rank 0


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
            last = LastStage(stage, metadata, limits, outbox.put)
        if assignment.rank > 0:
            self._tell(Progress(assignment.epoch, "ready"))
            with self._stats.serving(assignment.epoch, epoch.model, None) as busy:
                Rank(epoch, stage, last, busy).relay_steps()
        capacity = Capacity(limits.max_num_sequences, limits.num_blocks * BLOCK_SIZE)
        self._tell(Progress(assignment.epoch, "ready", capacity=capacity))
        speculator = Speculator(draft() if draft else None) if self._options.speculation else None
        scheduler = Scheduler(limits, speculator)
        with self._stats.serving(assignment.epoch, epoch.model, scheduler) as busy:
            Rank(epoch, stage, last, busy).schedule_steps(scheduler, speculator)


class Rank:
    def __init__(self, epoch: Epoch, stage: Stage, last: LastStage | None, busy: BusyClock) -> None:
        self._epoch, self._stage, self._last, self._busy = epoch, stage, last, busy
        self._layers_model = LatencyModel()
        self._layers_timer = stage.platform.step_timer(self._layers_model.add)
        self._waiter = DeviceWaiter(epoch, stage.platform)
        self._sent_at: deque[float] = deque()  # on rank 0, for each step that has left
        self._arrivals: deque[tuple[Step, Tensor | None, float]] = deque()  # on the others, those not yet queued

    def schedule_steps(self, scheduler: Scheduler, speculator: Speculator | None) -> NoReturn:
        """Rank 0's loop: handle all that has arrived, then start a step if there is one to start."""
        with closing(self._waiter):
            while True:
                while self._epoch.has_messages or self._epoch.num_on_device >= _MAX_ON_DEVICE:
                    self._update(scheduler)
                if speculator and speculator.run_draft_model(scheduler):
                    continue
                if (scheduled := scheduler.schedule()) is None:
                    if not scheduler.planner.in_flight and (num_drafts := scheduler.num_drafts):
                        self._log("idle. {} of {} drafts were accepted", scheduler.num_accepted_drafts, num_drafts)
                    self._update(scheduler)
                    continue
                step, tokens = scheduled
                computed = self._start(step, torch.tensor(tokens) if tokens else None)
                if self._last:
                    self._sample_alone(self._last, computed, scheduler)
                else:
                    self._send_on(computed)

    def relay_steps(self) -> NoReturn:
        """Every other rank's loop."""
        with closing(self._waiter):
            while True:
                while not self._arrivals:
                    self._receive_step()
                if self._last:
                    self._sample_for_ring(self._last, self._forward(*self._arrivals.popleft()))
                else:
                    self._send_on(self._forward(*self._arrivals.popleft()))

    def _start(self, step: Step, ids: Tensor | None) -> _Computed:
        for new_sequence in step.new_sequences:
            self._log("starting {}, sequence {}", new_sequence.job, new_sequence.state.index)
        return self._forward(step, ids, arrived=None)

    def _forward(self, step: Step, inputs: Tensor | None, arrived: float | None) -> _Computed:
        hidden = None
        if self._last:
            step, inputs = self._last.processor.skip_rejected_drafts(step, inputs)
        if inputs is not None:
            self._layers_timer.start()
            hidden = self._stage.forward(step.spans, inputs)
            self._layers_timer.stop(len(inputs))
        return _Computed(step, hidden, arrived)

    def _send_on(self, computed: _Computed) -> None:
        """It leaves once the device has finished it, or that work would count as network time."""

        def send() -> None:
            self._stage.check()
            step = replace(computed.step, timing=self._timing(computed))
            if computed.arrived is None:
                self._sent_at.append(time.monotonic())
            self._epoch.send(step, computed.hidden)

        self._waiter.after(self._stage.platform.mark(), send)

    def _sample_alone(self, last: LastStage, computed: _Computed | None, scheduler: Scheduler) -> None:
        """The only stage samples this step, and then each that could run ahead of the one before."""
        while computed:
            sampling = last.launch(computed.step, computed.hidden)
            started = time.perf_counter()  # a launch overlaps its own step's layers in any case
            following = self._run_ahead(last, sampling, scheduler) if self._stage.platform.is_async else None
            waiting, is_hidden = time.perf_counter(), not sampling.mark.is_done
            samples = sampling.wait()
            waited = time.perf_counter() - waiting
            scheduler.complete(self._finish(last, computed, sampling, samples))
            if following:  # a host that never waits is the bottleneck, and running ahead then saves nothing
                saved = time.perf_counter() - started - waited if is_hidden else 0.0
                scheduler.planner.hidden_host_time.add(len(following.step.spans), saved)
            computed = following

    def _run_ahead(self, last: LastStage, sampling: Sampling, scheduler: Scheduler) -> _Computed | None:
        while self._epoch.has_messages:
            self._update(scheduler)
        ahead = scheduler.schedule_ahead(sampling.launched.rows)
        return self._start(ahead.step, last.next_ids(sampling, ahead)) if ahead else None

    def _sample_for_ring(self, last: LastStage, computed: _Computed | None) -> None:
        """The last of several stages samples this step, and then each that arrives before the one before is done.

        It queues the layers of one such step and no more, since that step's LM head would wait behind the others.
        An MTP head's passes would wait behind even the one.
        """
        while computed:
            sampling, following = last.launch(computed.step, computed.hidden), None
            self._waiter.after(sampling.mark)
            while self._epoch.num_on_device:
                if self._arrivals and not following and not computed.step.mtp_requests:
                    following = self._forward(*self._arrivals.popleft())
                else:
                    self._receive_step()
            self._epoch.send(self._finish(last, computed, sampling, sampling.wait()))
            computed = following

    def _finish(self, last: LastStage, computed: _Computed, sampling: Sampling, samples: Tensor | None) -> StepOutput:
        self._stage.check()
        return replace(last.finish(sampling, samples), timing=self._timing(computed))

    def _timing(self, computed: _Computed) -> Timing:
        self._layers_timer.poll()
        layers, head = self._layers_model.latency, self._last.latency if self._last else StepLatency()
        latency = StepLatency(layers.fixed + head.fixed, layers.per_row, head.per_sample)
        held = 0.0 if computed.arrived is None else time.monotonic() - computed.arrived
        return Timing([*computed.step.timing.latencies, latency], computed.step.timing.stage_seconds + held)

    def _update(self, scheduler: Scheduler) -> None:
        """Waits for the device, a step's output or a change of jobs, and gives the last two to the scheduler."""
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
            case DeviceDone():
                pass
            case other:
                raise _out_of_turn(other)

    def _receive_step(self) -> None:
        """Waits for the device or for a step."""
        match self._receive():
            case Arrival(Step() as step, inputs) as arrival:
                self._arrivals.append((step, inputs, arrival.at))
            case DeviceDone():
                pass
            case other:
                raise _out_of_turn(other)

    def _receive(self) -> Message:
        if self._epoch.num_on_device:  # so the stage is busy meanwhile
            return self._epoch.receive()
        self._busy.stop(time.monotonic())
        message = self._epoch.receive()
        self._busy.start(time.monotonic())
        return message

    def _log(self, message: str, *values: object) -> None:
        logger.debug("Epoch {}, rank 0: " + message, self._epoch.assignment.epoch, *values)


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


def _out_of_turn(message: Message) -> RingError:
    kind = type(message.frame if isinstance(message, Arrival) else message).__name__
    return RingError(f"A {kind} arrived out of turn. Do all workers run the same Towline?")
