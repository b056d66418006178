"""A last stage's head and sampler on the CUDA backend: graphs, the probe at load, and the memory that they leave."""

import sys
from dataclasses import replace

import pytest
import torch

from tests.pipeline.cuda.test_sampling import request
from tests.pipeline.cuda.test_stage import OPTIONS, SMALL, load
from tests.pipeline.model.local_pipeline import LocalPipeline, ScriptedDrafts
from tests.support.models import save_tiny_model
from tests.support.mtp import HeadOracle
from towline.comm.frames import BLOCK_SIZE, MtpRequest, NewSequence, Span
from towline.comm.messages import SamplingParams, SequenceState
from towline.pipeline import cache_sizing
from towline.pipeline import stage as stages
from towline.pipeline.backends.cuda import sampling
from towline.pipeline.backends.cuda.backend import CudaBackend
from towline.pipeline.backends.reference.backend import ReferenceBackend
from towline.pipeline.backends.verify import noise
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.memory_estimate import estimate
from towline.pipeline.model.metadata import load_metadata
from towline.pipeline.sampling import sampler_probe
from towline.pipeline.sampling.fused_sampler import FusedSampler
from towline.pipeline.sampling.sampler import Sampler
from towline.pipeline.spec_decode.draft_model import DraftModel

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
    for is_restored in (False, True):
        if is_restored:
            stage.offload()
            stage.restore()
        kept, before = stage.logits(hidden), len(stand_in.launches)
        torch.testing.assert_close(stage.sampler.sample(stage.lm_head(hidden[:1]), requests, 0), wanted)
        assert len(stand_in.launches) - before <= 10
        stage.lm_head(-hidden)
        torch.testing.assert_close(kept, expected)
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


def count_tokens(model, gpu):
    options = stages.StageOptions(gpu.device, backend="reference", slides_windows=False)
    return stages.load_stage(Checkpoint(str(model)), (0, 1), options, lambda *_: None).num_blocks * BLOCK_SIZE


def test_only_the_gpu_s_memory_and_the_host_s_bound_the_cache(model, gpu, monkeypatch):
    gpu.cache_budget = lambda *_: 1 << 28
    monkeypatch.setattr(cache_sizing, "free_host_memory", lambda: 1 << 40)
    assert count_tokens(model, gpu) == pytest.approx((1 << 28) / (2 * 16 * 4 + 64 * 4), abs=BLOCK_SIZE)
    monkeypatch.setattr(cache_sizing, "free_host_memory", lambda: 400_000 * 800)
    assert count_tokens(model, gpu) == 400_000


def test_the_cache_leaves_room_for_a_float32_output_and_only_for_copies_that_are_made(tmp_path, gpu, monkeypatch):
    save_tiny_model(tmp_path, "mamba2", num_hidden_layers=1, residual_in_fp32=True)
    gpu.cache_budget = lambda _, run_largest_step: run_largest_step() or 1 << 22
    options = replace(OPTIONS, dtype="bfloat16", backend="reference", cache_tokens=None)
    stage = stages.load_stage(Checkpoint(str(tmp_path)), (0, 1), options, lambda *_: None)
    output = stage.forward([Span(0, 0, 1, [0])], torch.tensor([1]))
    assert output.dtype == torch.float32
    assert 5 * stage.cache_bytes + stage.num_blocks * BLOCK_SIZE * output.nbytes == pytest.approx(1 << 22, rel=0.01)
    monkeypatch.setattr(ReferenceBackend, "copies_states", lambda *_: False)
    cache = stage._sizer.allocate(num_blocks := stage._sizer.count_blocks())
    assert cache[0].nbytes + num_blocks * BLOCK_SIZE * output.nbytes == pytest.approx(1 << 22, rel=0.01)


def test_the_estimate_charges_the_last_stage_for_the_sampler_even_without_triton(model, gpu, monkeypatch):
    def estimated(backend):
        return estimate(Checkpoint(str(model)), replace(OPTIONS, backend=backend, batch_size=256), [1 << 31])[0]

    fused, row = estimated("cuda"), 512 * 4  # of logits, or of token counts
    assert estimated("reference").sampling_bytes == 0 and fused.sampling_bytes > (256 + 256 + 512) * row
    monkeypatch.setitem(sys.modules, CudaBackend.__module__, None)
    assert estimated("auto") == fused


class AsksForChains(ScriptedDrafts):
    def request_mtp(self, spans, scheduler):
        return [MtpRequest(span.sequence, 2) for span in spans]


def propose(folder, options):
    """With penalties: the MTP head's chains for two steps, then a draft model's tokens around a rejected draft."""
    stage = stages.load_stage(Checkpoint(str(folder)), (0, 1), replace(options, mtp=True), lambda *_: None)
    metadata, prompt = load_metadata(Checkpoint(str(folder))), [5, 6, 7]
    settings = {"seed": 1, "temperature": 0.02, "repetition_penalty": 1.3, "presence_penalty": 0.5}
    pipeline = LocalPipeline([stage], metadata, AsksForChains())
    pipeline.run([prompt], 3, **settings)
    found = [each for _, chain in pipeline.chains for each in zip(chain.tokens, chain.confidences, strict=True)]
    state = SequenceState(index=0, choice=0, prompt=prompt, max_tokens=9)
    new, known = NewSequence(0, "", SamplingParams(**settings), state), [*prompt]
    drafter = DraftModel(stage, metadata, metadata, {1: 1.0})
    found += drafter.propose([(new, known, [8])]).values()
    drafter.truncate(0, len(known))
    known.append(9)
    return [*found, *drafter.propose([(new, known, [])]).values()]


@pytest.fixture
def proposed_on_a_cpu(tmp_path):
    HeadOracle(tmp_path, "glm4_moe", **SMALL)
    return propose(tmp_path, replace(OPTIONS, backend="reference"))


@pytest.mark.parametrize("stand_in", ["cuda:0"], indirect=True)
def test_an_mtp_head_and_a_draft_model_propose_on_a_gpu_as_on_a_cpu(
    tmp_path, proposed_on_a_cpu, head_only, monkeypatch
):
    monkeypatch.setattr(sampler_probe, "verify_sampler", lambda *_: None)
    monkeypatch.setattr(sampler_probe, "_verified", set())
    actual = propose(tmp_path, replace(OPTIONS, device=head_only.device, backend="cuda"))
    assert len(actual) >= 4
    torch.testing.assert_close(torch.tensor(actual), torch.tensor(proposed_on_a_cpu), rtol=0, atol=1e-3)
