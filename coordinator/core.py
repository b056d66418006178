"""The coordinator's state machine: it takes workers' messages, operators' commands and the tick, and answers polls.

One thread makes every call, so nothing here needs a lock. The store is written before memory changes.
"""

import secrets
import time
from collections.abc import Callable
from functools import partial

from loguru import logger
from msgspec.structs import replace
from sqlalchemy import Engine

from ..comm.messages import (
    SILENCE_SECONDS,
    Instruction,
    JoinResponse,
    Poll,
    RelayAddress,
    Report,
    RequestedModel,
    WorkerInfo,
    without_keys,
)
from ..comm.relay_protocol import EdgeTable
from .access import Caller
from .cluster.assignments import member_for
from .cluster.catalog import Catalog
from .cluster.forming import Forming, ReplicaLimits
from .cluster.invites import Invites
from .cluster.membership import ID_TAKEN, Membership, Worker
from .cluster.relays import Relays
from .cluster.requests import Requests
from .cluster.rollouts import Rollouts
from .cluster.sharing import Sharing, Turns
from .defaults import SWAP_WAIT_SECONDS
from .epochs import Epochs, wake
from .errors import ApiError, not_found
from .jobs.dispatch import Dispatcher
from .jobs.manager import JobManager
from .jobs.replicas import ReplicaSet
from .jobs.retirement import Retirement
from .metrics import Metrics
from .protocol.model import RegisteredModel
from .store.cluster import ClusterStore, Incidents
from .store.identity import IdentityStore
from .store.invites import InviteStore, IssuedInvite
from .store.jobs import JobStore
from .store.requests import RequestStore
from .topics import UNCHECKED, Notify

_PAUSE_SECONDS = 2.0  # a longer gap between ticks means that the coordinator itself was stalled


class Core:
    def __init__(
        self,
        engine: Engine,
        notify: Notify,
        replicas: int | None = None,
        clock: Callable[[], float] = time.time,
        silence: float = SILENCE_SECONDS,
        swap_wait: float = SWAP_WAIT_SECONDS,
        relay: bool = False,
    ) -> None:
        self._store = ClusterStore(engine)
        self._notify = notify
        self._wake = partial(wake, notify)
        self._clock = clock
        self._ticked = clock()
        self.members = members = Membership(silence)
        self.relays = Relays(relay, silence, self._store.next_epoch() - 1)
        self.invites = Invites(InviteStore(engine), members, clock)
        models = {model.name: model for model in self._store.models()}
        self.requests = Requests(RequestStore(engine), models, members)
        self.catalog = catalog = Catalog(models, members, self.requests)
        self.metrics = Metrics(catalog.models, clock)
        self.incidents = Incidents(engine, clock)
        replica_set = ReplicaSet(notify)
        self.jobs = jobs = JobManager(
            JobStore(engine), catalog, self.metrics, notify, lambda name: replica_set.offer(catalog.key_of(name)), clock
        )
        self.retirement = Retirement(jobs, catalog)
        identity = IdentityStore(engine)
        owner_key = identity.get("owner-key") or identity.put("owner-key", secrets.token_bytes())
        dispatcher = Dispatcher(members, catalog, jobs, replica_set, notify, clock, owner_key)
        limits = ReplicaLimits(replicas)
        self.rollouts = Rollouts(members, self.requests, limits, self.relays, jobs.interrupted)
        wants_turn = partial(self.rollouts.wants_turn, jobs.has_queued)
        self._epochs = Epochs(
            _store=self._store,
            _members=members,
            _relays=self.relays,
            _forming=Forming(members, catalog, self.relays, limits),
            _sharing=Sharing(members, catalog, self.relays, wants_turn, jobs.leased, limits, Turns(swap_wait)),
            _rollouts=self.rollouts,
            _jobs=jobs,
            _dispatcher=dispatcher,
            _retirement=self.retirement,
            _metrics=self.metrics,
            _incidents=self.incidents,
            _notify=notify,
            _clock=clock,
        )
        self._epochs.restore()
        self._remove_revoked()  # the last coordinator may have died halfway through that

    def join(self, info: WorkerInfo) -> JoinResponse:
        caller, seat = Caller(invite=info.invite, credential=info.credential), self.invites.seat_for(info)
        self.invites.check(caller, seat)
        old = self._predecessor(info)
        self.requests.admit(info)
        self.invites.admit(caller, seat)
        if old:
            self._epochs.remove_worker(old, "was restarted", fault=True)
        if info.id not in self.members.workers:
            models = ", ".join(info.models) or "models on request"
            logger.info("Worker {} joined from {} to serve {}", info.id, info.address, models)
        self.members.add(info, self._clock())
        self._epochs.form_soon()
        self._notify(UNCHECKED)
        held = (m for name in info.models if (m := self.catalog.models.get(name)) and any(self.catalog.holders(m)))
        return JoinResponse({model.name: model.metadata.revision for model in held if model.metadata.revision})

    def add_model(self, report: Report, model: RegisteredModel) -> None:
        """Registers a model's metadata. A name moves to another model only while no worker serves the old one."""
        if model.key in ((worker := self.handle_report(report)).requested or ()):
            self.requests.register(model)
        elif model.key in worker.info.models and (entry := self.catalog.entry_for(worker, model)):
            self._store.put_model(entry)
            self.catalog.models[entry.name] = entry
        else:
            return
        self._epochs.form()
        self._notify(UNCHECKED)

    def request_model(self, model: RequestedModel, replicas: int | None = None, replaces: bool = False) -> None:
        self._free_name(without_keys(model.key), "replaced" if replaces else "requested")
        self.requests.add(model, replicas, replaces, self._clock())
        self._epochs.form()
        self._notify(UNCHECKED)

    def remove_model(self, name: str) -> None:
        """`retirement.sweep` then ends its queued jobs."""
        was_default = self.catalog.default() == name
        is_known = self._free_name(name, "removed") or bool(self.jobs.waiting(name, False, (), 1))
        self.requests.remove(name, is_known)
        self.retirement.note_removal(name, was_default)
        self._epochs.form()
        self._notify(UNCHECKED)  # batches may be waiting for a first model

    def handle_report(self, report: Report) -> Worker:
        worker = self.members.find(report)
        before, changed = worker.report, self.members.handle_report(worker, report, self._clock())
        now = worker.report
        if now.group_failure and now.group_failure != before.group_failure:
            self._epochs.channels.note_failure(now.worker, now.group_failure)
        if (now.model_statuses or (worker.info.offers and now.state != "starting")) and worker.measured_by is None:
            for warning in self.catalog.overruled(worker):
                logger.warning("{}", warning)
            self.members.choose_peers(worker, self._clock())
            self._wake(worker, *worker.peers.values())
        if worker.assignment is not None and now.epoch == worker.assignment.epoch and now.state == "failed":
            self._epochs.handle_failure(worker, worker.assignment.epoch, was_ready=before.state == "ready")
        if changed:
            self.members.note_links(worker, self._clock(), self.relays.are_measured)
            self._wake(worker)
            relinked = (now.links, now.relay_links) != (before.links, before.relay_links)
            for link in now.relay_links if relinked else ():
                if link.cause:
                    self.incidents.note_once(f"Worker {now.worker} cannot use relay {link.peer}: {link.cause}")
            if relinked and worker.is_cut_off:
                self._wake(*worker.peers.values())  # they may now have relays to measure
            if worker.assignment is None or now.draining or relinked or worker.info.offers:
                self._epochs.form_soon()
        return worker

    def is_routine(self, poll: Poll) -> bool:
        """Whether answering the poll needs no store: it reports no change, and its worker is leased no jobs."""
        worker = self.members.workers.get(poll.report.worker)
        if worker is None or worker.report.state == "failed" or worker.is_change(poll.report):
            return False
        return worker.assignment is None or worker.assignment.rank > 0

    def poll(self, poll: Poll) -> Instruction | None:
        self.handle_report(poll.report)
        return self.instruct(poll)

    def instruct(self, poll: Poll) -> Instruction | None:
        """The answer to a poll, or None while there is no news for its worker."""
        worker = self.members.find(poll.report)
        assignment = worker.assignment
        if worker.stopping or (worker.leaving and assignment is None):
            note = "the coordinator said to stop" if worker.stopping else "it has been drained"
            return Instruction(action="break", note=note)
        note = "" if assignment or worker.report.state == "starting" else f"Waiting for {worker.waits_for}"
        note = without_keys(note)
        if (assignment.epoch if assignment else None) != poll.report.epoch:
            return Instruction(action="run", assignment=assignment, model=worker.model, note=note)
        if (requested := worker.to_open(poll.report)) is not None:
            return Instruction(action="continue", note=note, requested=requested)
        if (name := self.catalog.missing_metadata(worker)) is not None:
            return Instruction(action="continue", model=name, note=note, metadata_wanted=True)
        if {peer.info.public_key for peer in worker.peers.values()} != set(poll.report.peers):
            peers = [member_for(peer.info, [worker.info]) for peer in worker.peers.values()]
            return Instruction(action="continue", note=note, peers=peers)
        if (relays := self.relays.to_measure(worker)) != poll.report.relays:
            return Instruction(action="continue", note=note, relays=relays)
        if ahead := worker.to_prepare(poll.report):
            return Instruction(action="continue", model=ahead[0], note=note, prepare=ahead[1])
        if assignment is not None and assignment.rank == 0:
            return self._epochs.leases_for(self.members.pipelines[assignment.epoch], poll.held)
        return None if note == poll.note else Instruction(action="continue", note=note)

    def poll_relay(self, caller: Caller, address: RelayAddress) -> EdgeTable:
        """Takes the heartbeat of a `towline relay`."""
        address = replace(address, invite=caller.invite)  # stored with its edges, which outlive this process
        self.relays.check(caller, address)
        self.invites.admit(caller, address.id)
        if self.relays.hear_from(caller, address, self._clock()):
            logger.info("Relay {} joined", address.id)
            self._note_relays()
        return self.edge_table(address.id)

    def edge_table(self, relay: str) -> EdgeTable:
        return self.relays.table_for(relay, self.members.pipelines.values())

    def disconnect(self, report: Report) -> None:
        """A poll's connection closed early, as it does when its process is killed."""
        self.members.disconnect(report, self._clock())

    def leave(self, report: Report) -> None:
        failed = report.state == "failed"
        worker, cause = self.members.find(report), f"{'failed' if failed else 'left'}: {report.detail}"
        # A failed NCCL group can make a worker restart itself, and its next process must not try that group again.
        self._epochs.remove_worker(worker, cause, fault=failed, keep_channels=failed)
        if failed and report.group_failure:
            self._epochs.channels.note_failure(report.worker, report.group_failure)
        self._epochs.form_soon()

    def drain(self, id: str) -> None:
        worker = self.members.workers.get(id)
        if worker is None:
            raise not_found(f"There is no worker {id!r}. `towline status` lists them.", "worker_not_found", "worker")
        worker.told_to_drain = True
        self._wake(worker)
        self._epochs.form()

    def revoke_invite(self, id: str) -> tuple[IssuedInvite, list[str]]:
        """Returns the invite, and the workers that went with it."""
        invite, removed = self.invites.revoke(id), self._remove_revoked()
        self._epochs.form()
        return invite, removed

    def stop_workers(self) -> list[str]:
        for worker in self.members.workers.values():
            worker.stopping = True
            self._wake(worker)
        self.members.mark_changed(self._clock())
        return list(self.members.workers)

    def tick(self) -> None:
        now, gap = self._clock(), self._clock() - self._ticked
        self._ticked = now
        if was_stalled := not 0 <= gap < _PAUSE_SECONDS:
            self.members.extend_deadlines(gap)
            self.relays.extend_deadlines(gap)
        for worker in self.members.silent(now):
            self._epochs.remove_worker(worker, "was lost: it stopped answering", fault=True)
        for relay in self.relays.drop_silent(now):
            self.incidents.note(f"Relay {relay} was lost: it stopped answering")
            self._note_relays()
        self.retirement.sweep()
        self._epochs.tick(was_stalled)

    def _note_relays(self) -> None:
        self.members.mark_changed(self._clock())
        self._wake(*(worker for worker in self.members.workers.values() if worker.report.relays or worker.is_cut_off))

    def _predecessor(self, info: WorkerInfo) -> Worker | None:
        try:
            return self.members.predecessor(info, self._clock())
        except ApiError as error:
            if error.problem.code == ID_TAKEN:
                self.incidents.note_once(f"A second worker called {info.id}, at {info.address}, was refused")
            raise

    def _free_name(self, name: str, action: str) -> bool:
        """Raises while workers that were started with it serve it. Returns whether any has only just gone."""
        gone = self.requests.gone_workers(name, action)
        for worker in gone:
            self._epochs.remove_worker(worker, "was lost: it hung up", fault=True)
        return bool(gone)

    def _remove_revoked(self) -> list[str]:
        revoked = [worker for worker in self.members.workers.values() if self.invites.is_revoked(worker.info.invite)]
        for worker in revoked:
            self._epochs.remove_worker(worker, f"was removed: invite {worker.info.invite} was revoked", fault=False)
        self._remove_revoked_relays()
        return [worker.info.id for worker in revoked]

    def _remove_revoked_relays(self) -> None:
        """One that has not polled since a restart, or lately, is not live, but still carries its edges."""
        for relay in self.relays.drop_if(lambda relay: self.invites.is_revoked(relay.invite)):
            self.incidents.note(f"Relay {relay} was removed: its invite was revoked")
            self._note_relays()
        for pipeline in list(self.members.pipelines.values()):
            used = (edge.relay for edge in pipeline.assignments[0].relayed.values())
            if gone := next((relay for relay in used if self.invites.is_revoked(relay.invite)), None):
                cause = f"relay {gone.id} was removed: invite {gone.invite} was revoked"
                self._epochs.dissolve(pipeline.epoch, cause, fault=False)
