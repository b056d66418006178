"""Three stages with little room: a cache of 256 tokens, three sequences at once, and activations inline."""

import json

import pytest

from tests.support.cluster import Cluster, wait_for
from tests.support.models import Oracle
from tests.support.scores import worst_error


@pytest.fixture(scope="module")
def cramped(tmp_path_factory, tiny_model):
    with Cluster(tmp_path_factory.mktemp("state")) as cluster:
        cluster.start_coordinator()
        flags = ["--chunk-size", 64, "--channel", "inline"]
        limits = [
            ("--cache-tokens", tokens, "--auto-batch-size", batch) for tokens, batch in ((1024, 3), (256, 8), (512, 9))
        ]
        cluster.ready([cluster.start_worker(tiny_model, 3, *flags, *own) for own in limits])
        yield cluster


def test_the_smallest_limits_are_the_pipelines(cramped):
    (pipeline,) = cramped.view()["pipelines"]
    assert (pipeline["cache_tokens"], pipeline["batch_size"], pipeline["channels"]) == (256, 3, ["inline", "inline"])


def test_more_long_jobs_than_the_cache_holds_are_preempted_and_finish_unchanged(cramped, tiny_model):
    oracle = Oracle(tiny_model)
    prompts = [[(n * step) % 490 + 5 for n in range(70)] for step in range(1, 6)]
    settings = {"max_tokens": 100, "temperature": 0, "ignore_eos": True, "echo": True, "logprobs": 5}
    jobs = [cramped.submit(prompt=prompt, **settings) for prompt in prompts]
    choices = [cramped.result(job)["choices"][0] for job in jobs]
    assert worst_error(choices, oracle, [prompt + oracle.greedy(prompt, 100) for prompt in prompts]) <= 3e-4


def test_no_more_sequences_run_at_once_than_the_batch_holds(cramped):
    body = {"prompt": "a", "n": 12, "max_tokens": 30, "ignore_eos": True, "stream": True}
    lines = cramped.post("/v1/completions", body).content.split(b"\n\n")
    running, most = set(), 0
    for choice in (json.loads(line[6:])["choices"][0] for line in lines if line.startswith(b"data: {")):
        running.add(choice["index"])
        if choice["finish_reason"]:
            running.remove(choice["index"])
        most = max(most, len(running))
    assert most == 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_can_never_fit_is_refused_with_the_limit(cramped, stream):
    response = cramped.post("/v1/completions", {"prompt": [5] * 200, "max_tokens": 57, "stream": stream})
    assert response.status_code == 400
    assert "KV cache holds 256 tokens" in response.json()["error"]["message"]


def test_a_hang_up_frees_the_whole_cache_on_every_stage(cramped):
    body = {"prompt": [6] * 150, "max_tokens": 100, "n": 128, "ignore_eos": True, "stream": True}
    with cramped.post("/v1/completions", body, stream=True) as response:
        next(response.iter_lines())
    wait_for(lambda: cramped.view()["jobs"]["cancelled"])
    assert cramped.complete(prompt=[7] * 250, max_tokens=6, ignore_eos=True)["usage"]["total_tokens"] == 256
