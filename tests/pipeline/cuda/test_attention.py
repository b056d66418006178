"""The kernel against plain attention, over caches in which every slot that was never written is NaN."""

import random
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import pad

from tests.pipeline.cuda.metadata import build_metadata
from towline.comm.frames import BLOCK_SIZE, Span
from towline.pipeline.backends.cuda import attention, attention_metadata
from towline.pipeline.backends.cuda.attention import paged_attention
from towline.pipeline.backends.cuda.attention_metadata import MetadataWriter, StepShape
from towline.pipeline.backends.reference import attention as reference
from towline.pipeline.backends.registry import create_platform
from towline.pipeline.model.hf_attention import AttentionInputs
from towline.pipeline.model.kv_cache import Batch, KVSpec, uniform_size

BLOCKS = 64
# The interpreter cannot multiply in bfloat16.
BFLOAT16 = pytest.param(torch.bfloat16, 3e-2, marks=pytest.mark.gpu)


def attend_padded(inputs, cache, spans, shape):
    writer, num_rows = MetadataWriter(cache, BLOCKS * BLOCK_SIZE), len(inputs.query)
    metadata = writer.views(shape)
    writer.write([Span(row, 1000, 1001, list(range(BLOCKS))) for row in range(shape.num_rows)], shape)
    writer.write(spans, shape)
    padded = {
        name: pad(getattr(inputs, name), (0, 0, 0, 0, 0, shape.num_rows - num_rows), value=torch.nan)
        for name in ("query", "key", "value")
    }
    output = paged_attention(replace(inputs, **padded), cache, metadata)
    assert not output[num_rows:].any()
    return output[:num_rows]


def worst_error(
    device, ranges, *, heads=(4, 2), widths=(16, 16), dtype=torch.float32, sinks=False, shape=None, **settings
):
    """One step, of a span for each (start, end). The positions before it are in the cache already.

    With a shape it is padded with NaN, and follows a step that filled that shape.
    """
    generator = torch.Generator().manual_seed(0)

    def noise(*shape):
        return torch.randn(shape, generator=generator).to(device, dtype)

    free = random.Random(0).sample(range(BLOCKS), BLOCKS)
    spans = [Span(n, *ends, [free.pop() for _ in range(0, ends[1], BLOCK_SIZE)]) for n, ends in enumerate(ranges)]
    earlier = Batch(
        [Span(span.sequence, 0, span.start, span.block_table) for span in spans], device
    ).slot_mapping.long()
    ours, theirs = (
        KVSpec(heads[1], *widths, dtype).allocate(uniform_size(BLOCKS), create_platform(device).empty) for _ in "ab"
    )
    for mine, other in ((ours.keys, theirs.keys), (ours.values, theirs.values)):
        mine.fill_(torch.nan)[earlier] = noise(len(earlier), *mine.shape[1:])
        other.copy_(mine)
    batch = Batch(spans, device)
    inputs = AttentionInputs(
        query=noise(heads[0], batch.num_rows, widths[0] + widths[1] * settings.get("is_latent", 0)).transpose(0, 1) * 2,
        key=noise(batch.num_rows, widths[0], heads[1]).mT,
        value=noise(batch.num_rows, heads[1], widths[1] + 3)[..., 3:],
        scale=widths[0] ** -0.5,
        sinks=noise(heads[0]) * 3 if sinks else None,
        **settings,
    )
    if shape:
        actual = attend_padded(inputs, ours, spans, shape)
    else:
        actual = paged_attention(inputs, ours, build_metadata(spans, ours))
    expected = reference.paged_attention(inputs, theirs, reference.AttentionMetadata(batch))
    torch.testing.assert_close((ours.keys, ours.values), (theirs.keys, theirs.values), rtol=0, atol=0, equal_nan=True)
    return float((actual.float() - expected.float()).abs().max())


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({}, id="grouped heads"),
        pytest.param({"heads": (2, 2)}, id="no groups"),
        pytest.param({"heads": (3, 1), "widths": (24, 12)}, id="odd groups and widths"),
        pytest.param({"heads": (2, 1), "widths": (8, 40)}, id="wider values"),
        pytest.param(
            {"heads": (3, 1), "widths": (8, 24), "is_latent": True, "window": 20, "is_chunked": True}, id="latent"
        ),
        pytest.param({"heads": (2, 1), "window": 1}, id="window of one"),
        pytest.param({"heads": (2, 1), "window": 37, "softcap": 1.5, "sinks": True}, id="window, softcap and sinks"),
    ],
)
def test_prompts_and_decodes_in_one_step_match(device, settings):
    assert worst_error(device, [(70, 71), (0, 11), (13, 35), (0, 1), (31, 33)], **settings) < 1e-5


def test_a_prompt_of_several_tiles_matches(device):
    assert worst_error(device, [(5, 71)], heads=(3, 1), window=20) < 1e-5


@pytest.mark.parametrize("settings", [{}, {"window": 70}, {"window": 96, "is_chunked": True}])
def test_a_chunk_whose_middle_keys_need_no_mask_matches(device, settings):
    assert worst_error(device, [(150, 200)], heads=(1, 1), **settings) < 1e-5


@pytest.mark.parametrize("settings", [{}, {"window": 100, "softcap": 2.0}, {"heads": (35, 1), "sinks": True}])
def test_a_long_decode_shared_out_among_programs_matches_beside_short_ones(device, monkeypatch, settings):
    monkeypatch.setattr(attention_metadata, "_MIN_SPLIT_KEYS", 40)
    assert worst_error(device, [(31, 32), (160, 161), (0, 1), (32, 33)], **settings) < 1e-5


@pytest.mark.parametrize("settings", [{"heads": (1, 1), "window": 60, "sinks": True}, {"heads": (2, 1)}])
def test_chunks_shared_out_among_programs_match(device, monkeypatch, settings):
    """Some rows see no key of a split, and with two heads a tile's lanes are in two parts."""
    monkeypatch.setattr(attention_metadata, "_MIN_SPLIT_KEYS", 16)
    monkeypatch.setattr(attention, "_WITHOUT_TENSOR_CORES", {256: attention.Tiling(64, 16, 4)})
    assert worst_error(device, [(65, 74), (30, 63)], **settings) < 1e-5


def test_more_splits_than_are_merged_at_once_match(device, monkeypatch):
    monkeypatch.setattr(attention_metadata, "_MIN_SPLIT_KEYS", 32)
    assert worst_error(device, [(600, 601)], heads=(1, 1), sinks=True) < 1e-5


@pytest.mark.parametrize("capability", [75, 86, 90])
def test_the_tiles_of_each_gpu_match_for_wide_latent_heads(device, monkeypatch, capability):
    if device.type == "cpu":  # a GPU has room only for its own
        monkeypatch.setattr(attention, "capability", lambda device: capability)
    settings = {"heads": (8, 1), "widths": (64, 512), "dtype": torch.float16, "is_latent": True}
    assert worst_error(device, [(40, 41), (10, 19)], **settings) < 1e-2


@pytest.mark.parametrize(
    ("ranges", "shape"),
    [
        ([(300, 301), (15, 18)], StepShape(6, has_prefills=False)),
        ([(3, 4), (7, 16), (0, 10)], StepShape(22, has_prefills=True)),
    ],
)
def test_a_step_padded_for_a_graph_matches_and_its_padding_stores_nothing(device, ranges, shape):
    assert worst_error(device, ranges, heads=(2, 1), shape=shape) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [(8, 8), (32, 8), (32, 4)])
def test_a_short_chunk_over_a_long_context_matches_with_a_real_model_s_heads(device, monkeypatch, heads):
    monkeypatch.setattr(attention_metadata, "_MIN_SPLIT_KEYS", 32)
    assert worst_error(device, [(900, 940), (40, 41)], heads=heads, widths=(128, 128), dtype=torch.float16) < 4e-3


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float16, 4e-3), BFLOAT16])
def test_16_bit_types_match_within_their_rounding(device, dtype, limit):
    assert worst_error(device, [(200, 201), (60, 72)], heads=(4, 1), widths=(128, 128), dtype=dtype) < limit
