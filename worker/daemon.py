"""The worker's main thread: it holds the worker's state, and follows the coordinator's instructions."""

import os
import signal
import socket
import uuid
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import torch
from loguru import logger
from msgspec.structs import replace

from ..comm.coordinator_link import CoordinatorLink
from ..comm.http import Connection, TowlineError
from ..comm.messages import Instruction, Poll, Report, WorkerInfo
from ..comm.ring import Endpoint
from . import machine
from .decision import Action, decide
from .engine import Engine
from .epoch import Epoch
from .events import CardRead, Event, Exit, Progress
from .options import WorkerOptions
from .poller import Poller
from .threads import start_thread


def run_worker(options: WorkerOptions) -> Exit:
    """Serves until told to stop, or until it cannot go on."""
    with machine.claim_slot() as slot:
        name = options.id or f"{socket.gethostname()}-{slot}"
        return Daemon(name, machine.choose_device(options.device, slot), options).run()


class Daemon:
    def __init__(self, name: str, device: torch.device, options: WorkerOptions) -> None:
        self._link = CoordinatorLink(Connection(options.coordinator))
        self._device = device
        self._endpoint = Endpoint()
        self._events: SimpleQueue[Event] = SimpleQueue()
        self._engine = Engine(options, self._device, self._link, self._events.put)
        self._epoch: Epoch | None = None
        self._held: set[str] = set()
        self._note = ""
        info = _describe(name, options, self._link.url, self._device, self._endpoint)
        self._report = Report(
            worker=name, incarnation=info.incarnation, serial=0, state="starting", detail="reading the model's config"
        )
        self._poller = Poller(self._link, info, Poll(self._report, [], ""), self._events.put)

    def run(self) -> Exit:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: self._events.put(Exit(signal.Signals(number).name, failed=False)))
        start_thread("engine", self._engine.run, self._events.put)
        start_thread("poll", self._poller.run_polls, self._events.put)
        start_thread("report", self._poller.run_reports, self._events.put)
        while not isinstance(event := self._events.get(), Exit):
            self._handle(event)
        self._set(state="failed" if event.failed else "spare", detail=event.reason)
        with suppress(TowlineError):  # it notices a missing worker anyway
            self._link.leave(self._report)
        self._leave_epoch()
        self._endpoint.close()
        return event

    def _handle(self, event: Instruction | CardRead | Progress) -> None:
        before = self._report
        match event:
            case Instruction():
                self._follow(event)
            case CardRead(card):
                self._poller.card = card
                self._set(state="spare", detail="", fingerprint=card.fingerprint)
            case Progress(epoch, state, detail, capacity) if epoch == self._report.epoch:
                if state != before.state:
                    logger.info("Epoch {}: {}{}", epoch, state, f" ({detail})" if detail else "")
                self._set(state=state, detail=detail, capacity=capacity)
        self._poller.poll = Poll(self._report, list(self._held), self._note)
        if isinstance(event, Instruction):
            self._poller.followed.put(None)
        elif self._report is not before:
            self._poller.reports.put(self._report)

    def _follow(self, instruction: Instruction) -> None:
        if instruction.note not in ("", self._note) and instruction.action != "break":
            logger.info(instruction.note)
        self._note = instruction.note
        match decide(instruction, self._report.epoch):
            case Action.EXIT:
                self._events.put(Exit(instruction.note, failed=False))
            case Action.STAND_BY:
                logger.info("Epoch {} has ended", self._report.epoch)
                self._leave_epoch()
                self._set(state="spare", detail="", epoch=None, capacity=None)
            case Action.START:
                assert instruction.assignment is not None
                self._leave_epoch()
                self._epoch = Epoch(instruction.assignment, self._endpoint, self._device)
                self._set(state="loading", detail="", epoch=instruction.assignment.epoch, capacity=None)
                self._engine.epochs.put(self._epoch)
            case Action.KEEP:
                self._pass_jobs(instruction)

    def _pass_jobs(self, instruction: Instruction) -> None:
        leases = [lease for lease in instruction.leases if lease.job not in self._held]
        if self._epoch is not None and (leases or instruction.dropped):
            self._held = (self._held | {lease.job for lease in leases}) - set(instruction.dropped)
            self._epoch.give(leases, instruction.dropped)

    def _leave_epoch(self) -> None:
        if self._epoch is not None:
            self._epoch.end()
        self._epoch = None
        self._held = set()

    def _set(self, **changes: Any) -> None:
        self._report = replace(self._report, serial=self._report.serial + 1, **changes)


def _describe(name: str, options: WorkerOptions, url: str, device: torch.device, endpoint: Endpoint) -> WorkerInfo:
    route = machine.wait_for_route(url, options.net_interface)
    return WorkerInfo(
        id=name,
        incarnation=uuid.uuid4().hex,
        pid=os.getpid(),
        model=options.served_name or options.model,
        stages=options.stages,
        address=route.address,
        coordinator_address=route.coordinator_address,
        port=endpoint.port,
        store_port=endpoint.store_port,
        public_key=endpoint.public_key,
        device=str(device),
        gpu_id=machine.gpu_id(device),
        free_memory=machine.free_memory(device),
        channel=options.channel,
    )
