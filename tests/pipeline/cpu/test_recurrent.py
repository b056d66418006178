"""The mixers' kernels against the functions of transformers that they replace, alone and in whole models."""

from itertools import pairwise

import pytest
import torch
from torch import nn
from transformers.models.kimi_linear.modeling_kimi_linear import chunk_kimi_delta_attention
from transformers.models.mamba2.modeling_mamba2 import mamba2_scan_forward
from transformers.models.qwen3_next.modeling_qwen3_next import causal_conv1d_forward, torch_chunk_gated_delta_rule

from tests.pipeline.cpu.test_jit import ARM, AVX512, assert_builds
from tests.pipeline.model.driver import load, random_sequences, run_sequences, worst_error
from tests.support.models import Oracle, save_tiny_model
from towline.comm.frames import Span, StateSlot
from towline.pipeline.backends.cpu import recurrent
from towline.pipeline.backends.cpu.compiled_layer import CompiledLayers
from towline.pipeline.backends.cpu.linear import PackedLinearMethod
from towline.pipeline.backends.cpu.row_graph import NUM_ROWS
from towline.pipeline.backends.cpu.tracing import trace_layer
from towline.pipeline.backends.reference.recurrent import Mixing
from towline.pipeline.errors import ModelError
from towline.pipeline.model import hf_recurrences
from towline.pipeline.model.hf_mixers import MixerState
from towline.pipeline.model.kv_cache import Batch, uniform_size
from towline.pipeline.model.outer_model import LayerCall
from towline.pipeline.slow_paths import NoFastPath

CPU = torch.device("cpu")
NUM_SLOTS = 8


class Convolving(nn.Module):
    def __init__(self, width, size, bias=True, **options):
        super().__init__()
        self.conv1d = nn.Conv1d(width, width, size, groups=width, bias=bias)
        self.width, self.options = width, options

    def forward(self, hidden_states, cache=None):
        return causal_conv1d_forward(self.conv1d, hidden_states.mT, cache, 0, **self.options).mT


class Delta(Convolving):
    def __init__(self, key_heads, heads, key_dim, value_dim, by_channel=False):
        self.shapes = [(key_heads, key_dim)] * 2 + [(heads, value_dim), (heads, key_dim)[: 1 + by_channel], (heads,)]
        self.sizes = [torch.Size(shape).numel() for shape in self.shapes]
        super().__init__(sum(self.sizes), 1)

    def forward(self, hidden_states, cache=None):
        parts = zip(hidden_states.split(self.sizes, dim=2), self.shapes, strict=True)
        query, key, value, g, beta = (part.unflatten(2, shape) for part, shape in parts)
        rule = chunk_kimi_delta_attention if g.ndim == 4 else torch_chunk_gated_delta_rule
        options = {"initial_state": cache.get_recurrent_state(0), "output_final_state": True, "chunk_size": 4}
        output, state = rule(query, key, value, -g.abs() / 4, beta.sigmoid(), use_qk_l2norm_in_kernel=True, **options)
        cache.update_recurrent_state(state, 0)
        return nn.functional.pad(output.flatten(2), (0, self.width - self.sizes[2]))


class Scanning(Convolving):
    layer_idx, chunk_size = 0, 4

    def __init__(self, groups, heads, head_dim, state_size, limit=(0.0, torch.inf)):
        self.sizes = [heads * head_dim, groups * state_size, groups * state_size, heads]
        super().__init__(sum(self.sizes), 1)
        self.n_groups, self.num_heads, self.head_dim, self.ssm_state_size = groups, heads, head_dim, state_size
        self.intermediate_size, self.time_step_limit = self.sizes[0], limit
        self.A_log, self.dt_bias, self.D = torch.randn(3, heads) - 1

    def forward(self, hidden_states, cache=None):
        output = mamba2_scan_forward(self, *hidden_states.split(self.sizes, dim=2), cache)
        return nn.functional.pad(output, (0, self.width - self.sizes[0]))


class Layer(nn.Module):
    def __init__(self, mixer):
        super().__init__()
        self.mixer = mixer.requires_grad_(False)

    def forward(self, hidden):
        return self.mixer(hidden, cache=None)


class Both:
    """A mixer compiled and as it is, each with its own states."""

    def __init__(self, mixer, target):
        self.layer, self.call = Layer(mixer), LayerCall(0, torch.zeros(1, NUM_ROWS, mixer.width), (), {})
        graph = trace_layer(self.layer, self.call, [], PackedLinearMethod(CPU, torch.float32, target=target))
        mixer(self.call.hidden, cache=(state := MixerState({})))
        self.cache, self.stock_cache = (state.spec.allocate(uniform_size(NUM_SLOTS), full_of_nan) for _ in range(2))
        self.layers = CompiledLayers([graph], (mixer.width, 0), [self.cache], target)

    def compiled(self, spans, rows):
        return self.layers.forward(Batch(spans, CPU), rows, rows[:, :0])

    def stock(self, spans, rows):
        return self.call.apply(self.layer, rows[None], None, Mixing(Batch(spans, CPU), [self.stock_cache]))[0]


def full_of_nan(shape, dtype):
    return torch.full(shape, torch.nan, dtype=dtype)


def span(start, source, *checkpoints):
    return Span(0, start, checkpoints[-1][0], [], state=source, checkpoints=[StateSlot(*each) for each in checkpoints])


MIXERS = {
    "a wide convolution": lambda: Convolving(1072, 4, activation="silu"),
    "an odd convolution": lambda: Convolving(7, 3, bias=False),
    "a delta rule with grouped heads": lambda: Delta(2, 4, 24, 64),
    "an odd delta rule by channel": lambda: Delta(3, 3, 5, 7, by_channel=True),
    "a scan with groups": lambda: Scanning(2, 4, 64, 128),
    "an odd scan with limits": lambda: Scanning(1, 3, 5, 7, limit=(0.2, 0.5)),
}
STEPS = [
    [span(0, None, (9, 0)), span(0, None, (1, 1)), span(0, None, (2, 2), (7, 3))],
    # In place, to another slot, from a snapshot that stays, and from what an earlier span has just written.
    [span(9, 0, (10, 0)), span(1, 1, (2, 4)), span(2, 2, (3, 5), (8, 6)), span(3, 5, (6, 7))],
]


@pytest.mark.parametrize("name", MIXERS)
def test_a_kernel_gives_the_outputs_and_the_states_of_the_function_that_it_replaces(target, name):
    both = Both(mixer := MIXERS[name](), target)
    for spans in STEPS:
        rows = torch.randn(Batch(spans, CPU).num_rows, mixer.width)
        torch.testing.assert_close(both.compiled(spans, rows), both.stock(spans, rows), atol=2e-5, rtol=1e-5)
        torch.testing.assert_close(both.cache.tensors, both.stock_cache.tensors, atol=1e-5, rtol=1e-5, equal_nan=True)


@pytest.mark.parametrize("name", MIXERS)
def test_chunks_passes_neighbours_and_threads_change_no_bit(host, name):
    both = Both(mixer := MIXERS[name](), host)
    rows = torch.randn(600, mixer.width)  # more than one pass takes
    whole = both.compiled([span(0, None, (600, 0))], rows)
    torch.set_num_threads(3)
    parts = []
    for start, end in pairwise([0, 1, 2, 30, 31, 600]):
        spans = [span(0, None, (3, 3)), span(start, 1 + start % 2, (end, 1 + end % 2))]
        parts.append(both.compiled(spans, torch.cat([rows[:3], rows[start:end]]))[3:])
    assert torch.equal(torch.cat(parts), whole)
    assert all(torch.equal(slots[0], slots[1]) for slots in both.cache.tensors.values())


def test_a_state_that_fades_never_becomes_denormal_and_other_code_keeps_its_denormals(host):
    if host.vectors == "portable":
        pytest.skip("only x86 is slow with them")
    both = Both(mixer := MIXERS["an odd scan with limits"](), host)
    (states,) = both.cache.fill(1.01 * torch.finfo().tiny).tensors.values()
    both.compiled([span(1, 0, (9, 0))], torch.zeros(8, mixer.width))
    assert not states[0].any() and (states[1] / 2).all()


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (span(0, None, (4, NUM_SLOTS)), "outside the cache"),
        (span(1, -1, (5, 0)), "outside the cache"),
        (span(0, None, (9, 0), (4, 1)), "out of order"),
        (Span(0, 0, 4, [], checkpoints=[StateSlot(9, 0)]), "not at the end"),
    ],
)
def test_a_step_that_would_lead_a_kernel_out_of_its_memory_is_refused(host, bad, message):
    with pytest.raises(ValueError, match=message):
        Both(MIXERS["an odd convolution"](), host).compiled([bad], torch.zeros(4, 7))


class Forgetful(Delta):
    def forward(self, hidden_states, cache=None):
        heads, gates = hidden_states[:, :, None], hidden_states[..., :1]
        return torch_chunk_gated_delta_rule(heads, heads, heads, gates, gates)[0].flatten(2)


class WithOwnCode(Convolving):
    def forward(self, hidden_states, cache=None):
        return self.conv1d(cache.update_conv_state(hidden_states.mT, 0, conv_kernel_size=1)).mT


@pytest.mark.parametrize("mixer", [Convolving(8, 3, dilation=2), Forgetful(1, 1, 2, 2), WithOwnCode(8, 1)])
def test_a_mixer_that_uses_its_state_in_another_way_is_not_compiled(host, mixer):
    with pytest.raises(NoFastPath, match="uses its state in a way"):
        Both(mixer, host)


@pytest.mark.parametrize("other", [ARM, AVX512])
def test_the_kernels_build_for_other_processors(other):
    name, rows = ("conv", 0), torch.empty(1, 1)
    kernels = {recurrent.Convolution(32, 4): 3, recurrent.DeltaRule(1, 1, 8, 32, False): 5}
    for kernel, count in (kernels | {recurrent.Scan(1, 1, 4, 16): 4}).items():
        states, recurrence = {name: torch.empty(1, *kernel.state_shape)}, recurrent.Recurrence(kernel, name)
        call = recurrent.recurrence_call(recurrence, recurrent.segment_table(1), states, rows, [rows] * count)
        assert_builds([call], other)


# The scheduler's tests run the other families.
@pytest.mark.parametrize("architecture", ["bamba", "falcon_h1", "lfm2_moe", "mamba2"])
def test_hybrids_are_compiled_and_match_the_unsplit_model(tmp_path, architecture):
    stage = load(save_tiny_model(tmp_path, architecture), (0, 4), backend="cpu")
    assert worst_error([stage], Oracle(tmp_path)) < 3e-4
    assert not list(stage.slow_paths)


def test_a_hybrid_with_quantised_projections_is_compiled_and_chunks_change_no_bit(host, tmp_path):
    options = {"quantize": "int4"} | ({} if host.vectors == "portable" else {"dtype": "int8"})
    stage = load(save_tiny_model(tmp_path, "falcon_h1", num_hidden_layers=1), (0, 1), backend="cpu", **options)
    assert not list(stage.slow_paths)
    assert torch.equal(*(torch.cat(run_sequences([stage], random_sequences(), chunk=size)) for size in (5, 100)))


def test_a_mixer_with_no_kernel_runs_its_own_code_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(hf_recurrences._HookedState, "convolve", staticmethod(causal_conv1d_forward))
    stage = load(save_tiny_model(tmp_path, "lfm2"), (0, 4), backend="cpu")
    assert worst_error([stage], Oracle(tmp_path)) < 1e-4
    (note,) = stage.slow_paths
    assert note.startswith("2 of this stage's 4 layers are not compiled. Layer 0 is not, because its mixer uses")


def test_a_kernel_that_forgets_the_state_only_before_a_chunk_is_refused(tmp_path, monkeypatch):
    write = recurrent.SegmentMetadata.write

    def forget(self, table, rows):
        write(self, table, rows)
        table[table[:, 1] - table[:, 0] > 1, 2] = -1

    monkeypatch.setattr(recurrent.SegmentMetadata, "write", forget)
    with pytest.raises(ModelError, match="off by"):
        load(save_tiny_model(tmp_path, "mamba2", num_hidden_layers=1), (0, 1), backend="cpu")
