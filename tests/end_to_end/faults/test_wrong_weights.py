"""No answer comes from two checkpoints, or from two precisions."""

import shutil

import pytest

from tests.pipeline.model.editing import overwrite, swap_embedding_rows
from tests.support.cluster import wait_for
from tests.support.models import Oracle, save_tiny_model

NAME = ("--served-name", "tiny")
PROMPT = [5, 40, 41, 4]


def is_accepted(cluster, worker):
    """Waits until a worker serves, or has exited."""

    def accepted():
        states = {each["pid"]: each["state"] for each in cluster.view()["workers"]}
        return states.get(worker.process.pid) == "ready"

    wait_for(lambda: worker.process.poll() is not None or accepted(), "the worker to exit or serve", pause=0.1)
    return worker.process.poll() is None


def assert_answers_as(cluster, model):
    reply = cluster.complete(prompt=PROMPT, max_tokens=0, echo=True, logprobs=0)
    expected = Oracle(model).logprobs(PROMPT)[range(3), PROMPT[1:]]
    assert reply["choices"][0]["logprobs"]["token_logprobs"][1:] == pytest.approx(expected.tolist(), abs=1e-3)


def test_a_worker_with_other_weights_is_refused_and_a_copy_is_not(cluster, tiny_model, tmp_path):
    swap_embedding_rows(other := shutil.copytree(tiny_model, tmp_path / "other"))
    first = cluster.start_coordinator().start_worker(tiny_model, 2, *NAME)
    wait_for(lambda: cluster.get("/v1/models").json()["data"], "the first worker's metadata")
    stranger = cluster.start_worker(other, 2, *NAME)
    assert not is_accepted(cluster, stranger)
    stranger.says("serves tiny with other weights")
    copy = cluster.start_worker(shutil.copytree(tiny_model, tmp_path / "copy"), 2, *NAME, "--dtype", "float32")
    cluster.ready([first, copy])
    assert_answers_as(cluster, tiny_model)
    assert [(each["dtype"], each["quantization"]) for each in cluster.view()["workers"]] == [("float32", None)] * 2


def test_a_spare_in_another_precision_does_not_take_over(cluster, tiny_model):
    cluster.start_coordinator()
    _, tail = cluster.start_pipeline(tiny_model, 2, *NAME)
    spare = cluster.start_worker(tiny_model, 2, *NAME, "--dtype", "bfloat16")
    tail.kill()
    assert not is_accepted(cluster, spare)
    spare.says("with the default precision, and this one has --dtype bfloat16")


def test_a_spare_does_not_load_from_a_folder_that_was_overwritten(cluster, tiny_model, tmp_path):
    folder, fine_tune = shutil.copytree(tiny_model, tmp_path / "model"), save_tiny_model(tmp_path / "tuned", seed=1)
    cluster.start_coordinator()
    head, tail = cluster.ready([cluster.start_worker(folder, 2, *NAME, "--layers", part) for part in ("0:2", "2:4")])
    spare = cluster.start_worker(folder, 2, *NAME, "--layers", "2:4")
    spare.says("Waiting for 1 more worker")
    overwrite(folder / "model.safetensors", (fine_tune / "model.safetensors").read_bytes())
    tail.kill()
    assert not is_accepted(cluster, spare)
    spare.says("has changed since this worker started")
    head.kill()
    wait_for(lambda: not cluster.view()["workers"], "the coordinator to forget the old workers")
    cluster.start_pipeline(folder, 1, *NAME)
    assert_answers_as(cluster, fine_tune)
