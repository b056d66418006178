"""Mixers with the Triton kernels, against their own code. With a GPU they run on it."""

import pytest
import torch
from transformers.models.mamba2.modeling_mamba2 import causal_conv1d_forward

from tests.pipeline.cuda.fake_gpu import num_replays
from tests.pipeline.model.driver import load, load_pipeline, own_error, random_sequences, worst_error
from tests.support.models import Oracle, save_tiny_model
from towline.comm.frames import Span, StateSlot
from towline.pipeline.backends.cuda import recurrent, recurrent_kernels
from towline.pipeline.backends.cuda.recurrent import SegmentTable
from towline.pipeline.backends.reference.backend import ReferenceRunner
from towline.pipeline.backends.reference.recurrent import Mixing
from towline.pipeline.backends.verify import noise, row_errors, trial_cache
from towline.pipeline.errors import ModelError
from towline.pipeline.model import hf_recurrences
from towline.pipeline.model.kv_cache import Batch, Segment, StateSpec, uniform_size

# Few heads, for the interpreter, and sizes that are no powers of two.
DELTA = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 12, "linear_value_head_dim": 10}
MAMBA = {"hidden_size": 24, "num_heads": 4, "head_dim": 12, "state_size": 6, "time_step_limit": (0.01, 0.05)}
MIXERS = {
    "qwen3_5_text": DELTA | {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2},
    "kimi_linear": {"linear_num_heads": 1, "linear_head_dim": 12, "num_hidden_layers": 2},
    "mamba2": MAMBA | {"num_hidden_layers": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2, "conv_bias": True},
}
STEPS = [
    [
        Span(0, 0, 7, [], checkpoints=[StateSlot(6, 4), StateSlot(7, 0)]),  # leaves a snapshot
        Span(1, 0, 1, []),
        Span(2, 6, 7, [], state=4, checkpoints=[StateSlot(7, 2)]),  # starts from it
    ],
    [Span(1, 1, 2, []), Span(0, 7, 9, [], state=0, checkpoints=[StateSlot(9, 3)])],  # a decode, and a draft
]
NUM_SLOTS, UNUSED_SLOT = 6, 5
on_the_stand_in = pytest.mark.skipif(torch.cuda.is_available(), reason="the real GPU has a test of its own")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    small = {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 8}
    return {
        name: save_tiny_model(tmp_path_factory.mktemp(name), name, **({} if name == "mamba2" else small) | config)
        for name, config in MIXERS.items()
    }


@pytest.mark.parametrize("architecture", MIXERS)
@torch.inference_mode()
def test_a_padded_step_gives_the_outputs_and_states_of_the_mixer_s_own_code(models, device, monkeypatch, architecture):
    monkeypatch.setattr(recurrent_kernels, "_STRIP", 64 if architecture == "mamba2" else 128)  # two for each head
    monkeypatch.setattr(recurrent_kernels, "_CONV_ROWS", 1)  # so that a prompt takes several passes
    stage = load(models[architecture], (0, 1), device=device, backend="reference", dtype="float32")
    runner = ReferenceRunner(stage.model, 0)
    ours, theirs = (trial_cache(runner.probe()[1], NUM_SLOTS, stage.platform) for _ in range(2))
    table = SegmentTable(ours, 9)
    for spans in STEPS:
        batch = Batch(spans, device)
        inputs = noise((batch.num_rows + 1, stage.input_width)).to(device)
        positions = torch.zeros(len(inputs), dtype=torch.int64, device=device)
        table.write(batch)
        actual = runner.forward_with(inputs, positions, None, table.mix())
        expected = runner.forward_with(inputs[:-1], positions[:-1], None, Mixing(batch, theirs))
        assert row_errors(actual[:-1], expected).max() < 1e-4 and actual[-1].isfinite().all()
    torch.testing.assert_close(ours[0].tensors, theirs[0].tensors, rtol=1e-4, atol=1e-5, equal_nan=True)
    assert all(states[UNUSED_SLOT].isnan().all() for states in ours[0].tensors.values())


def test_segments_share_a_lane_only_if_one_writes_a_slot_that_the_other_uses():
    """The interpreter runs lanes one by one, so it could not show a race."""
    slots = [(9, 1), (9, 2), (None, 3), (3, 4), (5, 6), (7, 5), (3, 8), (10, 10), (None, 10)]
    lanes = recurrent._lanes([Segment(row, 1, *each) for row, each in enumerate(slots)])
    assert [[segment.row for segment in lane] for lane in lanes if lane] == [[0], [1], [2, 3, 6], [4, 5], [7, 8]]


def test_many_decodes_are_spread_evenly_behind_a_prompt():
    decodes = [Segment(row, 1, row, row) for row in range(255)]
    lanes = recurrent._lanes([*decodes, prompt := Segment(255, 100, None, 255)])
    assert lanes[0][0] == prompt and {len(lane) for lane in lanes} == {4}


@pytest.mark.parametrize(
    ("span", "problem"),
    [
        (Span(2, 0, 1, []), "outside the cache"),
        (Span(0, 1, 2, [], state=-1, checkpoints=[StateSlot(2, 0)]), "outside the cache"),
        (Span(0, 0, 2, [], checkpoints=[StateSlot(3, 0)]), "not at the end"),
        (Span(0, 0, 2, [], checkpoints=[StateSlot(3, 0), StateSlot(2, 1)]), "out of order"),
    ],
)
def test_a_step_that_would_take_the_kernels_out_of_bounds_is_refused(span, problem):
    cache = StateSpec(((("conv", 0), (4, 4), torch.float32),)).allocate(uniform_size(2), empty)
    with pytest.raises(ValueError, match=problem):
        SegmentTable([cache], 4).write(Batch([span], torch.device("cpu")))


def empty(shape, dtype):
    return torch.empty(shape, dtype=dtype)


@on_the_stand_in
def test_a_hybrid_replays_graphs_for_prompts_and_decodes_and_matches_the_unsplit_model(models, interpreted):
    stages = load_pipeline(models["qwen3_5_text"], (0, 2), backend="cuda", batch_size=1, chunk_size=9)
    before = num_replays(stages)
    assert worst_error(stages, Oracle(models["qwen3_5_text"]), random_sequences((8, 2)), chunk=30, decodes=2) < 3e-4
    assert num_replays(stages) == before + 3
    assert all("not fused" in note for stage in stages for note in stage.slow_paths)


@on_the_stand_in
def test_a_kernel_that_saves_no_state_is_not_used_and_a_named_backend_fails(models, interpreted, monkeypatch):
    def copied(kernels, name, *shape):
        return kernels._states[name].clone()

    monkeypatch.setattr(recurrent_kernels.TritonRecurrences, "_state", copied)
    with pytest.raises(ModelError, match="Cannot use the Triton kernels for recurrent layers"):
        load(models["lfm2"], (0, 1), backend="cuda")
    stage = load(models["lfm2"], (0, 1), batch_size=1)
    assert "recurrent layers, because a trial failed (MismatchError" in stage.slow_paths[0]
    assert "CUDA graphs, because its recurrent layers run their own code" in stage.slow_paths[-1]


@on_the_stand_in
def test_a_mixer_with_no_kernel_runs_its_own_code_and_says_so(models, interpreted, monkeypatch):
    monkeypatch.setattr(hf_recurrences._HookedState, "convolve", staticmethod(causal_conv1d_forward))
    stages = load_pipeline(models["mamba2"], (0, 1), backend="cuda", batch_size=1)
    assert worst_error(stages, Oracle(models["mamba2"]), random_sequences((9, 3)), decodes=2) < 3e-4
    assert "because its mixer uses its state in a way that the kernels lack" in stages[0].slow_paths[0]


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["qwen3_5_text", "mamba2", "bamba", "lfm2"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_on_a_gpu_hybrids_replay_graphs_and_match_the_unsplit_model(tmp_path, device, architecture, dtype):
    stages = load_pipeline(save_tiny_model(tmp_path, architecture), (0, 4), device=device, backend="cuda", dtype=dtype)
    before, oracle = num_replays(stages), Oracle(tmp_path)
    assert worst_error(stages, oracle) < (
        2e-3 if dtype == "float32" else 2 * own_error(tmp_path, oracle, dtype, device)
    )
    assert num_replays(stages) > before
    assert not [note for stage in stages for note in stage.slow_paths if "recurrent" in note or "graphs" in note]
