"""The worker's main thread: it alone holds the worker's state, and applies instructions and other threads' events."""

import gc
import math
import signal
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum, auto
from queue import Empty, SimpleQueue
from typing import Any

from loguru import logger
from msgspec.structs import replace

from ..comm.http import TowlineError
from ..comm.messages import Assignment, Instruction, JoinResponse, Layers, Poll, Report, WorkerStats, without_keys
from ..comm.ring import Endpoint, RingError
from ..pipeline.backends.base import Platform
from ..pipeline.checkpoint.allow_list import AllowList
from ..pipeline.tensor_parallel.fork_server import start_fork_server
from .coordinator_client import CoordinatorClient, Poller
from .crashes import CrashRecord
from .devices import check_device, choose_platform
from .engine import Engine, Preparation
from .epoch import Epoch, JobChanges
from .events import (
    Drain,
    Event,
    Exit,
    Failed,
    Fetched,
    ModelRefused,
    Prepared,
    Probed,
    Profiled,
    Progress,
    RelaysProbed,
    StageChanged,
    StepSizeReset,
    Timed,
    start_thread,
)
from .identity import claim_local_rank, describe, file_of, lock_id
from .offers import Offers
from .options import WorkerError, WorkerOptions
from .probing import Prober, RelayProber

GC_THRESHOLDS = (20_000, 20)  # a step makes thousands of objects, and a full collection walks every token
_WATCHDOG_SECONDS = 0.5
_FAULT_SECONDS = 120  # faults further apart than this are unrelated


def run_worker(models: Sequence[WorkerOptions], coordinator: CoordinatorClient) -> Exit:
    """Serves until it is told to stop, or fails."""
    with claim_local_rank() as local_rank:
        options = models[0]
        name = options.id or f"{socket.gethostname()}-{local_rank}"
        platform = choose_platform(options, local_rank)
        check_device(platform, options)
        if options.trust_remote_code and not options.model:
            logger.warning("--trust-remote-code has no effect: a requested model's own code never runs")
        if options.allowed != AllowList() and options.model:
            logger.warning("--allow-model has no effect: a worker that has --model takes no requests")
        if (platform.num_shards > 1 or not options.model) and platform.can_fork:
            start_fork_server()  # before the daemon starts its threads
        with lock_id(name) as id_lock:
            try:
                daemon = Daemon(name, id_lock, platform, models, coordinator)
            except RingError as error:  # its port
                raise WorkerError(str(error)) from error
            return daemon.run()


class Action(Enum):
    KEEP = auto()
    START = auto()  # leave the current epoch, if any, for the assigned one
    STAND_BY = auto()
    EXIT = auto()


def decide(instruction: Instruction, epoch: int | None) -> Action:
    """From the coordinator's instruction and the worker's current epoch to its next action."""
    if instruction.action == "break":
        return Action.EXIT
    if instruction.action == "continue":
        return Action.KEEP
    if instruction.assignment is None:
        return Action.KEEP if epoch is None else Action.STAND_BY
    return Action.KEEP if instruction.assignment.epoch == epoch else Action.START


class Daemon:
    def __init__(
        self,
        name: str,
        id_lock: str | None,
        platform: Platform,
        models: Sequence[WorkerOptions],
        coordinator: CoordinatorClient,
    ) -> None:
        self._options, *others = models
        self._has_other_models = bool(others) or not self._options.model
        self._coordinator = coordinator
        self._device = platform.device
        self._endpoint = Endpoint(self._options.port)
        self._events: SimpleQueue[Event] = SimpleQueue()
        self._crashes = CrashRecord(file_of(name, "crashes"))
        self._engine = Engine(models, platform, coordinator, self._crashes, self._events.put)
        self._epoch: Epoch | None = None
        self._preparation: Preparation | None = None
        self._held_jobs: set[str] = set()
        self._note = ""
        self._stats: WorkerStats | None = None
        self._drain_deadline = math.inf
        self._last_fault = -math.inf
        info = describe(name, self._options, coordinator.target, platform, self._endpoint)
        info = replace(info, other_models=[other.name for other in others], id_lock=id_lock)
        self._endpoint.listen(info.address)
        if platform.num_shards > 1:  # or the shards, whose group forms first, would hold the ring to loopback
            platform.prepare_collectives(info.nccl_address)
        self._prober = Prober(self._endpoint, lambda links: self._events.put(Probed(links)))
        self._offers = None
        if not self._options.model:
            self._offers = Offers(
                self._options, platform, info.free_memory, self._engine, self._crashes, self._events.put
            )
        detail = "" if self._offers else "measuring the model"
        self._relay_prober = RelayProber(coordinator.relays, lambda error: self._events.put(RelaysProbed(error)))
        self._report = Report(worker=name, incarnation=info.incarnation, serial=0, state="starting", detail=detail)
        self._poller = Poller(coordinator, info, Poll(self._report, [], ""), self._events.put)

    def run(self) -> Exit:
        signal.signal(signal.SIGINT, lambda *_: self._events.put(Exit("SIGINT", failed=False)))
        signal.signal(signal.SIGTERM, lambda *_: self._events.put(Drain()))
        gc.freeze()  # or each full collection walks through the imported modules, with the GIL held and no poll sent
        gc.set_threshold(*GC_THRESHOLDS)
        start_thread("engine", self._engine.run, self._events.put)
        start_thread("poll", self._poller.run_polls, self._events.put)
        start_thread("report", self._poller.run_reports, self._events.put)
        start_thread("probe", self._prober.run, self._events.put)
        while not isinstance(event := self._next_event(), Exit):
            self._handle(event)
        self._update(state="failed" if event.failed else "spare", detail=event.reason)
        self._poller.leaving = True
        if not event.failed:
            self._crashes.erase()
        with suppress(TowlineError):  # the coordinator notices a missing worker anyway
            self._coordinator.leave(self._report)
        self._leave_epoch()
        self._endpoint.close()
        return Exit(event.reason, event.failed) if self._report.draining else event

    def _next_event(self) -> Event:
        watchdog = self._engine.watchdog
        while True:
            if watchdog.is_stalled(time.monotonic()):
                return Exit(f"a step made no progress for {watchdog.limit:.0f} s", failed=True, restart=True)
            if time.monotonic() > self._drain_deadline:
                return Exit(f"SIGTERM, and not drained in {self._options.drain_timeout:g} s", failed=False)
            with suppress(Empty):
                return self._events.get(timeout=_WATCHDOG_SECONDS)

    def _handle(self, event: Event) -> None:
        before = self._report
        if self._offers:
            self._offers.note_activity(self._epoch is not None or before.state in ("downloading", "loading"))
        match event:
            case Instruction():
                self._apply(event)
            case Fetched() | Timed() | StageChanged() | ModelRefused() if self._offers:
                self._offers.handle(event)
            case Prepared(model, layers) if before.preparing == (model, layers):
                self._update(prepared=(model, layers))
            case JoinResponse() if not before.model_statuses and not self._offers:
                self._engine.join_responses.put(event)
            case JoinResponse():  # the coordinator is back, and with it its relay
                self._relay_prober.refresh()
                self._note_relay_links()
            case Profiled(metadata_by_model, model_statuses):
                self._poller.metadata_by_model = metadata_by_model
                self._update(state="spare", detail="", model_statuses=model_statuses)
            case StageChanged(model, status):
                self._update(model_statuses=before.model_statuses | {model: status})
            case WorkerStats():
                self._stats = event
            case Probed(links):
                self._update(links=links)
            case RelaysProbed(error):
                self._note_relay_links(error)
            case Progress(epoch, state, detail, capacity) if epoch == before.epoch:
                if state != before.state and epoch is not None:
                    self._log("INFO", f"{state} ({detail})" if detail else state)
                self._update(state=state, detail=detail, capacity=capacity, served=before.served or state == "ready")
            case Failed(epoch, cause, own) if epoch == before.epoch:
                # In a swap a neighbour may leave the ring first. If it was a fault, the coordinator logs it.
                self._log("DEBUG" if self._has_other_models and not own else "WARNING", f"failed ({cause})")
                relay_failure = self._epoch.ring.relay_failure if self._epoch and self._epoch.ring else None
                self._update(state="failed", detail=cause, capacity=None, relay_failure=relay_failure)
                if own:
                    self._count_fault()
            case StepSizeReset(model) if before.state == "ready" and self._epoch and self._epoch.model == model:
                self._update(state="failed", detail="it is going back to steps of full size")
            case Drain() if self._epoch is None:
                self._events.put(Exit("SIGTERM", failed=False))
            case Drain() if not before.draining:
                logger.info("SIGTERM: handing the work over. SIGINT stops at once")
                self._drain_deadline = time.monotonic() + self._options.drain_timeout
                self._update(draining=True)
        if self._offers:
            self._report_offers(self._offers)
        rank0_epoch = self._report.epoch if self._epoch and self._epoch.assignment.rank == 0 else None
        self._poller.poll = Poll(self._report, list(self._held_jobs), self._note, rank0_epoch, self._stats)
        if isinstance(event, Instruction):
            self._poller.applied.put(None)
        elif self._report is not before:
            self._poller.reports.put(self._report)

    def _report_offers(self, offers: Offers) -> None:
        self._poller.metadata_by_model = offers.metadata
        if (report := offers.describe(self._report)) != self._report:
            self._report = replace(report, serial=report.serial + 1)
        if self._preparation is not None and self._preparation.model not in report.model_statuses:
            self._preparation.dropped.set()

    def _note_relay_links(self, error: Exception | None = None) -> None:
        if error is not None:
            self._events.put(Exit(f"measuring a relay failed ({type(error).__name__}: {error})", failed=True))
        elif (links := self._relay_prober.links) != self._report.relay_links:
            for link in links:
                if link.cause and link not in self._report.relay_links:
                    logger.warning("Cannot use relay {}: {}.", link.peer, link.cause)
            self._update(relay_links=links)

    def _count_fault(self) -> None:
        earlier = self._report.faults if time.monotonic() < self._last_fault + _FAULT_SECONDS else 0
        self._last_fault = time.monotonic()
        self._update(faults=earlier + 1)

    def _apply(self, instruction: Instruction) -> None:
        if instruction.note not in ("", self._note) and instruction.action != "break":
            logger.info("{}", instruction.note)
        self._note = instruction.note
        if self._offers and instruction.requested is not None:
            self._offers.request(instruction.requested)
        match decide(instruction, self._report.epoch):
            case Action.EXIT:
                self._events.put(Exit(instruction.note, failed=False))
            case Action.STAND_BY:
                self._log("INFO", "ended")
                failure = self._epoch.ring.relay_failure if self._epoch and self._epoch.ring else None
                self._relay_prober.refresh(failure.relay if failure else None)
                self._note_relay_links()
                self._leave_epoch()
                self._update(state="spare", detail="", epoch=None, capacity=None)
                self._prober.refresh()  # a broken network link may be what ended the epoch
            case Action.START:
                assert instruction.assignment is not None
                self._start(instruction.model, instruction.assignment)
            case Action.KEEP:
                self._apply_updates(instruction)

    def _start(self, model: str, assignment: Assignment) -> None:
        self._leave_epoch()
        self._drop_preparation_unless(model, assignment.layers)
        if self._offers:
            self._offers.stop_download()
        bits = self._options.activation_bits
        self._epoch = Epoch(
            model, assignment, self._endpoint, self._device, self._engine.watchdog, bits, self._coordinator.relays
        )
        self._update(state="loading", detail="", epoch=assignment.epoch, capacity=None, group_failure=None)
        self._update(preparing=None, prepared=None)
        self._engine.tasks.put(self._epoch)

    def _apply_updates(self, instruction: Instruction) -> None:
        if instruction.peers is not None:
            self._prober.set_peers(instruction.peers)
            self._update(peers=[peer.public_key for peer in instruction.peers])
        if instruction.relays is not None:
            self._relay_prober.set_relays(instruction.relays)
            self._update(relays=instruction.relays, relay_links=self._relay_prober.links)
        if (layers := instruction.prepare) is not None:
            self._prepare(instruction.model, layers)
        leases = [lease for lease in instruction.leases if lease.job not in self._held_jobs]
        if self._epoch is not None and (leases or instruction.dropped or instruction.promoted):
            self._held_jobs = (self._held_jobs | {lease.job for lease in leases}) - set(instruction.dropped)
            self._epoch.add_jobs(JobChanges(leases, instruction.dropped, instruction.promoted))

    def _prepare(self, model: str, layers: Layers) -> None:
        self._drop_preparation_unless(model, layers)
        self._update(preparing=(model, layers), prepared=None)
        if self._offers and self._epoch is not None:
            logger.info(
                "Downloading layers {} to {} of {}, while serving", layers[0], layers[1] - 1, without_keys(model)
            )
            self._offers.download(model, layers)
            return
        if self._offers:
            self._offers.stop_download()
        logger.info("Loading layers {} to {} to take over", layers[0], layers[1] - 1)
        self._preparation = Preparation(model, layers)
        self._engine.tasks.put(self._preparation)

    def _drop_preparation_unless(self, model: str, layers: Layers) -> None:
        if self._preparation is not None and (self._preparation.model, self._preparation.layers) != (model, layers):
            self._preparation.dropped.set()

    def _leave_epoch(self) -> None:
        if self._epoch is not None and not self._epoch.end():
            self._events.put(Exit("NCCL did not let go of a broken link", failed=True, restart=True))
        # Read here and not from `Failed`, which is dropped if a neighbour's report has ended the epoch first.
        if self._epoch is not None and self._epoch.ring is not None and (failure := self._epoch.ring.group_failure):
            self._update(group_failure=failure)
        self._update(relay_failure=None)
        self._epoch = None
        self._held_jobs = set()

    def _log(self, level: str, message: str) -> None:
        assert self._epoch is not None
        logger.log(level, "Epoch {}, rank {}: {}", self._report.epoch, self._epoch.assignment.rank, message)

    def _update(self, **changes: Any) -> None:
        self._report = replace(self._report, serial=self._report.serial + 1, **changes)
