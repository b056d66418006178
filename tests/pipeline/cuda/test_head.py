"""A last stage's head and sampler on the CUDA backend: graphs, the probe at load, and the memory that they leave."""

from dataclasses import replace

import pytest
import torch

from tests.pipeline.cuda.test_sampling import request
from tests.pipeline.cuda.test_stage import OPTIONS, SMALL, load
from tests.support.models import save_tiny_model
from towline.comm.frames import BLOCK_SIZE
from towline.pipeline import cache_sizing
from towline.pipeline import stage as stages
from towline.pipeline.backends.cuda import sampling
from towline.pipeline.backends.cuda.backend import CudaBackend
from towline.pipeline.backends.reference.backend import ReferenceBackend
from towline.pipeline.backends.verify import noise
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.memory_estimate import estimate
from towline.pipeline.sampling import sampler_probe
from towline.pipeline.sampling.fused_sampler import FusedSampler
from towline.pipeline.sampling.sampler import Sampler

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="it needs the stand-in")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("capped"), "gemma2", **SMALL, final_logit_softcapping=3.0)


@pytest.fixture
def head_only(interpreted, monkeypatch):
    """The layers' kernels and graphs have tests of their own."""

    monkeypatch.setattr(CudaBackend, "build_runner", ReferenceBackend.build_runner)
    return interpreted


def test_the_head_is_a_replay_and_both_it_and_the_token_counts_come_back_from_an_offload(model, head_only, stand_in):
    (stage,) = load(model, backend="cuda")
    hidden, requests = noise((3, 64)), [request([3, 4], temperature=0.0, repetition_penalty=9.0)]
    with torch.no_grad():
        expected = stage.model.outer.logits(hidden)
    requests[0].tokens.append(int(expected[0].argmax()))
    wanted = Sampler().sample(expected[:1].clone(), requests, 0)
    assert isinstance(stage.sampler, FusedSampler) and wanted[0, 0] != requests[0].tokens[-1]
    for _ in range(2):
        kept, before = stage.logits(hidden), len(stand_in.launches)
        torch.testing.assert_close(stage.sampler.sample(stage.lm_head(hidden[:1]), requests, 0), wanted)
        assert len(stand_in.launches) - before <= 10
        stage.lm_head(-hidden)
        torch.testing.assert_close(kept, expected)
        stage.offload()
        stage.restore()
    torch.testing.assert_close(stage.logits(hidden.repeat(3, 1)), expected.repeat(3, 1))  # beyond the largest graph


def test_a_sampler_with_other_noise_is_left_out_and_so_is_a_stale_graph(model, head_only, monkeypatch):
    monkeypatch.setattr(sampler_probe, "_verified", set())
    monkeypatch.setattr(sampling, "_KEY", sampling._TEMPERATURE)
    head_only.capture = lambda work: (lambda result: lambda: result)(work())
    (stage,) = load(model)
    assert type(stage.sampler) is Sampler
    assert any("the fused sampler" in note and "samples differ" in note for note in stage.slow_paths)
    assert any("CUDA graphs for the LM head" in note for note in stage.slow_paths)
    with torch.no_grad():
        torch.testing.assert_close(stage.logits(hidden := noise((1, 64))), stage.model.outer.logits(hidden))


def test_only_the_gpu_s_memory_and_the_host_s_bound_the_cache(model, gpu, monkeypatch):
    gpu.cache_budget = lambda *_: 1 << 28

    def num_tokens(host_memory):
        monkeypatch.setattr(cache_sizing, "free_host_memory", lambda: host_memory)
        options = stages.StageOptions(gpu.device, backend="reference", slides_windows=False)
        return stages.load_stage(Checkpoint(str(model)), (0, 1), options, lambda *_: None).num_blocks * BLOCK_SIZE

    assert num_tokens(1 << 40) == pytest.approx((1 << 28) / (2 * 16 * 4 + 64 * 4), abs=BLOCK_SIZE)
    assert num_tokens(400_000 * 800) == 400_000


def test_the_estimate_charges_the_last_stage_for_the_sampler(model, gpu):
    fused, plain = (
        estimate(Checkpoint(str(model)), replace(OPTIONS, backend=backend, batch_size=256), [1 << 31])[0]
        for backend in ("cuda", "reference")
    )
    row = 512 * 4  # of logits, or of token counts
    assert plain.sampling_bytes == 0 and fused.sampling_bytes > (256 + 256 + 512) * row
