"""Two models that take turns on the same two workers."""

import pytest

from tests.support.cluster import Cluster, free_port, wait_for
from tests.support.models import Oracle, save_tiny_model
from tests.support.traps import Trap

PROMPT, TOKENS = [5, 6, 7, 8], 24
GREEDY = {"prompt": PROMPT, "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module")
def folders(tmp_path_factory, tiny_model):
    other = save_tiny_model(tmp_path_factory.mktemp("models") / "the other", seed=1, num_hidden_layers=3)
    return {"one": tiny_model, "other": other}


@pytest.fixture(scope="module")
def check(folders):
    """Holds a reply against the unsplit model."""
    expected = {}
    for name, folder in folders.items():
        oracle = Oracle(folder)
        ids = oracle.greedy(PROMPT, TOKENS)
        rows = oracle.logprobs(PROMPT + ids)[len(PROMPT) - 1 :]
        expected[name] = [float(row[id]) for row, id in zip(rows, ids, strict=False)]

    def check(reply):
        assert reply["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx(expected[reply["model"]], abs=1e-3)

    return check


@pytest.fixture(scope="module")
def trap(tmp_path_factory):
    return Trap(tmp_path_factory.mktemp("trap") / "trap")


@pytest.fixture(scope="module")
def shared(tmp_path_factory, folders, trap):
    """The workers list the models in opposite orders, and have one open port each."""
    with Cluster(tmp_path_factory.mktemp("state")) as cluster:
        cluster.start_coordinator("--swap-wait", 1)
        for first, second in (("one", "other"), ("other", "one")):
            flags = ["--model", folders[second], "--served-name", first, "--served-name", second]
            flags += ["--port", free_port(), "--speculation", "off", "--step-timeout", 300]
            cluster.start_worker(folders[first], 2, *flags, before=trap.install)
        cluster.ready(cluster.workers)
        yield cluster


def test_a_model_is_loaded_when_it_is_first_asked_for_and_comes_back_from_host_memory(shared, check):
    listed = {model["id"]: model["shares_nodes_with"] for model in shared.get("/v1/models").json()["data"]}
    assert listed == {"one": ["other"], "other": ["one"]}
    for model in ("one", "other", "one", "other"):
        check(shared.complete(model=model, **GREEDY))
    wait_for(lambda: all((w["model"], w["offloaded"]) == ("other", ["one"]) for w in shared.view()["workers"]))
    assert shared.view()["incidents"] == []
    for worker in shared.workers:
        worker.says("other is back from host memory")
    assert 'towline_model_swaps_total{model="other"} 2.0' in shared.get("/metrics").text


def test_a_job_that_a_swap_cuts_off_goes_on_to_the_same_answer(shared, check, trap):
    trap.hold(len(PROMPT) + TOKENS // 2)
    cut = shared.submit(model="one", **GREEDY)
    trap.wait_until_sprung()
    wait_for(lambda: shared.job(cut)["progress"]["completion_tokens"], "its first tokens")
    waiting = shared.submit(model="other", **GREEDY)
    wait_for(lambda: shared.job(cut)["status"] == "submitted", "the swap")
    assert "its turn on the nodes that it shares with other" in shared.job(cut)["waiting_for"]
    trap.release()
    check(shared.result(waiting))
    check(shared.result(cut))
    assert shared.view()["incidents"] == []
