"""Calls that wait for longer than a proxy lets a connection be silent."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import requests

from tests.support.cluster import Cluster, wait_for
from tests.support.nginx import Nginx

INTERVAL = 0.25
PROXY_SECONDS = 3
OUTLASTING = int(PROXY_SECONDS / INTERVAL) + 2  # so many fillers take longer than the proxy's timeout


def shorten_the_interval():
    from towline.coordinator.api import http

    http.KEEP_ALIVE_SECONDS = INTERVAL


@pytest.fixture(scope="module")
def proxied(tmp_path_factory, tiny_model):
    with Cluster(tmp_path_factory.mktemp("proxied")) as cluster:
        cluster.start_coordinator("--silence-timeout", 120, before=shorten_the_interval)
        cluster.start_pipeline(tiny_model, 1, "--served-name", "tiny")
        with Nginx(cluster.port, directives=f"proxy_read_timeout {PROXY_SECONDS}s;") as nginx:
            yield cluster, nginx.url


def cancel_the_waiting_job(cluster):
    (job,) = wait_for(lambda: [job for job in cluster.get("/jobs").json()["data"] if not job["ended_at"]])
    cluster.post(f"/jobs/{job['id']}/cancel")


def test_waiting_calls_outlast_nginxs_timeout(proxied):
    cluster, url = proxied
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 5, "temperature": 0}
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)

    def streamed():
        chunks = client.chat.completions.create(model="tiny", stream=True, **body)
        return "".join(chunk.choices[0].delta.content for chunk in chunks)

    with ThreadPoolExecutor() as pool, cluster.workers[0].frozen():  # it thaws before the pool is waited for
        stream, whole = pool.submit(streamed), pool.submit(client.chat.completions.create, model="tiny", **body)
        wait_for(lambda: len(cluster.get("/jobs").json()["data"]) == 2)
        raw = requests.post(f"{url}/v1/chat/completions", json=body | {"stream": True}, stream=True, timeout=60)
        assert raw.status_code == 200
        lines = filter(None, raw.iter_lines(chunk_size=None))
        assert [next(lines) for _ in range(OUTLASTING)] == [b":"] * OUTLASTING
    assert list(lines)[-1] == b"data: [DONE]"
    expected = cluster.post("/v1/chat/completions", body).json()["choices"][0]["message"]["content"]
    assert stream.result() == whole.result().choices[0].message.content == expected


def test_a_stream_that_cannot_run_gets_a_real_status_and_a_late_failure_is_an_event(proxied):
    cluster, url = proxied
    body = {"prompt": "Hello", "stream": True}
    assert requests.post(f"{url}/v1/completions", json=body | {"max_tokens": 9999}, timeout=60).status_code == 400
    with cluster.workers[0].frozen():
        response = requests.post(f"{url}/v1/completions", json=body, stream=True, timeout=60)
        cancel_the_waiting_job(cluster)
        error, done = (line for line in response.iter_lines() if line.startswith(b"data: "))
    assert json.loads(error.removeprefix(b"data: "))["error"]["code"] == "cancelled"
    assert done == b"data: [DONE]"


def test_a_late_failure_behind_a_proxy_is_never_taken_for_a_reply(proxied):
    cluster, url = proxied
    with cluster.workers[0].frozen():
        response = requests.post(f"{url}/v1/completions", json={"prompt": "Hello"}, stream=True, timeout=60)
        cancel_the_waiting_job(cluster)
        body = bytearray()
        with pytest.raises(requests.exceptions.ChunkedEncodingError):
            for data in response.iter_content(None):
                body += data
    assert json.loads(body)["error"]["code"] == "cancelled"


def test_with_no_proxy_a_late_failure_keeps_its_status(proxied):
    cluster, url = proxied
    with ThreadPoolExecutor() as pool, cluster.workers[0].frozen():
        direct = pool.submit(cluster.post, "/v1/completions", {"prompt": "Hello"})
        (job,) = wait_for(lambda: [job for job in cluster.get("/jobs").json()["data"] if not job["ended_at"]])
        # A later call through the proxy has had its status line, so the first has waited for longer than that.
        requests.post(f"{url}/v1/completions", json={"prompt": "Hello"}, stream=True, timeout=60).close()
        cluster.post(f"/jobs/{job['id']}/cancel")
        assert direct.result().status_code == 400


def test_a_waiting_stream_of_the_messages_api_has_pings_and_its_own_error_event(proxied):
    cluster, url = proxied
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 5, "stream": True}
    with cluster.workers[0].frozen():
        response = requests.post(f"{url}/v1/messages", json=body, stream=True, timeout=60)
        lines = (line.removeprefix(b"data: ") for line in response.iter_lines(None) if line.startswith(b"data: "))
        assert [json.loads(next(lines))["type"] for _ in range(2)] == ["message_start", "ping"]
        cancel_the_waiting_job(cluster)
        last = json.loads(list(lines)[-1])
    assert (last["type"], last["error"]["details"]["error_code"]) == ("error", "cancelled")
