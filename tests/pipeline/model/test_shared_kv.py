"""Layers that use another's keys and values, and layers that are given inputs of their own."""

import pytest

from tests.pipeline.model.architectures import SHARED_KV
from tests.pipeline.model.driver import CPU, load, load_pipeline, worst_error
from tests.support.models import Oracle, save_tiny_model
from towline.pipeline.backends.cpu import backend as cpu_backend
from towline.pipeline.backends.cpu.jit.target import host_target
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.errors import ModelError
from towline.pipeline.memory_estimate import TYPICAL_ROWS
from towline.pipeline.model.linear import MatrixAsTensor
from towline.pipeline.profile import measure
from towline.pipeline.slow_paths import NoFastPath
from towline.pipeline.stage import StageOptions
from towline.worker.options import WorkerError, WorkerOptions, check_cuts


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), "gemma4_text", **SHARED_KV)


@pytest.fixture(scope="module")
def stages(model):
    return load_pipeline(model, (0, 1, 2, 6), backend="reference")


@pytest.fixture(scope="module")
def profile(model):
    return measure(Checkpoint(str(model)), StageOptions(CPU, cache_tokens=1024, backend="reference"), 10**9)


def test_the_reference_backend_matches_the_unsplit_model(model, stages):
    assert worst_error(stages, Oracle(model)) < 3e-4


def test_a_layer_that_uses_anothers_keys_and_values_costs_no_cache(stages, profile):
    last = stages[-1]
    assert last.cache[2:] == last.cache[:2]
    assert last.cache_bytes == stages[0].cache_bytes + stages[1].cache_bytes
    assert sum(profile.layer_needs()[2:]) - sum(profile.layer_bytes[2:]) == last.cache_bytes


def test_only_the_first_stage_holds_the_table_and_each_sends_on_the_inputs_of_later_layers(stages, profile):
    holders = [any(name.endswith("per_layer.weight") for name in s.model.stage_weights(s.layers)) for s in stages]
    assert holders == [True, False, False]
    assert profile.embedding_bytes > 512 * 6 * 32 * 4
    assert [stage.input_width for stage in stages[1:]] == [64 + 5 * 32, 64 + 4 * 32]
    assert profile.step_bytes == TYPICAL_ROWS * stages[1].input_width * 4


def test_the_table_of_per_layer_inputs_stays_quantised(model):
    stage = load(model, (0, 1), quantize="int4", backend="reference")
    table = stage.model.module.model.embed_tokens_per_layer.weight
    assert isinstance(table, MatrixAsTensor) and table.matrix.weight.nbytes < table.numel()
    assert "dense" not in vars(table.matrix)


def test_a_cut_between_layers_that_share_is_refused(model, profile):
    why = "layers 2 to 5 share keys and values"
    with pytest.raises(ModelError, match=why):
        load(model, (0, 3))
    for options in ({"stages": 4}, {"layers": (4, 6)}):
        with pytest.raises(WorkerError, match=why):
            check_cuts(WorkerOptions(model="m", **options), "m", profile)
    check_cuts(WorkerOptions(model="m", stages=3, layers=(2, 6)), "m", profile)


@pytest.mark.skipif(host_target() is None, reason="the CPU kernels do not run on this processor")
def test_compiled_eager_and_plain_layers_share_with_each_other(model, monkeypatch):
    def failing(method, layers):
        def attempt(backend, model, index, *rest):
            if index in layers:
                raise NoFastPath("of a test")
            return method(backend, model, index, *rest)

        monkeypatch.setattr(cpu_backend.CpuBackend, method.__name__, attempt)

    failing(cpu_backend.CpuBackend._compile, {3, 4, 5})
    failing(cpu_backend.CpuBackend._try_eager, {3})
    (stage,) = load_pipeline(model, (0, 6), backend="cpu")
    assert stage.cache[4] is stage.cache[2]
    assert stage.cache[5] is not stage.cache[3], "the kernels and the reference lay a cache out differently"
    assert worst_error([stage], Oracle(model)) < 3e-4
