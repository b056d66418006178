"""The weights, the tokenizer and the chat template come from the files that transformers would read."""

import base64
import json
import shutil

import pytest
import sentencepiece
import torch
from huggingface_hub import constants
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.pipeline.model.driver import assert_has_weights_of, load
from tests.pipeline.model.editing import edit_json, edit_tensors, shard
from tests.support.hub import REPOSITORY
from tests.support.models import save_tiny_model
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.errors import ModelError
from towline.pipeline.model.metadata import read_metadata

TEXT = "The horse tows the boat along the canal, 12 miles a day.\n  Tea 🍵"
TEMPLATE = "{% for message in messages %}[{{ message.content }}]{% endfor %}"
WEIGHT = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(params=["folder", "Hub", "bucket"])
def publish(request, hub):
    """Returns the name of a folder's model as a folder, on the Hub or in a bucket."""

    def publish(folder):
        hub.publish(folder)
        return {"folder": str(folder), "Hub": REPOSITORY, "bucket": folder.as_uri()}[request.param]

    return publish


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("other"), seed=1)


def add_stale_shards(folder, other):
    shutil.copy(folder / "model.safetensors", kept := folder / "kept")
    shutil.copy(other / "model.safetensors", folder)
    shard(folder)
    kept.rename(folder / "model.safetensors")
    return folder


def weight_in_transformers(folder):
    return AutoModelForCausalLM.from_pretrained(folder).get_parameter(WEIGHT)


def test_a_single_file_wins_over_a_stale_index_also_offline(publish, folder, other, llama, monkeypatch):
    model = publish(add_stale_shards(folder, other))
    assert torch.equal(Checkpoint(model).read_tensor(WEIGHT), weight_in_transformers(folder))
    assert_has_weights_of(Checkpoint(model), llama)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_has_weights_of(Checkpoint(model), llama)


@pytest.mark.parametrize("named", ["tuned.safetensors", "tuned.safetensors.index.json"])
def test_the_weights_that_the_config_names_win(publish, folder, other, named):
    if named.endswith(".json"):
        add_stale_shards(folder, other).joinpath("model.safetensors.index.json").rename(folder / named)
    else:
        shutil.copy(other / "model.safetensors", folder / named)
    with edit_json(folder / "config.json") as config:
        config["transformers_weights"] = named
    checkpoint = Checkpoint(publish(folder))
    assert torch.equal(checkpoint.read_tensor(WEIGHT), weight_in_transformers(folder))
    assert_has_weights_of(checkpoint, other)


@pytest.mark.parametrize(("named", "message"), [("../a.safetensors", "inside"), ("gone.safetensors", "lacks gone")])
def test_weights_that_the_config_names_are_never_replaced_by_others(publish, folder, named, message):
    with edit_json(folder / "config.json") as config:
        config["transformers_weights"] = named
    with pytest.raises(ModelError, match=message):
        Checkpoint(publish(folder))


def retype(folder, name, dtype, shape):
    """Relabels a tensor in the header, for types that torch cannot save."""
    data = (folder / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    header[name] |= {"dtype": dtype, "shape": shape}
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data[end:])


@pytest.mark.parametrize(("dtype", "count"), [("U32", 4), ("U16", 8), ("C64", 2), ("F8_E8M0", 16), ("F4", 32)])
def test_an_unused_tensor_of_any_type_is_passed_over(folder, llama, dtype, count):
    with edit_tensors(folder) as tensors:
        tensors["step"] = torch.zeros(4)
    retype(folder, "step", dtype, [count])
    checkpoint = Checkpoint(str(folder))
    assert read_metadata(checkpoint).num_layers == 4
    assert_has_weights_of(checkpoint, llama)


@pytest.mark.parametrize("dtype", ["U32", "F4"])
def test_a_weight_that_is_not_a_float_is_refused(folder, dtype):
    retype(folder, WEIGHT, dtype, list(Checkpoint(str(folder)).stored(WEIGHT).shape))
    with pytest.raises(ModelError, match=WEIGHT):
        load(folder, (1, 2))


def replace_tokenizer(folder, **settings):
    """Returns the BPE model that the folder had."""
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return model


def sentencepiece_alone(folder):
    replace_tokenizer(folder, tokenizer_class="LlamaTokenizer")
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([TEXT]),
            model_writer=file,
            model_type="bpe",
            vocab_size=310,
            byte_fallback=True,
            minloglevel=2,
        )


def vocabulary_and_merges(folder):
    Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    replace_tokenizer(folder, tokenizer_class="GPT2Tokenizer")


def tiktoken_ranks(folder):
    replace_tokenizer(folder, tokenizer_class="PreTrainedTokenizerFast")
    tokens = [*(bytes([byte]) for byte in range(256)), b"th", b"the", b" the"]
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    (folder / "tokenizer.model").write_text("".join(lines))


def versioned_file(folder):
    (folder / "tokenizer.json").rename(folder / "tokenizer.4.0.0.json")
    with edit_json(folder / "tokenizer_config.json") as settings:
        settings["fast_tokenizer_files"] = ["tokenizer.4.0.0.json"]


@pytest.mark.parametrize("rewrite", [sentencepiece_alone, vocabulary_and_merges, tiktoken_ranks, versioned_file])
def test_a_tokenizer_loads_from_any_file_that_transformers_reads(publish, folder, rewrite):
    rewrite(folder)
    metadata = read_metadata(Checkpoint(publish(folder)))
    ids = Tokenizer.from_str(metadata.tokenizer_json).encode(TEXT).ids
    assert ids == AutoTokenizer.from_pretrained(folder)(TEXT).input_ids
    assert b"".join(metadata.token_bytes[id_] for id_ in ids).decode().endswith("Tea 🍵")


def test_kimis_tiktoken_file_splits_words_by_case_and_around_han(tmp_path):
    save_tiny_model(tmp_path, "kimi_linear")
    own_class = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    replace_tokenizer(tmp_path, tokenizer_class="TikTokenTokenizer", auto_map=own_class)
    lines = (f"{base64.b64encode(bytes([byte])).decode()} {byte}\n" for byte in range(256))
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    text, tokenizer = (
        "camelCase 中文word it's 1234",
        Tokenizer.from_str(read_metadata(Checkpoint(str(tmp_path))).tokenizer_json),
    )
    words = [text[slice(*offsets)] for _, offsets in tokenizer.pre_tokenizer.pre_tokenize_str(text)]
    assert words == ["camel", "Case", " ", "中文", "word", " it's", " ", "123", "4"]


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("chat_template.json", {"chat_template": TEMPLATE}),
        ("tokenizer_config.json", {"chat_template": TEMPLATE}),
        ("tokenizer_config.json", {"chat_template": [{"name": "default", "template": TEMPLATE}]}),
        ("additional_chat_templates/default.jinja", TEMPLATE),
    ],
    ids=["processor", "config", "list in the config", "named"],
)
def test_a_template_loads_from_any_file_that_transformers_reads(publish, folder, file, content):
    (folder / "chat_template.jinja").unlink()
    (folder / file).parent.mkdir(exist_ok=True)
    (folder / file).write_text(content if isinstance(content, str) else json.dumps(content))
    assert read_metadata(Checkpoint(publish(folder))).chat_template == TEMPLATE


def test_a_template_for_tools_does_not_replace_the_default(publish, folder):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(TEMPLATE)
    expected = AutoTokenizer.from_pretrained(folder).get_chat_template()
    assert read_metadata(Checkpoint(publish(folder))).chat_template == expected != TEMPLATE
