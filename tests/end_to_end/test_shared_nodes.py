"""Two models that take turns on the same two workers."""

import pytest

from tests.support.batches import ended, numbered_requests, openai_client, read_lines, start_batch
from tests.support.cluster import Cluster, free_port, wait_for
from tests.support.models import Oracle, save_tiny_model
from tests.support.replies import said, stream
from tests.support.traps import Trap
from towline.comm.frames import Span

PROMPT, TOKENS = [5, 6, 7, 8], 24
SWAP = 10**6  # a position that no sequence reaches
GREEDY = {"prompt": PROMPT, "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True, "logprobs": 0}


class SwapTrap(Trap):
    """Set at `SWAP`, it springs as a stage comes back from host memory."""

    def install(self):
        from towline.pipeline.stage import LocalStage

        super().install()
        restore = LocalStage.restore
        LocalStage.restore = lambda stage: self._spring([Span(0, SWAP, SWAP + 1, [])]) or restore(stage)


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
    return SwapTrap(tmp_path_factory.mktemp("trap") / "trap")


@pytest.fixture(scope="module")
def shared(tmp_path_factory, folders, trap):
    """The workers list the models in opposite orders, and have one open port each."""
    with Cluster(tmp_path_factory.mktemp("state")) as cluster:
        cluster.start_coordinator("--swap-wait", 1)
        for first, second in (("one", "other"), ("other", "one")):
            flags = ["--model", folders[second], "--served-name", first, "--served-name", second]
            flags += ["--port", free_port(), "--speculation", "off", "--step-timeout", 300]
            cluster.start_worker(folders[first], 2, *flags, before=trap.install if first == "one" else None)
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


def test_a_stream_that_a_swap_cuts_off_goes_on_to_the_same_text(shared, check, trap):
    body = GREEDY | {"model": "one", "temperature": 1, "seed": 3}
    calm = said(shared.complete(**body))
    trap.hold(len(PROMPT) + TOKENS // 2)
    chunks = stream(shared, **body)
    first = next(chunks)
    trap.wait_until_sprung()
    waiting = shared.submit(model="other", **GREEDY)
    wait_for(lambda: shared.job(first["id"])["status"] == "submitted", "the swap")
    assert "its turn on the nodes that it shares with other" in shared.job(first["id"])["waiting_for"]
    trap.release()
    assert said(first, *chunks) == calm
    check(shared.result(waiting))
    assert shared.view()["incidents"] == []


def test_a_batch_for_a_model_that_is_swapped_out_takes_one_swap(shared, check):
    check(shared.complete(model="other", **GREEDY))
    (before,), client = shared.view()["pipelines"], openai_client(shared)
    batch = ended(client, start_batch(client, numbered_requests(80, model="one", max_tokens=2)))
    assert len(read_lines(client, batch.output_file_id)) == 80
    assert [each["epoch"] for each in shared.view()["pipelines"]] == [before["epoch"] + 1]


def hold_a_swap(shared, trap):
    """Returns a job of the model that is coming back, which the first worker is still moving."""
    for model in ("other", "one"):
        shared.complete(model=model, **GREEDY)
    trap.hold(SWAP)
    job = shared.submit(model="other", **GREEDY)
    trap.wait_until_sprung()
    return job


def test_a_swap_goes_on_when_the_coordinator_is_killed_in_the_middle_of_it(shared, check, trap):
    jobs = hold_a_swap(shared, trap), shared.submit(model="one", **GREEDY)
    shared.coordinator.process.kill()
    shared.coordinator.process.wait()
    shared.start_coordinator("--swap-wait", 1)
    trap.release()
    for job in jobs:
        check(shared.result(job))


def test_the_survivor_serves_both_models_when_a_worker_is_killed_in_the_middle_of_a_swap(shared, check, trap):
    """The last, since it leaves one worker."""
    jobs = hold_a_swap(shared, trap), shared.submit(model="one", **GREEDY)
    shared.workers[0].process.kill()
    for job in jobs:
        check(shared.result(job))
