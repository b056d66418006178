"""Two real workers with no `--model` are given a model, moved to other weights under load, and freed."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import Cluster, wait_for
from tests.support.models import Oracle, save_tiny_model

NAME = "team/chat"
PROMPT = "The capital of France is"
ASKED = {"model": NAME, "temperature": 0, "max_tokens": 12, "ignore_eos": True, "return_token_ids": True}
CHAT = {"model": NAME, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}


@pytest.fixture(scope="module")
def coordinator(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("state")) as cluster:
        yield cluster.start_coordinator()


def entry(cluster):
    (only,) = cluster.get("/cluster/models").json()["data"]
    assert "#" not in json.dumps(only)
    return only


def events(response):
    assert response.ok, response.text
    lines = response.text.splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def made(replies):
    """The fingerprint, prompt and tokens of a reply, or of a stream's chunks."""
    assert not [each for each in replies if "error" in each]
    ((model, fingerprint),) = {(each["model"], each["system_fingerprint"]) for each in replies}
    assert model == NAME
    choices = [each["choices"][0] for each in replies]
    return fingerprint, tuple(choices[0]["prompt_token_ids"]), tuple(id for it in choices for id in it["token_ids"])


def whole(cluster):
    return made([cluster.complete(prompt=PROMPT, **ASKED)])


def streamed(cluster):
    return made(events(cluster.post("/v1/completions", {"prompt": PROMPT, "stream": True} | ASKED)))


def as_job(cluster):
    id = cluster.submit(prompt=PROMPT, **ASKED)
    outcome = made([cluster.result(id)])
    assert cluster.job(id)["system_fingerprint"] == outcome[0]
    return outcome


def after_a_response(cluster):
    """A background response's first events are sent while it is queued, before its weights are certain."""
    body = {"model": NAME, "input": "Hi", "max_output_tokens": 16, "stream": True, "background": True}
    states = [each["response"] for each in events(cluster.post("/v1/responses", body)) if "response" in each]
    assert (states[0]["system_fingerprint"], states[-1]["error"]) == (None, None)
    assert len({state["system_fingerprint"] for state in states} - {None}) == 1
    return whole(cluster)


def batch_lines(cluster, count):
    line = {"method": "POST", "url": "/v1/completions", "body": {"prompt": PROMPT} | ASKED}
    text = "".join(json.dumps(line | {"custom_id": str(number)}) + "\n" for number in range(count))
    file = cluster.post("/v1/files", data={"purpose": "batch"}, files={"file": ("in.jsonl", text)}).json()["id"]
    options = {"input_file_id": file, "endpoint": "/v1/completions", "completion_window": "24h"}
    path = f"/v1/batches/{cluster.post('/v1/batches', options).json()['id']}"
    batch = wait_for(lambda: (it := cluster.get(path).json())["status"] == "completed" and it, "the batch", pause=0.1)
    files = filter(None, map(batch.get, ("output_file_id", "error_file_id")))
    return [json.loads(line) for id in files for line in cluster.get(f"/v1/files/{id}/content").text.splitlines()]


def in_batch(cluster):
    (line,) = batch_lines(cluster, 1)
    return made([line["response"]["body"]])


def test_a_name_is_added_moved_to_new_weights_under_load_and_removed(coordinator, tiny_model, tmp_path):
    cluster, new_model = coordinator, save_tiny_model(tmp_path / "new", tokenizer="sentencepiece", seed=1)
    flags = "--coordinator", cluster.url, "--threads", 1, "--device", "cpu"
    for _ in range(2):
        cluster.start_command("worker", *flags, "--allow-model", tiny_model, "--allow-model", new_model)
    added = cluster.post("/cluster/models", {"model": str(tiny_model), "served_name": NAME, "stages": 2})
    assert (added.status_code, added.json()["name"]) == (202, NAME)
    outcomes = [whole(cluster)]  # it waits for the model
    old, first_job = entry(cluster), cluster.submit(prompt=PROMPT, **ASKED)
    assert (old["state"], [worker["state"] for worker in old["workers"]]) == ("ready", ["ready", "ready"])

    request, stop = {"model": str(new_model), "served_name": NAME}, threading.Event()
    assert cluster.post("/cluster/models", request).status_code == 409

    def keep_asking(ask):
        while not stop.is_set():
            outcomes.append(ask(cluster))
        outcomes.append(ask(cluster))

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(keep_asking, ask) for ask in (after_a_response, streamed, as_job, in_batch)]
        try:
            assert cluster.post("/cluster/models", request | {"replace": True}).json()["replacement"]
            wait_for(lambda: entry(cluster)["replacement"] is None, "the replacement", pause=0.1)
        finally:
            stop.set()
    for client in clients:
        client.result()
    new, expected = entry(cluster), set()
    for folder, served in (tiny_model, old), (new_model, new):
        oracle = Oracle(folder)
        prompt = oracle.tokenizer.encode(PROMPT)
        expected.add((served["system_fingerprint"], tuple(prompt), tuple(oracle.greedy(prompt, ASKED["max_tokens"]))))
    assert set(outcomes) == expected
    assert {worker["id"] for worker in new["workers"]} == {worker["id"] for worker in old["workers"]}
    assert cluster.view()["incidents"] == []
    assert "#" not in cluster.get("/cluster?detail=true").text + cluster.get("/v1/models").text

    last_job = cluster.submit(prompt=PROMPT, **ASKED)
    cluster.result(last_job)
    assert cluster.request("DELETE", f"/cluster/models/{NAME}").ok
    refused = [
        cluster.post("/v1/completions", {"model": NAME, "prompt": PROMPT}),
        cluster.post("/v1/chat/completions", CHAT),
        cluster.post("/v1/responses", {"model": NAME, "input": "Hi"}),
        cluster.post("/v1/responses", {"model": NAME, "input": "Hi", "background": True}),
        cluster.post("/v1/messages", CHAT),
        cluster.post("/jobs", CHAT),
        cluster.post("/tokenize", {"model": NAME, "prompt": PROMPT}),
        cluster.get(f"/v1/models/{NAME}"),
    ]
    assert {(each.status_code, "has been removed" in each.text) for each in refused} == {(404, True)}
    assert "model_not_found" in json.dumps(batch_lines(cluster, 1))
    assert cluster.get("/v1/models").json()["data"] == cluster.get("/cluster/models").json()["data"] == []
    for id in first_job, last_job:
        assert made([events(cluster.get(f"/jobs/{id}/events"))[-1]["result"]]) in expected

    def are_free():
        workers = cluster.get("/cluster?detail=true").json()["workers"]
        return [(each["state"], each["model"], each["model_statuses"]) for each in workers] == [("spare", "", {})] * 2

    wait_for(are_free, "the workers to close the model")
    assert 'towline_workers{model="",state="spare"} 2.0' in cluster.get("/metrics").text


@pytest.mark.parametrize(
    "body",
    [
        {"model": ""},
        {"model": "s3://user:hunter2@bucket/model"},
        {"model": "a/b", "adapter": "https://host/lora?token=hunter2"},
        {"model": "a/b\n"},
        {"model": "/" + "long" * 200},
        {"model": "a/b", "served_name": "b#0123456789ab"},
        {"model": "a/b", "served_name": "."},
        {"model": "a/b", "stages": 0},
        {"model": "a/b", "tool_parser": "none of them"},
        {"model": "a/b", "trust_remote_code": True},
    ],
)
def test_a_bad_request_is_refused_without_quoting_a_secret(coordinator, body):
    response = coordinator.post("/cluster/models", body)
    assert (response.status_code, "hunter2" in response.text) == (400, False)
