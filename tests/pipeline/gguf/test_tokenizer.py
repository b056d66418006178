"""Tokenizers that are rebuilt from a GGUF file's keys."""

import io
import random

import pytest
import sentencepiece
from gguf import TokenType

from tests.support.gguf import tokenizer_keys
from tests.support.models import TEXT, tiny_tokenizer
from towline.comm.messages import SamplingDefaults
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.model.metadata import load_metadata

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


def opened(tiny, tmp_path, added=(), **keys):
    """`added` are tokens and their types, which get the ids from 500 up."""
    tiny.keys |= {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    for id_, (token, kind) in enumerate(added, 500):
        tiny.keys["tokenizer.ggml.tokens"][id_], tiny.keys["tokenizer.ggml.token_type"][id_] = token, int(kind)
    return Checkpoint(str(tiny.write(tmp_path / "m.gguf")))


def awkward_texts():
    generator = random.Random(0)
    pieces = [*TEXT.split(), *[" "] * 150, *["   ", " " * 19, "\n", "\t", "🍵", "é", "中文", "12345", "I'M"] * 10]
    return [TEXT, *("".join(generator.choices(pieces, k=12)) for _ in range(200))]


def test_a_byte_level_tokenizer_is_the_one_that_was_converted(tiny, tmp_path, tiny_model):
    checkpoint = opened(tiny, tmp_path)
    for text in (*awkward_texts(), "a<|im_start|> b<|im_end|>"):
        assert checkpoint.tokenizer(text).input_ids == tiny_tokenizer()(text).input_ids
    ours, original = load_metadata(checkpoint), load_metadata(Checkpoint(str(tiny_model)))
    # So either can draft for the other.
    for field in ("token_bytes", "special_ids", "special_tokens", "chat_template", "vocab_size", "context_limit"):
        assert getattr(ours, field) == getattr(original, field)


def test_scores_give_the_ids_that_sentencepiece_gives(tiny, tmp_path):
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*TEXT.splitlines(), *["a" + " " * 16 + "b"] * 20]),
        model_writer=trained,
        model_type="bpe",
        vocab_size=512,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    original, ids = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue()), range(512)
    types = [TokenType.CONTROL if id_ < 3 else TokenType.BYTE if id_ < 259 else TokenType.NORMAL for id_ in ids]
    keys = {"tokens": original.id_to_piece(list(ids)), "scores": original.get_score(list(ids))}
    tokenizer = opened(tiny, tmp_path, model="llama", token_type=list(map(int, types)), **keys).tokenizer
    for text in awkward_texts():
        assert tokenizer(text).input_ids == original.encode(text, add_bos=True)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, ["<s>", f"{SPACE}a", "<|end|>", SPACE, f"{SPACE}a"]),
        ({"add_space_prefix": False, "add_bos_token": False}, ["a", "<|end|>", f"{SPACE}a"]),
        ({"add_eos_token": True}, ["<s>", f"{SPACE}a", "<|end|>", SPACE, f"{SPACE}a", "</s>"]),
    ],
)
def test_sentencepiece_puts_a_space_before_each_run_of_text(tiny, tmp_path, keys, expected):
    tiny.keys |= tokenizer_keys("sentencepiece")
    checkpoint = opened(tiny, tmp_path, [("<|end|>", TokenType.CONTROL)], **keys)
    assert checkpoint.tokenizer.convert_ids_to_tokens(checkpoint.tokenizer("a<|end|> a").input_ids) == expected
    assert load_metadata(checkpoint).eos_ids == [2, 500]


def test_gemma_4_merges_in_the_listed_order_and_puts_no_space_first(tiny, tmp_path):
    tiny.keys |= tokenizer_keys("sentencepiece")
    added = [(token, TokenType.NORMAL) for token in ("qz", "zx", f"{SPACE}q")]
    tokenizer = opened(
        tiny, tmp_path, added, model="gemma4", merges=["z x", f"{SPACE} q", "q z"], bos_token_id=1
    ).tokenizer
    ids = tokenizer("qzx qz\0").input_ids
    assert tokenizer.convert_ids_to_tokens(ids) == ["<s>", "q", "zx", f"{SPACE}q", "z", "<0x00>"]
    assert tokenizer.decode(ids[1:]) == "qzx qz\0"


def test_the_special_tokens_of_phi_3_swallow_the_whitespace_after_them(tiny, tmp_path):
    tiny.keys |= tokenizer_keys("sentencepiece") | {"general.name": "Phi-3-mini"}
    tokenizer = opened(tiny, tmp_path).tokenizer
    assert tokenizer.convert_ids_to_tokens(tokenizer("</s>\n a").input_ids) == ["<s>", "</s>", f"{SPACE}a"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", "I|'|M| camelCase| 1234|.|\n"),
        ("smollm", "I|'|M| camelCase| |1|2|3|4|.|\n"),
        ("llama-bpe", "I|'M| camelCase| |123|4|.\n"),
        ("lfm2", "I|'M| camelCase| |123|4|.\n"),
        ("qwen35", "I|'M| cafe\u0301| |1|2|.\n"),
        ("qwen2", "I|'M| camelCase| |1|2|3|4|.\n"),
        ("tekken", "I|'M| camel|Case| |1|2|3|4|.\n"),
        ("gpt-4o", "I'M| camel|Case| |123|4|.\n"),
        ("deepseek-v3", "I|'M| camelCase| |123|4|.\n"),
    ],
)
def test_the_named_pre_tokenizer_splits_the_words(tiny, tmp_path, name, words):
    backend, text = opened(tiny, tmp_path, pre=name, bos_token_id=0).tokenizer.backend_tokenizer, words.replace("|", "")
    assert "|".join(text[slice(*span)] for _, span in backend.pre_tokenizer.pre_tokenize_str(text)) == words


def test_a_user_defined_token_is_whole_but_not_special(tiny, tmp_path):
    checkpoint = opened(tiny, tmp_path, [("<think>", TokenType.USER_DEFINED), ("  é", TokenType.USER_DEFINED)])
    metadata = load_metadata(checkpoint)
    assert checkpoint.tokenizer("<think>  é").input_ids == [500, 501]
    assert metadata.token_bytes[500:503] == [b"<think>", "  é".encode(), b""]
    assert metadata.special_ids == [0, 1, 2]


@pytest.mark.parametrize(
    ("tokens", "keys", "ends"),
    [
        (["<|eot_id|>", "<|other|>", "<|end|>"], {}, [500, 502]),
        (["<|user|>", "<|fim_pad|>"], {"eot_token_id": 500, "eom_token_id": -1}, [500, 501]),
        pytest.param(["<|return|>", "<|call|>", "<|end|>"], {}, [500, 501], id="harmony"),
    ],
)
def test_a_reply_ends_at_each_token_at_which_llama_cpp_ends_it(tiny, tmp_path, tokens, keys, ends):
    checkpoint = opened(tiny, tmp_path, [(token, TokenType.CONTROL) for token in tokens], **keys)
    assert load_metadata(checkpoint).eos_ids == [0, 2, *ends]


@pytest.mark.parametrize("template", ["{{ bos_token }}{{ messages[0].content }}", "{{ messages[0].content }}"])
def test_a_chat_starts_with_one_bos_if_a_text_does(tiny, tmp_path, template):
    tiny.keys["tokenizer.chat_template"] = template
    tokenizer = opened(tiny, tmp_path, pre="llama-bpe", bos_token_id=1).tokenizer
    assert tokenizer("a").input_ids[0] == 1
    assert tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False) == "<|im_start|>a"


def test_a_file_gives_its_tool_template_and_its_recommended_settings(tiny, tmp_path):
    sampling = {"temp": 0.7, "top_k": 20, "penalty_repeat": 1.05, "top_p": "high"}
    tiny.keys |= {f"general.sampling.{key}": value for key, value in sampling.items()}
    tiny.keys["tokenizer.chat_template.tool_use"] = "{{ tools }}"
    metadata = load_metadata(opened(tiny, tmp_path))
    assert (metadata.chat_template, metadata.tool_template) == (tiny.keys["tokenizer.chat_template"], "{{ tools }}")
    assert metadata.recommended == SamplingDefaults(temperature=0.7, top_k=20, repetition_penalty=1.05)
