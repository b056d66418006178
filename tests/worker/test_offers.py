"""A worker with no `--model`, told what to do by a scripted coordinator. The tests share it, and leave it empty."""

import json
import os
import shutil
import tempfile
from functools import partial

import psutil
import pytest

from tests.support.cluster import Cluster, wait_for
from tests.support.hub import REPOSITORY, Hub, use_hub
from tests.support.models import Oracle, save_tiny_model
from tests.support.nodes import make_gpu, make_node
from tests.worker.scripted import ScriptedCoordinator
from towline.comm.messages import RequestedModel
from towline.coordinator.placement import Node, find_layout
from towline.worker.crashes import MAX_CRASHES, CrashRecord
from towline.worker.offers import _scaled

ALL, PROMPT = (0, 4), [5, 6, 7, 8]


def set_up_worker(endpoint, folder):
    from towline.pipeline import profile_timing
    from towline.pipeline.checkpoint import source
    from towline.worker import identity, offers

    use_hub(endpoint, folder / "home")
    source.PAUSES, offers._RETRY_SECONDS, offers._QUIET_SECONDS = (0,), (0.05,), 0
    profile_timing._WINDOW_SECONDS = 0.01
    os.chdir(folder)
    tempfile.tempdir = str(folder)
    for _ in range(MAX_CRASHES):  # its earlier processes
        CrashRecord(identity.file_of("w", "crashes")).begin_load("crashed or hung")


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("offers")
    shutil.copytree(tiny_model, folder / "allowed" / "tiny")
    shutil.copytree(tiny_model, folder / REPOSITORY)  # which an id on the Hub must not be taken for
    save_tiny_model(folder / "published", seed=1)
    return folder


@pytest.fixture(scope="module")
def hub(folder):
    hub = Hub()
    hub.publish(folder / "published")
    yield hub
    hub.close()


@pytest.fixture(scope="module")
def started(folder, hub):
    with ScriptedCoordinator() as coordinator, Cluster(folder / "state") as cluster:
        flags = ["--coordinator", coordinator.url, "--threads", 1, "--device", "cpu", "--dtype", "float32"]
        flags += ["--allow-model", "./allowed/*", "--trust-remote-code", "--id", "w"]
        worker = cluster.start_command("worker", *flags, before=partial(set_up_worker, hub.url, folder))
        coordinator.until(lambda report: report.state == "spare")
        coordinator.worker = psutil.Process(worker.process.pid)
        yield coordinator
        coordinator.shutdown()


@pytest.fixture
def coordinator(started):
    yield started
    started.stand_by()
    report = started.request()
    assert (report.state, report.progress, report.preparing) == ("spare", {}, None)
    (fork_server,) = started.worker.children()
    wait_for(lambda: not fork_server.children(), "its other processes to end")


def test_it_opens_and_downloads_a_second_model_while_it_serves_the_first(coordinator, folder, hub):
    old, new = (
        RequestedModel(key="old", source=str(folder / "allowed/tiny")),
        RequestedModel(key="new", source=REPOSITORY),
    )
    expected = {
        key: Oracle(folder / name).greedy(PROMPT, 6) for key, name in [("old", "allowed/tiny"), ("new", "published")]
    }
    assert coordinator.info.model == ""
    timed = coordinator.request(old).model_statuses["old"].profile
    assert coordinator.assign("old", ALL).state == "ready"
    since = len(coordinator.reports)

    profile = coordinator.request(old, new).model_statuses["new"].profile
    for name in ("memory", "fixed_seconds", "layer_seconds", "prefill_seconds", "head_seconds"):
        assert getattr(profile, name) == pytest.approx(getattr(timed, name))
    assert (timed.is_scaled, profile.is_scaled) == (False, True)

    hub.faults.append(("stall", 1000))
    coordinator.say(model="new", prepare=ALL)
    coordinator.until(lambda report: " of " in report.progress.get("new", "") and not hub.faults)
    assert coordinator.generate(PROMPT, 6) == expected["old"]
    assert coordinator.report.prepared is None
    hub.released.set()
    coordinator.until(lambda report: report.prepared == ("new", ALL))
    assert {(report.state, report.epoch) for report in coordinator.reports[since:]} == {("ready", 1)}

    downloaded = hub.weights_sent
    assert coordinator.assign("new", ALL).state == "ready"
    assert list(coordinator.request(new).model_statuses) == ["new"]
    assert coordinator.generate(PROMPT, 6) == expected["new"] != expected["old"]
    assert hub.weights_sent == downloaded
    assert not coordinator.report.model_statuses["new"].profile.is_scaled

    assert coordinator.request(new, old).model_statuses["old"].profile.is_scaled
    coordinator.stand_by()
    coordinator.say()
    coordinator.until(lambda report: not report.model_statuses["old"].profile.is_scaled)


def test_a_model_that_cannot_be_opened_is_refused_with_the_cause(coordinator, folder):
    tiny = str(folder / "allowed/tiny")
    wanted = {
        "may not read": {"source": str(folder / "published")},
        "There is no folder": {"source": str(folder / "allowed/absent")},
        "has --dtype float32": {"source": tiny, "dtype": "bfloat16"},
        "too few for --stages 9": {"source": tiny, "stages": 9},
        "crashed or hung": {"source": tiny},
    }
    report = coordinator.request(*(RequestedModel(key=cause, **fields) for cause, fields in wanted.items()))
    assert {cause: cause in report.refusals[cause] for cause in wanted} == dict.fromkeys(wanted, True)
    assert not any("will try again" in refusal for refusal in report.refusals.values())


def test_a_failed_load_is_a_refusal_and_the_worker_goes_on(coordinator, folder):
    copy = shutil.copytree(folder / "allowed/tiny", folder / "allowed/copy")
    coordinator.request(RequestedModel(key="m", source=str(copy)))
    shutil.copy(folder / "published/model.safetensors", copy)
    report = coordinator.assign("m", ALL)
    assert (report.state, report.model_statuses) == ("failed", {})
    assert "has changed" in report.refusals["m"] and report.detail == report.refusals["m"]
    assert "--replace" in report.detail and "restart" not in report.detail
    assert "not open" in coordinator.assign("unknown", ALL).detail


def test_a_load_counts_as_a_crash_until_it_has_ended(coordinator, folder, hub):
    (path,) = folder.glob("*.crashes")
    hub.publish(save_tiny_model(folder / "slow", seed=2), "slow")
    coordinator.request(RequestedModel(key="m", source=REPOSITORY, revision="slow"))
    hub.released.clear()
    hub.faults.append(("stall", 1000))
    coordinator.say(model="m", prepare=ALL)
    wait_for(lambda: not hub.faults, "the download")
    assert json.loads(path.read_text()) == {"crashed or hung": MAX_CRASHES, "m": 1}
    hub.released.set()
    assert coordinator.assign("m", ALL).state == "ready"
    assert json.loads(path.read_text()) == {"crashed or hung": MAX_CRASHES}


def test_a_model_is_tried_again_while_the_hub_is_down(coordinator, folder, hub):
    (folder / "published/generation_config.json").write_text("{}")
    hub.publish(folder / "published", "later")
    hub.intercept = lambda method, path: (500,)
    report = coordinator.request(RequestedModel(key="m", source=REPOSITORY, revision="later"))
    assert "HTTP 500" in report.refusals["m"] and "try again" in report.refusals["m"]
    hub.intercept = lambda method, path: None
    assert not coordinator.until(lambda report: "m" in report.model_statuses).refusals


def test_an_opening_that_crashes_is_tried_again_and_one_that_hangs_ends_with_its_request(coordinator, hub):
    hub.released.clear()
    hub.intercept, asked = lambda method, path: "silence", len(hub.requests)
    coordinator.say(requested=[RequestedModel(key="m", source=REPOSITORY, revision="never")])
    wait_for(lambda: len(hub.requests) > asked, "a request to the Hub")
    assert coordinator.until(lambda report: report.requested).progress == {"m": "opening the model"}
    asked = len(hub.requests)
    coordinator.worker.children()[0].children()[0].kill()
    assert "ended suddenly" in coordinator.until(lambda report: report.refusals).refusals["m"]
    wait_for(lambda: len(hub.requests) > asked, "another request to the Hub")
    hub.intercept = lambda method, path: None


def test_a_gpus_head_counts_in_full_when_its_times_are_scaled_from_another_model():
    timed = make_gpu("one", 3.3e12, 800e12, head=9).profile
    nodes = [Node(id, _scaled(make_node(id).profile, timed)) for id in "ab"]
    assert find_layout(nodes, {}, 2).layers == [(0, 20), (20, 32)]
