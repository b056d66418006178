"""Small tokenizers that are built as those of real model families are, and the coordinator's model for each."""

from functools import cache

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from tests.support.models import TEXT, save_tiny_model
from towline.coordinator.protocol.model import RegisteredModel
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.model.metadata import read_metadata

KINDS = ("byte_level", "prefixed", "sentencepiece", "prepending", "unigram")
SPECIAL = ("<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>")
MARKS = ("<|user|>", "<|assistant|>", "<|system|>", "<think>", "</think>", "<tool_response>", "[INST]")  # not special
WORDS = ("\t\t", "café", "<table>")  # added too, but ordinary text
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
_WORD = r"'s|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_CORPUS = [TEXT, "don't , it 's n't 've 're ? ! . ' <|>[]_/ Q", *[" " * 128, "=" * 128, "\n  \n ", "1234 12 345"] * 9]


@cache
def tokenizer_json(kind):
    tokenizer = {"unigram": _unigram, "byte_level": _byte_level, "prefixed": _byte_level}.get(kind, _sentencepiece)(
        kind
    )
    strips = kind == "sentencepiece"
    tokenizer.add_special_tokens([AddedToken(text, normalized=False, special=True) for text in SPECIAL])
    tokenizer.add_tokens(
        [AddedToken(text, normalized=kind == "byte_level", rstrip=strips, lstrip=strips) for text in MARKS]
    )
    tokenizer.add_tokens(list(WORDS))
    ends = [(text, tokenizer.token_to_id(text)) for text in ("<s>", "</s>")]
    if kind != "byte_level":
        single = "<s> $A </s>" if kind == "unigram" else "<s> $A"
        tokenizer.post_processor = processors.TemplateProcessing(single=single, special_tokens=ends)
    return tokenizer.to_str()


def transformers_tokenizer(kind, **options):
    backend = Tokenizer.from_str(tokenizer_json(kind))
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, clean_up_tokenization_spaces=True, **names, **options)


def save_with_tokenizer(folder, kind, **options):
    """The metadata of a tiny checkpoint with that tokenizer."""
    tokenizer = transformers_tokenizer(kind, **options)
    save_tiny_model(folder, vocab_size=len(tokenizer) + 3, num_hidden_layers=1)
    (folder / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(folder)
    return read_metadata(Checkpoint(str(folder)))


def model_of(metadata, **changes):
    fields = {name: getattr(metadata, name) for name in metadata.__struct_fields__}
    return RegisteredModel("m", type(metadata)(**fields | changes), 0)


def _byte_level(kind):
    tokenizer = Tokenizer(models.BPE(ignore_merges=kind == "byte_level"))
    if kind == "prefixed":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    else:
        tokenizer.normalizer = normalizers.NFKC()
        split = pre_tokenizers.Split(Regex(_WORD), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=480, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(_CORPUS, trainer)
    return tokenizer


def _sentencepiece(kind):
    """No word is split off before the BPE model runs."""
    trained = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    trained.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    trainer = trainers.BpeTrainer(vocab_size=480, special_tokens=[*SPECIAL, *_BYTES], show_progress=False)
    trained.train_from_iterator([line for text in _CORPUS for line in text.splitlines()], trainer)
    tokenizer = Tokenizer(trained.model)
    if kind == "prepending":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    return tokenizer


def _unigram(kind):
    """Its model has the special tokens as its likeliest pieces, as converted SentencePiece models do."""
    pieces = _sentencepiece(kind).get_vocab()
    ordinary = sorted({*pieces, "\n", *"".join(SPECIAL + MARKS)} - {*SPECIAL, *_BYTES})
    vocabulary = [(text, 0.0) for text in SPECIAL] + [(text, -3 - n * 0.618 % 2) for n, text in enumerate(ordinary)]
    tokenizer = Tokenizer(models.Unigram(vocabulary, unk_id=0))
    tokenizer.normalizer = normalizers.NFKC()
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    return tokenizer
