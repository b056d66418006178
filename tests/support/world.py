"""The coordinator's core on a real store, with invented workers and an invented clock."""

import itertools
import json
from array import array

from msgspec import msgpack
from msgspec.structs import replace

from tests.support.messages import make_metadata, make_profile, make_worker
from towline.comm.messages import Capacity, Delta, Ending, Instruction, Link, ModelStatus, Poll, Report, Results, Token
from towline.coordinator.core import Core
from towline.coordinator.protocol.bodies import parse_body
from towline.coordinator.protocol.job import Job
from towline.coordinator.protocol.job_spec import make_spec
from towline.coordinator.protocol.model import RegisteredModel
from towline.coordinator.protocol.replies import write_replies
from towline.coordinator.store.jobs import Submission


def deltas_of(job):
    return list(job.log.read(0, len(job.log)))


class World:
    def __init__(self, engine):
        self.now = 0.0
        self.reports = {}
        self.cut = set()  # who cannot dial whom
        self.relay_delays = {}  # by (worker, relay): None if it is out of reach. Any other is 0.01
        self.woken = []  # the topics that the core has announced
        self._engine = engine
        self._serials = itertools.count()
        self.restart()

    def restart(self, replicas=None, **settings):
        self.core = Core(self._engine, self.woken.append, replicas, lambda: self.now, **settings)

    def join(self, id, fingerprint="f", profile=None, **changes):
        """It measures itself and its links, and stands by."""
        info = make_worker(id, **changes)
        self.core.join(info)
        self.reports[id] = Report(worker=id, incarnation=info.incarnation, serial=0, state="starting")
        self.say(
            id,
            state="spare",
            model_statuses=dict.fromkeys(info.models, ModelStatus(fingerprint, profile or make_profile())),
        )
        for name in info.models:
            self.core.add_model(
                self.reports[id], RegisteredModel(name, make_metadata(fingerprint=fingerprint), self.now)
            )
        for each in [id, *self.core.members.workers[id].peers]:
            self.probe(each)
        for each in [id, *self.core.members.workers[id].peers]:
            if self.core.relays.to_measure(self.core.members.workers[each]):
                self.probe_relays(each)

    def probe_relays(self, id):
        relays = self.core.relays.to_measure(self.core.members.workers[id])
        links = [Link(relay.id, self.relay_delays.get((id, relay.id), 0.01)) for relay in relays]
        self.say(id, relays=relays, relay_links=links)

    def probe(self, id):
        peers = self.core.members.workers[id].peers
        links = [Link(peer, None) if (id, peer) in self.cut else Link(peer, 1e-4, 1e9) for peer in peers]
        self.say(id, peers=[peer.info.public_key for peer in peers.values()], links=links)

    def say(self, id, **changes):
        self.reports[id] = replace(self.reports[id], serial=next(self._serials), **changes)
        self.core.handle_report(self.reports[id])

    def holding(self, id, model, layers):
        model_statuses = self.reports[id].model_statuses
        return model_statuses | {model: replace(model_statuses[model], held=layers)}

    def poll(self, id, held=()):
        """The first instruction that is not about its peers or relays."""
        while instruction := self.core.poll(Poll(self.reports[id], list(held), "")):
            if instruction.peers is not None:
                self.probe(id)
            elif instruction.relays is not None:
                self.probe_relays(id)
            else:
                break
        return msgpack.decode(msgpack.encode(instruction, enc_hook=array.tolist), type=Instruction | None)

    def obey(self, *ids, sequences=4, cache_tokens=128):
        """Each worker loads what it is told to, takes its assignment, or gives it up."""
        for id in ids:
            instruction = self.poll(id)
            if instruction and instruction.prepare:
                preparing = instruction.model, instruction.prepare
                self.say(id, preparing=preparing, model_statuses=self.holding(id, *preparing))
            elif instruction and (assignment := instruction.assignment):
                capacity = Capacity(sequences, cache_tokens) if assignment.rank == 0 else None
                model_statuses = self.holding(id, instruction.model, assignment.layers)
                self.say(
                    id,
                    state="ready",
                    epoch=assignment.epoch,
                    capacity=capacity,
                    model_statuses=model_statuses,
                    served=True,
                )
            elif instruction and instruction.action == "run":
                self.say(id, state="spare", epoch=None, capacity=None)

    def pipeline(self, profile=None, **capacity):
        self.join("a", profile=profile)
        self.join("b", profile=profile)
        self.obey("a", "b", **capacity)

    def wait(self, seconds, alive):
        for _ in range(seconds):
            self.now += 1
            for id in alive:
                self.say(id)
            self.core.tick()

    def layouts(self):
        """For each pipeline, its workers' layers in rank order."""
        pipelines = self.core.members.pipelines.values()
        return [[(w.id, a.layers) for w, a in zip(p.workers, p.assignments, strict=True)] for p in pipelines]

    def submit(self, attached=False, model="m", owner="", **body):
        body = {"prompt": [1, 2, 3], "max_tokens": 4} | body
        job = Job(id=f"job-{next(self._serials)}", model=model, created=self.now, owner=owner, attached=attached)
        job.set_spec(make_spec(parse_body(body), self.core.catalog.models[model]))
        return self.core.jobs.submit(Submission(job, json.dumps(body).encode(), "")).id

    def post(self, epoch, job, number, text, ends=False):
        tokens = [Token(byte, -1.0, []) for byte in text]
        ending = Ending("length", number + len(tokens)) if ends else None
        return self.deliver(Results(epoch, [Delta(job, 0, number, tokens, ending)], []))

    def deliver(self, results):
        return self.core.jobs.settle(results, write_replies(self.core.jobs.receive(results)))

    def text(self, job):
        return json.loads(self.core.jobs.record(job).result)["choices"][0]["text"]

    def status(self, job):
        return self.core.jobs.record(job).status
