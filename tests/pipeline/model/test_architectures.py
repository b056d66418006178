"""Three stages, fed packed chunks and decodes in scattered blocks, against the unsplit model."""

import pytest
import torch

from tests.pipeline.model.architectures import ARCHITECTURES, WINDOW
from tests.pipeline.model.driver import load_pipeline, own_error, random_sequences, run_step, worst_error
from tests.support.models import Oracle, save_tiny_model
from towline.comm.frames import Span
from towline.pipeline.backends.cpu.jit.target import host_target
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.model.metadata import read_metadata


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_stages_match_the_unsplit_model(tmp_path, architecture):
    save_tiny_model(tmp_path, architecture, **ARCHITECTURES[architecture])
    stages = load_pipeline(tmp_path)
    assert worst_error(stages, Oracle(tmp_path)) < 3e-4
    assert not any(stage.slow_paths for stage in stages) or host_target() is None


def test_latent_attention_caches_its_latent_and_one_rotary_key(tmp_path):
    save_tiny_model(tmp_path, "deepseek_v3", kv_lora_rank=32, qk_rope_head_dim=8)
    stages = load_pipeline(tmp_path, backend="reference")
    assert sum(stage.cache_bytes for stage in stages) == 4 * 1024 * (32 + 8) * torch.float32.itemsize
    assert worst_error(stages, Oracle(tmp_path)) < 3e-4


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma2", "opt", "deepseek_v3", "gpt_oss"])
def test_a_bfloat16_checkpoint_matches_on_the_default_path(tmp_path, architecture):
    save_tiny_model(tmp_path, architecture, dtype=torch.bfloat16, **ARCHITECTURES[architecture])
    assert worst_error(load_pipeline(tmp_path), Oracle(tmp_path)) < 2e-3


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("architecture", ["llama", "gpt_oss"])
def test_16_bit_arithmetic_is_about_as_good_as_that_of_transformers(tmp_path, architecture, dtype):
    # With every expert in use, rounding cannot change a row's route.
    config = {"num_experts_per_tok": 4} | WINDOW if architecture == "gpt_oss" else {}
    save_tiny_model(tmp_path, architecture, dtype=torch.bfloat16, **config)
    oracle = Oracle(tmp_path)
    assert worst_error(load_pipeline(tmp_path, dtype=dtype), oracle) < 2 * own_error(tmp_path, oracle, dtype)


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        pytest.param("phimoe", WINDOW, id="in the mask only"),
        pytest.param("olmoe", WINDOW, id="in the argument only"),
        pytest.param("llama", WINDOW, id="in the config only"),
    ],
)
def test_a_window_counts_where_the_models_own_mask_has_it(tmp_path, architecture, config):
    save_tiny_model(tmp_path, architecture, **config)
    assert worst_error(load_pipeline(tmp_path), Oracle(tmp_path)) < 3e-4


@pytest.mark.parametrize(
    ("rope", "limit"),
    [
        ({"rope_type": "dynamic", "factor": 4.0}, 64),
        ({"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32}, 64),
        (
            {
                "rope_type": "longrope",
                "factor": 2.0,
                "original_max_position_embeddings": 32,
                "short_factor": [1.0] * 8,
                "long_factor": [4.0] * 8,
            },
            32,
        ),
    ],
    ids=["dynamic", "yarn", "longrope"],
)
def test_rotary_scaling_never_leaks_from_a_long_sequence_to_a_short_one(tmp_path, rope, limit):
    save_tiny_model(tmp_path, max_position_embeddings=64, rope_parameters=rope | {"rope_theta": 10000.0})
    assert read_metadata(Checkpoint(str(tmp_path))).context_limit == limit
    stages = load_pipeline(tmp_path)
    with pytest.raises(ValueError, match="context limit"):
        run_step(stages, [Span(0, 0, limit + 1, [0, 1, 2, 3, 4])], random_sequences([limit + 1]))
    assert worst_error(stages, Oracle(tmp_path), random_sequences([limit, 20, 20]), decodes=18) < 3e-4
