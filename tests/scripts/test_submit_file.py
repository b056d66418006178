import csv
import json
import os
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.cluster import Cluster, wait_for
from tests.support.command import towline
from tests.support.forwarder import Forwarder

GREEDY = ("--temperature", 0, "--max-tokens", 4)


@dataclass
class Files:
    """A file of prompts and its output, on one cluster."""

    cluster: Cluster
    prompts: Path
    output: Path

    @property
    def arguments(self):
        return ("submit", "--file", self.prompts, "--output", self.output, *GREEDY)

    def write(self, *lines):
        self.prompts.write_text("".join(json.dumps(line) + "\n" for line in lines))

    def run(self, *flags):
        """The outcome, and how many jobs it made."""
        before = self.jobs()
        return towline(self.cluster, *self.arguments, *flags), self.jobs() - before

    def start(self, url=None):
        return self.cluster.start_command(*self.arguments, "--coordinator", url or self.cluster.url)

    def jobs(self):
        return sum(self.cluster.view()["jobs"].values())

    def column(self, name):
        return [json.loads(line)[name] for line in self.output.read_text().splitlines()]


@pytest.fixture
def files(served, tmp_path):
    return Files(served, tmp_path / "prompts.jsonl", tmp_path / "answers.jsonl")


def texts(served, *prompts, max_tokens=4):
    reply = served.complete(prompt=prompts, temperature=0, max_tokens=max_tokens)
    return [choice["text"] for choice in reply["choices"]]


def test_without_an_output_answers_go_to_stdout_in_order(served, tmp_path):
    (tmp_path / "in.txt").write_text("One\n\nTwo\nThree\n")
    outcome = towline(served, "submit", "--file", tmp_path / "in.txt", *GREEDY)
    assert outcome.code == 0
    assert [json.loads(line)["text"] for line in outcome.out.splitlines()] == texts(served, "One", "Two", "Three")


def test_a_csv_keeps_its_other_columns(served, tmp_path):
    (tmp_path / "in.csv").write_text("id;Question;note\n007;One;a, b\n008;Two;\n")
    flags = ("--file", tmp_path / "in.csv", "--column", "question", "--output", tmp_path / "out.csv")
    assert towline(served, "submit", *flags, "--echo", "--max-tokens", 0).code == 0
    with (tmp_path / "out.csv").open(newline="") as file:
        assert list(csv.reader(file, delimiter=";")) == [
            ["id", "Question", "note", "text", "finish_reason", "error"],
            ["007", "One", "a, b", "One", "length", ""],
            ["008", "Two", "", "Two", "length", ""],
        ]


def test_a_lines_own_options_come_before_the_commands(files):
    files.write("One", {"prompt": "One", "max_tokens": 1}, {"messages": [{"role": "user", "content": "One"}]})
    files.run("--chat", "--logprobs", 1)
    replies = files.column("reply")
    assert [len(reply["choices"][0]["logprobs"]["content"]) for reply in replies] == [4, 1, 4]
    assert files.column("text")[0] == files.column("text")[2]


def test_openai_batch_lines_get_openai_batch_answers(files):
    line = {"method": "POST", "url": "/v1/completions", "body": {"model": "tiny", "prompt": "One"}}
    files.write(line | {"custom_id": "a"}, line | {"custom_id": "b", "url": "/v1/embeddings"})
    files.run()
    (response, nothing), (no_error, error) = files.column("response"), files.column("error")
    assert files.column("custom_id") == ["a", "b"]
    assert [response["body"]["choices"][0]["text"]] == texts(files.cluster, "One")
    assert nothing is no_error is None
    assert error["message"].startswith("Line 2: `url` must be")


def test_bad_rows_fail_alone_and_mending_them_redoes_only_them(files):
    files.write("One", {"prompt": "Two", "temperature": 9}, 7, "Four")
    outcome, made = files.run()
    assert (outcome.code, made) == (1, 2)
    assert "Line 2: `temperature`" in outcome.err
    assert "Line 3: Each line must be" in outcome.err
    assert [error is None for error in files.column("error")] == [True, False, False, True]

    files.write("One", "Two", "Three", "Four")
    outcome, made = files.run()
    assert (outcome.code, made) == (0, 2)
    assert files.column("text") == texts(files.cluster, "One", "Two", "Three", "Four")


def test_a_changed_input_or_option_never_gets_a_stale_answer(files):
    files.write("One", "Two", "Two")
    assert [files.run()[1] for _ in range(2)] == [3, 0]
    files.write("Two", "New", "One")
    assert files.run()[1] == 1
    assert files.column("text") == texts(files.cluster, "Two", "New", "One")
    assert files.run("--max-tokens", 2)[1] == 3
    assert files.column("text") == texts(files.cluster, "Two", "New", "One", max_tokens=2)


def test_deleting_the_output_starts_afresh(files):
    files.write("One")
    files.run()
    files.output.unlink()
    assert files.run()[1] == 1


def test_an_output_cut_short_is_completed_without_new_jobs(files):
    files.write("One", "Two", "Three")
    files.run()
    whole = files.output.read_bytes()
    files.output.write_bytes(whole[:-9])
    assert files.run()[1] == 0
    assert files.output.read_bytes() == whole


def test_the_input_is_never_overwritten_even_through_a_link(files):
    files.write("One")
    os.link(files.prompts, files.output)
    assert "would overwrite the prompts" in files.run("--overwrite")[0].err
    assert files.prompts.read_text() == '"One"\n'


def test_a_file_that_is_not_ours_or_was_edited_is_replaced_only_when_asked(files):
    files.write("One")
    files.output.write_text("precious\n")
    assert "already exists" in files.run()[0].err
    assert sorted(files.output.parent.iterdir()) == [files.output, files.prompts]
    assert files.run("--overwrite")[1] == 1

    answers = files.output.read_text()
    files.output.write_text(answers + "my note")
    assert "has been changed" in files.run()[0].err
    assert files.output.read_text() == answers + "my note"
    assert files.run("--overwrite")[1] == 0
    assert files.output.read_text() == answers


def test_a_run_killed_halfway_goes_on_without_submitting_anything_twice(files):
    prompts = [f"Number {number}" for number in range(12)]
    files.write(*prompts)
    before = files.jobs()
    with Forwarder(files.cluster.port, lambda data: b"" if b'"preview":"Number 6"' in data else None) as forwarder:
        command = files.start(forwarder.url)
        command.says("Trying again")
        command.kill()
    assert files.column("prompt") == prompts[:6]
    assert "6 of 12 rows were answered before" in files.run()[0].err
    assert files.jobs() - before == 12
    assert files.column("text") == texts(files.cluster, *prompts)


def test_ctrl_c_leaves_jobs_for_the_next_run_and_only_failed_ones_are_made_again(cluster, tmp_path):
    files = Files(cluster.start_coordinator(), tmp_path / "prompts.jsonl", tmp_path / "answers.jsonl")
    files.write("One", "Two")
    command = files.start()
    command.says("waiting for a worker")
    assert "Another `towline submit` is writing" in files.run()[0].err
    command.process.send_signal(signal.SIGINT)
    assert command.exit_code() == 130
    jobs = cluster.get("/jobs").json()["data"]
    assert [job["status"] for job in jobs] == ["submitted"] * 2

    for job in jobs:
        cluster.post(f"/jobs/{job['id']}/cancel")
    outcome, made = files.run()
    assert (outcome.code, made) == (1, 0)
    assert files.column("error") == ["Line 1: The job was cancelled.", "Line 2: The job was cancelled."]

    command = files.start()
    wait_for(lambda: files.jobs() == 4, "both rows to be tried again")
    command.kill()


def test_another_default_model_answers_anew(files, cluster, tiny_model):
    files.write("One")
    files.run("--json")
    files.cluster = cluster.start(tiny_model, 1, "--served-name", "other")
    outcome, made = files.run("--json")
    assert "earlier answers came from tiny" in outcome.err
    assert (made, [reply["model"] for reply in files.column("reply")]) == (1, ["other"])
