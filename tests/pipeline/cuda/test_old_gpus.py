"""GPUs before sm_80, which have no bfloat16 arithmetic."""

from dataclasses import replace

import pytest
import torch

from tests.pipeline.model.driver import CPU, random_sequences, worst_error
from tests.support.models import Oracle, save_tiny_model
from towline.comm.frames import Span
from towline.pipeline import stage as stages
from towline.pipeline.backends.cuda import hardware
from towline.pipeline.backends.cuda.linear import CudaMatrix
from towline.pipeline.backends.verify import noise
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.memory_estimate import estimate

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs the stand-in")

SMALL = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 24}
OPTIONS = stages.StageOptions(CPU, cache_tokens=64, batch_size=1, chunk_size=0)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"), dtype=torch.bfloat16, **SMALL)


def load(model, layers, **options):
    return stages.load_stage(
        Checkpoint(str(model)), layers, replace(OPTIONS, backend="cuda", **options), lambda *_: None
    )


def pose_as(monkeypatch, capability):
    monkeypatch.setattr(hardware, "gpu_of", lambda device: hardware.Gpu(capability, 1, 1 << 10))


@pytest.mark.parametrize(
    ("capability", "asked", "chosen", "note"),
    [
        (80, "auto", torch.bfloat16, None),
        (80, "float32", torch.float32, None),
        (75, "auto", torch.float32, "(sm_75) has no bfloat16 arithmetic, so it computes in float32"),
        (70, "bfloat16", torch.bfloat16, "--dtype bfloat16 is emulated"),
        (75, "float16", torch.float16, None),
    ],
)
def test_a_bfloat16_checkpoint_computes_in_float32(llama, gpu, monkeypatch, capability, asked, chosen, note):
    pose_as(monkeypatch, capability)
    backend = replace(OPTIONS, dtype=asked, backend="cuda").create_backend(Checkpoint(str(llama)))
    assert backend.dtype == chosen
    assert [note in each for each in backend.slow_paths] == [True] * bool(note)


def test_its_matrices_stay_in_16_bits_and_match_the_unsplit_model(llama, interpreted, monkeypatch):
    pose_as(monkeypatch, 80)
    (on_ampere,) = estimate(Checkpoint(str(llama)), OPTIONS, [1 << 30], 1)
    pose_as(monkeypatch, 75)
    (profile,) = estimate(Checkpoint(str(llama)), OPTIONS, [1 << 30], 1)
    assert profile.layer_bytes[0] < 1.02 * on_ampere.layer_bytes[0]  # the norms' gains are widened
    stage = load(llama, (0, 2))
    assert len(stage.slow_paths) == 1
    matrices = [each for each in stage.model.module.modules() if isinstance(each, CudaMatrix)]
    assert {each.weight.dtype for each in matrices} == {torch.bfloat16}
    assert worst_error([stage], Oracle(llama), random_sequences([4])) < 3e-4


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy
def test_an_overflow_of_float16_gives_no_number_and_so_no_token(llama, interpreted):
    """The output processor ends a sequence whose logprob is NaN."""
    stage = load(llama, (1, 2), dtype="float16")
    stage.model.layers[1].mlp.down_proj.weight.data *= 100
    inputs = noise((3, stage.input_width))
    inputs[1, 0] = -1e5  # as a stage in float32 or bfloat16 may send
    inputs[2] = inputs[2].sign() * 65504  # which the layer's own output takes over the limit
    logprobs = stage.logits(stage.forward([Span(row, 0, 1, [row]) for row in range(3)], inputs)).log_softmax(1)
    assert logprobs[0].isfinite().all() and logprobs[1:].isnan().all()
