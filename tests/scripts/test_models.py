"""`towline models`: against scripted answers, and once against a real coordinator and worker."""

import json
import shutil
import signal
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.scripts.terminal import Terminal
from tests.support.command import towline
from tests.support.models import Oracle
from towline.comm.http import Connection, Unavailable


def entry(state="ready", detail="", workers=(), model="org/m", **others):
    shown = {"name": "m", "model": model, "requested": True, "stages": None, "state": state, "detail": detail}
    return shown | {"system_fingerprint": "fp_1", "workers": list(workers), "replacement": None} | others


def worker(state="ready", detail="", progress=None):
    return {"id": "w0", "state": state, "detail": detail, "progress": progress}


@pytest.fixture
def add(monkeypatch):
    """Runs `add` while the coordinator gives these answers in turn. The outcome comes with the body that was posted."""
    monkeypatch.setattr("towline.scripts.commands.models._POLL_SECONDS", 0)

    def run(answers, *arguments):
        answers, posted = iter(answers), {}

        def call(self, method, path, json=None, **_):
            if isinstance(answer := {} if path == "/health" else next(answers), BaseException):
                raise answer
            posted.update(json or {})
            return SimpleNamespace(json=lambda: answer if json else {"data": [answer] if answer else []})

        with mock.patch.object(Connection, "call", call):
            return towline(SimpleNamespace(url="http://127.0.0.1:1"), "models", "add", *arguments), posted

    return run


def test_add_logs_what_it_waits_for_and_each_download_through_an_outage(add):
    downloading = entry("loading", "waiting for downloads", [worker("downloading", "1 MB of 4 MB\x1b", 0.25)])
    answers = [entry("waiting", "waiting for a worker"), Unavailable("It is away."), downloading, downloading]
    outcome, _ = add([*answers, entry(workers=[worker()])], "org/m")
    assert (outcome.code, outcome.out) == (0, "m is ready on w0, as fp_1.\n")
    assert outcome.err.splitlines() == [
        "m: waiting for a worker",
        "It is away. Trying again.",
        "m: loading, waiting for downloads",
        "  w0: downloading, 1 MB of 4 MB\\x1b (25%)",
    ]


@pytest.mark.parametrize(
    ("last", "code", "words"),
    [
        (entry(system_fingerprint="fp_2"), 0, "as fp_2"),
        (
            entry(model="org/old", replacement=entry("failed", "No room.")),
            1,
            "keeps its weights, because the new ones failed. No room.",
        ),
        (entry("failed", "It is gated."), 1, "m failed. It is gated."),
        (entry(model="org/other"), 1, "since been requested from org/other"),
        (None, 1, "m has been removed"),
        (KeyboardInterrupt(), 130, "m is still requested"),
    ],
)
def test_replace_waits_for_the_new_weights_although_the_old_are_ready(add, last, code, words):
    outcome, _ = add([entry(replacement=entry("loading")), last], "org/m", "--replace")
    assert outcome.code == code and words in outcome.out + outcome.err


@pytest.mark.parametrize(
    ("given", "source", "name"),
    [
        ("here", "{}/here", "here"),
        ("here:Q4_K_M", "{}/here:Q4_K_M", "here:Q4_K_M"),
        ("./here/../absent", "{}/absent", "./here/../absent"),
        (".", "{}", None),
        ("org/m:Q4_K_M", "org/m:Q4_K_M", None),
        ("/elsewhere/m", "/elsewhere/m", None),
    ],
)
def test_a_relative_path_is_made_absolute_and_stays_the_name(add, tmp_path, monkeypatch, given, source, name):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path)
    outcome, posted = add([entry("waiting")], given, "--adapter", "here", "--no-wait")
    assert outcome.code == 0
    assert (posted["model"], posted.get("served_name")) == (source.format(tmp_path), name)
    assert posted["adapter"] == str(tmp_path / "here")


def test_a_model_is_added_listed_and_removed(cluster, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "models" / "tiny")
    cluster.start_coordinator()
    with Terminal(cluster, "models", "add", folder, "--served-name", "org/tiny") as terminal:
        terminal.shows("org/tiny: waiting for")
        terminal.process.send_signal(signal.SIGINT)
        terminal.shows("still requested")
    flags = ["--threads", 1, "--device", "cpu", "--allow-model", tmp_path / "models" / "*"]
    cluster.start_command("worker", "--coordinator", cluster.url, *flags)
    assert "org/tiny is ready on" in towline(cluster, "models", "add", folder, "--served-name", "org/tiny").out
    reply = cluster.complete(model="org/tiny", prompt=[5, 6], max_tokens=3, temperature=0, return_token_ids=True)
    assert reply["choices"][0]["token_ids"] == Oracle(folder).greedy([5, 6], 3)

    assert towline(cluster, "models", "list").out.splitlines()[1].split() == [
        "org/tiny",
        str(folder),
        "ready",
        "-",
        "1",
    ]
    assert towline(cluster, "models", "remove", "org/tiny").code == 0
    assert json.loads(towline(cluster, "models", "list", "--json").out) == []
