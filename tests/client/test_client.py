import dataclasses
import itertools
import subprocess
import sys

import pytest

from towline.client import Client, JobFailed, Refused

GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}
CHAT = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def client(served):
    return Client(served.url)


@pytest.mark.parametrize("prompt", ["Once upon a time", [5, 6, 7]])
def test_a_result_holds_what_the_openai_route_gives(served, client, prompt):
    expected = served.complete(prompt=prompt, logprobs=2, **GREEDY)["choices"][0]
    result = client.wait(client.submit(prompt, logprobs=2, **GREEDY))
    (choice,) = result.choices
    assert (result.text, choice.finish_reason, result.error) == (expected["text"], "length", None)
    assert [token.text for token in choice.tokens] == expected["logprobs"]["tokens"]
    assert all(token.logprob == max(token.alternatives.values()) for token in choice.tokens)
    assert result.reply["usage"]["completion_tokens"] == 6
    with pytest.raises(dataclasses.FrozenInstanceError):
        choice.text = ""


def test_chat_takes_the_same_options_and_gives_the_same_records(client):
    result = client.wait(client.submit(CHAT, logprobs=3, echo=False, **GREEDY))
    assert result.reply["object"] == "chat.completion"
    assert result.text == result.reply["choices"][0]["message"]["content"]
    assert [len(token.alternatives) for token in result.choices[0].tokens] == [3] * 6


def test_a_bad_request_is_refused_by_name(client):
    with pytest.raises(Refused, match="max_token`"):
        client.submit("Hello", max_token=3)
    with pytest.raises(Refused, match="not valid JSON"):
        client.submit("Hello", temperature=float("nan"))


@pytest.mark.parametrize("id", ["job-0", "", "..", "../cluster", "a?b#c", "%2e"])
def test_an_odd_id_is_a_missing_job_and_never_another_route(client, id):
    with pytest.raises(Refused) as refusal:
        client.get(id)
    assert (refusal.value.code, str(refusal.value)) == ("job_not_found", f"There is no job {id!r}.")


@pytest.mark.parametrize(("prompt", "options"), [("Tea", {"n": 2}), (CHAT, {}), ("Tea", {"best_of": 3})])
def test_streamed_pieces_join_to_the_result(client, prompt, options):
    id = client.submit(prompt, seed=1, max_tokens=12, **options)
    pieces = list(client.stream(id))
    for choice in client.wait(id).choices:
        own = [piece for piece in pieces if piece.index == choice.index]
        assert "".join(piece.text for piece in own) == choice.text
        assert own[-1].finish_reason == choice.finish_reason


def test_map_keeps_order_and_a_failed_prompt_harms_no_other(served, client):
    good = [f"Number {number}" for number in range(8)]
    results = list(client.map(iter([*good[:4], "", None, b"bytes", "word " * 2000, *good[4:]]), window=3, **GREEDY))
    expected = [choice["text"] for choice in served.complete(prompt=good, **GREEDY)["choices"]]
    assert [result.text for result in results[:4] + results[8:]] == expected
    assert all(result.error and result.job_id is None for result in results[4:8])
    with pytest.raises(JobFailed, match="maximum context length"):
        _ = results[7].text


def test_map_reads_no_further_than_its_window_and_closing_cancels_the_rest(client):
    drawn = itertools.count()
    results = client.map((f"Endless {next(drawn)}" for _ in itertools.repeat(None)), window=4, **GREEDY)
    assert next(results).error is None
    results.close()
    assert next(drawn) <= 4
    assert all(job.ended for job in client.list() if job.preview.startswith("Endless"))


def test_map_gives_ended_results_without_waiting_for_its_window_to_fill(client, monkeypatch):
    def prompts():
        yield "Early"
        client.wait(next(client.list()).id)
        yield "Second"
        pytest.fail("the first result was held back")

    monkeypatch.setattr("towline.client.window._REPORT_SECONDS", 0)
    assert next(client.map(prompts(), **GREEDY)).error is None


def test_map_refuses_a_lone_string(client):
    with pytest.raises(TypeError, match="many prompts"):
        next(client.map("Hello"))


def test_the_url_comes_from_the_environment(served, monkeypatch):
    monkeypatch.setenv("TOWLINE_COORDINATOR", f"{served.url}/v1")
    client = Client()
    assert served.result(client.submit("Hello", max_tokens=1))["model"] == "tiny"


def test_the_client_imports_no_engine_and_no_server():
    code = "import sys, towline.client; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True, check=True).stdout
    assert "towline.client" in loaded.split()
    assert not {"torch", "fastapi", "towline.coordinator", "towline.pipeline"} & {*loaded.split()}
