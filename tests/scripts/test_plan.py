import json

import pytest

from tests.pipeline.model.editing import edit_tensors
from tests.support.command import towline
from tests.support.models import save_tiny_model
from tests.support.mtp import HeadOracle


@pytest.fixture
def plan(served):
    return lambda *arguments: towline(served, "plan", *arguments)


def test_it_shows_the_split_of_the_workers_that_have_joined(served, plan):
    outcome = plan("tiny", "--json")
    assert (outcome.code, outcome.err) == (0, "")
    (pipeline,) = json.loads(outcome.out)["pipelines"]
    placed = sorted((worker["layers"], worker["id"]) for worker in served.get("/cluster").json()["workers"])
    assert [(stage["layers"], stage["worker"]) for stage in pipeline] == placed
    assert all(stage["step_seconds"] > 0 for stage in pipeline)
    assert "STEP" in plan("tiny").out


def test_with_more_stages_than_workers_it_says_how_many_are_missing(plan):
    outcome = plan("tiny", "--stages", 3)
    assert (outcome.code, outcome.out) == (1, "tiny does not fit. It needs 1 more worker.\n")


def test_it_splits_a_model_over_invented_machines_within_their_memory(plan, tiny_model):
    outcome = plan(tiny_model, "--device", "cpu", "--memory", "1.4MB, 2.05MB,1kB", "--json")
    data = json.loads(outcome.out)
    (pipeline,) = data["pipelines"]
    assert {stage["worker"]: stage["layers"][1] - stage["layers"][0] for stage in pipeline} == {"cpu-1": 1, "cpu-2": 3}
    assert all(stage["cache_tokens"] >= 512 for stage in pipeline)
    assert (outcome.code, data["spares"]) == (0, ["cpu-3"])


def test_it_hashes_no_weights(plan, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path))
    assert plan(tiny_model, "--device", "cpu", "--memory", "1GB").code == 0
    assert not list(tmp_path.iterdir())


def test_it_says_how_much_memory_is_missing_on_cards_that_are_not_here(plan, tiny_model):
    outcome = plan(tiny_model, "--device", "cuda", "--memory", "1GB", "--quantize", "int8")
    assert outcome.code == 1
    assert outcome.out.endswith(" MB more memory.\n")


def test_with_no_coordinator_it_plans_for_this_machine_and_says_so(tiny_model, cluster):
    outcome = towline(cluster, "plan", tiny_model, "--stages", 2)
    assert outcome.code == 0
    assert "No coordinator answers" in outcome.err
    assert "this machine" in outcome.err
    assert [line.split()[3] for line in outcome.out.splitlines()] == ["LAYERS", "0-1", "2-3"]


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["tiny", "--memory", "12"], 2, "'12' is not a size"),
        (["tiny", "--memory", "12GB,,24GB"], 2, "'' is not a size"),
        (["/no/such/folder", "--memory", "12GB"], 1, "neither a folder nor a Hugging Face id"),
        (["tiny", "--memory", "12GB", "--device", "tpu"], 1, "There is no device 'tpu'"),
    ],
)
def test_bad_input_is_named(plan, arguments, code, words):
    outcome = plan(*arguments)
    assert outcome.code == code
    assert words in outcome.err


def test_it_says_that_a_model_is_supported_and_with_what_context(plan, tiny_model):
    outcome = plan(tiny_model, "--device", "cpu", "--memory", "1GB", "--max-model-len", 100)
    assert (outcome.code, outcome.err) == (
        0,
        f"{tiny_model} (llama, 4 layers, a context of 100 tokens) is supported.\n",
    )
    outcome = plan(tiny_model, "--device", "cpu", "--memory", "1GB", "--max-model-len", 513)
    assert outcome.code == 1
    assert "it was trained for 512 tokens" in outcome.err


def test_it_says_that_a_checkpoints_mtp_head_can_be_used(plan, tmp_path):
    folder = HeadOracle(tmp_path / "model", "glm4_moe", num_hidden_layers=2).folder
    assert "512 tokens, an MTP head) is supported" in plan(folder, "--device", "cpu", "--memory", "1GB").err


def test_it_says_why_a_model_cannot_be_served(plan, tmp_path):
    outcome = plan(save_tiny_model(tmp_path / "bloom", "bloom"))
    assert outcome.code == 1
    assert "bloom, is not supported, because it takes no position ids" in outcome.err
    with edit_tensors(save_tiny_model(tmp_path / "cut")) as tensors:
        del tensors["model.layers.3.mlp.up_proj.weight"]
    assert "it lacks the tensor model.layers.3.mlp.up_proj.weight" in plan(tmp_path / "cut").err
