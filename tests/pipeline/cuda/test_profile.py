"""The profile run on the CUDA backend."""

from functools import partial

import pytest
import torch

from tests.support.models import save_tiny_model
from towline.comm.frames import Span
from towline.comm.messages import SamplingParams
from towline.pipeline import profile as profiles
from towline.pipeline import profile_timing
from towline.pipeline.backends.cuda import timing
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.sampling.sampler import SampleRequest
from towline.pipeline.stage import StageOptions, load_dummy_stage, load_stage


@pytest.mark.skipif(torch.cuda.is_available(), reason="the next test uses the real one")
def test_the_profile_times_replays_of_graphs_at_two_depths(tmp_path, interpreted, monkeypatch):
    def load(*arguments):
        stages.append(stage := load_dummy_stage(*arguments))
        num_replays.append(stage.runner.num_replays)
        return stage

    stages, num_replays, interpreted.is_async = [], [], True
    monkeypatch.setattr(profiles, "load_dummy_stage", load)
    monkeypatch.setattr(profiles, "TYPICAL_DECODES", 1)
    monkeypatch.setattr(profile_timing, "_DEVICE_PASSES", 1)
    monkeypatch.setattr(timing, "_ROUNDS", 1)
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    save_tiny_model(tmp_path, num_hidden_layers=3, max_position_embeddings=24, **heads)
    options = StageOptions(interpreted.device, "float32", backend="cuda", chunk_size=2)
    profile = profiles.measure(Checkpoint(str(tmp_path)), options, 8 << 30)
    assert [(stage.layers, stage.slow_paths) for stage in stages] == [((0, 1), []), ((1, 3), [])]
    # Each of the two steps, once to warm up and once to be timed.
    assert [stage.runner.num_replays - 4 for stage in stages] == num_replays
    assert profile.has_own_clock and min(profile.layer_seconds, profile.prefill_seconds, profile.head_seconds) > 0


@pytest.mark.gpu(alone=True)
def test_the_profile_predicts_the_times_of_a_real_stage(tmp_path, device):
    shape = {"hidden_size": 2048, "intermediate_size": 4096, "head_dim": 128, "vocab_size": 32768}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 4}
    save_tiny_model(tmp_path, dtype=torch.bfloat16, num_hidden_layers=10, **shape, **heads)
    checkpoint, options = Checkpoint(str(tmp_path)), StageOptions(device, cache_tokens=4096, chunk_size=512)
    profile = profiles.measure(checkpoint, options, 4 << 30)
    stage = load_stage(checkpoint, (1, 10), options, lambda *_: None)
    for cache in stage.cache:
        cache.fill(0)
    rows = torch.randn(512, 2048, device=device)
    decodes = [Span(row, 127, 128, list(range(8 * row, 8 * row + 8))) for row in range(16)]
    requests = [SampleRequest(SamplingParams(seed=row, temperature=row % 2), 0, [0], 1) for row in range(16)]
    works = [
        partial(stage.forward, decodes, rows[:16]),
        partial(stage.forward, [Span(0, 0, 512, list(range(32)))], rows),
        lambda: stage.sampler.sample(stage.lm_head(rows[:16]), requests, 0),
    ]
    predicted = [
        profile.fixed_seconds + 9 * profile.layer_seconds,
        profile.fixed_seconds + 9 * profile.prefill_seconds * 512 / 32,
        profile.head_seconds,
    ]
    with torch.inference_mode():
        *_, actual = (stage.platform.device_seconds(works) for _ in range(3))
    assert predicted == pytest.approx(actual, rel=0.3)
