"""Costly bodies, sent to a real coordinator. Each is refused or taken within a bound on memory."""

import json
import re
import select
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import pytest
import requests

from tests.support.cluster import wait_for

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
        ("/detokenize", {"model": "m"}, "tokens", '""'),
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


@contextmanager
def silent_callers(cluster, count, request, buffer=None):
    """They send it, and then neither send nor read."""
    with ExitStack() as stack:
        callers = [stack.enter_context(socket.create_connection(("127.0.0.1", cluster.port))) for _ in range(count)]
        for caller in callers:
            if buffer:
                caller.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer)
            caller.sendall(request)
        yield callers


def test_downloads_that_nobody_reads_keep_little_in_memory(keyless):
    id = keyless.post("/v1/files", data={"purpose": "batch"}, files={"file": bytes(12 * MB)}).json()["id"]
    request = f"GET /v1/files/{id}/content HTTP/1.1\r\n\r\n".encode()
    with growing_by_under(40, keyless), silent_callers(keyless, 30, request):
        assert len(keyless.get(f"/v1/files/{id}/content").content) == 12 * MB


def test_uploads_that_never_end_keep_little_in_memory_and_hold_up_no_other(keyless):
    head = (
        b"POST /v1/files HTTP/1.1\r\nContent-Type: multipart/form-data; boundary=b\r\nContent-Length: 2000000\r\n\r\n"
    )
    form = b'--b\r\nContent-Disposition: form-data; name="file"; filename="f"\r\n\r\n' + bytes(1_000_000)
    with (
        growing_by_under(30, keyless),
        silent_callers(keyless, 50, head + form),
        silent_callers(keyless, 1, head + b"?"),
    ):
        assert keyless.post("/v1/files", data={"purpose": "batch"}, files={"file": bytes(2 * MB)}).ok


def test_large_calls_wait_in_bounded_memory_and_leave_room_for_smaller_ones(served):
    wide = {"prompt": [[5]] * 32, "n": 128, "max_tokens": 500, "ignore_eos": True}
    body = json.dumps(wide).encode()
    request = b"POST /v1/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    with growing_by_under(150, served), silent_callers(served, 100, request) as callers:
        wait_for(lambda: len(select.select(callers, [], [], 0)[0]) >= 75, "most to be refused")
        refused = served.post("/v1/completions", wide)
        assert (refused.status_code, refused.json()["error"]["code"]) == (429, "too_many_large_calls")
        assert len(served.complete(prompt=[[5], [6]], n=128, max_tokens=1)["choices"]) == 256
    wait_for(lambda: not any(served.view()["jobs"][status] for status in ("submitted", "running")))
    assert served.post("/v1/completions", wide | {"n": 16, "max_tokens": 0}).ok


def test_large_jobs_are_waited_for_and_followed_in_bounded_memory(served):
    large = json.dumps({"prompt": [list(range(300, 500))] * 4096, "max_tokens": 200, "ignore_eos": True})
    ids = [served.post("/jobs", data=large).json()["id"] for _ in range(12)]

    with ThreadPoolExecutor(len(ids)) as pool, ExitStack() as stack:
        with growing_by_under(80, served):
            list(pool.map(lambda id: served.get(f"/jobs/{id}?wait=1", stream=True).close(), ids))
        streams = [stack.enter_context(served.get(f"/jobs/{id}/events", stream=True)) for id in ids]
        assert {stream.status_code for stream in streams} == {200, 429}
        assert streams[-1].json()["error"]["code"] == "too_many_large_calls"
    for id in reversed(ids):
        served.post(f"/jobs/{id}/cancel", stream=True).close()
    assert served.get(f"/jobs/{ids[-1]}/events").text.startswith("event: end")


def test_tokenizer_replies_that_nobody_reads_keep_little_in_memory(served):
    tokens = served.post("/tokenize", {"prompt": "<|endoftext|>"}).json()["tokens"][-1:] * 2**18
    body = json.dumps({"tokens": tokens}).encode()
    request = b"POST /detokenize HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    with growing_by_under(50, served), silent_callers(served, 30, request, buffer=4096):
        assert served.post("/detokenize", data=body).json() == {"prompt": "<|endoftext|>" * 2**18}


def hold_schemas(mark):
    """Runs in the coordinator. A schema with a title makes the file `mark`, and waits for it to go."""
    from towline.coordinator.protocol.json_schema import _Compiler

    ask = _Compiler._ask

    def held(self, schema):
        if b"title" in schema:
            mark.touch()
            wait_for(lambda: not mark.exists())
        return ask(self, schema)

    _Compiler._ask = held


def test_a_slow_schema_holds_up_only_other_new_schemas(cluster, tiny_model, tmp_path):
    def asking(schema):
        return {"prompt": "a", "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}

    mark = tmp_path / "compiling"
    cluster.start_coordinator(before=partial(hold_schemas, mark)).start_pipeline(tiny_model, 1)
    cluster.submit(**asking({"type": "boolean"}))
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(cluster.submit, **asking({"title": "slow"}))
        wait_for(mark.exists)
        cluster.submit(**asking({"type": "boolean"}))
        cluster.submit(prompt="a", response_format={"type": "json_object"})
        cluster.submit(prompt="a", user="a" * 20_000)
        assert not slow.done()
        mark.unlink()
        assert slow.result()


def allow_stalled_readers_little():
    from towline.coordinator.api import http
    from towline.coordinator.service import admission

    http.KEEP_ALIVE_SECONDS, admission.MAX_HELD_BYTES = 0.3, 6 * MB


def test_streams_that_nobody_reads_are_cut_once_their_finished_jobs_take_too_much(cluster, tiny_model):
    cluster.start_coordinator(before=allow_stalled_readers_little).start_pipeline(tiny_model, 1)
    body = {"prompt": [5] * 400, "n": 64, "echo": True, "logprobs": 20, "max_tokens": 1, "stream": True}  # 4.7 MB
    with ExitStack() as stack:
        streams = [stack.enter_context(cluster.post("/v1/completions", body, stream=True)) for _ in range(2)]
        cluster.coordinator.says("Cutting off a stalled reader")

        def is_whole(stream):
            with suppress(requests.RequestException):
                return stream.content.endswith(b"[DONE]\n\n")

        assert sorted(map(bool, map(is_whole, streams))) == [False, True]
