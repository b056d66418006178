import json
import signal
import subprocess
import sys

import pytest

from tests.support.command import towline

GREEDY = ("--temperature", 0, "--max-tokens", 5)


def greedy_text(served, prompt):
    return served.complete(prompt=prompt, temperature=0, max_tokens=5)["choices"][0]["text"]


def test_the_answer_alone_goes_to_stdout(served):
    outcome = towline(served, "submit", "Once upon a time", *GREEDY)
    assert (outcome.code, outcome.out) == (0, greedy_text(served, "Once upon a time") + "\n")


def test_options_reach_the_job_from_flags_and_the_environment(served, monkeypatch):
    monkeypatch.setenv("TOWLINE_SEED", "7")
    flags = ("--chat", "--model", "tiny", "--logprobs", 0, "--stop", "a b", "--stop", "zz", "--json")
    reply = json.loads(towline(served, "submit", "Hi", *GREEDY, *flags).out)
    assert reply["object"] == "chat.completion"
    assert served.job(reply["id"])["request"] == {
        "messages": [{"role": "user", "content": "Hi"}],
        "model": "tiny",
        "max_tokens": 5,
        "temperature": 0,
        "seed": 7,
        "stop": ["a b", "zz"],
        "logprobs": True,
        "top_logprobs": 0,
    }


def test_logprobs_are_a_table_with_a_row_for_each_token(served):
    scored = served.complete(prompt="a\x1b[b]\n", echo=True, max_tokens=0, logprobs=1)["choices"][0]["logprobs"]
    out = towline(served, "submit", "a\x1b[b]\n", "--echo", "--max-tokens", 0, "--logprobs", 1).out
    rows = out[out.index("TOKEN") :].splitlines()[1:]
    assert len(rows) == len(scored["tokens"])
    assert f"{scored['token_logprobs'][-1]:.3f}" in rows[-1]
    assert "\x1b" not in "".join(rows)


def test_no_wait_prints_the_id(served):
    id = towline(served, "submit", "Hello", "--no-wait", *GREEDY).out.strip()
    assert served.result(id)["choices"][0]["text"] == greedy_text(served, "Hello")


def test_an_output_file_is_replaced_only_when_asked(served, tmp_path):
    output = tmp_path / "answer.txt"
    output.write_text("precious")
    assert "--overwrite" in towline(served, "submit", "Hello", "--output", output).err
    assert output.read_text() == "precious"
    assert towline(served, "submit", "Hello", "--output", output, "--overwrite", *GREEDY).code == 0
    assert output.read_bytes().decode() == greedy_text(served, "Hello") + "\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either a PROMPT or --file"),
        (["Hello", "--file", "prompts.txt"], "either a PROMPT or --file"),
        (["Hello", "--chat", "--echo"], "does not go with --chat"),
        (["--file", "prompts.txt", "--no-wait"], "--no-wait is for one PROMPT"),
        (["Hello", "--output", "no/such/folder.txt"], "Cannot write"),
        (["Hello", "--max-tokens", 9999], "maximum context length"),
    ],
)
def test_what_cannot_be_done_gets_a_reason(served, arguments, message):
    outcome = towline(served, "submit", *arguments)
    assert (outcome.code, outcome.out) == (1, "")
    assert message in outcome.err


def test_a_waiting_job_says_why_and_ends_with_ctrl_c_or_a_cancel(cluster):
    cluster.start_coordinator()
    interrupted, cancelled = (cluster.start_command("submit", "Hello", "--coordinator", cluster.url) for _ in range(2))
    first, second = (command.says("is waiting for a worker").split()[0] for command in (interrupted, cancelled))

    interrupted.process.send_signal(signal.SIGINT)
    assert interrupted.exit_code() == 130
    assert cluster.job(first)["status"] == "cancelled"

    cluster.post(f"/jobs/{second}/cancel")
    assert cancelled.exit_code() == 1
    assert cancelled.says("Error:") == f"Error: {second} has no answer: The job was cancelled."


def test_help_loads_nothing_that_only_a_running_command_needs():
    code = "import sys, towline.scripts.app; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True, check=True).stdout
    assert "towline.scripts.commands.client" in loaded.split()
    assert not {"torch", "fastapi", "pydantic", "requests", "rich.table", "sqlite3"} & {*loaded.split()}
