"""Probes that compare time, with invented times."""

from functools import partial

import pytest
import torch

from tests.pipeline.model.driver import random_sequences, worst_error
from tests.support.models import Oracle, save_tiny_model
from tests.support.schemes import SCHEMES, random_weight
from towline.pipeline.backends.cuda import fused_layer, linear, matmul, timing
from towline.pipeline.backends.cuda.linear import CudaLinearMethod, merge
from towline.pipeline.backends.cuda.runner import TritonRunner
from towline.pipeline.backends.verify import noise
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.model.linear import Linear
from towline.pipeline.slow_paths import SlowPaths
from towline.pipeline.stage import StageOptions, load_stage


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs the stand-in")
def test_work_is_timed_on_the_device_at_its_best_and_without_its_first_run(stand_in):
    nanoseconds = iter([10**9, 5_000_000, 2_000_000, 7_000_000])
    works = [lambda: torch.cuda._sleep(next(nanoseconds)), lambda: torch.cuda._sleep(3_000_000)]
    assert timing.time_with_events(works, stand_in.device) == pytest.approx([0.002, 0.003], rel=0.05)


@pytest.mark.gpu(alone=True)
def test_a_gpu_tells_more_work_from_less(device):
    small, large = (torch.zeros(size, device=device).neg_ for size in (1 << 22, 1 << 25))
    less, more, as_much = timing.device_seconds([small, large, large], device)
    assert timing.is_clearly_slower(more, less) and not timing.is_clearly_slower(more, as_much)


@pytest.mark.parametrize("loses_at", [None, 1, 128])
def test_weights_are_widened_from_the_rows_at_which_the_kernel_loses(device, monkeypatch, loses_at):
    def seconds(works, device):
        return [2.0 if loses_at and len(works[0].args[0]) >= loses_at else 1.2, 1.0]

    monkeypatch.setattr(timing, "device_seconds", seconds)
    monkeypatch.setattr(matmul, "_FLOAT32_TILINGS", (matmul.Tiling(1, 16, 64, 4, 1), matmul.Tiling(64, 16, 32, 4, 1)))
    method, slow_paths, used = CudaLinearMethod(device, torch.float32), SlowPaths(strict=True), []
    weights = [random_weight(SCHEMES["Q4_0"], (3, 32), seed) for seed in (0, 1)]
    layers = [Linear(method.create(weight), None) for weight in weights]
    method.enable_kernels(layers, slow_paths)
    assert ["widened in every step" in each for each in slow_paths] == [True] * (loses_at == 1)
    for name in ("matmul", "widened_matmul"):
        monkeypatch.setattr(
            linear, name, partial(lambda f, *a: used.append(f.__name__) or f(*a), getattr(linear, name))
        )
    whole, dense = merge(layers), torch.cat([weight.dequantize() for weight in weights])
    for rows in (noise((64, 32)), noise((65, 32))):
        torch.testing.assert_close(whole(rows.to(device)).cpu(), rows @ dense.T)
    assert used == {None: ["matmul"] * 2, 1: ["widened_matmul"] * 2, 128: ["matmul", "widened_matmul"]}[loses_at]


def test_a_large_matrix_is_timed_on_an_aligned_part(device, monkeypatch):
    shapes = set()
    monkeypatch.setattr(timing, "device_seconds", lambda works, _: shapes.add(works[0].args[1].shape) or [0, 0])
    monkeypatch.setattr(linear, "_TIMED_WEIGHTS", 32 * 131)
    linear._max_kernel_rows(linear.CudaMatrix(torch.empty(200, 32, device=device), torch.float32))
    assert shapes == {(128, 32)}


@pytest.mark.parametrize("name", ["plain", "GPTQ_act_order"])
def test_widening_goes_a_piece_at_a_time(device, monkeypatch, name):
    monkeypatch.setattr(matmul, "_WIDENED_WEIGHTS", 1)
    weight = noise((66, 32)).bfloat16() if name == "plain" else random_weight(SCHEMES[name], (66, 32))
    rows, bias, dense = noise((2, 32), 1), noise([66], 2), weight.float() if name == "plain" else weight.dequantize()
    actual = matmul.widened_matmul(rows.to(device), weight.to(device), bias.to(device))
    torch.testing.assert_close(actual.cpu(), rows @ dense.T + bias)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs the stand-in")
def test_fused_layers_that_lose_are_reported_and_are_no_error(tmp_path, interpreted, monkeypatch):
    def seconds(works, device):
        is_layer = isinstance(getattr(works[0].func, "__self__", None), TritonRunner)
        if is_layer and works[0].args[1].num_rows == 1:
            torch.testing.assert_close(works[0](), works[1]())
        return [3.0 if is_layer else 1.0, 1.0]

    monkeypatch.setattr(timing, "device_seconds", seconds)
    save_tiny_model(tmp_path, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    options = StageOptions(torch.device("cpu"), backend="cuda", cache_tokens=64, batch_size=1, chunk_size=0)
    stage = load_stage(Checkpoint(str(tmp_path)), (0, 1), options, lambda *_: None)
    (note,) = stage.slow_paths
    assert note.startswith("Not using fused layers, because it took 3.0 times as long as the model's own code")
    monkeypatch.setattr(fused_layer, "rms_norm", None)
    assert worst_error([stage], Oracle(tmp_path), random_sequences([10])) < 3e-4
