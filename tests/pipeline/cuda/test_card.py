"""The GPU path on a real card. A fallback would hide a failure, so each test asserts what was used."""

import pytest
import torch

from tests.pipeline.cuda.test_stage import ALL_PIECES, pieces, refusals
from tests.pipeline.model.architectures import ARCHITECTURES
from tests.pipeline.model.driver import load, load_pipeline, own_error, random_sequences, run_sequences, worst_error
from tests.support.models import Oracle, save_tiny_model
from towline.comm.frames import Span
from towline.pipeline.backends.cuda.card import CudaCard

pytestmark = pytest.mark.gpu
WIDE = {"hidden_size": 512, "intermediate_size": 1024, "head_dim": 128, "num_attention_heads": 8}


def replays(stages):
    return sum(stage._runner.replays for stage in stages)


@pytest.mark.parametrize("architecture", ["llama", "mistral", "qwen2", "qwen3"])
def test_fused_float32_stages_replay_graphs_and_match_the_unsplit_model(tmp_path, device, log, architecture):
    save_tiny_model(tmp_path, architecture, **ARCHITECTURES[architecture])
    stages = load_pipeline(tmp_path, device=device)
    assert pieces(log) == ALL_PIECES * 3, refusals(log)
    before = replays(stages)
    assert worst_error(stages, Oracle(tmp_path)) < 3e-4
    assert replays(stages) >= before + 3 * 6


@pytest.mark.parametrize("architecture", ["gemma2", "gpt2", "gpt_oss", "deepseek_v3", "mixtral"])
def test_other_architectures_use_the_attention_kernel(tmp_path, device, log, architecture):
    save_tiny_model(tmp_path, architecture, **ARCHITECTURES[architecture])
    assert worst_error(load_pipeline(tmp_path, (0, 4), device=device), Oracle(tmp_path)) < 3e-4
    assert pieces(log)[:1] == ALL_PIECES[:1], refusals(log)
    assert "CUDA graphs" in pieces(log) or architecture not in ("gemma2", "gpt2"), refusals(log)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_stages_are_within_twice_the_error_of_transformers(tmp_path, device, log, dtype):
    save_tiny_model(tmp_path, dtype=torch.bfloat16, **WIDE)
    stages, oracle = load_pipeline(tmp_path, (0, 4), device=device, dtype=dtype), Oracle(tmp_path)
    assert pieces(log) == ALL_PIECES, refusals(log)
    assert worst_error(stages, oracle) < 2 * own_error(tmp_path, oracle, dtype, device)


def test_int8_weights_go_through_the_kernel_and_change_perplexity_little(tmp_path, device, log):
    save_tiny_model(tmp_path, dtype=torch.bfloat16, **WIDE)
    stages, oracle = load_pipeline(tmp_path, (0, 4), device=device, quantize="int8"), Oracle(tmp_path)
    assert pieces(log) == [*ALL_PIECES[:2], "the Triton int8 kernel", "CUDA graphs"], refusals(log)
    expected = torch.cat([oracle.logprobs(ids) for ids in random_sequences()])
    actual = torch.cat(run_sequences(stages, random_sequences()))
    assert (expected.exp() * (expected - actual)).sum(1).mean().exp() < 1.03


@pytest.mark.parametrize("rows", [1, 30])
def test_a_step_is_queued_without_waiting_for_the_card(tiny_model, device, rows):
    stage = load(tiny_model, (0, 4), device=device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        logits = stage.logits(stage.forward([Span(0, 0, rows, [0, 1])], torch.arange(rows)))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert logits.isfinite().all()


@torch.inference_mode()
def test_work_that_waits_for_the_card_is_refused_and_later_captures_still_work(device):
    card, value = CudaCard(device), torch.ones(4, device=device)
    with pytest.raises(RuntimeError, match="synchroniz"):
        card.capture(lambda: value * value.sum().item())
    assert torch.cuda.current_stream(device) == torch.cuda.default_stream(device)
    replay = card.capture(lambda: value * 2)
    value.fill_(3)
    assert replay().tolist() == [6] * 4


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_an_offloaded_stage_gives_the_card_back_and_returns_with_its_graphs(tmp_path, device, log, quantize):
    save_tiny_model(tmp_path, tie_word_embeddings=True, **WIDE)
    stage, sequences = load(tmp_path, (0, 4), device=device, quantize=quantize), random_sequences()
    before = run_sequences([stage], sequences)
    for _ in range(2):
        held, cache_bytes = torch.cuda.memory_allocated(device), stage.cache_bytes
        stage.offload()
        assert held - torch.cuda.memory_allocated(device) > cache_bytes + 4 * 3 * 512 * 1024  # the MLPs, in int8
        stage.restore()
        torch.testing.assert_close(run_sequences([stage], sequences), before)
    assert pieces(log).count("CUDA graphs") == 3, refusals(log)
