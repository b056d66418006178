"""Quantised safetensors checkpoints as whole models: through stages, in estimates, in shards, and from a Hub."""

import json
import re
import threading
import weakref
from functools import cache

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Gemma3Config
from transformers.core_model_loading import Chunk, Interleave, Transpose, WeightConverter

from tests.pipeline.model.driver import CPU, load, load_pipeline, random_sequences, worst_error
from tests.pipeline.model.editing import edit_json, edit_tensors, shard
from tests.pipeline.model.test_profile import held_bytes
from tests.support.hub import REPOSITORY
from tests.support.models import Oracle, save_tiny_model
from tests.support.quantized import (
    LINEARS,
    Awq,
    BlockFp8,
    Compressed,
    GptOssMxfp4,
    Gptq,
    ModelOptNvfp4,
    Transposed,
    write_quantized,
)
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.errors import ModelError
from towline.pipeline.memory_estimate import estimate
from towline.pipeline.model import hf_weights
from towline.pipeline.model.hf_quantization import quantization_name
from towline.pipeline.model.meta_model import build_meta_model
from towline.pipeline.model.metadata import load_metadata
from towline.pipeline.model.sources import open_weights
from towline.pipeline.quantization.tensor import Concatenated, QuantizedTensor, dequantize
from towline.pipeline.stage import StageOptions
from towline.pipeline.tensor_parallel.group import ShardGroup
from towline.pipeline.tensor_parallel.sharding import shard_model

OPTIONS = StageOptions(CPU, backend="reference")
SEQUENCES = random_sequences((21, 3))
SIZES = {"num_hidden_layers": 2, "intermediate_size": 128}
W4 = Compressed("pack-quantized", num_bits=4, group_size=32, symmetric=False)
FP8 = Compressed("float-quantized", type="float", strategy="channel")
NVFP4 = Compressed("nvfp4-pack-quantized", num_bits=4, type="float", strategy="tensor_group", group_size=16)
MIXED = W4.settings | {"format": "mixed-precision", "config_groups": {"a": W4.group, "b": FP8.group}}
DYNAMIC = Gptq().settings | {"dynamic": {r"+:.*\.down_proj": {"bits": 8, "group_size": 64}, r"-:.*\.o_proj": {}}}
STACKS = r".*experts\.(gate_up|down)_proj"
UP = "model.layers.1.mlp.up_proj"
GATE_UP = "model.layers.1.mlp.experts.gate_up_proj"

# The architecture, the writers, and the settings if they are not the first writer's.
MODELS = {
    "awq with biases": ("qwen2", Awq(), None),
    "gptq with act-order and a head": ("llama", {f"{LINEARS}|lm_head.weight": Gptq(act_order=True)}, None),
    "gptq with overrides": ("llama", {".*down_proj.*": Gptq(8, 64), ".*o_proj.*": None, LINEARS: Gptq()}, DYNAMIC),
    "gptq for Conv1D": ("gpt2", {r".*\.c_\w+\.weight": Transposed(Gptq())}, None),
    "fp8 for Conv1D": ("gpt2", {r".*\.c_\w+\.weight": BlockFp8((64, 32))}, None),
    "a tied and scaled embedding": ("gemma3_text", {f"{LINEARS}|.*embed_tokens.weight": W4}, None),
    "a hybrid in a wrapper": ("qwen3_5", {r".*language_model\.layers.*_proj(_qkv|_z)?\.weight": W4}, None),
    "awq experts": ("mixtral", Awq(), None),
    "gptq experts with act-order": ("qwen3_moe", Gptq(act_order=True), None),
    "fp8 experts": ("qwen3_moe", BlockFp8(), None),
    "nvfp4 experts": ("qwen3_moe", NVFP4, None),
    "modelopt experts": ("qwen3_moe", ModelOptNvfp4(), None),
    "gates unlike ups": ("qwen3_moe", {r".*0\.mlp.*up_proj.*": None, ".*up_proj.*": FP8, LINEARS: W4}, MIXED),
    "stacked experts": ("granitemoe", {r".*put_linear\.weight": FP8}, None),
    "gpt-oss": ("gpt_oss", {STACKS: GptOssMxfp4()}, None),
    "gpt-oss in fp8": ("gpt_oss", {STACKS: BlockFp8((64, 32))}, None),
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """Gives a checkpoint of an architecture, which no test may change."""

    @cache
    def save(architecture):
        extra = {"mixtral": {"num_local_experts": 12}, "qwen3_moe": {"moe_intermediate_size": 64}}.get(architecture, {})
        if architecture == "qwen3_5":
            extra = {"layer_types": ["linear_attention", "full_attention"]}
        return save_tiny_model(tmp_path_factory.mktemp(architecture), architecture, **SIZES, **extra)

    return save


@pytest.fixture
def write(plain, tmp_path):
    return lambda architecture, *how: write_quantized(plain(architecture), tmp_path, *how)


def weights_of(folder, rank=None):
    checkpoint = Checkpoint(str(folder))
    model = build_meta_model(checkpoint)
    if rank is not None:
        model = shard_model(model, ShardGroup(rank, OPTIONS.create_backend(checkpoint, 2).platform))
    return open_weights(checkpoint, model)


def read_all(source):
    return {name: weight for names, weight in source.read(source.model.weights) for name in names}


def form(weight):
    if isinstance(weight, Concatenated):
        return [form(part) for part in weight.parts]
    return weight.shape, weight.nbytes, weight.scheme if isinstance(weight, QuantizedTensor) else weight.dtype


@pytest.mark.parametrize("case", MODELS.values(), ids=MODELS)
def test_two_stages_match_the_decoded_model_and_hold_what_was_estimated(write, case):
    packed, decoded = write(*case)
    stages = load_pipeline(packed, (0, 1, 2), backend="reference")
    assert worst_error(stages, Oracle(decoded), SEQUENCES, decodes=2) < 2e-3
    assert not any(stage.slow_paths for stage in stages)
    checkpoint = Checkpoint(str(packed))
    (profile,) = estimate(checkpoint, OPTIONS, [1 << 30])
    stored = {key: checkpoint.stored(key).nbytes for key in checkpoint.tensor_files}
    for index, stage in enumerate(stages):
        assert profile.weight_bytes(stage.layers) == held_bytes(stage)
        own = re.compile(rf"(model\.(language_model\.)?layers|transformer\.h)\.{index}\.")
        assert profile.layer_bytes[index] < 1.15 * sum(size for key, size in stored.items() if own.match(key))
    source = open_weights(checkpoint, build_meta_model(checkpoint))
    assert all(form(source.describe(name)) == form(weight) for name, weight in read_all(source).items())


@pytest.mark.parametrize("name", ["gptq experts with act-order", "gpt-oss"])
def test_the_default_backend_matches_too(write, name):
    packed, decoded = write(*MODELS[name])
    assert worst_error(load_pipeline(packed, (0, 1, 2)), Oracle(decoded), SEQUENCES, decodes=2) < 2e-3


@pytest.mark.parametrize("writers", [{LINEARS: Awq()}, {}], ids=["quantised", "plain"])
def test_experts_are_read_one_at_a_time_into_their_stack(write, writers):
    source = weights_of(write("mixtral", writers, Awq().settings)[0])
    read, alive, counts = source._checkpoint.read_tensor, weakref.WeakValueDictionary(), []

    def counting(key):
        counts.append(len(alive))
        alive[key] = tensor = read(key)
        return tensor

    source._checkpoint.read_tensor = counting
    list(source.read([GATE_UP]))
    assert len(counts) >= 24
    assert max(counts) < 3


def test_a_model_that_compressed_tensors_saved_with_several_groups_is_read(plain, tmp_path):
    folder, _ = write_quantized(plain("llama"), tmp_path, {}, {"quant_method": "replaced below"})
    model = AutoModelForCausalLM.from_pretrained(plain("llama"))
    groups = {
        "attention": {"targets": [r"re:.*self_attn\..*_proj"], "weights": {"num_bits": 8, "strategy": "channel"}},
        "others": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}},
    }
    config = QuantizationConfig(config_groups=groups, ignore=["lm_head", r"re:.*0\.mlp\.up_proj"])
    apply_quantization_config(model, config, show_progress=False)
    for name, scales in model.named_parameters():
        if name.endswith("weight_scale"):
            scales.data.uniform_(0.02, 0.06)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)

    weights = read_all(weights_of(folder))
    assert all(torch.equal(dequantize(weight), model.get_parameter(name)) for name, weight in weights.items())
    assert sum(isinstance(weight, QuantizedTensor) for weight in weights.values()) == 13
    assert quantization_name(Checkpoint(str(folder))) == "int4+int8"


@pytest.mark.parametrize(
    ("writer", "file", "settings", "name"),
    [
        (Gptq(), "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False}, "gptq"),
        (Awq(), "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}, "awq"),
        (ModelOptNvfp4(), "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}, "nvfp4"),
    ],
)
def test_settings_may_be_in_a_file_of_their_own(write, writer, file, settings, name):
    packed, decoded = write("llama", writer)
    with edit_json(packed / "config.json") as config:
        del config["quantization_config"]
    (packed / file).write_text(json.dumps(settings))
    assert quantization_name(Checkpoint(str(packed))) == name
    assert quantization_name(Checkpoint(str(decoded))) is None
    expected = load_file(decoded / "model.safetensors")
    assert all(torch.equal(dequantize(each), expected[key]) for key, each in read_all(weights_of(packed)).items())


@pytest.mark.parametrize(("base_name", "stem"), [(None, "gptq_model-4bit-32g"), ("llama-4bit", "llama-4bit")])
def test_weights_are_found_under_the_name_that_auto_gptq_gave_them(write, base_name, stem):
    packed, decoded = write("llama", Gptq())
    with edit_json(packed / "config.json") as config:
        settings = config.pop("quantization_config") | {"model_file_base_name": base_name}
    (packed / "quantize_config.json").write_text(json.dumps(settings))
    (packed / "model.safetensors").rename(packed / f"{stem}.safetensors")
    expected = load_file(decoded / "model.safetensors")
    assert all(torch.equal(dequantize(each), expected[key]) for key, each in read_all(weights_of(packed)).items())


@pytest.mark.parametrize("field", ["max_position_embeddings", "num_hidden_layers"])
def test_a_huge_claim_in_a_config_is_refused_before_the_model_is_built(write, field):
    packed, _ = write("llama", Gptq())
    with edit_json(packed / "config.json") as config:
        config[field] = 10**10
    with pytest.raises(ModelError, match=r"its config claims .*10,000,000,000"):
        weights_of(packed)


@pytest.mark.parametrize("linears", [(["gate_proj", "up_proj"], ["down_proj"]), (["input_linear"], ["output_linear"])])
def test_experts_that_a_quantiser_unstacked_are_stacked_again(plain, tmp_path, linears):
    source, _ = write_quantized(plain("granitemoe"), tmp_path / "unstacked", {}, W4.settings)
    with edit_tensors(source) as tensors:
        for key in [key for key in tensors if "put_linear" in key]:
            names = linears["output" in key]
            for index, expert in enumerate(tensors.pop(key)):
                for name, matrix in zip(names, expert.chunk(len(names)), strict=True):
                    tensors[f"{key.rsplit('.', 2)[0]}.experts.{index}.{name}.weight"] = matrix.clone()
    unstacked, _ = write_quantized(source, tmp_path / "each", {".*experts.*": W4})
    stacked, _ = write_quantized(plain("granitemoe"), tmp_path / "whole", {r".*put_linear\.weight": W4})
    found, expected = (read_all(weights_of(folder)) for folder in (unstacked, stacked))
    assert all(torch.equal(dequantize(found[name]), dequantize(expected[name])) for name in expected)


def test_a_converter_may_split_and_reorder_packed_outputs_but_not_transpose_them(plain, tmp_path, monkeypatch):
    source, _ = write_quantized(plain("llama"), tmp_path / "fused", {}, W4.settings)
    with edit_tensors(source) as tensors:
        for prefix in "model.layers.0.mlp", "model.layers.1.mlp":
            halves = [tensors.pop(f"{prefix}.{name}_proj.weight") for name in ("gate", "up")]
            tensors[f"{prefix}.gate_up_proj.weight"] = torch.cat(halves)
    packed, decoded = write_quantized(source, tmp_path, Gptq(act_order=True))
    converters = [
        WeightConverter("mlp.gate_up_proj.weight", ["mlp.gate_proj.weight", "mlp.up_proj.weight"], [Chunk(dim=0)]),
        WeightConverter("q_proj.weight", "q_proj.weight", [Interleave(dim=0)]),
    ]
    monkeypatch.setattr(hf_weights, "get_model_conversion_mapping", lambda model: converters)
    source, expected = weights_of(packed), read_all(weights_of(decoded))
    for name, weight in read_all(source).items():
        assert torch.equal(dequantize(weight), expected[name])
        assert form(source.describe(name)) == form(weight)
    converters.append(WeightConverter("o_proj.weight", "o_proj.weight", [Transpose()]))
    with pytest.raises(ModelError, match="cannot be converted by Transpose"):
        read_all(weights_of(packed))


def test_a_stage_downloads_only_its_own_tensors_in_few_requests(write, hub):
    packed, _ = write(*MODELS["modelopt experts"])
    hub.publish(packed)
    checkpoint = Checkpoint(REPOSITORY)
    own = [key for key in checkpoint.tensor_files if key.startswith(("model.layers.1.", "model.norm", "lm_head"))]
    hub.weights_sent, hub.ranges = 0, []
    load(checkpoint, (1, 2), backend="reference")
    assert hub.weights_sent == sum(checkpoint.stored(key).nbytes for key in own)
    assert len(hub.ranges) <= 6


def test_an_estimate_fetches_the_shards_headers_side_by_side_and_no_tensor(write, hub):
    packed = shard(write("llama", Awq())[0])
    hub.publish(packed)
    checkpoint = Checkpoint(REPOSITORY)
    together, seen = threading.Barrier(len(checkpoint.files), timeout=20), set()

    def meet(method, path):
        if method == "GET" and path.endswith(".safetensors") and path not in seen:
            seen.add(path)
            together.wait()

    hub.intercept = meet
    assert estimate(checkpoint, OPTIONS, [1 << 30]) == estimate(Checkpoint(str(packed)), OPTIONS, [1 << 30])
    assert len(seen) == 4
    assert not together.broken
    assert hub.weights_sent == sum(
        8 + int.from_bytes((packed / file).read_bytes()[:8], "little") for file in checkpoint.files
    )


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}, "bitsandbytes"),
        ({"quantization": {"bits": 4, "group_size": 64}, "quantization_config": {"bits": 4, "group_size": 64}}, "mlx"),
        (Gemma3Config().to_dict() | {"text_config": {"quantization_config": {"quant_method": "hqq"}}}, "hqq"),
    ],
)
def test_another_method_is_refused_by_name_before_any_weights_are_fetched(folder, hub, fields, name):
    with edit_json(folder / "config.json") as config:
        config.update(fields)
    hub.publish(folder)
    with pytest.raises(ModelError, match=f"Cannot serve {REPOSITORY}: it is quantised with {name}, .* Choose the 16"):
        load_metadata(Checkpoint(REPOSITORY))
    assert hub.weights_sent == 0


def without(*keys):
    return lambda tensors: [tensors.pop(key) for key in list(tensors) if key.startswith(keys)]


def unstacking(tensors):
    without(f"{GATE_UP}_blocks", f"{GATE_UP}_scales")(tensors)
    adding("model.layers.1.mlp.experts.0.gate_proj.qweight")(tensors)


def adding(key):
    return lambda tensors: tensors.update({key: torch.ones(64)})


@pytest.mark.parametrize(
    ("architecture", "writers", "change", "message"),
    [
        ("llama", Awq(), without(f"{UP}.qweight"), f"{UP} lacks its qweight"),
        ("llama", BlockFp8(), without(f"{UP}.weight_scale_inv"), "float8_e4m3fn, but it has no scales"),
        ("llama", Awq(), adding("model.layers.1.mlp.act_fn.scales"), "ScaledActivation"),
        ("llama", ModelOptNvfp4(), adding(f"{UP}.pre_quant_scale"), f"inputs by {UP}.pre_quant_scale"),
        ("llama", FP8, adding("model.norm.weight_scale"), "model.norm.weight is quantised, and is no matrix"),
        ("qwen3_moe", Awq(), without("model.layers.1.mlp.experts.2.up"), "for 3 experts where its config implies 4"),
        ("qwen3_moe", {r".*experts\.2.*": None, LINEARS: Awq()}, without(), "quantised in different ways"),
        ("gpt_oss", {STACKS: GptOssMxfp4()}, unstacking, "stored one by one, as in .*experts.0.gate_proj.qweight"),
        ("gpt_oss", {STACKS: GptOssMxfp4()}, without(f"{GATE_UP}_scales"), f"{GATE_UP} lacks its"),
    ],
)
def test_a_flaw_that_headers_show_is_refused_before_any_download(write, architecture, writers, change, message):
    packed, _ = write(architecture, writers)
    with edit_tensors(packed) as tensors:
        change(tensors)
    checkpoint = Checkpoint(str(packed))
    checkpoint.download = lambda *_: pytest.fail("it began to download")
    with pytest.raises(ModelError, match=message):
        load(checkpoint, (1, 2), backend="reference")


def test_a_flaw_in_the_data_names_its_weight(write):
    packed, _ = write("llama", BlockFp8())
    with edit_tensors(packed) as tensors:
        tensors[f"{UP}.weight"].view(torch.uint8)[70, 3] = 0x7F
    with pytest.raises(ModelError, match=f"Cannot load .*: {UP} has FP8 codes that are NaN"):
        load(packed, (1, 2), backend="reference")


@pytest.mark.parametrize("name", ["awq with biases", "nvfp4 experts", "gates unlike ups"])
def test_a_shards_part_of_a_packed_weight_is_its_part_of_the_decoded_one(write, name):
    packed, decoded = write(*MODELS[name])
    expected = read_all(weights_of(decoded))
    for rank in range(2):
        source = weights_of(packed, rank)
        for key, weight in read_all(source).items():
            if cut := source.model.weights[key].slice:
                assert torch.equal(dequantize(cut.take(weight)), cut.take(expected[key]))
                assert form(cut.take(source.describe(key))) == form(cut.take(weight))


@pytest.mark.parametrize(
    ("writer", "reason"),
    [(Gptq(act_order=True), "stored in another order"), (Gptq(group_size=48), "stored in runs of 96")],
)
def test_inputs_that_cannot_be_cut_are_refused_by_the_estimate(write, writer, reason):
    checkpoint = Checkpoint(str(write("llama", writer)[0]))
    checkpoint.read_tensor = lambda *_: pytest.fail("it read a tensor")
    with pytest.raises(ModelError, match=f"o_proj.weight of .* GPTQ: each shard needs 32 of its 64 .*{reason}. Leave"):
        estimate(checkpoint, OPTIONS, [1 << 30], 2)
