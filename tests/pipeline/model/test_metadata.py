from unittest import mock

import pytest
from msgspec.structs import replace
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tests.pipeline.model.editing import edit_json, edit_tensors
from tests.support.models import save_tiny_model
from towline.comm.messages import SamplingDefaults
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.checkpoint.recommended import read_recommended
from towline.pipeline.errors import ModelError
from towline.pipeline.model.metadata import read_metadata

TEXTS = [
    "The capital of France is",
    "Tea 🍵 costs ¥300 — “cheap”",
    "\nstarts with a newline,  has two spaces,\tand ends with one ",
    "日本語 \x00\x7f        x",
    "long " * 3000,
]
REAL = ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2", "EleutherAI/pythia-70m"]


def metadata_of(model):
    return read_metadata(Checkpoint(str(model)))


@pytest.mark.parametrize("source", ["byte_level", "sentencepiece", *REAL])
def test_the_metadata_encodes_as_autotokenizer_does_and_its_bytes_join_to_the_text(tmp_path, source):
    model = source if source in REAL else save_tiny_model(tmp_path, tokenizer=source)
    metadata, original = metadata_of(model), AutoTokenizer.from_pretrained(model)
    tokenizer = Tokenizer.from_str(metadata.tokenizer_json)
    start = b"<s> " if source == "sentencepiece" else b""
    for text in [*TEXTS, f"one{original.eos_token}two"]:
        ids = tokenizer.encode(text).ids
        assert ids == original(text).input_ids
        assert b"".join(metadata.token_bytes[id_] for id_ in ids) == start + text.encode()
    assert len(metadata.token_bytes) == metadata.vocab_size
    assert set(metadata.token_bytes[len(original) :]) <= {b""}
    assert original.eos_token_id in set(metadata.eos_ids) & set(metadata.special_ids)
    assert metadata.special_tokens["eos_token"] == original.eos_token
    assert metadata.chat_template == original.chat_template


def test_the_metadata_describes_the_model(llama):
    metadata = metadata_of(llama)
    assert (metadata.num_layers, metadata.vocab_size, metadata.context_limit) == (4, 512, 512)
    assert (metadata.eos_ids, metadata.special_ids) == ([2], [0, 1, 2])


def test_stored_truncation_and_padding_are_dropped(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    expected = [tokenizer.encode(text).ids for text in TEXTS]
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=64)
    tokenizer.save(str(folder / "tokenizer.json"))
    assert [Tokenizer.from_str(metadata_of(folder).tokenizer_json).encode(text).ids for text in TEXTS] == expected


def test_eos_ids_come_from_every_source(folder):
    with edit_json(folder / "generation_config.json") as generation, edit_json(folder / "config.json") as config:
        generation["eos_token_id"] = [7, 9, 99999]
        config["eos_token_id"] = 5
    assert metadata_of(folder).eos_ids == [2, 5, 7, 9]


def test_another_kind_of_tokenizer_is_refused_by_name(folder):
    tokenizer = Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1, "##b": 2}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Whitespace(), decoders.WordPiece()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    with pytest.raises(ModelError, match="WordPiece"):
        metadata_of(folder)


def test_the_fingerprint_ignores_the_path_and_the_version_that_saved_it(llama, folder):
    for file in "config.json", "generation_config.json":
        with edit_json(folder / file) as content:
            content["transformers_version"] = "4.0.0"
    assert metadata_of(folder).fingerprint == metadata_of(llama).fingerprint


def test_the_fingerprint_covers_config_tokenizer_and_weights(folder):
    seen = {metadata_of(folder).fingerprint}
    with edit_json(folder / "config.json") as config:
        config["rms_norm_eps"] = 1e-3
    seen.add(metadata_of(folder).fingerprint)
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    seen.add(metadata_of(folder).fingerprint)
    with edit_json(folder / "tokenizer.json") as tokenizer:
        tokenizer["model"]["merges"].pop()
    seen.add(metadata_of(folder).fingerprint)
    with edit_tensors(folder) as tensors:
        tensors["model.layers.2.self_attn.v_proj.weight"] *= 1.01
    seen.add(metadata_of(folder).fingerprint)
    assert len(seen) == 5


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({}, {}),
        ({"do_sample": True, "temperature": 1, "top_k": 20.0, "min_p": None}, {"temperature": 1.0, "top_k": 20}),
        ({"top_p": 0.9, "top_k": -1}, {"top_p": 0.9, "top_k": 0}),
        ({"do_sample": False, "top_p": 0.9, "repetition_penalty": 1.1}, {"temperature": 0, "repetition_penalty": 1.1}),
        ({"temperature": "0.7", "top_k": 2.5, "top_p": 95, "min_p": 0.1, "repetition_penalty": 0}, {"min_p": 0.1}),
        ({"temperature": float("nan"), "top_k": True, "top_p": [0.9], "min_p": -1}, {}),
    ],
)
def test_the_recommended_settings_are_the_usable_ones_that_the_model_states(stated, expected):
    checkpoint = mock.Mock(gguf=None, read_json={"generation_config.json": stated}.get)
    assert read_recommended(checkpoint) == SamplingDefaults(**expected)


def test_a_tool_template_in_a_file_of_its_own_is_read_even_from_a_bucket_and_keeps_the_fingerprint(
    folder, tmp_path, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    with edit_json(folder / "generation_config.json") as generation:
        generation["top_k"] = 7
    before = metadata_of(folder)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools }}")
    assert before.recommended == SamplingDefaults(top_k=7)
    assert metadata_of(folder) == replace(before, tool_template="{{ tools }}")
    assert metadata_of(folder.as_uri()).tool_template == "{{ tools }}"
