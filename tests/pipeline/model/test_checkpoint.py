import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.pipeline.model.driver import load
from tests.pipeline.model.editing import edit_json, shard
from tests.support.models import save_tiny_model
from towline.comm.frames import BLOCK_SIZE, RingLimits
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.errors import ModelError, ModelTooLarge
from towline.pipeline.model import loader
from towline.pipeline.model.metadata import read_metadata
from towline.pipeline.scheduler.cache_manager import Limits
from towline.pipeline.stage import StageOptions, load_stage


def test_tensors_are_read_as_safetensors_reads_them(folder):
    types = [torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int8, torch.bool]
    tensors = {str(dtype): torch.arange(15).view(3, 5).to(dtype) for dtype in types}
    save_file(tensors | {"scalar": torch.tensor(2.5), "empty": torch.empty(0, 4)}, folder / "model.safetensors")
    checkpoint = Checkpoint(str(folder))
    ours = {name: checkpoint.read_tensor(name) for name in checkpoint.tensor_files}
    torch.testing.assert_close(ours, load_file(folder / "model.safetensors"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"[512,64]", b"[512,32]", "does not match"),
        (b'"data_offsets":[0,131072]', b'"data_offsets":[4,131076]', "overlap or leave gaps"),
        (b'"shape"', b'"shapy"', "missing required field"),
        (b"\0\0\0\0{", b"text{", "does not start with a safetensors header"),
    ],
)
def test_a_damaged_header_is_named(folder, old, new, message):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    with pytest.raises(ModelError, match=f"Cannot read model.safetensors.*{message}"):
        Checkpoint(str(folder)).header("model.safetensors")


@pytest.mark.parametrize(
    "file", ["../layer1.safetensors", "/layer1.safetensors", "a/../../b.safetensors", "layer1.bin"]
)
def test_an_index_may_name_only_safetensors_inside_the_folder(folder, file):
    with edit_json(shard(folder) / "model.safetensors.index.json") as index:
        index["weight_map"]["model.layers.1.mlp.up_proj.weight"] = file
    with pytest.raises(ModelError, match="only safetensors files inside the model's folder"):
        Checkpoint(str(folder))


def test_an_index_that_names_the_wrong_shard_is_named(folder):
    with edit_json(shard(folder) / "model.safetensors.index.json") as index:
        index["weight_map"]["model.layers.1.mlp.up_proj.weight"] = "layer2.safetensors"
    with pytest.raises(ModelError, match=r"up_proj\.weight in layer2\.safetensors, which has no such tensor"):
        load(folder, (1, 2))


def test_a_folder_has_no_revisions(llama):
    with pytest.raises(ModelError, match="Leave out --revision"):
        Checkpoint(str(llama), "main")


@pytest.mark.parametrize(
    ("file", "message"),
    [("config.json", r"no config\.json"), ("tokenizer.json", "no tokenizer"), ("model.safetensors", "no safetensors")],
)
def test_a_missing_file_is_named(folder, file, message):
    (folder / file).unlink()
    with pytest.raises(ModelError, match=message):
        Checkpoint(str(folder))


@pytest.mark.parametrize(
    "file",
    ["config.json", "generation_config.json", "tokenizer.json", "model.safetensors.index.json", "layer2.safetensors"],
)
def test_a_truncated_file_is_named(folder, file):
    path = shard(folder) / file
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ModelError, match=f"Cannot read.*{file.split('.')[0]}"):
        read_metadata(Checkpoint(str(folder)))


def test_the_default_cache_stays_within_its_bound(llama):
    def blocks(max_cache_tokens):
        options = StageOptions(torch.device("cpu"), backend="reference", max_cache_tokens=max_cache_tokens)
        return load_stage(Checkpoint(str(llama)), (1, 2), options, lambda *_: None).num_blocks

    assert blocks(3 * BLOCK_SIZE - 1) == 2
    with pytest.raises(ModelTooLarge):
        blocks(BLOCK_SIZE - 1)


@pytest.mark.parametrize("architecture", ["mistral", "mamba2"])
def test_with_memory_to_spare_neither_windows_nor_states_limit_the_batch(tmp_path, architecture):
    save_tiny_model(tmp_path, architecture, sliding_window=9)
    stage = load(tmp_path, (1, 2), cache_tokens=None, backend="reference", batch_size=256)
    limits = Limits.of(RingLimits(stage.num_blocks, 256, 64), stage.cache_shape, num_stages=1)
    assert limits.max_num_sequences == 256 and limits.num_window_blocks * BLOCK_SIZE >= 1 << 18


def test_weights_that_the_cpu_allocator_refuses_do_not_fit(llama, monkeypatch):
    monkeypatch.setattr(loader.WeightLoader, "load_layer", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(ModelTooLarge, match=r"Layers \[1, 2\) of .* do not fit on cpu"):
        load(llama, (1, 2))
