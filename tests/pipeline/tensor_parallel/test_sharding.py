"""How layers are cut, and what is refused. No shard process runs here."""

import pytest
import torch
from transformers import LlamaConfig

from tests.pipeline.model.architectures import KEYS_AS_VALUES
from tests.pipeline.model.driver import CPU
from tests.pipeline.model.test_profile import MEMORY, held_bytes
from tests.support.models import save_tiny_model
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.errors import ModelError
from towline.pipeline.memory_estimate import estimate
from towline.pipeline.model.sources import open_weights
from towline.pipeline.profile import measure
from towline.pipeline.stage import LocalStage, StageOptions
from towline.pipeline.tensor_parallel.executor import load_sharded_stage
from towline.pipeline.tensor_parallel.group import ShardGroup
from towline.pipeline.tensor_parallel.sharding import shard_model
from towline.worker.devices import choose_device
from towline.worker.options import WorkerError

OPTIONS = StageOptions(CPU, backend="reference", cache_tokens=64)


def load_shard(checkpoint, rank):
    backend = OPTIONS.create_backend(checkpoint, 2)
    model = shard_model(backend.build_model(checkpoint), ShardGroup(rank, backend.platform))
    return LocalStage(open_weights(checkpoint, model), backend, (0, 4), OPTIONS, lambda *_: None)


def test_a_shard_holds_only_its_slices_and_its_key_heads(tiny_model):
    checkpoint = Checkpoint(str(tiny_model))
    stored = {name: checkpoint.read_tensor(name) for name in checkpoint.tensor_files}
    shard = load_shard(checkpoint, 1)

    norms = sum(tensor.nbytes for name, tensor in stored.items() if "layernorm" in name)
    matrices = sum(tensor.nbytes for name, tensor in stored.items() if "_proj" in name)
    assert held_bytes(shard) == matrices // 2 + norms
    layer = shard.model.layers[2]
    assert all(weight.untyped_storage().nbytes() == weight.nbytes for weight in layer.parameters())
    assert torch.equal(layer.self_attn.k_proj.weight, stored["model.layers.2.self_attn.k_proj.weight"][16:])
    assert torch.equal(layer.mlp.down_proj.weight, stored["model.layers.2.mlp.down_proj.weight"][:, 48:])
    assert [cache.keys.shape[1] for cache in shard.cache] == [1] * 4


def test_the_profile_on_a_cpu_is_the_sum_of_the_shards(tiny_model):
    checkpoint = Checkpoint(str(tiny_model))
    (whole,) = estimate(checkpoint, StageOptions(CPU, backend="reference"), [MEMORY])
    (profile,) = estimate(checkpoint, OPTIONS, [MEMORY], 2)
    second = held_bytes(load_shard(checkpoint, 1))
    assert profile.weight_bytes((0, 4)) == 2 * second + whole.embedding_bytes + whole.head_bytes
    assert profile.layer_caches == whole.layer_caches
    assert profile.head_seconds == pytest.approx(whole.head_seconds, rel=0.01)
    assert profile.memory < MEMORY


def test_the_profile_on_gpus_is_bounded_by_the_first_which_holds_the_ends(tiny_model):
    checkpoint, gpu = Checkpoint(str(tiny_model)), torch.device("cuda")
    one, two = (estimate(checkpoint, StageOptions(gpu), [8 << 30], count)[0] for count in (1, 2))
    assert two.memory == pytest.approx(2 * (one.memory - (2 << 30)), rel=0.01)  # less their group's buffers
    assert two.layer_bytes == pytest.approx(one.layer_bytes, rel=0.01)
    assert (two.embedding_bytes, two.head_bytes) == (2 * one.embedding_bytes, 2 * one.head_bytes)
    assert two.head_seconds == pytest.approx(2 * one.head_seconds, rel=0.01)


@pytest.mark.parametrize(
    ("architecture", "config", "count", "words"),
    [
        ("llama", {}, 3, r"3 does not divide its 4 attention heads\. --tensor-parallel can be: 1, 2\."),
        ("llama", {}, 4, "4 does not divide its 2 key-value heads"),
        ("gemma4_text", KEYS_AS_VALUES, 2, "2 does not divide its 1 key-value heads"),  # a count for each layer
        ("llama", {"intermediate_size": 97}, 2, r"its 97 channels in .*mlp.* can be: 1\."),
        ("gpt2", {}, 2, r"\(gpt2\): transformers has no plan .* Leave out --tensor-parallel"),
    ],
)
def test_what_cannot_be_cut_is_refused_before_any_download(tmp_path, monkeypatch, architecture, config, count, words):
    checkpoint = Checkpoint(str(save_tiny_model(tmp_path, architecture, num_hidden_layers=1, **config)))
    monkeypatch.setattr(checkpoint, "download", lambda *_: pytest.fail("it began to download"))
    options = StageOptions(CPU)
    with pytest.raises(ModelError, match=words):
        measure(checkpoint, options, MEMORY, count)
    with pytest.raises(ModelError, match=words):
        load_sharded_stage(checkpoint, (0, 1), options, lambda *_: None, count)


def test_an_unknown_way_of_cutting_is_refused_by_name(tiny_model, monkeypatch):
    monkeypatch.setitem(LlamaConfig.base_model_tp_plan, "layers.*.mlp.up_proj", "diagonal")
    with pytest.raises(ModelError, match=r"cuts mlp\.up_proj in a way that is not supported, diagonal"):
        estimate(Checkpoint(str(tiny_model)), OPTIONS, [MEMORY], 2)


@pytest.fixture
def five_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 5)


@pytest.mark.parametrize(("count", "firsts"), [(1, [0, 1, 2, 3]), (2, [0, 2, 0, 2]), (5, [0, 0, 0, 0])])
def test_workers_that_name_no_gpu_take_the_gpus_so_many_at_a_time(five_gpus, count, firsts):
    assert [choose_device("auto", rank, count).index for rank in range(4)] == firsts


@pytest.mark.parametrize("name", ["cuda:5", "meta"])
def test_a_device_that_is_not_here_is_refused_with_those_that_are(five_gpus, name):
    with pytest.raises(WorkerError, match=f"no device '{name}' here. --device can be: auto, cpu, cuda:0, .* cuda:4"):
        choose_device(name, 0)


@pytest.mark.parametrize(
    ("name", "count", "words"), [("cuda", 6, "cuda:0 .* sees 5"), ("cuda:4", 2, "cuda:4 .* sees 1")]
)
def test_too_few_gpus_are_refused(five_gpus, name, count, words):
    with pytest.raises(WorkerError, match=f"--tensor-parallel {count} needs {count} GPUs from {words}"):
        choose_device(name, 0, count)
