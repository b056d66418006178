"""Workers and rings as plain objects that speak the real protocol to a real core, one message at a time."""

import json
import zlib
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from unittest import mock

from msgspec.structs import replace
from sqlalchemy import Engine

from tests.support.messages import make_metadata
from towline.comm.messages import Capacity, Delta, Ending, Link, ModelStatus, Poll, Report, Results, Token
from towline.coordinator.errors import ApiError
from towline.coordinator.protocol.bodies import parse_body
from towline.coordinator.protocol.job_spec import make_spec
from towline.coordinator.protocol.model import RegisteredModel
from towline.coordinator.protocol.replies import write_replies

POISON = 255  # a prompt that holds this breaks every ring that computes it


def next_token(model, ids, choice):
    """A letter that depends on the model and on all before it, so that a wrong resumption shows."""
    return ord("a") + zlib.crc32(bytes([*model.encode(), choice, *ids])) % 26


def on_the_event_loop(light):
    """A call that the core says is light is made there, where it must leave the store alone."""
    return mock.patch.object(Engine, "connect", None) if light else nullcontext()


def post(core, results):
    with on_the_event_loop(core.jobs.ends_nothing(results)):
        return core.jobs.settle(results, write_replies(core.jobs.receive(results)))


def check_jobs(core):
    """As the coordinator's background task does."""
    for job, request in core.jobs.unchecked(128):
        try:
            if model := core.catalog.resolve(job.model, announced=False):
                core.jobs.check([(job, (model.name, make_spec(parse_body(json.loads(request)), model)))])
        except ApiError as error:
            core.jobs.check([(job, error)])


@dataclass
class Sequence:
    ids: list[int]
    choice: int
    length: int  # of its whole answer
    first: int  # the number of the first token that this ring makes
    wanted: int
    made: list[Token] = field(default_factory=list)

    @property
    def ending(self):
        return Ending("length", self.length) if self.first + len(self.made) == self.length else None


class Ring:
    """One epoch's computing: rank 0's jobs, and the last stage's output."""

    def __init__(self, model, weights, assignment):
        self.model = model
        self.weights = weights
        self.epoch = assignment.epoch
        self.size = assignment.world_size
        self.members = {}  # by rank, once they have taken their assignments
        self.jobs = {}
        self.poisoned = False

    @property
    def whole(self):
        return len(self.members) == self.size and all(
            each.awake and each.ring is self for each in self.members.values()
        )

    def take(self, leases, dropped):
        for lease in leases:
            assert lease.job not in self.jobs, "rank 0 was leased a job that it holds"
            self.jobs[lease.job] = {
                each.index: Sequence(
                    [*each.prompt, *each.generated], each.choice, each.max_tokens, each.delivered, each.delivered
                )
                for each in lease.sequences
            }
        for job in dropped:
            self.jobs.pop(job, None)

    def step(self):
        """A token for each sequence, unless one of them breaks the ring."""
        sequences = [each for job in self.jobs.values() for each in job.values() if not each.ending]
        if any(POISON in each.ids for each in sequences):
            self.poisoned = True
            self.members[0].set(state="failed", detail="a step raised", capacity=None)
            return
        for each in sequences:
            each.ids.append(next_token(self.weights, each.ids, each.choice))
            each.made.append(Token(each.ids[-1], -1.0, []))

    def results(self):
        deltas = [
            Delta(job, index, each.wanted, each.made[each.wanted - each.first :], each.ending)
            for job, sequences in self.jobs.items()
            for index, each in sequences.items()
            if each.made
        ]
        return Results(self.epoch, deltas, [])

    def note(self, receipt):
        for job, index, number in receipt.wanted:
            if each := self.jobs.get(job, {}).get(index):
                assert number >= each.first, "the coordinator has lost tokens that no worker holds"
                each.wanted = number


class Daemon:
    """One worker's process. `rings` is shared by all, by epoch."""

    def __init__(self, info, profile, rings):
        self.info = info
        self.frozen = self.exited = False
        self.assignment = self.ring = None
        self.report = Report(worker=info.id, incarnation=info.incarnation, serial=0, state="starting")
        self.said = [self.report]  # any of these may yet arrive, late
        self._rings = rings
        self._joined = False
        self._note = ""
        self.set(state="spare", model_statuses=dict.fromkeys(info.models, ModelStatus("f", profile)))

    @property
    def awake(self):
        return not (self.frozen or self.exited)

    def set(self, **changes):
        self.report = replace(self.report, serial=self.report.serial + 1, **changes)
        self.said.append(self.report)

    def poll(self, core, hears_reply=True):
        held = list(self.ring.jobs) if self.assignment and self.assignment.rank == 0 else []
        try:
            if not self._joined:
                core.join(self.info)
                self._joined = hears_reply
            poll = Poll(self.report, held, self._note)
            with on_the_event_loop(core.is_routine(poll)):
                instruction = core.poll(poll)
        except ApiError as error:
            assert error.problem.code in ("unknown_worker", "replaced"), error
            self._joined, self.exited = False, error.problem.code == "replaced"
            return
        if instruction and hears_reply:
            self._follow(core, instruction)

    def work(self):
        """Whatever comes next in its epoch, short of computing."""
        state = self.report.state
        if state == "loading":
            self._hold(self.ring.model, self.assignment.layers)
            self.set(state="connecting")
        elif state == "connecting" and self.ring.whole:
            self.set(state="ready", served=True, capacity=Capacity(4, 128) if self.assignment.rank == 0 else None)
        elif state == "ready" and any(each.exited or each.ring is not self.ring for each in self.ring.members.values()):
            self.set(state="failed", detail="a neighbour has gone", capacity=None)
        elif self.assignment is None and self.report.preparing:
            self._hold(*self.report.preparing)

    def leave(self, core):
        self.exited = True
        self.set(state="spare")
        with suppress(ApiError):  # it may have been given up for lost
            core.leave(self.report)

    def _weights(self, model):
        return model

    def _metadata(self, model):
        return make_metadata()

    def _hold(self, model, layers):
        model_statuses = {
            name: replace(each, offloaded=bool(each.held)) for name, each in self.report.model_statuses.items()
        }
        model_statuses[model] = replace(model_statuses[model], held=layers, offloaded=False)
        if model_statuses != self.report.model_statuses:
            self.set(model_statuses=model_statuses)

    def _follow(self, core, instruction):
        self._note = instruction.note
        if instruction.action == "break":
            self.leave(core)
        if instruction.action == "run":
            self._take(instruction.model, instruction.assignment)
        if instruction.metadata_wanted:
            core.add_model(self.report, RegisteredModel(instruction.model, self._metadata(instruction.model), 0.0))
        if (peers := instruction.peers) is not None:
            self.set(peers=[each.public_key for each in peers], links=[Link(each.id, 1e-4, 1e9) for each in peers])
        if instruction.prepare:
            self.set(preparing=(instruction.model, instruction.prepare))
        if instruction.leases or instruction.dropped:
            self.ring.take(instruction.leases, instruction.dropped)

    def _take(self, model, assignment):
        self.assignment = assignment
        self.ring = assignment and self._rings.setdefault(
            assignment.epoch, Ring(model, self._weights(model), assignment)
        )
        if assignment:
            assert model == self.ring.model, "a ring's workers were given different models"
            assert assignment.rank not in self.ring.members, "a rank was given twice"
            self.ring.members[assignment.rank] = self
            self.set(preparing=None)
        self.set(
            state="loading" if assignment else "spare", detail="", epoch=assignment and assignment.epoch, capacity=None
        )


@dataclass(frozen=True)
class Files:
    """What a requested model's source holds."""

    fingerprint: str
    scale: int = 1  # of its layers' bytes
    revision: str | None = None
    loads: bool = True


class OfferingDaemon(Daemon):
    """A worker with no model. `sources` is what it can read. Opening and downloading take a turn of `work` each."""

    def __init__(self, info, profile, rings, sources):
        super().__init__(info, profile, rings)
        self.sources = sources
        self.downloads = True
        self.requests, self._opened = {}, {}
        self._profile = profile

    def work(self):
        report = self.report
        if key := next((key for key in self.requests if key not in {*self._opened, *report.refusals}), None):
            self._open(key)
        elif report.state == "loading" and not self._can_load(self.ring.model):
            self._refuse(self.ring.model, "A shard is damaged.")
            self.set(state="failed", detail="A shard is damaged.")
        elif report.preparing and report.prepared != report.preparing and self.downloads:
            self.set(prepared=report.preparing)
        elif self.assignment or self.downloads:
            super().work()

    def _open(self, key):
        if (files := self.sources.get(self.requests[key].source)) is None:
            self._refuse(key, "There is no such model.")
            return
        self._opened[key] = files
        profile = replace(self._profile, layer_bytes=[size * files.scale for size in self._profile.layer_bytes])
        self.set(model_statuses=self.report.model_statuses | {key: ModelStatus(files.fingerprint, profile)})

    def _can_load(self, key):
        return key in self._opened and self._opened[key].loads

    def _refuse(self, key, cause):
        self._opened.pop(key, None)
        self.set(refusals=self.report.refusals | {key: cause})
        self._forget_closed()

    def _forget_closed(self):
        report = self.report
        self.set(
            requested=list(self.requests),
            model_statuses={key: status for key, status in report.model_statuses.items() if key in self._opened},
            refusals={key: cause for key, cause in report.refusals.items() if key in self.requests},
            preparing=report.preparing if report.preparing and report.preparing[0] in self._opened else None,
        )

    def _weights(self, model):
        return self._opened[model].fingerprint if model in self._opened else None

    def _metadata(self, model):
        return make_metadata(fingerprint=self._opened[model].fingerprint, revision=self._opened[model].revision)

    def _follow(self, core, instruction):
        if instruction.requested is not None:
            self.requests = {each.key: self.requests.get(each.key, each) for each in instruction.requested}
            assert not self.assignment or self.ring.model in self.requests, "it was told to close what it serves"
            self._opened = {key: files for key, files in self._opened.items() if key in self.requests}
            self._forget_closed()
        if instruction.prepare or instruction.assignment:
            self.set(prepared=None)
        super()._follow(core, instruction)
