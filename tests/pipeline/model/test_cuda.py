import pytest
import torch

from tests.pipeline.model.architectures import ARCHITECTURES, SPECIAL_CACHES
from tests.pipeline.model.driver import CPU, load, load_pipeline, own_error, worst_error
from tests.support.models import Oracle, save_tiny_model
from towline.pipeline.errors import ModelError

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_float32_stages_match_the_unsplit_model(tmp_path, architecture):
    save_tiny_model(tmp_path, architecture, **ARCHITECTURES[architecture])
    assert worst_error(load_pipeline(tmp_path, device=CUDA), Oracle(tmp_path)) < 3e-4


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma2", "qwen3"])
def test_a_bfloat16_checkpoint_runs_in_bfloat16_within_twice_the_error_of_transformers(tmp_path, architecture):
    save_tiny_model(tmp_path, architecture, dtype=torch.bfloat16, **ARCHITECTURES[architecture])
    stages, oracle = load_pipeline(tmp_path, device=CUDA), Oracle(tmp_path)
    assert stages[0].cache[0].keys.dtype == torch.bfloat16
    assert worst_error(stages, oracle) < 2 * own_error(tmp_path, oracle, "bfloat16", CUDA)


@pytest.mark.parametrize("architecture", SPECIAL_CACHES)
def test_recurrent_state_windows_latents_and_shared_keys_match_with_the_attention_kernel(tmp_path, architecture):
    config = SPECIAL_CACHES[architecture]
    save_tiny_model(tmp_path, architecture, **config)
    stages = load_pipeline(tmp_path, (0, 2, config.get("num_hidden_layers", 4)), device=CUDA, dtype="float32")
    assert worst_error(stages, Oracle(tmp_path)) < 2e-3
    assert not [note for stage in stages for note in stage.slow_paths if "attention kernel" in note]


@pytest.mark.parametrize("architecture", ["qwen3_5_text", "lfm2", "bamba"])
def test_a_hybrid_in_bfloat16_is_within_twice_the_error_of_transformers(tmp_path, architecture):
    save_tiny_model(tmp_path, architecture, dtype=torch.bfloat16)
    stages, oracle = load_pipeline(tmp_path, device=CUDA, dtype="bfloat16"), Oracle(tmp_path)
    assert worst_error(stages, oracle) < 2 * own_error(tmp_path, oracle, "bfloat16", CUDA)


def test_gpu_and_cpu_stages_share_a_pipeline(llama):
    stages = [load(llama, (0, 1), device=CUDA), load(llama, (1, 3), device=CPU), load(llama, (3, 4), device=CUDA)]
    assert worst_error(stages, Oracle(llama)) < 3e-4


@pytest.mark.gpu(alone=True)
def test_the_default_cache_fits_and_one_that_cannot_is_refused(llama):
    assert load(llama, (0, 4), device=CUDA, cache_tokens=None).num_blocks >= 512 // 16
    with pytest.raises(ModelError, match="does not fit"):
        load(llama, (0, 4), device=CUDA, cache_tokens=1 << 40)
