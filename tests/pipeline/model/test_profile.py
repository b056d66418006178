import gc
import json
import time
import weakref

import pytest
import torch

from tests.pipeline.model.driver import CPU, load
from tests.support.hub import REPOSITORY
from tests.support.models import save_tiny_model
from tests.support.timing import time_briefly
from towline.pipeline import profile as profiles
from towline.pipeline import profile_timing
from towline.pipeline.backends.cpu.linear import PackedMatrix
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.errors import ModelError, ModelTooLarge
from towline.pipeline.memory_estimate import estimate
from towline.pipeline.model.linear import MatrixAsTensor
from towline.pipeline.profile import measure
from towline.pipeline.quantization.tensor import QuantizedTensor
from towline.pipeline.stage import StageOptions, load_dummy_stage

MEMORY = 10**9


def held_bytes(loaded):
    """Of the weights that a real stage holds. Placeholders have no strides, and other layers are on the meta device."""
    model = loaded.model
    tensors = []
    for root in (model.module, *model.layers[slice(*loaded.layers)]):
        tensors += root.state_dict().values()
        for module in root.modules():
            tensors += [value for value in vars(module).values() if isinstance(value, torch.Tensor)]
            if isinstance(module, PackedMatrix):
                tensors += [module.weights.data, module.weights.permutation]
            elif isinstance(weight := vars(module).get("weight"), QuantizedTensor):
                tensors += weight.tensors
    real = [
        each for each in tensors if each is not None and not isinstance(each, MatrixAsTensor) and any(each.stride())
    ]
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in real}.values())


def check_sizes(checkpoint, **settings):
    profile = measure(checkpoint, StageOptions(CPU, cache_tokens=64, **settings), MEMORY)
    for layers in [(1, 3), (0, 3)]:
        loaded = load(checkpoint, layers, cache_tokens=64, **settings)
        assert profile.weight_bytes(layers) == held_bytes(loaded)
        assert (
            sum(profile.layer_needs()[slice(*layers)]) - sum(profile.layer_bytes[slice(*layers)]) == loaded.cache_bytes
        )
    (estimated,) = estimate(checkpoint, StageOptions(CPU, cache_tokens=64, **settings), [MEMORY])
    assert (estimated.layer_bytes, estimated.layer_caches) == (profile.layer_bytes, profile.layer_caches)
    assert 0 < profile.memory < MEMORY
    assert min(profile.layer_seconds, profile.prefill_seconds, profile.head_seconds) > 0


@pytest.mark.parametrize(
    ("architecture", "config", "settings"),
    [
        ("llama", {"tie_word_embeddings": True, "dtype": torch.bfloat16}, {}),
        ("llama", {"tie_word_embeddings": True}, {"dtype": "bfloat16"}),
        ("llama", {"intermediate_size": 104}, {"quantize": "int8"}),
        ("qwen2", {}, {"backend": "reference", "dtype": "bfloat16", "quantize": "int8"}),  # as a GPU holds them
        ("qwen3_moe", {"tie_word_embeddings": True}, {"quantize": "int4"}),
        ("gpt2", {}, {}),
        ("deepseek_v3", {"dtype": torch.bfloat16}, {}),
    ],
)
def test_sizes_are_those_of_real_stages(tmp_path, monkeypatch, architecture, config, settings):
    monkeypatch.setattr(profile_timing, "time_work", time_briefly)
    check_sizes(Checkpoint(str(save_tiny_model(tmp_path, architecture, num_hidden_layers=3, **config))), **settings)


def test_sizes_follow_the_files_when_the_config_misstates_their_type(tmp_path):
    folder = save_tiny_model(tmp_path, num_hidden_layers=3)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": "bfloat16"}))
    checkpoint = Checkpoint(str(folder))
    (profile,) = estimate(checkpoint, StageOptions(CPU), [MEMORY])
    assert profile.weight_bytes((0, 3)) == held_bytes(load(checkpoint, (0, 3)))


def test_measuring_downloads_no_weights_and_keeps_none(hub, llama, monkeypatch):
    hub.publish(llama)
    checkpoint = Checkpoint(REPOSITORY)
    missing_bytes = checkpoint.missing_bytes(checkpoint.tensor_files)
    layers = []

    def load_dummy(checkpoint, model, *arguments):
        layers.extend(map(weakref.ref, model.layers))
        return load_dummy_stage(checkpoint, model, *arguments)

    monkeypatch.setattr(profiles, "load_dummy_stage", load_dummy)
    profile = measure(checkpoint, StageOptions(CPU), MEMORY)
    assert profile.min_cache_tokens == 512
    assert checkpoint.missing_bytes(checkpoint.tensor_files) == missing_bytes > 0
    gc.collect()
    assert [layer() for layer in layers] == [None] * 4


def test_a_model_of_one_layer_and_a_short_context_is_measured(tmp_path):
    folder = save_tiny_model(tmp_path, num_hidden_layers=1, max_position_embeddings=20)
    assert measure(Checkpoint(str(folder)), StageOptions(CPU), MEMORY).layer_seconds > 0


def test_a_worker_without_room_for_one_layer_is_told_so(llama):
    with pytest.raises(ModelTooLarge, match=r"One layer of .* may use only 1,000\."):
        measure(Checkpoint(str(llama)), StageOptions(CPU), 1000)


def test_a_refusal_passes_through(tmp_path):
    with pytest.raises(ModelError, match="bloom, is not supported"):
        measure(Checkpoint(str(save_tiny_model(tmp_path, "bloom"))), StageOptions(CPU), MEMORY)


def test_the_head_costs_a_third_of_its_weight_over_the_experts_that_a_token_visits(tmp_path):
    folder = save_tiny_model(tmp_path, "mixtral", num_local_experts=8)
    (profile,) = estimate(Checkpoint(str(folder)), StageOptions(CPU), [MEMORY])
    layer = 64 * (64 + 32 + 32 + 64 + 8) + 2 * 3 * 64 * 96
    assert profile.head_seconds / profile.mixed_layer_seconds == pytest.approx(512 * 64 / 3 / layer, rel=0.01)


@pytest.mark.parametrize(
    ("stopped", "queued", "until", "timing"),
    [
        (0, 0, 0, (0.01, 1)),
        (0.02, 0, 0.5, (0.01, 1)),
        (0.02, 0, 100, (0.03, 1 / 3)),
        (0, 0.01, 100, (0.01, 1)),  # a neighbour
        (0, 0.02, 100, (0.03, 1 / 3)),  # a quota
    ],
)
def test_a_throttled_process_measures_as_slow_but_a_disturbed_one_does_not(monkeypatch, stopped, queued, until, timing):
    """The work takes 10 ms, and for a while more in which the process does not run."""
    now = profile_timing._Clocks(0, 0, 0)

    def work():
        nonlocal now
        held = now.wall < until
        now = profile_timing._Clocks(
            now.wall + 0.01 + held * (stopped + queued), now.running + 0.01, now.queued + held * queued
        )

    with monkeypatch.context() as patch:
        patch.setattr(time, "perf_counter", lambda: now.wall)
        patch.setattr(profile_timing, "_read_clocks", lambda: now)
        measured = profile_timing.time_work(work)
    assert measured == pytest.approx(timing)


@pytest.mark.parametrize(
    ("share_alone", "stops", "timing"),
    [(1, [0, 0], (0.003, 1)), (0.25, [0, 0], (0.012, 0.25)), (1, [0, 9], (0.01, 0.25))],
)
def test_threads_that_wait_for_each_other_do_not_pass_for_throttled(monkeypatch, share_alone, stops, timing):
    by_threads = {2: profile_timing.Speed(0.01, 0.25), 1: profile_timing.Speed(0.006 / share_alone, share_alone)}
    threads = [2]
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    monkeypatch.setattr(profile_timing, "time_work", lambda work: by_threads[threads[-1]])
    monkeypatch.setattr(profile_timing, "throttled_periods", iter(stops).__next__)
    assert profile_timing.time_on_threads(lambda: None) == pytest.approx(timing)
    assert threads[-1] == 2
