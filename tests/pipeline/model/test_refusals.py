"""What cannot be served exactly is refused by name."""

import shutil

import pytest
import torch
from transformers import CONFIG_MAPPING
from transformers.models.llama import modeling_llama

from tests.pipeline.model.driver import load
from tests.pipeline.model.editing import edit_json
from tests.support.models import save_tiny_model
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.errors import ModelError
from towline.pipeline.model.metadata import read_metadata


@pytest.mark.parametrize(
    ("architecture", "config", "reason"),
    [
        ("bloom", {}, "no position ids"),
        ("gpt_neo", {}, "attention interface"),
        ("falcon", {"alibi": True}, "mask|attention interface"),
        ("xglm", {}, "mask"),
        ("t5", {}, "encoder-decoder"),
        ("vit", {}, "not a causal language model"),
        ("bert", {}, "not causal"),
        ("llama", {"is_causal": False}, "not causal"),
    ],
)
def test_an_architecture_is_refused_from_its_config_alone(llama, tmp_path, architecture, config, reason):
    shutil.copytree(llama, tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.safetensors").write_bytes(b"")
    CONFIG_MAPPING[architecture](**config).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=f"architecture, {architecture}, is not supported, because .*({reason})"):
        read_metadata(Checkpoint(str(tmp_path)))


@pytest.mark.parametrize("task", ["SequenceClassification", "TokenClassification", "QuestionAnswering"])
def test_a_checkpoint_for_another_task_is_refused_though_its_tied_embeddings_would_make_a_head(tmp_path, task):
    save_tiny_model(tmp_path, tie_word_embeddings=True)
    getattr(modeling_llama, f"LlamaFor{task}").from_pretrained(tmp_path).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=f"is a LlamaFor{task}, which does not generate text"):
        read_metadata(Checkpoint(str(tmp_path)))


@pytest.mark.parametrize("name", ["LLaMAForCausalLM", "LlamaLMHeadModel", "LlamaForConditionalGeneration", None])
def test_a_text_generator_is_served_under_any_class_name(folder, name):
    with edit_json(folder / "config.json") as config:
        config["architectures"] = name and [name]
    assert read_metadata(Checkpoint(str(folder))).num_layers == 4


def wrap(monkeypatch, owner, name, wrapper):
    """Gives Llama a habit that some future architecture might have."""
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def test_an_unknown_argument_to_attention_is_refused(llama, monkeypatch):
    wrap(monkeypatch, modeling_llama.LlamaAttention, "forward", lambda run, *args, **rest: run(*args, **rest, tilt=2))
    with pytest.raises(ModelError, match="an argument, tilt,"):
        read_metadata(Checkpoint(str(llama)))


def test_a_mask_that_is_neither_full_nor_a_window_is_refused(llama, monkeypatch):
    def in_chunks(create, **arguments):
        return create(**arguments, and_mask_function=lambda batch, head, query, key: query // 256 == key // 256)

    wrap(monkeypatch, modeling_llama, "create_causal_mask", in_chunks)
    with pytest.raises(ModelError, match="neither full nor a sliding window"):
        read_metadata(Checkpoint(str(llama)))


def test_layers_that_are_given_the_ids_themselves_are_refused(llama, monkeypatch):
    def with_ids(run, model, input_ids, **arguments):
        return run(model, input_ids=input_ids, **arguments, routes=input_ids % 4)

    wrap(monkeypatch, modeling_llama.LlamaModel, "forward", with_ids)
    with pytest.raises(ModelError, match="between its layers"):
        read_metadata(Checkpoint(str(llama)))


def test_the_self_check_finds_per_layer_inputs_that_depend_on_the_token_before(llama, monkeypatch):
    def with_bigrams(run, model, input_ids, **arguments):
        return run(model, input_ids=input_ids, **arguments, extra=model.embed_tokens(input_ids.roll(1)))

    wrap(monkeypatch, modeling_llama.LlamaModel, "forward", with_bigrams)
    wrap(
        monkeypatch,
        modeling_llama.LlamaDecoderLayer,
        "forward",
        lambda run, *args, extra, **rest: run(*args, **rest) + extra,
    )
    with pytest.raises(ModelError, match="its embedding does not follow"):
        load(llama, (0, 1))


def test_positions_that_depend_on_the_longest_sequence_are_refused(llama, monkeypatch):
    def squeezed(run, rotary, hidden, position_ids):
        return run(rotary, hidden, position_ids / max(1, int(position_ids.max()) / 256))

    wrap(monkeypatch, modeling_llama.LlamaRotaryEmbedding, "forward", squeezed)
    with pytest.raises(ModelError, match="depends on the other sequences"):
        read_metadata(Checkpoint(str(llama)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_self_check_finds_state_that_runs_along_the_row(llama, monkeypatch, dtype):
    def shifted(run, mlp, hidden):
        return run(mlp, hidden + 0.5 * torch.nn.functional.pad(hidden, (0, 0, 1, -1)))

    wrap(monkeypatch, modeling_llama.LlamaMLP, "forward", shifted)
    with pytest.raises(ModelError, match=r"llama, is not supported.*packed and chunked"):
        load(llama, (1, 3), dtype=dtype)


def test_the_self_check_finds_learned_positions_that_start_elsewhere(tmp_path):
    save_tiny_model(tmp_path, "roberta", is_decoder=True, pad_token_id=1)
    with pytest.raises(ModelError, match=r"roberta, is not supported.*position ids"):
        load(tmp_path, (0, 2))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_self_check_passes_a_noisy_model_in_16_bits(dtype):
    assert load("EleutherAI/pythia-70m", (3, 5), dtype=dtype).num_blocks
