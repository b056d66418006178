"""Each safetensors format's reader against its makers' decoder, one weight at a time, and what is refused."""

import pytest
import torch

from tests.support.quantized import Awq, BlockFp8, Compressed, GptOssMxfp4, Gptq, ModelOptNvfp4, RandomFp8
from towline.pipeline.quantization import tensor
from towline.pipeline.quantization.formats import parse_format
from towline.pipeline.quantization.stored import FormatError, StoredWeight

PACK, INT, FLOAT = "pack-quantized", "int-quantized", "float-quantized"
W4 = Compressed(PACK, num_bits=4, group_size=32)
W4_ASYMMETRIC = Compressed(PACK, num_bits=4, group_size=32, symmetric=False)
W4_ACT_ORDER = Compressed(PACK, act_order=True, num_bits=4, group_size=32, symmetric=False)
NVFP4 = Compressed("nvfp4-pack-quantized", num_bits=4, type="float", strategy="tensor_group", group_size=16)
MX = {"type": "float", "group_size": 32, "scale_dtype": torch.uint8}
MXFP4 = Compressed("mxfp4-pack-quantized", num_bits=4, **MX)
WRITERS = {
    **{f"gptq {bits} bits v{version}": Gptq(bits, version=version) for bits in (2, 3, 4, 8) for version in (1, 2)},
    "gptq act-order": Gptq(act_order=True),
    "gptq 3 bits act-order": Gptq(3, act_order=True),
    "gptq by row": Gptq(group_size=-1),
    "gptq with a short last group": Gptq(group_size=64, act_order=True),
    "awq": Awq(),
    "w4": W4,
    "w4 asymmetric": W4_ASYMMETRIC,
    "w4 act-order": W4_ACT_ORDER,
    "w4 by channel": Compressed(PACK, num_bits=4, strategy="channel", symmetric=False),
    "w4 by tensor": Compressed(PACK, num_bits=4, symmetric=False),
    **{f"w{bits}": Compressed(PACK, num_bits=bits, group_size=32, symmetric=False) for bits in (2, 3, 5, 6, 8)},
    "w8 by channel": Compressed(PACK, strategy="channel"),
    "w8a8": Compressed(INT, strategy="channel"),
    "w8a8 asymmetric": Compressed(INT, strategy="channel", symmetric=False),
    "w4a8": Compressed(INT, num_bits=4, group_size=32),
    "compressed fp8 by tensor": Compressed(FLOAT, type="float"),
    "compressed fp8 by channel": Compressed(FLOAT, type="float", strategy="channel"),
    "compressed fp8 by uneven block": Compressed(FLOAT, type="float", strategy="block", block_structure=[64, 64]),
    "compressed nvfp4": NVFP4,
    "compressed mxfp4": MXFP4,
    "fp8 by block": BlockFp8(),
    "fp8 with ue8m0 scales": BlockFp8(scale_fmt="ue8m0"),
    "fp8 by tensor": RandomFp8({"quant_method": "fp8", "activation_scheme": "static"}),
    "fbgemm": RandomFp8({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, by_row=True),
    "modelopt fp8": RandomFp8({"quant_algo": "FP8", "producer": {"name": "modelopt"}}),
    "modelopt nvfp4": ModelOptNvfp4(),
}


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    """So that every weight is read in several."""
    monkeypatch.setattr(tensor, "_SLICE", 1)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def open_weight(settings, parts, inputs=160, is_transposed=False):
    parts = {name: part.contiguous() for name, part in parts.items() if name != "input_scale"}
    stored = StoredWeight(
        name="up", headers=parts, read=lambda part: parts[part].clone(), in_features=inputs, is_transposed=is_transposed
    )
    return parse_format(settings).open_weight(stored)


def assert_same(weight, expected):
    assert expected.dtype == torch.float32
    assert expected.std() > 0
    assert torch.equal(weight.dequantize(), expected)


@pytest.mark.parametrize("writer", WRITERS.values(), ids=WRITERS)
def test_a_weight_stays_packed_and_decodes_to_the_makers_bits(writer):
    parts, expected = writer(noise(96, 160))
    lazy = open_weight(writer.settings, parts)
    weight = lazy.read()
    assert_same(weight, expected)
    assert (lazy.form, lazy.shape) == (weight.scheme, weight.shape)
    assert weight.nbytes <= 1.15 * sum(part.nbytes for part in parts.values())


def test_mxfp8_decodes_to_the_makers_bits():
    writer = Compressed("mxfp8-quantized", **MX)
    parts, expected = writer(noise(96, 160))
    assert_same(open_weight(writer.settings, parts).read(), expected)


@pytest.mark.parametrize("bits", [3, 4, 8])
def test_sizes_that_fill_no_whole_word_are_read(bits):
    writer = Compressed(PACK, num_bits=bits, strategy="channel", symmetric=False)
    parts, expected = writer(noise(37, 45))
    assert_same(open_weight(writer.settings, parts, 45).read(), expected)


@pytest.mark.parametrize("writer", [W4_ASYMMETRIC, NVFP4, BlockFp8(), WRITERS["compressed fp8 by tensor"]])
def test_a_stack_decodes_to_the_makers_bits(writer):
    parts, expected = writer(noise(3, 48, 160) * torch.tensor([1, 2, 5]).view(3, 1, 1))
    assert_same(open_weight(writer.settings, parts).read(), expected)


@pytest.mark.parametrize(("writer", "shape"), [(GptOssMxfp4(), (3, 160, 48)), (BlockFp8(), (3, 160, 64))])
def test_a_stack_whose_module_keeps_outputs_last_gets_its_inputs_last(writer, shape):
    parts, expected = writer(noise(*shape))
    assert_same(open_weight(writer.settings, parts, is_transposed=True).read(), expected.mT)


def test_gptq_zeros_of_version_1_wrap_round():
    writer = Gptq(version=2)
    parts, _ = writer(noise(96, 160))
    less_one = open_weight(Gptq().settings, parts | {"qzeros": torch.full_like(parts["qzeros"], -1)}).read()
    assert not less_one.parts["zeros"].any()


@pytest.mark.parametrize(("bits", "ones"), [(2, 0x55555555), (4, 0x11111111), (8, 0x01010101)])
def test_a_zero_that_gptqmodel_let_borrow_from_its_neighbour_is_given_back(bits, ones):
    writer = Gptq(bits, version=2)
    parts, _ = writer(noise(96, 160))
    parts["qzeros"] &= -1 << bits  # the first zero of each word is 0
    expected = open_weight(writer.settings, parts).read().dequantize()
    settings = Gptq(bits).settings | {"meta": {"quantizer": ["gptqmodel:2.2.0"]}}
    assert_same(open_weight(settings, parts | {"qzeros": parts["qzeros"] - ones}).read(), expected)


def test_three_bit_zeros_from_gptqmodel_are_read_only_since_it_stores_them_as_others_do():
    parts, expected = Gptq(3)(noise(96, 160))
    old, new = (Gptq(3).settings | {"meta": {"quantizer": [f"gptqmodel:{each}"]}} for each in ("5.8.0", "7.0.0"))
    assert_same(open_weight(new, parts).read(), expected)
    with pytest.raises(FormatError, match=r"3-bit zeros from a GPTQModel before 7\.0"):
        parse_format(old)


@pytest.mark.parametrize(
    ("packing", "writer"),
    [("auto_round", Gptq(version=2)), ("auto_round:auto_gptq", Gptq()), ("auto_round:auto_awq", Awq())],
)
def test_auto_round_has_each_packing_and_settings_by_layer(packing, writer):
    extra = {"model.layers.0.mlp.up_proj": {"group_size": 32}, "lm_head": {"bits": 16, "data_type": "fp"}}
    settings = {"quant_method": "auto-round", "packing_format": packing, "bits": 4, "group_size": 128}
    parts, expected = writer(noise(96, 160))
    assert_same(open_weight(settings | {"extra_config": extra}, parts).read(), expected)


def test_modelopt_may_mix_algorithms_and_give_block_scales_four_dimensions():
    layers = {"a": {"quant_algo": "NVFP4"}, "b": {"quant_algo": "FP8_PB_WO", "weight_block_size": [16, 32]}}
    settings = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    assert parse_format(settings).name == "fp8+nvfp4"
    parts, expected = BlockFp8()(noise(96, 160))
    parts["weight_scale"] = parts.pop("weight_scale_inv")[:, None, :, None]
    assert_same(open_weight(settings, parts).read(), expected)


def filled(value):
    return lambda part: torch.full_like(part.view(torch.uint8), value).view(part.dtype)


@pytest.mark.parametrize(
    ("writer", "part", "change", "message"),
    [
        (Gptq(), "qzeros", None, "lacks its qzeros"),
        (Gptq(), "qzeros", lambda part: part[1:], r"qzeros in the shape \[4, 12\], and not \[5, 12\]"),
        (Gptq(), "qweight", lambda part: part[1:], r"fits none of the .* qweight \[19, 96\]"),
        (Gptq(), "qweight", lambda part: part.long(), "qweight as torch.int64"),
        (Gptq(), "scales", lambda part: part / 0, "not finite in its scales"),
        (Gptq(), "scales", lambda part: part[0], r"not \[groups, outputs\]"),
        (Gptq(), "g_idx", lambda part: part.flip(0), "reordered by g_idx, though the config sets no desc_act"),
        (Gptq(act_order=True), "g_idx", None, "lacks its g_idx"),
        (Gptq(act_order=True), "g_idx", lambda part: part + 1, "does not put 32 inputs in each group"),
        (Gptq(act_order=True), "g_idx", lambda part: part // 2, "does not put 32 inputs in each group"),
        (Awq(), "lora_A", lambda _: torch.ones(1), "not supported, lora_A"),
        (W4, "weight_scale", None, "lacks its weight_scale"),
        (W4, "weight_scale", lambda part: part.T, "fits none"),
        (W4, "weight_shape", lambda part: part - 1, r"weight_shape \[95, 159\]"),
        (W4, "weight_zero_point", lambda _: torch.ones(96, 5, dtype=torch.int8), "says that it is symmetric"),
        (W4_ASYMMETRIC, "weight_zero_point", None, "lacks its weight_zero_point"),
        (W4_ASYMMETRIC, "weight_zero_point", lambda _: torch.full((96, 5), 8).char(), "does not fit in 4 bits"),
        (W4_ACT_ORDER, "weight_g_idx", None, "lacks its weight_g_idx"),
        (NVFP4, "weight_global_scale", None, "lacks its weight_global_scale"),
        (NVFP4, "weight_global_scale", torch.zeros_like, "not finite in its weight_global_scale"),
        (NVFP4, "weight_global_scale", lambda part: part.repeat(2), "more than one weight_global_scale"),
        (NVFP4, "weight_scale", filled(0x7F), "not finite in its weight_scale"),
        (MXFP4, "weight_scale", filled(0xFF), "not finite in its weight_scale"),
        (BlockFp8(), "weight", filled(0xFF), "FP8 codes that are NaN"),
        (BlockFp8(), "weight", lambda part: part.view(torch.float8_e5m2), "weight as torch.float8_e5m2"),
        (BlockFp8(), "weight", lambda part: part.bfloat16(), "weight as torch.bfloat16"),
        (BlockFp8(), "weight_scale", lambda _: torch.ones(1), "has both weight_scale and weight_scale_inv"),
    ],
)
def test_a_missing_or_wrong_part_is_an_error(writer, part, change, message):
    parts, _ = writer(noise(96, 160))
    old = parts.pop(part, None)
    if change:
        parts[part] = change(old)
    with pytest.raises(FormatError, match=f"^up .*{message}"):
        open_weight(writer.settings, parts).read()


def test_shapes_that_fit_two_group_sizes_are_not_guessed_at():
    parts, _ = Gptq()(noise(96, 160))
    with pytest.raises(FormatError, match="fits more than one"):
        open_weight(Gptq().settings | {"dynamic": {".*down_proj": {"group_size": 36}}}, parts)


def with_weights(**fields):
    return W4.settings | {"config_groups": {"only": W4.group | {"weights": W4.group["weights"] | fields}}}


def with_transform(location):
    return W4.settings | {"transform_config": {"config_groups": {"R4": {"apply": [{"location": location}]}}}}


AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(({"quant_method": name}, f"with {name},") for name in ("bitsandbytes", "exl3", "hqq", "torchao", "quark")),
        ({"load_in_4bit": True}, "with bitsandbytes"),
        ({"bits": 4}, "does not name"),
        (Awq().settings | {"version": "GEMV"}, "AWQ version is gemv"),
        (Awq().settings | {"backend": "llm-awq"}, "AWQ version is llm-awq"),
        (Awq().settings | {"bits": 8}, "AWQ number of bits is 8"),
        (Gptq().settings | {"checkpoint_format": "marlin"}, "GPTQ format is marlin"),
        (Gptq().settings | {"pack_dtype": "int16"}, "pack_dtype is int16"),
        (Gptq().settings | {"dynamic": {"+:.*": {"bits": 5}}}, "bits is 5"),
        (Gptq().settings | {"adapter": {"name": "lora"}}, "adapter"),
        (Gptq().settings | {"group_size": 0}, "malformed"),
        (Gptq().settings | {"bits": "4"}, "malformed"),
        ({"quant_method": "gptq"}, "lack 'bits'"),
        (AUTO_ROUND | {"packing_format": "auto_round:llm_compressor"}, "packing_format is auto_round:llm_compressor"),
        (AUTO_ROUND | {"extra_config": {"lm_head": {"data_type": "mx_fp"}}}, "data_type is mx_fp"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "rotation_config"),
        (W4.settings | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity format is sparse-24-bitmask"),
        (Compressed("marlin-24", num_bits=4).settings, "format is marlin-24"),
        (Compressed("dense", num_bits=4).settings, "format is dense"),
        (with_transform("input"), "online transform, R4 at input"),
        (with_weights(type="codebook"), "is codebook"),
        (with_weights(num_bits=7), "bits is 7"),
        (with_weights(type="float", symmetric=False), "floats with zero points"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "malformed"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo is NVFP4_AWQ"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "pre_quant_scale": True}, "pre_quant_scale"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused_by_name(settings, message):
    with pytest.raises(FormatError, match=message):
        parse_format(settings)


def test_what_leaves_the_weights_meaning_alone_is_accepted():
    assert parse_format(with_transform("weight_input") | {"sparsity_config": {"format": "dense"}}).name == "int4"
    assert parse_format({"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8}}) is None
    assert parse_format({"quant_algo": None, "kv_cache_quant_algo": "FP8"}) is None
