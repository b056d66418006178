"""The coordinator's decisions. One thread makes every call, so nothing here needs a lock."""

import math
import time
from collections.abc import Callable

from loguru import logger
from sqlalchemy import Engine

from ..comm.messages import SILENCE_SECONDS, Instruction, JoinResponse, Poll, Report, WorkerInfo
from .cluster.assignments import member_for
from .cluster.catalog import Catalog
from .cluster.epochs import Epochs
from .cluster.forming import Forming
from .cluster.membership import ID_TAKEN, Membership
from .cluster.sharing import Sharing
from .cluster.turns import SWAP_WAIT_SECONDS
from .cluster.worker import Worker
from .errors import ApiError, not_found
from .jobs.dispatch import Dispatch
from .jobs.ledger import Ledger
from .jobs.roster import Roster
from .protocol.model import Model
from .store.cluster import ClusterStore
from .store.jobs import JobStore
from .topics import UNCHECKED, Notify, worker_topic

_REST_SECONDS = 3.0
_PAUSE_SECONDS = 2.0  # a longer gap between ticks means that it was we who were silent
_SETTLING_SECONDS = 5.0  # after a change, all that forming waits for is over: a rest, measuring, survivors' return


class Core:
    def __init__(
        self,
        engine: Engine,
        notify: Notify,
        replicas: int | None = None,
        clock: Callable[[], float] = time.time,
        silence: float = SILENCE_SECONDS,
        swap_wait: float = SWAP_WAIT_SECONDS,
    ) -> None:
        self._store = ClusterStore(engine)
        self._notify = notify
        self._clock = clock
        self._ticked, self._formed_at = clock(), -math.inf
        self.members = members = Membership(silence)
        self.catalog = catalog = Catalog(self._store.models(), members)
        roster = Roster(notify)
        self.ledger = ledger = Ledger(JobStore(engine), catalog.models, notify, roster.offer, clock)
        self._dispatch = Dispatch(members, catalog, ledger, roster, notify, clock)
        self._sharing = sharing = Sharing(members, catalog, ledger, replicas, swap_wait)
        forming = Forming(members, catalog, replicas)
        self._epochs = Epochs(self._store, members, ledger, self._dispatch, forming, sharing, self._wake, clock)
        self.incidents = self._epochs.incidents
        for pipeline in self._store.pipelines():  # it has been computing all along
            members.form(pipeline, clock())
        ledger.requeue_all_but(members.pipelines)

    def join(self, info: WorkerInfo) -> JoinResponse:
        if old := self._predecessor(info):
            self._remove(old, "was restarted", fault=True)
        if info.id not in self.members.workers:
            logger.info("Worker {} joined from {} to serve {}", info.id, info.address, ", ".join(info.models))
        self.members.add(info, self._clock())
        self._form_soon()
        self._notify(UNCHECKED)
        held = (m for name in info.models if (m := self.catalog.models.get(name)) and self.catalog.holder_of(m))
        return JoinResponse({model.name: model.metadata.revision for model in held if model.metadata.revision})

    def add_model(self, report: Report, model: Model) -> None:
        """A name moves to another model only while no worker serves the old one."""
        self.hear(report)
        old = self.catalog.models.get(model.name)
        if old is not None and old.metadata.fingerprint == model.metadata.fingerprint:
            return
        self.catalog.check_replacement(model)
        self._store.put_model(model)
        self.catalog.put(model)
        self._form()
        self._notify(UNCHECKED)

    def hear(self, report: Report) -> Worker:
        worker = self.members.find(report)
        before, news = worker.report, self.members.hear(worker, report, self._clock())
        now = worker.report
        if now.group_failure and now.group_failure != before.group_failure:
            self._epochs.channels.note_failure(now.group_failure)
        if now.model_statuses and worker.measured_by is None:
            self.members.introduce(worker, self._clock())
            self._wake(worker, *worker.peers.values())
        if worker.place is not None and now.epoch == worker.place.epoch and now.state == "failed":
            formed = self.members.capacity(self.members.pipelines[now.epoch]) or before.state == "ready"
            cause = f"worker {now.worker} reports: {now.detail}"
            self._epochs.dissolve(now.epoch, cause, fault=True, rest=0 if formed else _REST_SECONDS)
        if news:
            self.members.note_links(worker, self._clock())
            self._wake(worker)
            if worker.place is None or now.draining or now.links != before.links:
                self._form_soon()
        return worker

    def is_routine(self, poll: Poll) -> bool:
        """Whether answering it needs no store: it tells nothing new, and no job can be leased to its worker."""
        worker = self.members.workers.get(poll.report.worker)
        if worker is None or worker.report.state == "failed" or worker.is_news(poll.report):
            return False
        return worker.place is None or worker.place.rank > 0

    def poll(self, poll: Poll) -> Instruction | None:
        self.hear(poll.report)
        return self.instruct(poll)

    def instruct(self, poll: Poll) -> Instruction | None:
        """The answer to a poll, or None while there is no news for its worker."""
        worker = self.members.find(poll.report)
        place = worker.place
        if worker.stopping or (worker.leaving and place is None):
            note = "the coordinator said to stop" if worker.stopping else "it has been drained"
            return Instruction(action="break", note=note)
        note = "" if place or worker.report.state == "starting" else f"Waiting for {worker.waits_for}"
        if (place.epoch if place else None) != poll.report.epoch:
            return Instruction(action="run", assignment=place, model=worker.model, note=note)
        if (name := self.catalog.missing_card(worker)) is not None:
            return Instruction(action="continue", model=name, note=note, metadata_wanted=True)
        if {peer.info.public_key for peer in worker.peers.values()} != set(poll.report.peers):
            peers = [member_for(peer.info, [worker.info]) for peer in worker.peers.values()]
            return Instruction(action="continue", note=note, peers=peers)
        if worker.must_prepare(poll.report):
            return Instruction(action="continue", model=worker.model, note=note, prepare=worker.next_layers)
        if place is not None and place.rank == 0:
            pipeline = self.members.pipelines[place.epoch]
            if jobs := self._dispatch.hand_out(pipeline, poll.held, self._epochs.is_closing(pipeline)):
                self._sharing.note_work(pipeline, self._clock())
            return jobs
        return None if note == poll.note else Instruction(action="continue", note=note)

    def hang_up(self, report: Report) -> None:
        """A poll's connection closed early, as it does when its process is killed."""
        self.members.hang_up(report, self._clock())

    def leave(self, report: Report) -> None:
        failed = report.state == "failed"
        worker, cause = self.members.find(report), f"{'failed' if failed else 'left'}: {report.detail}"
        # A failed NCCL group can make a worker restart itself, and its next process must not try that group again.
        self._remove(worker, cause, fault=failed, keep_channels=failed)
        if failed and report.group_failure:
            self._epochs.channels.note_failure(report.group_failure)
        self._form_soon()

    def drain(self, id: str) -> None:
        worker = self.members.workers.get(id)
        if worker is None:
            raise not_found(f"There is no worker {id!r}. `towline status` lists them.", "worker_not_found", "worker")
        worker.told_to_drain = True
        self._wake(worker)
        self._form()

    def stop_workers(self) -> list[str]:
        for worker in self.members.workers.values():
            worker.stopping = True
            self._wake(worker)
        self.members.stir(self._clock())
        return list(self.members.workers)

    def tick(self) -> None:
        now, gap = self._clock(), self._clock() - self._ticked
        self._ticked = now
        if not 0 <= gap < _PAUSE_SECONDS:
            self.members.forgive(gap)
            self._formed_at = -math.inf
        for worker in self.members.silent(now):
            self._remove(worker, "was lost: it stopped answering", fault=True)
        if self._formed_at > self.members.stirred_at + _SETTLING_SECONDS:
            self._epochs.swap()  # queues and turns change with no word from any worker
            return
        self._epochs.form()
        self._epochs.close()
        self._formed_at = now

    def _predecessor(self, info: WorkerInfo) -> Worker | None:
        try:
            return self.members.predecessor(info, self._clock())
        except ApiError as error:
            if error.problem.code == ID_TAKEN:
                self.incidents.note_once(f"A second worker called {info.id}, at {info.address}, was refused")
            raise

    def _form_soon(self) -> None:
        """Forming looks at every worker, so a large cluster leaves it to the next tick."""
        if not self.members.is_large:
            self._form()

    def _form(self) -> None:
        self.members.stir(self._clock())
        self._epochs.form()

    def _remove(self, worker: Worker, cause: str, fault: bool, keep_channels: bool = False) -> None:
        self._epochs.release(worker, cause, fault)
        if not keep_channels:
            self._epochs.channels.forget(worker.info.id)
        self.members.remove(worker, self._clock())
        self._notify(UNCHECKED)
        self._wake(worker, *worker.peers.values())

    def _wake(self, *workers: Worker) -> None:
        for worker in workers:
            self._notify(worker_topic(worker.info.id))
