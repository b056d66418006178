"""A cluster whose workers and users all reach the coordinator through nginx."""

import json
import shutil

import pytest
import requests

from tests.support.cluster import Cluster, wait_for
from tests.support.nginx import Nginx
from towline.client import Client

NGINX_LIMIT = 1 << 20
GREEDY = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def proxied(tmp_path_factory, tiny_model):
    """Two stages behind stock nginx, under a path prefix. The model's metadata is as large as a real one's."""
    folder = tmp_path_factory.mktemp("proxied")
    model = shutil.copytree(tiny_model, folder / "model")
    with (model / "chat_template.jinja").open("a") as template:
        template.write(f"{{# {'x' * 3 * NGINX_LIMIT} #}}")
    with Cluster(folder / "state", env={"TOWLINE_JOIN_TOKEN": "s3cret"}) as cluster:
        cluster.start_coordinator()
        with Nginx(cluster.port, prefix="/towline") as cluster.nginx:
            cluster.start_pipeline(model, 2, "--served-name", "tiny", "--coordinator", cluster.nginx.url)
            yield cluster


def test_a_large_metadata_and_large_results_pass_stock_nginx(proxied):
    body = {"prompt": list(range(3, 403)), "n": 12, "echo": True, "logprobs": 20, **GREEDY}
    reply = requests.post(f"{proxied.nginx.url}/v1/completions", json=body, timeout=120).json()
    assert [len(choice["logprobs"]["top_logprobs"]) for choice in reply["choices"]] == [408] * 12
    seen = proxied.nginx.requests()
    for route in ("part", "results"):
        assert sum(size for _, path, size in seen if path == f"/towline/workers/{route}") > NGINX_LIMIT
    assert [each for each in seen if each[0] >= 400] == []


def test_the_client_and_openai_streams_work_through_stock_nginx(proxied):
    expected = proxied.complete(prompt="Hello", **GREEDY)["choices"][0]["text"]
    client = Client(proxied.nginx.url)
    job = client.submit("Hello", **GREEDY)
    assert "".join(piece.text for piece in client.stream(job)) == client.wait(job).text == expected
    body = {"prompt": "Hello", "stream": True, **GREEDY}
    lines = requests.post(f"{proxied.nginx.url}/v1/completions", json=body, timeout=120).content.split(b"\n\n")
    chunks = [json.loads(line.removeprefix(b"data: ")) for line in lines if line.startswith(b"data: {")]
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected


def test_a_prompt_over_the_proxys_limit_fails_alone(proxied):
    first, large, last = Client(proxied.nginx.url).map(["a", "b" * 2 * NGINX_LIMIT, "c"], **GREEDY)
    assert (first.error, last.error) == (None, None)
    assert "client_max_body_size" in large.error.message


def test_workers_name_a_proxys_answers_and_serve_again_when_it_is_mended(proxied):
    for answer in ("404", "413", "200 '<h1>Back soon</h1>'"):
        proxied.nginx.restart(f"return {answer};")
        for worker in proxied.workers:
            assert "proxy" in worker.says(f"answered {answer[:3]}")
    job = proxied.submit(prompt="Hello", **GREEDY)
    proxied.nginx.restart()
    assert proxied.result(job)["usage"]["completion_tokens"] == 8
    wait_for(lambda: len(proxied.view()["workers"]) == 2, "both workers to be back")
