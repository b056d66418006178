"""Costly bodies, sent to a real coordinator. Each is refused or taken within a bound on memory."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

MB = 2**20
BATCH = {"input_file_id": "file-1", "endpoint": "/v1/completions", "completion_window": "24h"}


@contextmanager
def growing_by_under(megabytes, cluster):
    process = Path(f"/proc/{cluster.coordinator.process.pid}")

    def peak():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", (process / "status").read_text())[1])

    (process / "clear_refs").write_text("5")  # forgets the earlier peak
    before = peak()
    yield
    assert peak() - before < megabytes * MB


def refusal(response):
    assert response.status_code == 400, response.text[:300]
    assert len(response.content) < 1000
    return response.json()["error"]


def with_list(body, field, item, count):
    """Built as text, which is far quicker than from objects."""
    return f'{json.dumps(body)[:-1]}, "{field}": [{",".join([item] * count)}]}}'.encode()


@pytest.mark.parametrize("count", [90_000, 1_200_000])
@pytest.mark.parametrize(
    ("path", "body", "field", "item"),
    [
        ("/v1/completions", {"prompt": "a"}, "stop_token_ids", '""'),
        ("/v1/completions", {"prompt": "a"}, "stop", "0"),
        ("/jobs", {"n": 1}, "prompt", "true"),
        ("/v1/chat/completions", {"n": 1}, "messages", "{}"),
    ],
)
def test_a_long_list_of_wrong_items_gets_one_error(keyless, path, body, field, item, count):
    with growing_by_under(40, keyless):
        assert refusal(keyless.post(path, data=with_list(body, field, item, count)))["param"].split(".")[0] == field


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/jobs", lambda keys: {"prompt": "a", "logit_bias": keys}, "logit_bias"),
        ("/jobs", lambda keys: {"prompt": "a"} | keys, "0"),
        ("/jobs", lambda keys: {"messages": [{"role": "user"} | keys]}, "messages.0.0"),
        ("/jobs", lambda keys: {"messages": [{"role": "user", "content": [{}] * len(keys)}]}, "messages.0.content"),
        ("/jobs", lambda keys: {"messages": [{"role": keys}]}, "messages.0.role"),
        ("/jobs", lambda keys: {"prompt": "a", "k" * MB: 1}, "k" * 100),
        ("/v1/batches", lambda keys: BATCH | {"metadata": keys}, "metadata"),
        ("/cluster/drain", lambda keys: {"worker": "a"} | keys, "0"),
    ],
)
def test_many_wrong_keys_get_one_short_error(keyless, path, body, param):
    with growing_by_under(40, keyless):
        assert refusal(keyless.post(path, body(dict.fromkeys(map(str, range(90_000)), 999))))["param"] == param


@pytest.mark.parametrize(
    ("item", "count", "limit"),
    [
        ("[]", 10 * MB, "arrays and objects"),
        ("300", 7 * MB, "values"),
        (f'"🍵{"a" * MB}"', 30, "characters"),
        ("7" * 4000, 7000, "digits"),
    ],
    ids=["arrays", "numbers", "text", "digits"],
)
def test_json_that_would_fill_memory_is_refused_undecoded_even_in_a_harmless_field(keyless, item, count, limit):
    with growing_by_under(50, keyless):
        error = refusal(keyless.post("/jobs", data=with_list({"prompt": "a"}, "metadata", item, count)))
    assert (error["code"], error["param"]) == ("json_too_large", "metadata")
    assert limit in error["message"]


def test_large_requests_that_come_at_once_are_taken_in_turn_and_read_back_whole(keyless):
    body = {"prompt": [list(range(300, 556))] * 4096}
    data = json.dumps(body, indent=2).encode()
    with growing_by_under(150, keyless), ThreadPoolExecutor(4) as pool:
        jobs = list(pool.map(lambda _: keyless.post("/jobs", data=data).json()["id"], range(4)))
    with growing_by_under(40, keyless):
        assert keyless.job(jobs[0])["request"] == body
        keyless.post(f"/jobs/{jobs[1]}/cancel")
        end = keyless.get(f"/jobs/{jobs[1]}/events").text
    assert json.loads(end.removeprefix("event: end\ndata: "))["request"] == body
    assert end.count("\n") == 3


def test_a_large_retry_finds_its_job_however_it_is_spaced(keyless):
    body, key = {"prompt": "a" * MB, "seed": 1}, {"Idempotency-Key": "large"}
    first = keyless.post("/jobs", body, headers=key).json()["id"]
    respaced = json.dumps(dict(reversed(body.items())), indent=1)
    assert keyless.post("/jobs", data=respaced, headers=key).json()["id"] == first
    assert keyless.post("/jobs", body | {"seed": 2}, headers=key).status_code == 409
    assert keyless.post("/jobs", {"prompt": "a"}, headers=key).status_code == 409


def test_a_caller_who_stops_sending_a_large_body_holds_up_no_other(keyless):
    with socket.create_connection(("127.0.0.1", keyless.port)) as stalled:
        stalled.sendall(b"POST /jobs HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (30 * MB, b" " * 20 * MB))
        assert keyless.post("/jobs", {"prompt": "a" * MB}).status_code == 202
