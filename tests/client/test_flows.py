"""Flows that ask real models."""

import signal
import subprocess
import sys

import pytest

from tests.support.cluster import wait_for
from towline.client import Client, Flow, Refused, Step
from towline.client.flows.executors import _MAX_POLLED
from towline.client.routes import Routes

GREEDY = {"model": "tiny", "temperature": 0, "max_tokens": 4, "ignore_eos": True}


@pytest.fixture
def client(served):
    return Client(served.url)


def previews(client, start):
    return sorted(job.preview for job in client.list() if job.preview.startswith(start))


def test_one_models_answer_is_the_next_ones_prompt_and_a_failed_row_harms_no_other(served, client):
    flow = Flow(inputs="x", steps={"a": Step(lambda x: x, width=2, **GREEDY), "b": Step("{x}{a}!", **GREEDY)})
    first, long, empty, last = client.run(flow, ["Tea", "word " * 2000, "", "Rivers"])
    for row in (first, last):
        direct = served.complete(prompt=[row["x"], f"{row['x']}{row['a']}!"], **GREEDY)["choices"]
        assert [row["a"], row["b"]] == [choice["text"] for choice in direct]
        assert row.error is None and row.seconds["a"] > 0 and row.seconds["b"] > 0
    assert (long.error.code, empty.error.code, list(long)) == ("context_length_exceeded", "empty_prompt", ["x"])


@pytest.mark.parametrize(("mistake", "words"), [({"model": "tinny"}, "'tinny'"), ({"top_p": 3}, "`top_p`")])
def test_a_mistake_in_the_last_step_is_found_before_the_first_runs(client, mistake, words):
    flow = Flow(inputs="x", steps={"a": Step("{x}", **GREEDY), "b": Step("{a}", **(GREEDY | mistake))})
    with pytest.raises(Refused, match=f"Step 'b' cannot run: .*{words}"):
        client.run(flow, ["Never sent"])


def sampled(second="Resume b {x} {a}"):
    options = {"model": "tiny", "max_tokens": 8, "ignore_eos": True}
    steps = {"a": Step("Resume a {x}", **options), "b": Step(second, **options)}
    return Flow(inputs="x", steps=steps)


def test_a_killed_run_goes_on_under_its_name_and_redoes_only_what_changed(served, client):
    code = f"""
import os
from towline.client import Client, Flow, Step
options = dict(model="tiny", max_tokens=8, ignore_eos=True)
steps = dict(a=Step("Resume a {{x}}", **options), b=Step("Resume b {{x}} {{a}}", **options))
for row in Client({served.url!r}).run(Flow(inputs="x", steps=steps), "p q q r s t".split(), name="night", window=4):
    print(ascii(row["b"]), flush=True)
    if row["x"] == "q":
        os.kill(os.getpid(), 9)
"""
    killed = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr

    rows = list(client.run(sampled(), list("pqqrst"), name="night"))
    assert [ascii(row["b"]) for row in rows[:2]] == killed.stdout.splitlines()
    assert previews(client, "Resume a") == [f"Resume a {x}" for x in "pqqrst"]  # equal rows are sampled apart
    assert len(previews(client, "Resume b")) == 6

    moved = list(client.run(sampled(), list("utsrqqp"), name="night"))
    assert moved[1:] == [rows[position] for position in (5, 4, 3, 1, 2, 0)]
    assert len(previews(client, "Resume")) == 14

    (changed,) = client.run(sampled(second="Resume c {a}"), ["p"], name="night")
    assert changed["a"] == rows[0]["a"]
    assert len(previews(client, "Resume")) == 15

    list(client.run(sampled(), ["p"], name="another night"))
    assert len(previews(client, "Resume")) == 17


def test_a_row_moves_on_even_from_behind_many_slow_jobs(client, monkeypatch):
    job, passed = Routes.job, []

    def held_back(*arguments):
        view = job(*arguments)
        wait_for(lambda: passed or view["preview"] != "Slow", "the quick row to pass")
        return view

    monkeypatch.setattr(Routes, "job", held_back)
    flow = Flow(inputs="x", steps={"a": Step("{x}", model="tiny", max_tokens=1), "b": lambda x, a: passed.append(x)})
    prompts = ["Slow"] * _MAX_POLLED + ["Quick"]
    assert [row["x"] for row in client.run(flow, prompts)] == prompts
    assert passed[0] == "Quick"
