"""Adapters that PEFT wrote, merged into split stages, against PEFT's own merge."""

import copy
import json
import shutil
from contextlib import contextmanager

import peft
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from tokenizers import normalizers

from tests.pipeline.model.driver import CPU, load, random_sequences, run_sequences, worst_error
from tests.pipeline.model.editing import edit_json, flip_byte
from tests.support.adapters import merged_oracle, save_adapter
from tests.support.gguf import tiny_gguf
from tests.support.hub import REPOSITORY
from tests.support.models import Oracle, save_tiny_model, tiny_tokenizer
from towline.comm.messages import Identity
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.checkpoint.fingerprint import fingerprint, identify
from towline.pipeline.errors import ModelError
from towline.pipeline.memory_estimate import estimate
from towline.pipeline.model.meta_model import build_meta_model
from towline.pipeline.model.metadata import load_metadata
from towline.pipeline.model.sources import open_weights
from towline.pipeline.stage import StageOptions

SEQUENCES = random_sequences((12, 3))
CONFIG, FILE = "adapter_config.json", "adapter_model.safetensors"
Q = "base_model.model.model.layers.0.self_attn.q_proj"
ALL = {"target_modules": "all-linear"}
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
PATTERNS = {"rank_pattern": {"q_proj": 2, "1.mlp.up_proj": 3}, "alpha_pattern": {"^model.layers.1.*v_proj": 20}}
TIED = {"tie_word_embeddings": True}
CASES = {
    "rsLoRA and patterns": ("llama", {}, ALL | PATTERNS | {"use_rslora": True}),
    "DoRA, embedding and head": ("llama", {}, {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True}),
    "fan_in_fan_out": ("gpt2", {}, ALL | {"fan_in_fan_out": True}),
    "biases": ("qwen2", {}, {"lora_bias": True, "bias": "all"}),
    "a copy of a tied head": ("qwen3", TIED, {"modules_to_save": ["lm_head", "norm"]}),
    "a copy that stays tied": ("llama", TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "experts and router": ("qwen3_moe", {}, {"target_modules": ["gate_proj", "up_proj", "down_proj", "gate"]}),
    "transposed experts": ("gpt_oss", {"intermediate_size": 64}, EXPERTS),
    "a hybrid with a tower, under other names": ("qwen3_5", {"num_hidden_layers": 4}, ALL),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("base"), dtype=torch.bfloat16, num_hidden_layers=2)


@pytest.fixture(scope="module")
def saved(base, tmp_path_factory):
    return save_adapter(base, tmp_path_factory.mktemp("adapter"), target_modules=["q_proj", "o_proj", "down_proj"])


@pytest.fixture
def adapter(saved, tmp_path):
    """A copy to change."""
    return shutil.copytree(saved, tmp_path / "adapter")


def adapted(model, adapter):
    return Checkpoint(str(model), adapter=str(adapter))


def stages(checkpoint, backend="reference", **options):
    end = checkpoint.config.get_text_config().num_hidden_layers
    return [load(checkpoint, layers, backend=backend, **options) for layers in ((0, 1), (1, end))]


def weights_of(checkpoint):
    source = open_weights(checkpoint, build_meta_model(checkpoint))
    return {name: weight for names, weight in source.read(source.model.weights) for name in names}


@contextmanager
def edit_adapter(folder):
    tensors = load_file(folder / FILE, backend="pread")
    yield tensors
    save_file(tensors, folder / FILE)


@pytest.mark.parametrize("case", CASES)
def test_split_stages_match_pefts_own_merge(tmp_path, case):
    architecture, config, lora = CASES[case]
    model = save_tiny_model(tmp_path / "model", architecture, **{"num_hidden_layers": 2} | config)
    adapter = save_adapter(model, tmp_path / "adapter", **lora)
    merged, ids = merged_oracle(model, adapter), SEQUENCES[0]
    assert (merged.logprobs(ids) - Oracle(model).logprobs(ids)).abs().max() > 0.3
    assert worst_error(stages(adapted(model, adapter)), merged, SEQUENCES) < 3e-4


def test_a_cpu_keeps_a_change_that_16_bits_would_round_away_and_counts_the_memory_for_it(base, tmp_path):
    adapter = save_adapter(base, tmp_path, size=1e-3, **ALL)
    checkpoint, exact, rounded = adapted(base, adapter), merged_oracle(base, adapter), merged_oracle(base, adapter)
    rounded.model.bfloat16().float()
    loaded = stages(checkpoint, "auto")
    assert worst_error(loaded, exact, SEQUENCES) < 1e-4 < 1e-2 < worst_error(loaded, rounded, SEQUENCES)
    if loaded[0]._backend.name == "cpu":  # the reference holds every weight in float32
        plain, merged = (estimate(each, StageOptions(CPU), [0])[0] for each in (Checkpoint(str(base)), checkpoint))
        assert merged.layer_bytes[0] == pytest.approx(2 * plain.layer_bytes[0], rel=0.01)
        assert merged.head_bytes == plain.head_bytes


def test_in_16_bits_the_weights_are_those_of_pefts_merge_in_16_bits(base, saved):
    theirs = merged_oracle(base, saved, torch.bfloat16).model.model.layers[1].state_dict()
    ours = load(adapted(base, saved), (1, 2), backend="reference", dtype="bfloat16").model.layers[1].state_dict()
    torch.testing.assert_close(ours, theirs, rtol=2**-7, atol=1e-7)  # a tie may round either way
    assert sum(int((ours[name] != theirs[name]).sum()) for name in theirs) <= 3


def test_quantize_rounds_the_merged_weights(base, saved, tmp_path):
    merged = shutil.copytree(base, tmp_path / "merged")
    save_file(weights_of(adapted(base, saved)), merged / "model.safetensors")
    ours, theirs = (stages(each, quantize="int8") for each in (adapted(base, saved), Checkpoint(str(merged))))
    assert torch.equal(*(torch.cat(run_sequences(each, SEQUENCES)) for each in (ours, theirs)))
    error = worst_error(ours, merged_oracle(base, saved), SEQUENCES)
    assert 1e-3 < error < worst_error(ours, Oracle(base), SEQUENCES) / 4


def test_experts_are_merged_the_way_round_that_their_release_of_peft_had_them(tmp_path):
    """Here `gate_up_proj` is square, so only the version can tell."""
    model = save_tiny_model(tmp_path / "model", "qwen3_moe", num_hidden_layers=1)
    adapter = save_adapter(model, tmp_path / "adapter", **EXPERTS)
    expected = weights_of(adapted(model, adapter))
    with edit_adapter(adapter) as tensors:
        for key in [key for key in tensors if "experts" in key and "lora_A" in key]:
            a, b = tensors[key].unflatten(0, (4, -1)), tensors[other := key.replace("_A", "_B")].unflatten(1, (-1, 4))
            tensors[key] = b.permute(2, 1, 0).flatten(0, 1).contiguous()
            tensors[other] = a.permute(2, 1, 0).flatten(1).contiguous()
    with edit_json(adapter / CONFIG) as config:
        config["peft_version"] = "0.18.1"
    torch.testing.assert_close(weights_of(adapted(model, adapter)), expected)
    with edit_json(adapter / CONFIG) as config:
        del config["peft_version"]
    with pytest.raises(ModelError, match="Put the peft_version"):
        weights_of(adapted(model, adapter))


def test_a_stage_downloads_only_its_own_part_of_an_adapter_and_starts_again_without_the_hub(
    hub, base, saved, monkeypatch
):
    commit = hub.publish(saved)
    checkpoint, tensors = adapted(base, REPOSITORY), load_file(saved / FILE)
    hub.weights_sent = 0
    load(checkpoint, (1, 2), backend="reference")
    assert hub.weights_sent == sum(tensor.nbytes for key, tensor in tensors.items() if ".layers.1." in key)
    assert checkpoint.adapter.pinned == f"{REPOSITORY}@{commit}"
    with pytest.raises(ModelError, match=r"no revision 'other'. Put after the @"):
        adapted(base, f"{REPOSITORY}@other")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for name in REPOSITORY, checkpoint.adapter.pinned:
        assert identify(adapted(base, name)) == identify(adapted(base, saved))


def test_the_fingerprint_covers_what_decides_the_merge_and_nothing_else(base, adapter):
    def current():
        return fingerprint(identify(adapted(base, adapter)))

    seen = {fingerprint(identify(Checkpoint(str(base)))), current()}
    with edit_json(adapter / CONFIG) as config:
        config |= {"lora_dropout": 0.1, "peft_version": "0.1.0", "target_modules": config["target_modules"][::-1]}
    assert current() in seen
    with edit_json(adapter / CONFIG) as config:
        config["lora_alpha"] = 9
    seen.add(current())
    identify(started := adapted(base, adapter))
    flip_byte(adapter / FILE, -1)
    with pytest.raises(ModelError, match="has changed since this worker started"):
        weights_of(started)
    assert len(seen | {current()}) == 4


@pytest.mark.parametrize("form", ["whole", "template inline", "no vocabulary"])
def test_the_tokenizer_that_a_trainer_saved_beside_an_adapter_is_served(base, adapter, hub, monkeypatch, form):
    plain, before = load_metadata(Checkpoint(str(base))), adapted(base, adapter).adapter.digest
    trained = copy.deepcopy(tiny_tokenizer())
    trained.eos_token, trained.chat_template = "<|im_start|>", "Q: {{ messages[0].content }}{{ eos_token }}"
    trained.backend_tokenizer.normalizer = normalizers.Lowercase()
    trained.save_pretrained(adapter, save_jinja_files=form != "template inline")
    if form != "whole":
        (adapter / "tokenizer.json").unlink()
    hub.publish(adapter)
    online = adapted(base, REPOSITORY)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    checkpoint = adapted(base, adapter)
    metadata = load_metadata(checkpoint)
    assert (metadata.chat_template, metadata.special_tokens["eos_token"]) == (trained.chat_template, "<|im_start|>")
    assert metadata.eos_ids == sorted([*plain.eos_ids, trained.eos_token_id])
    assert ("Lowercase" in metadata.tokenizer_json) == (form == "whole")
    assert before != checkpoint.adapter.digest == online.adapter.digest == adapted(base, REPOSITORY).adapter.digest
    (adapter / "tokenizer_config.json").write_text('{"eos_token": "<new>"}' if form != "whole" else "{")
    with pytest.raises(ModelError, match=r"The tokenizer of .* has changed since this worker started"):
        identify(checkpoint)
    with pytest.raises(ModelError, match=r"Cannot read the tokenizer of .* delete its files"):
        adapted(base, adapter)


def test_a_model_with_no_adapter_has_the_fingerprint_that_stored_jobs_know_it_by():
    identity = Identity(config="c", tokenizer="t", code=None, weights="w", source="folder")
    assert fingerprint(identity) == "fp_595714753318fca7d3292de24b47ca9e"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"peft_type": "IA3"}, "its peft_type is 'IA3'"),
        ({"init_lora_weights": "pissa_niter_4"}, "'pissa_niter_4', so it was trained against base weights"),
        ({"alora_invocation_tokens": [5]}, "activated LoRA"),
        ({"layer_replication": [[0, 2]]}, "it sets 'layer_replication'"),
        ({"use_next_years_lora": True}, "it sets 'use_next_years_lora'"),
        ({"r": 0}, r"Cannot read adapter_config.json .*\$.r"),
        ({"lora_alpha": float("nan")}, r"Cannot read adapter_config.json .*\$.lora_alpha"),
        ({"rank_pattern": {"(": 1}}, "Cannot read adapter_config.json .*pattern"),
        ({"r": 4}, r"has the shape \[8, \d+\], where \[4, \d+\] would fit"),
        ({"use_dora": True}, "not the A, B and magnitude"),
        ({"exclude_modules": ["q_proj"]}, "its config does not target .*q_proj"),
    ],
)
def test_a_config_that_cannot_be_merged_exactly_is_refused_by_name(base, adapter, changes, words):
    with edit_json(adapter / CONFIG) as config:
        config |= changes
    with pytest.raises(ModelError, match=words):
        load_metadata(adapted(base, adapter))


@pytest.mark.parametrize(
    ("key", "tensor", "words"),
    [
        ("base_model.model.score.weight", torch.ones(2, 64), "score.weight matches no layer"),
        (f"{Q.replace('.0.', '.2.')}.lora_A.weight", torch.ones(8, 64), "layers.2.* matches no layer"),
        (f"{Q}.lora_A.weight", torch.ones(8, 32), "would fit. Serve it on the model that it was trained on, which"),
        ("base_model.model.lm_head.weight", torch.ones(513, 64), "If tokens were added"),
        (f"{Q}.lora_B.bias", torch.ones(64), "q_proj has no bias"),
        (f"{Q}.lora_A.weight", torch.ones(8, 64, dtype=torch.int8), "is stored as torch.int8"),
        (f"{Q}.lora_A.weight", torch.full((8, 64), torch.nan), "infinite or NaN"),
        ("lora_unet.down", torch.ones(1), "does not start with base_model.model."),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused_by_name(base, adapter, key, tensor, words):
    with edit_adapter(adapter) as tensors:
        tensors[key] = tensor
    with pytest.raises(ModelError, match=words):
        weights_of(adapted(base, adapter))


def test_a_base_that_the_adapter_cannot_go_into_is_refused(base, saved, llama, tmp_path):
    with pytest.raises(ModelError, match=r"it targets model.layers.3.\S+, and has no tensors for that"):
        load_metadata(adapted(llama, saved))
    with pytest.raises(ModelError, match=r"is stored as GGUF, .* add --quantize"):
        load_metadata(adapted(tiny_gguf().write(tmp_path / "m.gguf"), saved))
    with edit_json(shutil.copytree(base, tmp_path / "awq") / "config.json") as config:
        config["quantization_config"] = {"quant_method": "awq", "bits": 4, "group_size": 32}
    with pytest.raises(ModelError, match=r"is stored as awq, .* add --quantize"):
        load_metadata(adapted(tmp_path / "awq", saved))
    tied = save_tiny_model(tmp_path / "tied", num_hidden_layers=1, **TIED)
    with pytest.raises(ModelError, match=r"lm_head.weight, which is tied to model.embed_tokens.weight"):
        load_metadata(adapted(tied, save_adapter(tied, tmp_path / "head", target_modules=["lm_head"])))


def test_experts_that_were_adapted_one_by_one_are_refused(adapter, tmp_path):
    model = save_tiny_model(tmp_path / "model", "mixtral", num_hidden_layers=1)
    key = "base_model.model.model.layers.0.block_sparse_moe.experts.0.w1.lora_A.weight"
    save_file({key: torch.ones(8, 64)}, adapter / FILE)
    with pytest.raises(ModelError, match=r"w1.lora_A.weight is for a matrix that transformers stacks"):
        load_metadata(adapted(model, adapter))


def test_an_adapter_that_is_named_as_the_model_is_pointed_to_its_flag(base, adapter, hub):
    for _ in "without the base's config", "with it":
        hub.publish(adapter)
        for name in str(adapter), REPOSITORY:
            with pytest.raises(ModelError, match=r"an adapter.* --adapter"):
                Checkpoint(name)
        shutil.copy(base / "config.json", adapter)


def test_files_that_are_no_safetensors_lora_are_refused(base, adapter, tmp_path):
    with pytest.raises(ModelError, match=r"it has no adapter_config.json"):
        adapted(base, base)
    (adapter / FILE).rename(adapter / "adapter_model.bin")
    with pytest.raises(ModelError, match=r"pickled adapter_model.bin is never read"):
        adapted(base, adapter)
    with pytest.raises(ModelError, match="its peft_type is 'LOHA'"):
        adapted(base, save_adapter(base, tmp_path / "loha", peft.LoHaConfig, target_modules=["q_proj"]))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_windows_saved_is_the_same_adapter(base, saved, adapter, encoding):
    (adapter / CONFIG).write_text(json.dumps(json.loads((saved / CONFIG).read_text())), encoding)
    assert adapted(base, adapter).adapter.digest == adapted(base, saved).adapter.digest
