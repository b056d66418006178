"""A mixture's layer on the CUDA backend: fused attention, its own router, and kernels around its experts."""

import pytest
import torch
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from tests.pipeline.model.driver import load, load_pipeline, random_sequences, worst_error
from tests.support.models import Oracle, save_tiny_model
from towline.comm.frames import Span
from towline.pipeline.backends.cuda import experts
from towline.pipeline.backends.verify import noise
from towline.pipeline.errors import ModelError
from towline.pipeline.model.hf_experts import weighted_sum
from towline.pipeline.slow_paths import SlowPaths

SMALL = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "num_experts": 3}
on_the_stand_in = pytest.mark.skipif(torch.cuda.is_available(), reason="test_real_gpu.py uses the real one")


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("mixture"), "qwen3_moe", **SMALL, max_position_embeddings=4)


def test_the_sum_over_experts_matches(device):
    outputs, weights = noise((2, 3, 600)).to(device, torch.float16), noise((3, 2)).T.to(device)
    torch.testing.assert_close(experts.combine(outputs, weights), weighted_sum(outputs, weights).half())


@on_the_stand_in
def test_a_mixture_s_layer_is_fused_sorts_once_and_matches_the_unsplit_model(mixture, interpreted):
    (stage,) = load_pipeline(mixture, (0, 1), backend="cuda", batch_size=1, chunk_size=0)
    assert not stage.slow_paths
    assert worst_error([stage], Oracle(mixture), random_sequences([4]), decodes=1) < 3e-4
    interpreted.stand_in.launches.clear()
    stage.forward([Span(0, 0, 2, [0])], torch.arange(2))
    assert sum("_sort_kernel" in launch.name for launch in interpreted.stand_in.launches) == 1


@on_the_stand_in
def test_an_mlp_that_mixes_rows_is_refused_though_its_layer_is_fused(mixture, interpreted, monkeypatch):
    monkeypatch.setattr(Qwen3MoeSparseMoeBlock, "forward", lambda mlp, hidden: hidden.cumsum(1))
    with pytest.raises(ModelError, match="when sequences are packed and chunked"):
        load(mixture, (0, 1), backend="cuda", batch_size=1, chunk_size=0)


@pytest.mark.parametrize("kernel", ["combine", "silu_and_mul"])
def test_a_wrong_kernel_is_not_used(mixture, device, monkeypatch, kernel):
    right, slow_paths = getattr(experts, kernel), SlowPaths(strict=False)
    monkeypatch.setattr(experts, kernel, lambda *arguments: right(*arguments) * 1.01)
    stage = load(mixture, (0, 1), device=device, backend="reference", dtype="float32")
    experts.fuse_experts(stage.model.layers, slow_paths)
    assert "kernels around experts, because a trial failed (MismatchError" in next(iter(slow_paths))
    assert worst_error([stage], Oracle(mixture), random_sequences([4]), decodes=1) < 3e-4
