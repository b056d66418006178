import http.client
import json
import socket
from contextlib import closing
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.cluster import wait_for
from towline.coordinator.errors import ApiError
from towline.coordinator.protocol import json_limits
from towline.coordinator.protocol.json_limits import MAX_DEPTH, decode_json

MB = 2**20


def nested(value, levels):
    for level in range(levels):
        value = [value] if level % 2 else {"a": value}
    return value


@pytest.mark.parametrize(
    ("path", "megabytes"),
    [("/jobs", 32), ("/v1/batches", 32), ("/cluster/stop", 32), ("/v1/files", 200), ("/workers/metadata", 512)],
)
def test_a_body_that_says_it_is_too_large_is_refused_before_it_is_sent(keyless, path, megabytes):
    with closing(http.client.HTTPConnection("127.0.0.1", keyless.port, timeout=60)) as caller:
        caller.request("POST", path, headers={"Content-Length": str((megabytes + 1) * MB)})
        response = caller.getresponse()
        assert response.status == 413
        assert f"{megabytes} MB at most" in json.load(response)["error"]["message"]


def test_a_body_of_unstated_length_is_counted_and_workers_may_send_more(keyless):
    assert keyless.post("/jobs", data=(b" " * MB for _ in range(33))).status_code == 413
    assert "not a worker's" in keyless.post("/workers/metadata", data=(b" " * MB for _ in range(33))).text


def test_a_header_without_end_is_cut_off(keyless):
    with socket.create_connection(("127.0.0.1", keyless.port), timeout=60) as caller, pytest.raises(ConnectionError):
        caller.sendall(b"GET /health HTTP/1.1\r\nLong: ")
        for _ in range(64):
            caller.sendall(b"a" * MB)
    assert keyless.get("/health", headers={"Long": "a" * 60_000}).ok


def test_json_may_nest_to_the_limit_and_no_deeper(keyless):
    assert keyless.post("/jobs", {"prompt": "[" * 999, "metadata": nested(0, MAX_DEPTH - 1)}).status_code == 202
    for path in ("/jobs", "/v1/completions", "/v1/chat/completions", "/v1/batches", "/tokenize", "/detokenize"):
        response = keyless.post(path, {"prompt": "]" * 999, "metadata": nested(0, MAX_DEPTH)})
        assert (response.status_code, response.json()["error"]["code"]) == (400, "json_too_deep")


@given(st.lists(st.text('[]{}"\\é\n', max_size=6), max_size=4), st.booleans(), st.sampled_from([1, 2, 7, 9999]))
def test_brackets_quotes_and_backslashes_in_strings_do_not_count_as_depth(strings, escaped, slice_bytes):
    with mock.patch.object(json_limits, "_SLICE_BYTES", slice_bytes):
        decode_json(json.dumps([*strings, nested(strings, MAX_DEPTH - 2), []], ensure_ascii=escaped).encode())
        with pytest.raises(ApiError, match="nest"):
            decode_json(json.dumps([*strings, nested(strings, MAX_DEPTH - 1)], ensure_ascii=escaped).encode())


def test_a_reader_that_takes_nothing_holds_up_nobody_and_later_gets_it_all(served):
    # Each choice repeats the echoed prompt's scores, so the stream is far more than the sockets between can hold.
    body = {"prompt": [5] * 400, "n": 32, "echo": True, "logprobs": 20, "max_tokens": 4, "stream": True}
    with closing(http.client.HTTPConnection("127.0.0.1", served.port, timeout=120)) as reader:
        reader.connect()
        reader.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        before = served.view()["jobs"]["finished"]
        reader.request("POST", "/v1/completions", json.dumps(body))
        wait_for(lambda: served.view()["jobs"]["finished"] > before, "the unread job to finish")
        assert served.post("/v1/completions", {"prompt": "Hi", "stream": True}).text.endswith("data: [DONE]\n\n")
        stream = reader.getresponse().read()
    assert len(stream) > 5 * MB
    *events, done = stream.decode().removesuffix("\n\n").split("\n\n")
    choices = [choice for event in events for choice in json.loads(event.removeprefix("data: "))["choices"]]
    assert sorted(choice["index"] for choice in choices if choice["finish_reason"]) == list(range(32))
    assert done == "data: [DONE]"
