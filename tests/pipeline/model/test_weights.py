from pathlib import Path

import pytest
import torch

from tests.pipeline.model.driver import load, load_pipeline, worst_error
from tests.pipeline.model.editing import edit_json, edit_tensors, shard
from tests.support.models import Oracle, save_tiny_model
from towline.pipeline.backends.cpu import backend as cpu_backend
from towline.pipeline.backends.cpu.jit.target import host_target
from towline.pipeline.backends.cpu.linear import PackedMatrix
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.errors import ModelError
from towline.pipeline.stage import StageOptions

needs_packing = pytest.mark.skipif(host_target() is None, reason="needs a processor that the kernels run on")
UP = "model.layers.1.mlp.up_proj.weight"


def count_packed(stage):
    roots = stage.model.module, *stage.model.layers
    return sum(isinstance(module, PackedMatrix) for root in roots for module in root.modules())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("cuts", [(0, 4), (0, 2, 4)])
def test_a_checkpoint_that_stores_no_head_uses_its_embedding(tmp_path, cuts, dtype):
    save_tiny_model(tmp_path, dtype=dtype, tie_word_embeddings=True)
    assert "lm_head.weight" not in Checkpoint(str(tmp_path)).tensor_files
    assert worst_error(load_pipeline(tmp_path, cuts), Oracle(tmp_path)) < 3e-4


def test_a_checkpoint_that_stores_only_its_head_uses_that_as_its_embedding(tmp_path):
    oracle = Oracle(save_tiny_model(tmp_path, tie_word_embeddings=True))
    with edit_tensors(tmp_path) as tensors:
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    assert worst_error(load_pipeline(tmp_path), oracle) < 3e-4


def test_an_old_checkpoint_with_no_prefix_and_with_mask_buffers_loads(tmp_path):
    oracle = Oracle(save_tiny_model(tmp_path, "gpt2"))
    with edit_tensors(tmp_path) as tensors:
        for name in list(tensors):
            tensors[name.removeprefix("transformer.")] = tensors.pop(name)
        tensors["h.1.attn.bias"] = torch.ones(1, 1, 8, 8).tril()
        tensors["h.1.attn.masked_bias"] = torch.tensor(-1e4)
    assert worst_error(load_pipeline(tmp_path), oracle) < 3e-4


def test_a_sharded_checkpoint_matches(tmp_path):
    shard(save_tiny_model(tmp_path, "mixtral"))
    assert worst_error(load_pipeline(tmp_path), Oracle(tmp_path)) < 3e-4


@pytest.mark.parametrize(
    ("layers", "prefixes"),
    [
        ((0, 1), ("model.embed_tokens.", "model.layers.0.")),
        ((1, 3), ("model.layers.1.", "model.layers.2.")),
        ((3, 4), ("model.layers.3.", "model.norm.", "lm_head.")),
    ],
)
def test_a_stage_reads_its_own_tensors_once_each_and_no_others(llama, monkeypatch, layers, prefixes):
    checkpoint, names = Checkpoint(str(llama)), []
    read = checkpoint.read_tensor
    monkeypatch.setattr(checkpoint, "read_tensor", lambda name: names.append(name) or read(name))
    load(checkpoint, layers)
    assert sorted(names) == sorted(name for name in checkpoint.tensor_files if name.startswith(prefixes))


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs /proc")
def test_the_file_is_not_left_mapped(tmp_path):
    stage = load(save_tiny_model(tmp_path), (0, 4))
    assert stage.num_blocks
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


@needs_packing
@pytest.mark.parametrize(
    ("architecture", "stored", "options", "count"),
    [
        ("llama", torch.bfloat16, {}, 7 + 1),
        ("gpt2", torch.float16, {}, 4 + 1),
        ("llama", torch.bfloat16, {"dtype": "float32"}, 7 + 1),
        ("llama", torch.bfloat16, {"backend": "reference"}, 0),
        ("llama", torch.float32, {}, 7 + 1),
    ],
)
def test_the_cpu_backend_packs_linears_and_the_head(tmp_path, architecture, stored, options, count):
    assert count_packed(load(save_tiny_model(tmp_path, architecture, dtype=stored), (3, 4), **options)) == count


def test_where_the_kernels_cannot_run_auto_falls_back_and_says_so_and_cpu_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(cpu_backend, "host_target", lambda: None)
    save_tiny_model(tmp_path, dtype=torch.bfloat16)
    stages = load_pipeline(tmp_path)
    assert worst_error(stages, Oracle(tmp_path)) < 3e-4
    assert not any(map(count_packed, stages))
    assert "need AVX2 or NEON" in stages[0].slow_paths[0]
    with pytest.raises(ModelError, match=r"Cannot use --backend cpu, because .* AVX2"):
        load(tmp_path, (0, 1), backend="cpu")


@pytest.mark.parametrize("stated", [True, False])
def test_a_gpu_takes_the_checkpoints_dtype(tmp_path, stated):
    save_tiny_model(tmp_path, dtype=torch.bfloat16)
    if not stated:
        with edit_json(tmp_path / "config.json") as config:
            del config["dtype"]
    assert StageOptions(torch.device("cuda")).create_backend(Checkpoint(str(tmp_path))).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("architecture", "name", "change", "message"),
    [
        ("llama", UP, None, f"lacks the tensor {UP}"),
        ("llama", "lm_head.weight", None, "lacks the tensor lm_head.weight"),
        ("llama", UP, lambda weight: weight[1:], r"shape \[95, 64\] where its config implies \[96, 64\]"),
        ("llama", UP, lambda weight: weight.to(torch.int8), "stored as torch.int8, but the config does not say"),
        ("llama", UP, lambda weight: weight.to(torch.float8_e4m3fn), "stored as torch.float8_e4m3fn, but"),
        ("llama", UP, lambda weight: weight * torch.nan, "layer 1 gives numbers that are not finite"),
        ("llama", "lm_head.weight", lambda weight: weight * torch.nan, "the head gives numbers that are not finite"),
        ("qwen3_moe", "model.layers.1.mlp.experts.2.up_proj.weight", None, "layers.1.mlp.experts"),
        ("qwen3_moe", "model.layers.1.mlp.experts.2.down_proj.weight", None, "layers.1.mlp.experts"),
    ],
)
def test_a_missing_or_wrong_tensor_is_an_error(tmp_path, architecture, name, change, message):
    with edit_tensors(save_tiny_model(tmp_path, architecture)) as tensors:
        weight = tensors.pop(name)
        if change:
            tensors[name] = change(weight)
    with pytest.raises(ModelError, match=message):
        load(tmp_path, (1, 4))
