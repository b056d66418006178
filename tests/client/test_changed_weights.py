"""Files and named flows that are taken up again after their model's weights have changed."""

import json
import shutil
from pathlib import Path

from tests.scripts.test_submit_file import Files, texts
from tests.support.cluster import wait_for
from tests.support.command import towline
from tests.support.forwarder import Forwarder
from tests.support.models import save_tiny_model
from towline.client import Client, Flow, Step
from towline.client.routes import Routes, follow

PROMPTS = [f"Number {number}" for number in range(4)]
FLOW = Flow(inputs="x", steps={"a": Step("{x}", model="tiny", temperature=0, max_tokens=4)})
RELEASED = Path(__file__).parents[1] / "scripts" / "journals" / "0.1.0"


def stop_workers(cluster):
    for worker in cluster.workers:
        worker.process.terminate()
        worker.exit_code()
    wait_for(lambda: not cluster.view()["workers"], "the old worker to leave")


def serve(cluster, model):
    stop_workers(cluster)
    cluster.start_pipeline(model, 1, "--served-name", "tiny")
    return texts(cluster, *PROMPTS)


def answers(rows):
    return [row["a"] for row in rows]


def test_no_answer_of_the_old_weights_is_reused(cluster, tiny_model, tmp_path, caplog):
    """One change of weights, under runs that have finished, been killed, or are still going."""
    old = serve(cluster.start_coordinator("--silence-timeout", 120), tiny_model)
    client, prompts = Client(cluster.url), tmp_path / "prompts.jsonl"
    finished, killed, going = (Files(cluster, prompts, tmp_path / f"{name}.jsonl") for name in "abc")
    finished.write(*PROMPTS)
    finished.run()
    assert finished.column("text") == answers(client.run(FLOW, PROMPTS, name="finished")) == old
    rows = client.run(FLOW, PROMPTS, name="going", window=1)
    assert next(rows)["a"] == old[0]

    cuts = [b'"preview":"Number 2"']
    with Forwarder(cluster.port, lambda data: b"" if any(cut in data for cut in cuts) else None) as forwarder:
        dying, waiting = killed.start(forwarder.url), going.start(forwarder.url)
        for command in (dying, waiting):
            command.says("Trying again")
        dying.kill()
        with waiting.frozen():
            wait_for(lambda: not any(cluster.view()["jobs"][status] for status in ("submitted", "running")))
            new = serve(cluster, save_tiny_model(tmp_path / "tuned", seed=1))
        cuts.clear()
        assert waiting.exit_code() == 0
    assert all(before != after for before, after in zip(old, new, strict=True))

    assert "4 of the answers came from other weights" in waiting.says("other weights")
    assert going.column("text") == new
    for files in (finished, killed):
        outcome, made = files.run()
        assert (outcome.code, made, files.column("text")) == (0, 4, new)
        assert "came from other weights" in outcome.err
        outcome, made = files.run()
        assert (made, "weights" in outcome.err) == (0, False)

    assert answers(client.run(FLOW, PROMPTS, name="finished")) == new
    assert not caplog.messages
    assert answers(rows) == new[1:]
    assert ["weights of tiny changed during run 'going'" in message for message in caplog.messages] == [True]
    before = finished.jobs()
    for name in ("finished", "going"):
        assert answers(client.run(FLOW, PROMPTS, name=name)) == new
    assert finished.jobs() - before == 1

    stop_workers(cluster)  # the next may have any weights
    caplog.clear()
    assert "4 of the answers were kept without a check of their weights" in finished.run()[0].err
    assert answers(client.run(FLOW, PROMPTS, name="finished")) == new
    assert ["without a check of their weights" in message for message in caplog.messages] == [True]


def test_an_earlier_jobs_events_are_not_written_with_another_models_tokenizer(cluster, tiny_model, tmp_path):
    serve(cluster.start_coordinator(), tiny_model)
    client = Client(cluster.url)
    id = cluster.submit(prompt="Hello", max_tokens=20, ignore_eos=True)
    first = next(event for event in follow(Routes(cluster.url), id) if event.name == "tokens")
    text = cluster.result(id)["choices"][0]["text"]
    serve(cluster, save_tiny_model(tmp_path / "other", seed=1))
    assert [event.name for event in follow(Routes(cluster.url), id)] == ["end"]
    assert "".join(piece.text for piece in client.stream(id)) == text
    assert cluster.get(f"/jobs/{id}/events", headers={"Last-Event-ID": first.id}).text.startswith("event: reset")


def test_a_journal_of_the_release_opens_whole_and_says_that_its_weights_are_unknown(served, tmp_path):
    """Its answers were sampled with no seed, and its third row's job was cancelled."""
    folder = Path(shutil.copytree(RELEASED, tmp_path / "run"))
    files = Files(served, folder / "prompts.jsonl", folder / "answers.jsonl")
    before, jobs = files.output.read_text().splitlines(), files.jobs()
    outcome = towline(served, "submit", "--file", files.prompts, "--output", files.output)
    after = files.output.read_text().splitlines()
    assert (outcome.code, files.jobs() - jobs) == (0, 1)
    assert after[:2] + after[3:] == before[:2] + before[3:]
    assert json.loads(before[2])["error"] and json.loads(after[2])["finish_reason"]
    assert "3 of the answers were kept without a check of their weights" in outcome.err


def test_a_flow_warns_when_it_reuses_jobs_whose_weights_are_unknown(served, caplog):
    flow = Flow(inputs="x", steps={"a": Step("{x}", model="tiny", ignore_eos=True)})
    first = answers(Client(served.url).run(flow, PROMPTS, name="upgraded"))
    with Forwarder(
        served.port, lambda data: data.replace(b'"fp_', b'"000') if b'"request"' in data else None
    ) as forwarder:
        assert answers(Client(forwarder.url).run(flow, PROMPTS, name="upgraded")) == first
    assert ["did not record their weights" in message for message in caplog.messages] == [True]
