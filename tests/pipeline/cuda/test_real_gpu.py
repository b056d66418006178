"""The CUDA backend on a real GPU. A fallback would hide a failure, so each test asserts what was used."""

import pytest
import torch

from tests.pipeline.cuda.fake_gpu import num_replays
from tests.pipeline.model.architectures import ARCHITECTURES, SPECIAL_CACHES
from tests.pipeline.model.driver import load, load_pipeline, own_error, random_sequences, run_sequences, worst_error
from tests.support.models import Oracle, save_tiny_model
from tests.support.schemes import use_random_weights
from towline.comm.frames import Span
from towline.pipeline.backends.cuda.platform import CudaPlatform
from towline.pipeline.backends.cuda.runner import GraphRunner
from towline.pipeline.slow_paths import NoFastPath

pytestmark = pytest.mark.gpu
WIDE = {"hidden_size": 512, "intermediate_size": 1024, "head_dim": 128, "num_attention_heads": 8}


def slow_paths(stages):
    """Other than those of a right kernel that lost on time."""
    return [note for stage in stages for note in stage.slow_paths if "times as long as" not in note]


@pytest.mark.parametrize("architecture", ["llama", "mistral", "qwen2", "qwen3"])
def test_fused_float32_stages_replay_graphs_and_match_the_unsplit_model(tmp_path, device, architecture):
    save_tiny_model(tmp_path, architecture, **ARCHITECTURES[architecture])
    stages = load_pipeline(tmp_path, device=device)
    assert not slow_paths(stages)
    before = num_replays(stages)
    assert worst_error(stages, Oracle(tmp_path)) < 3e-4
    assert num_replays(stages) >= before + 3 * 6


@pytest.mark.parametrize("architecture", ["gemma2", "gpt2", "gpt_oss", "deepseek_v3", "mixtral"])
def test_other_architectures_use_the_attention_kernel(tmp_path, device, architecture):
    save_tiny_model(tmp_path, architecture, **ARCHITECTURES[architecture])
    stages = load_pipeline(tmp_path, (0, 4), device=device)
    assert worst_error(stages, Oracle(tmp_path)) < 3e-4
    assert not any("attention kernel" in note for note in slow_paths(stages)), slow_paths(stages)
    assert not any("matmul" in note for note in slow_paths(stages)), slow_paths(stages)
    assert num_replays(stages), slow_paths(stages)


@pytest.mark.parametrize("architecture", ["qwen3", "gemma3_text", "qwen3_moe", "lfm2", "qwen3_next", "nemotron_h"])
def test_every_step_is_a_replay_with_windows_experts_and_states(tmp_path, device, architecture, monkeypatch):
    save_tiny_model(tmp_path, architecture, **(ARCHITECTURES | SPECIAL_CACHES)[architecture])
    stages = load_pipeline(tmp_path, device=device)
    assert not any("CUDA graphs" in note for note in slow_paths(stages)), slow_paths(stages)
    for stage in stages:
        monkeypatch.setattr(stage.runner.eager, "forward", None)
    assert worst_error(stages, Oracle(tmp_path)) < 1e-3


def test_steps_that_are_queued_behind_a_busy_gpu_keep_their_inputs_and_outputs(tmp_path, device):
    stage, (ids,) = load(save_tiny_model(tmp_path), (0, 4), device=device), random_sequences((400,))
    ranges, blocks = [(0, 150), (150, 300), (300, 301), (301, 302), (302, 400)], list(range(25))
    before = num_replays([stage])
    torch.cuda._sleep(200_000_000)
    outputs = [stage.forward([Span(0, *each, blocks)], torch.tensor(ids[slice(*each)])) for each in ranges]
    assert num_replays([stage]) == before + len(ranges)
    actual = stage.logits(torch.cat(outputs)).log_softmax(-1).cpu()
    torch.testing.assert_close(actual, Oracle(tmp_path).logprobs(ids), rtol=0, atol=1e-3)


@pytest.mark.gpu(alone=True)
def test_a_cache_that_takes_all_the_memory_leaves_room_for_the_graphs_and_the_largest_step(tmp_path, device):
    save_tiny_model(tmp_path, dtype=torch.bfloat16, **WIDE)
    stage = load(tmp_path, (0, 4), device=device, cache_tokens=None)
    assert not slow_paths([stage])
    spans = [Span(number, 0, 4, [number]) for number in range(576)]  # too many for a graph
    assert stage.forward(spans, torch.zeros(2304, dtype=torch.int64)).isfinite().all()


def test_running_out_of_memory_in_a_capture_costs_only_the_graphs_for_prompts(tmp_path, device, monkeypatch):
    work_for = GraphRunner.work_for

    def greedy(runner, shape):
        def work():
            if shape.has_prefills and torch.cuda.is_current_stream_capturing():
                torch.empty(1 << 42, device=device)
            return own()

        own = work_for(runner, shape)
        return work

    monkeypatch.setattr(GraphRunner, "work_for", greedy)
    stages = [load(save_tiny_model(tmp_path), (0, 4), device=device, backend="cuda")]
    (note,) = slow_paths(stages)
    assert note.startswith("Not using CUDA graphs for prompts, because they do not fit")
    before = num_replays(stages)
    assert worst_error(stages, Oracle(tmp_path)) < 3e-4 and num_replays(stages) > before


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_stages_are_within_twice_the_error_of_transformers(tmp_path, device, dtype):
    save_tiny_model(tmp_path, dtype=torch.bfloat16, **WIDE)
    stages, oracle = load_pipeline(tmp_path, (0, 4), device=device, dtype=dtype), Oracle(tmp_path)
    assert not slow_paths(stages)
    assert worst_error(stages, oracle) < 2 * own_error(tmp_path, oracle, dtype, device)


def test_int8_weights_go_through_the_kernel_and_change_perplexity_little(tmp_path, device):
    save_tiny_model(tmp_path, dtype=torch.bfloat16, **WIDE)
    stages, oracle = load_pipeline(tmp_path, (0, 4), device=device, quantize="int8"), Oracle(tmp_path)
    assert not slow_paths(stages)
    expected = torch.cat([oracle.logprobs(ids) for ids in random_sequences()])
    actual = torch.cat(run_sequences(stages, random_sequences()))
    assert (expected.exp() * (expected - actual)).sum(1).mean().exp() < 1.03


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_stages_of_mixed_schemes_replay_graphs_and_match_the_reference(tmp_path, device, monkeypatch, architecture):
    save_tiny_model(tmp_path, architecture, **WIDE)
    use_random_weights(monkeypatch, v_proj="Q6_K", _proj="Q4_K", embed_tokens="Q5_K", lm_head="Q6_K")
    stage, reference = (load(tmp_path, (0, 4), device=device, backend=name) for name in ("cuda", "reference"))
    actual, expected = (run_sequences([each], random_sequences()) for each in (stage, reference))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3)
    assert num_replays([stage]) and all("not fused" in note for note in slow_paths([stage])), stage.slow_paths


@pytest.mark.parametrize("rows", [1, 30])
@pytest.mark.parametrize(("architecture", "quantize"), [("llama", None), ("qwen3_moe", None), ("qwen3_moe", "int8")])
def test_a_step_is_queued_without_waiting_for_the_gpu(tmp_path, device, architecture, quantize, rows):
    stage = load(save_tiny_model(tmp_path, architecture), (0, 4), device=device, quantize=quantize)
    torch.cuda.set_sync_debug_mode("error")
    try:
        logits = stage.logits(stage.forward([Span(0, 0, rows, [0, 1])], torch.arange(rows)))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert logits.isfinite().all()


@torch.inference_mode()
def test_work_that_waits_for_the_gpu_is_refused_and_later_captures_still_work(device):
    capture, value = CudaPlatform(device).graph_recorder(), torch.ones(4, device=device)
    with pytest.raises(NoFastPath, match="synchroniz"):
        capture(lambda: value * value.sum().item())
    assert torch.cuda.current_stream(device) == torch.cuda.default_stream(device)
    replay = capture(lambda: value * 2)
    value.fill_(3)
    assert replay().tolist() == [6] * 4


@torch.inference_mode()
def test_a_graph_keeps_its_cublas_workspace_when_another_is_destroyed(device):
    platform, ones = CudaPlatform(device), torch.ones(64, 1 << 15, dtype=torch.bfloat16, device=device)
    kept, dropped = (platform.graph_recorder()(lambda: ones @ ones.T) for _ in range(2))  # cuBLAS splits so long a sum
    del dropped
    platform.release_memory()
    later = torch.zeros(32 << 20, dtype=torch.uint8, device=device)  # a freed workspace's address is likely its own
    assert kept().eq(1 << 15).all() and not later.any()


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_an_offloaded_stage_gives_the_gpu_back_and_returns_with_its_graphs(tmp_path, device, quantize):
    save_tiny_model(tmp_path, tie_word_embeddings=True, **WIDE)
    stage, sequences = load(tmp_path, (0, 4), device=device, quantize=quantize), random_sequences()
    before = run_sequences([stage], sequences)
    for _ in range(2):
        held, cache_bytes = torch.cuda.memory_allocated(device), stage.cache_bytes
        stage.offload()
        assert held - torch.cuda.memory_allocated(device) > cache_bytes + 4 * 3 * 512 * 1024  # the MLPs, in int8
        stage.restore()
        torch.testing.assert_close(run_sequences([stage], sequences), before)
    assert not slow_paths([stage]) and num_replays([stage])
