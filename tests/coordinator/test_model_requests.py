"""Adding, replacing and removing models, on a real core with invented workers that speak the real protocol."""

import itertools
import json

import pytest
from msgspec.structs import replace

from tests.coordinator.simulation import Daemon, Files, OfferingDaemon, check_jobs, next_token, post
from tests.support.messages import make_profile, make_worker
from tests.support.scratch_store import scratch_store
from towline.comm.messages import RequestedModel, new_key
from towline.coordinator.access import Caller
from towline.coordinator.api.cluster import read_cluster
from towline.coordinator.api.jobs import waiting_reasons
from towline.coordinator.api.model_requests import entries
from towline.coordinator.cluster.stats import StatsTracker
from towline.coordinator.core import Core
from towline.coordinator.errors import ApiError
from towline.coordinator.protocol.bodies import parse_body
from towline.coordinator.protocol.job import Job
from towline.coordinator.protocol.job_spec import make_spec
from towline.coordinator.store.jobs import Submission

HALF = make_profile().needs((0, 6))  # the memory of a worker that can hold half the model


class Fleet:
    def __init__(self, engine):
        self.sources = {name: Files(name, revision=f"commit of {name}") for name in ("old", "new", "newer")}
        self.sources |= {"huge": Files("huge", scale=100), "damaged": Files("damaged", loads=False)}
        self.now, self.daemons, self.rings, self.jobs = 0.0, {}, {}, []
        self._engine, self._numbers = engine, itertools.count()
        self.restart()

    def restart(self):
        self.core = Core(self._engine, lambda topic: None, clock=lambda: self.now)

    def join(self, ids, memory=10**10, sources=None, **changes):
        for id in ids:
            info = make_worker(id, **{"model": "", "stages": None, "incarnation": str(next(self._numbers))} | changes)
            how = info, make_profile(memory=memory), self.rings
            own = self.sources if sources is None else sources
            self.daemons[id] = OfferingDaemon(*how, own) if info.offers else Daemon(*how)
        self.live(3)

    def add(self, source, name="m", replicas=None, replaces=False, **options):
        self.core.request_model(RequestedModel(key=new_key(name), source=source, **options), replicas, replaces)

    def serve(self, ids, **options):
        self.join(ids)
        self.add("old", **options)
        self.until(lambda: self.entry()["state"] == "ready")

    def kill(self, id):
        self.daemons[id].exited = True
        self.core.disconnect(self.daemons[id].report)

    def live(self, rounds=1, load=False):
        for _ in range(rounds):
            self.now += 0.5
            while load and sum(not job.ended for job in self.jobs) < 6:
                self.submit()
            self.core.tick()
            check_jobs(self.core)
            for daemon in [each for each in self.daemons.values() if each.awake]:
                daemon.poll(self.core)
                daemon.work()
            for ring in self.rings.values():
                if ring.whole and all(each.report.state == "ready" for each in ring.members.values()):
                    ring.step()
                    ring.note(post(self.core, ring.results()))

    def until(self, condition, load=False):
        for _ in range(300):
            if condition():
                return
            self.live(load=load)
        raise AssertionError(f"gave up, with {entries(self.core)}")

    def submit(self, model="m", attached=False, **body):
        number = next(self._numbers)
        body = {"prompt": [number % 200 + 1], "max_tokens": 3 + number % 4} | body
        job = Job(id=f"job-{number}", model=model, created=self.now, attached=attached)
        if known := self.core.catalog.resolve(model, announced=attached):
            job.set_spec(make_spec(parse_body(body), known))
        self.jobs.append(self.core.jobs.submit(Submission(job, json.dumps(body).encode(), "")))
        return job

    def finish(self):
        """Every job must finish, with what the weights that its reply names would say. Returns those, in order."""
        self.until(lambda: all(self.core.jobs.record(job.id).ended for job in self.jobs))
        made_by = []
        for record in (self.core.jobs.record(job.id) for job in self.jobs):
            assert record.status == "finished", record.problem
            reply, body = json.loads(record.result), json.loads(record.request)
            ids = list(body["prompt"])
            for _ in range(body["max_tokens"]):
                ids.append(next_token(reply["system_fingerprint"], ids, 0))
            assert reply["choices"][0]["text"] == bytes(ids[1:]).decode()
            assert (reply["model"], reply["system_fingerprint"]) == (record.model, record.fingerprint)
            made_by.append(record.fingerprint)
        self.jobs.clear()
        return made_by

    def entry(self, name="m"):
        return next(entry for entry in entries(self.core) if entry["name"] == name)

    def is_on(self, fingerprint):
        entry = self.entry()
        return (entry["system_fingerprint"], entry["state"], entry["replacement"]) == (fingerprint, "ready", None)

    def pipelines(self):
        return sorted("".join(sorted(w.id for w in each.workers)) for each in self.core.members.pipelines.values())

    def open(self):
        """The sources that each worker has been asked for."""
        return {id: [each.source for each in it.requests.values()] for id, it in self.daemons.items() if it.awake}


@pytest.fixture
def fleet(tmp_path):
    with scratch_store(tmp_path) as engine:
        yield Fleet(engine)


def refusal(function, *arguments, **options):
    with pytest.raises(ApiError) as caught:
        function(*arguments, **options)
    return caught.value.problem


def test_a_job_waits_with_a_reason_until_workers_come_that_can_hold_its_model(fleet):
    fleet.add("old")
    job = fleet.submit(attached=True)
    assert "a worker that offers its device" in waiting_reasons(fleet.core, Caller())(fleet.core.jobs.record(job.id))
    fleet.join("a", memory=HALF)
    fleet.live(10)
    assert fleet.entry()["state"] == "waiting"
    assert "MB more memory for m" in fleet.entry()["detail"]
    fleet.join("b", memory=HALF)
    assert fleet.finish() == ["old"]
    assert fleet.pipelines() == ["ab"]


@pytest.mark.parametrize(
    ("own", "options", "sizes"),
    [(None, {}, [1]), (2, {}, [2]), (2, {"stages": 3}, [3]), (None, {"stages": 2, "replicas": 2}, [2, 2])],
)
def test_the_request_says_how_many_stages_and_pipelines_there_are(fleet, own, options, sizes):
    fleet.join("abcde", stages=own)
    fleet.add("old", **options)
    fleet.live(20)
    assert list(map(len, fleet.pipelines())) == sizes


def test_the_same_request_twice_changes_nothing_and_another_needs_replace(fleet):
    fleet.serve("abcd", stages=2, replicas=2)
    fleet.live(5)
    epochs = set(fleet.core.members.pipelines)
    fleet.add("old")
    assert refusal(fleet.add, "new").code == refusal(fleet.add, "old", dtype="float16").code == "model_exists"
    fleet.live(5)
    assert (set(fleet.core.members.pipelines), len(epochs)) == (epochs, 2)
    fleet.add("old", replicas=1)
    assert set(fleet.core.members.pipelines) == {min(epochs)}


def test_a_large_cluster_opens_a_model_on_few_workers_and_holds_them_to_the_first_ones_revision(fleet):
    fleet.join([f"w{number}" for number in range(70)])
    fleet.add("old", stages=2)
    fleet.until(lambda: fleet.is_on("old"))
    revisions = [each.revision for daemon in fleet.daemons.values() for each in daemon.requests.values()]
    assert sorted(revisions, key=bool) == [None, *["commit of old"] * 7]


def test_a_worker_that_never_finishes_opening_holds_a_model_up_only_for_a_while(fleet):
    fleet.join("ab")
    fleet.daemons["a"].work = lambda: None
    fleet.add("old")
    fleet.until(lambda: fleet.is_on("old"))
    assert fleet.pipelines() == ["b"]


def test_workers_that_refuse_or_differ_are_left_out_and_serve_other_models(fleet):
    fleet.join("a", sources={"new": fleet.sources["new"]})
    fleet.join("b")
    fleet.join("c", sources={"old": Files("edited")})
    fleet.add("old", stages=2)
    fleet.until(lambda: "c: it has other weights" in fleet.entry()["detail"])
    assert "1 more worker of m, for its 2 stages" in fleet.entry()["detail"]
    assert "a: There is no such model" in fleet.entry()["detail"]
    fleet.join("d")
    fleet.add("new", name="n")
    fleet.until(lambda: fleet.pipelines() == ["a", "bd"])


def test_jobs_fail_when_every_worker_refuses_and_a_later_worker_can_still_serve_the_model(fleet):
    fleet.join("abc", sources={})
    fleet.add("old")
    job = fleet.submit(attached=True)
    fleet.until(lambda: job.ended)
    assert (job.problem.status, job.problem.code) == (503, "model_failed")
    assert fleet.entry()["state"] == "failed"
    assert "a and 2 more: There is no such model" in fleet.entry()["detail"]
    assert refusal(fleet.submit).code == "model_failed"
    fleet.join("d")
    fleet.until(lambda: fleet.is_on("old"))
    assert fleet.core.catalog.refusal("m") is None


def test_a_request_that_failed_before_it_ever_served_is_corrected_without_replace(fleet):
    fleet.join("a")
    fleet.add("mistyped")
    fleet.until(lambda: fleet.entry()["state"] == "failed")
    fleet.add("old")
    fleet.until(lambda: fleet.is_on("old"))


def test_once_it_has_served_only_calls_give_up_on_a_model_that_every_worker_refuses(fleet):
    fleet.serve("a")
    fleet.join("a", sources={})
    job, call = fleet.submit(), fleet.submit(attached=True)
    fleet.until(lambda: call.ended)
    assert (call.problem.code, job.status, fleet.entry()["state"]) == ("model_failed", "submitted", "failed")


def test_spares_take_over_after_a_loss_and_a_drain(fleet):
    fleet.serve("abcd", stages=2)
    [(first, second)] = fleet.pipelines()
    fleet.live(3, load=True)
    fleet.kill(first)
    fleet.live(12, load=True)
    fleet.core.drain(second)
    fleet.until(lambda: fleet.daemons[second].exited, load=True)
    assert set(fleet.finish()) == {"old"}
    assert fleet.pipelines() == ["".join(sorted(set("abcd") - {first, second}))]


def test_more_models_than_workers_take_turns_and_the_first_serves_through_the_download(fleet):
    fleet.serve("ab", stages=2)
    fleet.daemons["b"].downloads = False
    fleet.add("new", name="n", stages=2)
    fleet.live(80)
    assert (fleet.entry("n")["state"], list(fleet.core.members.pipelines)) == ("loading", [1])
    assert {each["id"]: each["state"] for each in fleet.entry("n")["workers"]} == {"a": "spare", "b": "downloading"}
    fleet.daemons["b"].downloads = True
    fleet.until(lambda: fleet.entry("n")["state"] == "ready")
    fleet.submit("m"), fleet.submit("n")
    assert fleet.finish() == ["old", "new"]
    assert [entry["state"] for entry in entries(fleet.core)] == ["ready", "ready"]


def test_a_model_that_has_lent_one_of_its_workers_to_another_is_ready(fleet):
    fleet.serve("ab", stages=2)
    fleet.add("new", name="n")
    fleet.until(lambda: fleet.entry("n")["state"] == "ready")
    fleet.live(5)
    assert (len(*fleet.pipelines()), fleet.entry()["state"]) == (1, "ready")


@pytest.mark.parametrize("ids", ["ab", "abcd"])
def test_a_replacement_finishes_under_unending_load_and_closes_the_old_weights(fleet, ids):
    fleet.serve(ids, stages=2)
    fleet.live(4, load=True)
    fleet.add("new", replaces=True)
    paused = False
    while not fleet.is_on("new"):
        assert fleet.now < 60
        fleet.live(load=True)
        paused |= not any(map(fleet.core.members.capacity, fleet.core.members.pipelines.values()))
        assert "#" not in repr([entries(fleet.core), read_cluster(fleet.core, StatsTracker(fleet.core.metrics), True)])
    fleet.live(10, load=True)
    assert [made_by for made_by, _ in itertools.groupby(fleet.finish())] == ["old", "new"]
    assert paused == (len(ids) < 4)
    assert fleet.open() == {id: ["new"] for id in ids}
    assert (len(fleet.core.requests.by_key), list(fleet.core.incidents)) == (1, [])


@pytest.mark.parametrize(
    ("source", "why"), [("missing", "no such model"), ("huge", "GB more memory"), ("damaged", "shard is damaged")]
)
def test_the_old_weights_go_on_serving_when_the_new_fail(fleet, source, why):
    fleet.serve("ab", stages=2)
    fleet.add(source, replaces=True)
    fleet.until(lambda: fleet.entry()["replacement"]["state"] == "failed", load=True)
    fleet.restart()
    assert set(fleet.finish()) == {"old"}
    assert why in fleet.entry()["replacement"]["detail"]
    assert (fleet.pipelines(), fleet.open()) == (["ab"], {"a": ["old"], "b": ["old"]})
    fleet.add("old")
    assert fleet.is_on("old")


@pytest.mark.parametrize("interruption", ["restart", "replace", "loss"])
@pytest.mark.parametrize("rounds", [3, 8, 12])
def test_a_replacement_comes_through_whenever_it_is_interrupted(fleet, interruption, rounds):
    fleet.serve("ab", stages=2)
    fleet.add("new", replaces=True)
    fleet.live(rounds, load=True)
    if interruption == "restart":
        fleet.restart()
    elif interruption == "replace":
        fleet.add("newer", replaces=True)
    else:
        fleet.join("b")
    last = "newer" if interruption == "replace" else "new"
    fleet.until(lambda: fleet.is_on(last))
    fleet.submit()
    assert fleet.finish()[-1] == last
    fleet.live(3)
    assert fleet.open() == {"a": [last], "b": [last]}


def test_a_job_that_waits_with_output_for_its_old_weights_keeps_them_through_a_restart(fleet):
    fleet.serve("ab", stages=2)
    long = fleet.submit(max_tokens=100)
    fleet.add("new", replaces=True)
    fleet.live(15)
    fleet.submit()
    fleet.until(lambda: long.status == "submitted")
    fleet.restart()
    assert fleet.finish() == ["old", "new"]


@pytest.mark.parametrize("ids", ["ab", "abcd"])
def test_a_stream_stays_on_its_weights_when_their_pipeline_loses_a_worker_during_a_replacement(fleet, ids):
    fleet.serve(ids, stages=2)
    [(victim, _)] = fleet.pipelines()
    [old] = fleet.core.members.pipelines.values()
    stream = fleet.submit(attached=True, stream=True, max_tokens=40)
    fleet.add("new", replaces=True)
    fleet.until(lambda: not fleet.core.rollouts.takes_new_jobs(old))
    assert 0 < stream.num_generated < 40
    fleet.kill(victim)
    fleet.until(lambda: fleet.is_on("new"), load=True)
    assert fleet.finish()[0] == "old"


def test_a_long_job_on_the_old_weights_takes_turns_with_the_new_rather_than_stalling_them(fleet):
    fleet.serve("ab", stages=2)
    long = fleet.submit(attached=True, stream=True, max_tokens=100)
    fleet.add("new", replaces=True)
    fleet.live(15)
    short = fleet.submit()
    fleet.until(lambda: short.ended)
    assert not long.ended
    assert fleet.finish() == ["old", "new"]


def test_jobs_whose_old_weights_are_lost_for_good_start_again_unless_they_are_streams(fleet):
    fleet.serve("a")
    job, stream = fleet.submit(max_tokens=40), fleet.submit(attached=True, stream=True, max_tokens=40)
    fleet.join("b", sources={"new": fleet.sources["new"]})
    fleet.add("new", replaces=True)
    fleet.until(lambda: fleet.is_on("new"))
    fleet.kill("a")
    fleet.until(lambda: stream.ended)
    assert stream.problem.code == "replaced"
    fleet.jobs = [job]
    assert fleet.finish() == ["new"]


def test_the_same_source_is_read_again_by_a_replacement(fleet):
    fleet.serve("ab", stages=2)
    fleet.sources["old"] = Files("retrained")
    fleet.add("old", replaces=True)
    fleet.until(lambda: fleet.is_on("retrained"), load=True)
    fleet.add("old", replaces=True)
    fleet.until(lambda: fleet.is_on("retrained"), load=True)
    assert set(fleet.finish()) == {"old", "retrained"}


def test_removal_ends_queued_jobs_lets_running_ones_finish_and_frees_the_workers(engine):
    fleet = Fleet(engine)
    fleet.serve("ab", stages=2)
    running = fleet.submit(max_tokens=10)
    fleet.live(3)
    model, queued = fleet.core.catalog.models["m"], fleet.submit(attached=True)
    fleet.core.remove_model("m")
    late = Job(id="late", model="m", created=fleet.now)  # it was being checked meanwhile
    fleet.live()
    late.set_spec(make_spec(parse_body({"prompt": [1]}), model))
    fleet.core.jobs.submit(Submission(late, b"{}", ""))
    fleet.jobs = [running]
    assert fleet.finish() == ["old"]
    assert {(job.problem.status, job.problem.code) for job in (queued, late)} == {(404, "model_not_found")}
    fleet.restart()
    fleet.live(5)
    assert (fleet.pipelines(), fleet.open(), entries(fleet.core)) == ([], {"a": [], "b": []}, [])
    assert refusal(fleet.submit).status == 404
    fleet.add("new")
    fleet.submit()
    assert fleet.finish() == ["new"]


def test_removal_ends_the_jobs_of_a_name_that_was_never_announced(fleet):
    job = fleet.submit("mistyped")
    assert refusal(fleet.submit, "mistyped", attached=True).status == 404
    fleet.core.remove_model("mistyped")
    fleet.live()
    assert job.problem.status == 404


def test_a_name_that_workers_were_started_with_can_be_removed_or_requested_only_once_they_have_gone(fleet):
    fleet.join("a", model="m")
    for problem in refusal(fleet.core.remove_model, "m"), refusal(fleet.add, "new", replaces=True):
        assert (problem.status, problem.code) == (409, "model_has_workers")
    fleet.kill("a")
    call = fleet.submit(attached=True)
    fleet.core.remove_model("m")
    fleet.live()
    assert call.problem.status == refusal(fleet.submit).status == refusal(fleet.core.remove_model, "x").status == 404
    fleet.join("a", model="m")
    fleet.restart()
    job = fleet.submit()
    fleet.until(lambda: job.status == "finished")
    fleet.kill("a")
    fleet.add("new")
    assert refusal(fleet.core.join, replace(fleet.daemons["a"].info, incarnation="later")).code == "model_exists"
