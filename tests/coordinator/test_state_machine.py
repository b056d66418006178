"""The core under any order of joins, losses, drains, restarts, swaps and stray messages."""

import itertools
import json
import tempfile
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from msgspec.structs import replace

from tests.coordinator.simulation import POISON, Daemon, Files, OfferingDaemon, check_jobs, next_token, post
from tests.support.messages import make_metadata, make_profile, make_worker
from tests.support.scratch_store import scratch_store
from towline.comm.messages import Failure, RequestedModel, Results, Token, new_key
from towline.coordinator.access import OPERATORS
from towline.coordinator.core import Core
from towline.coordinator.errors import ApiError
from towline.coordinator.protocol.bodies import parse_body
from towline.coordinator.protocol.job import Job
from towline.coordinator.protocol.job_spec import make_spec
from towline.coordinator.store.jobs import Submission

LAYERS = make_metadata().num_layers
SWAP_WAIT = 4
ids = st.sampled_from("abcde")
sizes = st.sampled_from([LAYERS, LAYERS * 2 // 3, LAYERS // 2])  # the layers that a worker has memory for
picks = st.integers(0, 99)
rounds = st.integers(0, 4)  # of ordinary life after a fault, so that the next finds it anywhere in its recovery


def answer(weights, body, choice):
    tokens = list(body["prompt"])
    for _ in range(body["max_tokens"]):
        tokens.append(next_token(weights, tokens, choice))
    return tokens[len(body["prompt"]) :]


class Cluster(RuleBasedStateMachine):
    lists = ("m",)  # of the models, each a letter, that a worker may have. The first has them all

    def __init__(self):
        super().__init__()
        self.stack = ExitStack()
        self.engine = self.stack.enter_context(
            scratch_store(Path(self.stack.enter_context(tempfile.TemporaryDirectory())))
        )
        self.now = 0.0
        self.serials = itertools.count()
        self.daemons, self.profiles, self.rings = {}, {}, {}
        self.tried = defaultdict(set)  # the epochs that each job was leased to
        self.requests, self.attached, self.cancelled = {}, set(), set()
        self.running, self.first_leased, self.last_incident = {}, {}, None
        self.epochs, self.ends, self.posted, self.drained = {0}, {}, [], []

    @initialize(stages=st.sampled_from([2, 3, None, 1]), memories=st.lists(sizes, min_size=3, max_size=5))
    def start(self, stages, memories):
        self.stages = stages
        self.restart_coordinator(0)
        for id, layers in zip("abcde", memories, strict=False):
            self.start_worker(id, layers, 0 if id == "a" else ord(id) + layers, 0)
        self.live(8)

    def live(self, rounds, seconds=0.5):
        """Every worker that can, polls and works; every whole ring takes a step and delivers."""
        for _ in range(rounds):
            self.now += seconds
            self.core.tick()
            check_jobs(self.core)
            for daemon in self.awake():
                daemon.poll(self.core)
                daemon.work()
                self.check()
            for ring in self.rings.values():
                if results := self.step(ring):
                    ring.note(post(self.core, results))
            self.check()

    def step(self, ring):
        if not ring.whole or any(each.report.state != "ready" for each in ring.members.values()):
            return None
        ring.step()
        self.posted.append(ring.results())
        return self.posted[-1]

    def awake(self):
        return [daemon for daemon in self.daemons.values() if daemon.awake]

    def victim(self, pick):
        """A worker at work, if there is one."""
        daemons = [daemon for daemon in self.awake() if daemon.assignment] or self.awake()
        return daemons[pick % len(daemons)] if daemons else None

    @rule(
        count=st.integers(1, 4),
        choices=st.integers(1, 2),
        first=st.sampled_from(["job", "call", "poison"]),
        pick=picks,
        then=rounds,
    )
    def submit(self, count, choices, first, pick, then):
        model = self.lists[0][pick % len(self.lists[0])]
        for kind in [first, *["job"] * (count - 1)]:
            number = next(self.serials)
            prompt = [number % 200 + 1, POISON if kind == "poison" else 1]
            body = {"model": model, "prompt": prompt, "max_tokens": 6 + number % 7, "n": choices, "seed": 1}
            job = Job(id=f"job-{number}", model=model, created=self.now, attached=kind == "call")
            if known := self.core.catalog.models.get(model):
                job.set_spec(make_spec(parse_body(body), known))
            self.core.jobs.submit(Submission(job, json.dumps(body).encode(), ""))
            self.requests[job.id] = body
            self.attached |= {job.id} if job.attached else set()
        self.live(then)

    @rule(pick=picks)
    def cancel(self, pick):
        if going := [id for id in self.requests if id not in self.ends]:
            self.cancelled.add(id := going[pick % len(going)])
            self.core.jobs.cancel([id])
            assert self.core.jobs.record(id).status == "cancelled"

    @rule(id=ids, layers=sizes, pick=picks, then=rounds)
    def start_worker(self, id, layers, pick, then):
        """In place of any that has its id."""
        if id in self.daemons:
            self.daemons[id].exited = True
        key = f"{id}{next(self.serials)}"
        profile = make_profile()
        profile = replace(profile, memory=max(profile.needs((n, n + layers)) for n in (0, LAYERS - layers)))
        info = make_worker(id, incarnation=key, public_key=key, stages=self.stages, address=f"192.0.2.{ord(id)}")
        self.profiles[key] = profile
        self.daemons[id] = self.make_daemon(info, profile, pick)
        self.live(then)

    def make_daemon(self, info, profile, pick):
        first, *others = self.lists[pick % len(self.lists)]
        return Daemon(replace(info, model=first, other_models=others), profile, self.rings)

    def weights(self, model, fingerprint):
        return model

    @rule(pick=picks, way=st.sampled_from(["kill", "vanish", "freeze", "interrupt", "SIGTERM", "drain"]), then=rounds)
    def lose_worker(self, pick, way, then):
        if daemon := self.victim(pick):
            daemon.exited, daemon.frozen = way in ("kill", "vanish"), way == "freeze"
            with suppress(ApiError):  # the coordinator may not know it just now
                match way:
                    case "kill":
                        self.core.disconnect(daemon.report)
                    case "interrupt":
                        daemon.leave(self.core)
                    case "SIGTERM" if daemon.assignment:
                        daemon.set(draining=True)
                        self.drained.append(daemon)
                    case "drain":
                        self.core.drain(daemon.info.id)
                        self.drained.append(daemon)
        self.live(then)

    @rule()
    def outlast_the_silence(self):
        self.live(8, seconds=1.5)

    @rule(then=rounds)
    def wake_zombies(self, then):
        for daemon in self.daemons.values():
            daemon.frozen = False
        self.live(then)

    @rule(then=rounds)
    def restart_coordinator(self, then):
        self.core = Core(self.engine, lambda topic: None, clock=lambda: self.now, swap_wait=SWAP_WAIT)
        self.running = {}
        self.cancelled |= self.attached - self.ends.keys()
        self.drained = [daemon for daemon in self.drained if daemon.report.draining]  # an order is not stored
        self.followed, self.delivered = {}, {}  # tokens are not stored one by one, so they come again
        self.live(then)

    @rule()
    def lose_replies(self):
        for daemon in self.awake():
            daemon.poll(self.core, hears_reply=False)
        for results in filter(None, map(self.step, self.rings.values())):
            post(self.core, results)

    @rule(age=picks)
    def repeat_old_messages(self, age):
        for daemon in self.daemons.values():
            with suppress(ApiError):
                self.core.handle_report(daemon.said[-1 - age % len(daemon.said)])
        for results in self.posted[-1 - age % 8 :]:
            post(self.core, results)

    @rule()
    def post_from_ended_epochs(self):
        """What they say would be taken, and would be wrong, if their epoch were not checked."""
        for epoch in self.epochs - self.core.members.pipelines.keys():
            for results in filter(None, (ring.results() for ring in self.rings.values() if ring.whole)):
                deltas = [replace(each, tokens=[*each.tokens, Token(ord("!"), -1.0, [])]) for each in results.deltas]
                post(self.core, Results(epoch, deltas, [Failure(each.job, "stale") for each in deltas]))

    @invariant()
    def check(self):
        self.check_pipelines()
        self.check_jobs()
        self.check_swaps()

    def check_pipelines(self):
        pipelines = self.core.members.pipelines
        assigned = [info.id for pipeline in pipelines.values() for info in pipeline.workers]
        assert sorted(assigned) == sorted(id for id, worker in self.core.members.workers.items() if worker.assignment)
        assert all(epoch > max(self.epochs) for epoch in pipelines.keys() - self.epochs)
        self.epochs |= pipelines.keys()
        for pipeline in pipelines.values():
            spans = [assignment.layers for assignment in pipeline.assignments]
            assert [layer for span in spans for layer in range(*span)] == list(range(LAYERS))
            for info, span in zip(pipeline.workers, spans, strict=True):
                profile = self.profiles[info.incarnation]
                assert pipeline.model in info.models or info.offers
                assert span[0] < span[1]
                assert profile.needs(span) <= profile.memory

    def check_jobs(self):
        jobs = self.core.jobs
        leases = [(id, epoch) for epoch in self.epochs for id in jobs.leased(epoch)]
        assert len(dict(leases)) == len(leases)
        assert {epoch for _, epoch in leases} <= self.core.members.pipelines.keys()
        for id, epoch in leases:
            self.tried[id].add(epoch)
        for id in self.requests.keys() - self.ends.keys():
            job = self.followed[id] = jobs.find(id)
            assert (job.status == "running") == (id in dict(leases))
            for choice, output in enumerate(job.outputs):
                tokens = [token.id for token in output.tokens[:]]
                weights = self.weights(job.model, job.spec.fingerprint)
                assert tokens == answer(weights, self.requests[id], choice)[: len(tokens)]
                assert len(tokens) >= self.delivered.get((id, choice, weights), 0)
                self.delivered[id, choice, weights] = len(tokens)
            if job.ended:
                self.ends[id] = self.check_end(jobs.record(id))

    def check_swaps(self):
        """An epoch that ends with no incident was swapped out. If it had jobs, it has had its share of a round."""
        pipelines, incident = self.core.members.pipelines, next(reversed([*self.core.incidents]), None)
        for epoch in self.running.keys() - pipelines.keys() if incident is self.last_incident else ():
            model, had_jobs = self.running[epoch]
            assert len(self.lists[0]) > 1
            if had_jobs and sum(other == model for other, _ in self.running.values()) == 1:
                assert self.now - self.first_leased[epoch] >= SWAP_WAIT / (len(self.lists[0]) - 1)
        self.running = {epoch: (each.model, bool(self.core.jobs.leased(epoch))) for epoch, each in pipelines.items()}
        self.first_leased = {e: self.now for e, (_, has_jobs) in self.running.items() if has_jobs} | self.first_leased
        self.last_incident = incident

    def check_end(self, record):
        body = self.requests[record.id]
        if record.id in self.cancelled:
            assert record.status == "cancelled"
        elif POISON in body["prompt"]:
            assert (record.status, record.problem.code) == ("failed", "poisoned")
        elif record.status == "failed":  # such bad luck cannot be told from guilt, but a mate's guilt can
            assert (record.problem.code, len(self.tried[record.id]) >= 4) == ("poisoned", True)
            assert not self.rings[max(self.tried[record.id])].poisoned
        else:
            assert record.status == "finished"
            reply = json.loads(record.result)
            weights = self.weights(reply["model"], reply["system_fingerprint"])
            texts = [choice["text"] for choice in reply["choices"]]
            assert texts == [bytes(answer(weights, body, choice)).decode() for choice in range(body["n"])]
        return record

    def teardown(self):
        """Once the faults stop, and there are workers enough, every job ends and every drain is over."""
        with self.stack:
            self.wake_zombies(0)
            for id in "xyz":
                self.start_worker(id, LAYERS, 0, 0)
            self.settle()
            for _ in range(600):
                if len(self.ends) == len(self.requests) and all(each.exited for each in self.drained):
                    break
                self.live(1, seconds=1)
            assert not [each.info.id for each in self.drained if not each.exited]
            self.restart_coordinator(0)
            assert {id: self.core.jobs.record(id) for id in self.requests} == self.ends

    def settle(self):
        pass


class SharedCluster(Cluster):
    lists = ("mno", "onm", "mn", "no", "m")

    def settle(self):
        """No model starves, even beside one whose jobs never stop coming."""
        self.submit(1, 1, "job", 1, 0)
        self.submit(1, 1, "job", 2, 0)
        others = {id for id, body in self.requests.items() if body["model"] != "m"}
        for _ in range(300):
            if others <= self.ends.keys():
                return
            if not self.core.jobs.queue.oldest("m", None, OPERATORS, 1):
                self.submit(2, 1, "job", 0, 0)
            self.live(1, seconds=1)
        raise AssertionError(f"{others - self.ends.keys()} starved")


class RequestedCluster(Cluster):
    """No worker has a model of its own, and names are added, replaced and removed meanwhile."""

    lists = ("mn",)
    sources = {name: Files(name) for name in "123"} | {"damaged": Files("damaged", loads=False)}

    def __init__(self):
        super().__init__()
        self.excused = set()  # jobs whose model has since been removed, or has never served
        self.last_source = {}

    @initialize(stages=st.sampled_from([2, None, 1]), memories=st.lists(sizes, min_size=2, max_size=4))
    def start(self, stages, memories):
        super().start(stages, memories)
        self.request("m", "1", 1, 4)
        self.live(8)

    def make_daemon(self, info, profile, pick):
        return OfferingDaemon(replace(info, model="", stages=None), profile, self.rings, self.sources)

    def weights(self, model, fingerprint):
        return fingerprint

    @rule(
        name=st.sampled_from("mmn"),
        source=st.sampled_from([*sources, "missing"]),
        replicas=st.sampled_from([1, 1, 2]),
        then=st.integers(0, 12),
    )
    def request(self, name, source, replicas, then):
        self.core.request_model(RequestedModel(key=new_key(name), source=source, stages=self.stages), replicas, True)
        self.live(then)

    @rule(name=st.sampled_from("mn"), then=rounds)
    def remove(self, name, then):
        if name in self.core.requests.current:
            self.core.remove_model(name)
        self.live(then)

    def check_swaps(self):
        pass

    def check_jobs(self):
        refused = {name for name in "mn" if self.core.catalog.refusal(name)}
        self.excused |= {id for id, body in self.requests.items() if body["model"] in refused}
        super().check_jobs()

    def check_end(self, record):
        if record.id in self.excused and record.problem and record.problem.code in ("model_not_found", "model_failed"):
            return record
        return super().check_end(record)

    def settle(self):
        """A last replacement of each name comes through, and leaves no other weights open."""
        for name in "mn":
            self.request(name, "3", 1, 0)
        wanted = {[r.key for r in self.core.requests.by_key.values() if r.name == name][-1] for name in "mn"}
        for _ in range(300):
            requests = self.core.requests.by_key
            if requests.keys() == wanted and all(each.has_served for each in requests.values()):
                break
            self.live(1, seconds=1)
        self.live(3)
        assert {request.key for request in self.core.requests.current.values() if request.has_served} == wanted
        assert {key for daemon in self.awake() for key in daemon.report.requested} == wanted


TestCluster, TestSharedCluster = Cluster.TestCase, SharedCluster.TestCase
TestRequestedCluster = RequestedCluster.TestCase
# Shrinking a failure would outlast the test's time limit, and so hide it.
TestCluster.settings = settings(
    max_examples=20, stateful_step_count=30, phases=[Phase.generate], report_multiple_bugs=False
)
TestSharedCluster.settings = settings(TestCluster.settings, max_examples=10)
TestRequestedCluster.settings = settings(TestCluster.settings, max_examples=3)
