"""The tokenizer and chat template of a GGUF file, built to give the ids that llama.cpp gives.

A file has the vocabulary, but only the name of the rules by which a text is split into words.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from ..errors import UnsupportedError
from .gguf import Metadata, Value

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's
_MAX_PIECE = 256  # characters of a SentencePiece token. Each of its cuts is looked up

_SUFFIX = r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_BLANKS}"
_QWEN2 = _LLAMA3.replace("{1,3}", "")
_QWEN35 = rf"{_SUFFIX}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_BLANKS}"
# llama.cpp tells capitals from small letters only within ASCII.
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_CASED = rf"{_LEAD}{_UPPER}*{_LOWER}+", rf"{_LEAD}{_UPPER}+{_LOWER}*"
_MARKS = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_TEKKEN = "|".join([*_CASED, r"\p{N}", _MARKS, _BLANKS])
_GPT4O = "|".join([*(f"{word}{_SUFFIX}?" for word in _CASED), r"\p{N}{1,3}", _MARKS, _BLANKS])
_DEEPSEEK3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _BLANKS,
)
_DEEPSEEK_CODER = r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff&&\\S]+", r"\p{N}"


@dataclass(frozen=True, slots=True)
class _PreTokenizer:
    splits: tuple[str, ...]  # each cuts the pieces that the last one left
    ignores_merges: bool = False  # a word that is in the vocabulary is one token
    adds_bos: bool = False  # unless the file says otherwise


# By `tokenizer.ggml.pre`. Each has been checked against llama.cpp.
_PRE_TOKENIZERS = {
    name: rules
    for names, rules in {
        "gpt-2 phi-2 mpt olmo": _PreTokenizer((_GPT2,)),
        "starcoder refact command-r smollm": _PreTokenizer((r"\p{N}", _GPT2)),
        "llama3 llama-v3 llama-bpe falcon3 lfm2": _PreTokenizer((_LLAMA3,), ignores_merges=True, adds_bos=True),
        "dbrx smaug-bpe chatglm-bpe": _PreTokenizer((_LLAMA3,)),
        "glm4": _PreTokenizer((_LLAMA3,), ignores_merges=True),
        "qwen2 deepseek-r1-qwen stablelm2": _PreTokenizer((_QWEN2,)),
        "qwen35": _PreTokenizer((_QWEN35,)),
        "tekken pixtral": _PreTokenizer((_TEKKEN,), ignores_merges=True, adds_bos=True),
        "gpt-4o llama4": _PreTokenizer((_GPT4O,)),
        "deepseek-v3": _PreTokenizer(_DEEPSEEK3),
        "deepseek-coder": _PreTokenizer(_DEEPSEEK_CODER),
    }.items()
    for name in names.split()
}

# A file has one EOS, and llama.cpp knows the other tokens that end a reply by their spelling.
_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<|im_end|>", "<|end|>", "<|eot|>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<end_of_turn>", "<end_of_utterance>", "<eos>", "</s>"),
    *("<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<turn|>", "<|tool_response>", "[e~[", "<|ifm|im_end|>"),
    f"<\uff5cend{_SPACE}of{_SPACE}sentence\uff5c>",
)
# These end a completion of code. The spellings count only where the file names no such token.
_CODE_ENDS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # unless the file says otherwise
_CHANGE_THE_TEXT = ("remove_extra_whitespaces", "normalizer.lowercase", "normalizer.strip_accents", "normalizer.nfc")


class Vocabulary:
    """Raises `ValueError` for a damaged file, and `UnsupportedError` for a sound one that cannot be served."""

    def __init__(self, values: dict[str, Value]) -> None:
        self._file, self._keys = Metadata(values), Metadata(values, "tokenizer.ggml.")
        kind = self._keys.text("model", "none")
        if kind not in ("gpt2", "llama", "gemma4"):
            raise UnsupportedError(
                f"its tokenizer is of the kind {kind[:50]!r}, and only gpt2, llama and gemma4 are read"
            )
        if setting := next((key for key in _CHANGE_THE_TEXT if self._keys.flag(key, False)), None):
            raise UnsupportedError(f"it sets tokenizer.ggml.{setting}, which is not supported")
        self._lists_merges = kind != "llama"
        self._rules = self._pre_tokenizer() if kind == "gpt2" else None
        tokens: list[str] = self._keys.items("tokens", str)
        self._types = self._for_each_token("token_type", len(tokens), TokenType.NORMAL)
        # The converter pads a vocabulary to the embedding's rows. Those ids stand for no text.
        while tokens and self._types[len(tokens) - 1] == TokenType.UNUSED:
            tokens.pop()
        self._tokens = [token or f"[EMPTY_{id_}]" for id_, token in enumerate(tokens)]
        self._ids = {token: id_ for id_, token in enumerate(self._tokens)}
        if not tokens or len(self._ids) != len(tokens):
            raise ValueError("its vocabulary is empty, or has a token twice")
        self.end_ids = self._find_ends()

    def __len__(self) -> int:
        return len(self._tokens)

    def tokenizer(self) -> PreTrainedTokenizerBase:
        backend = self._byte_level(self._rules) if self._rules else self._sentencepiece()
        added = self._added_tokens()
        backend.add_tokens(list(added.values()))
        bos = self._affix("bos", self._rules.adds_bos if self._rules else True)
        eos = self._affix("eos", False)
        backend.post_processor = processors.TemplateProcessing(
            single=[*bos, "$A", *eos],
            special_tokens=[
                {"id": key, "ids": [id_], "tokens": [self._tokens[id_]]} for key, id_ in (bos | eos).items()
            ],
        )
        named = {name: added[id_] for name, key in _NAMED.items() if (id_ := self._id(key)) in added}
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, clean_up_tokenization_spaces=False, **named)
        default, for_tools = (self._template(key, bos.get("bos")) for key in ("", ".tool_use"))
        tokenizer.chat_template = {"default": default, "tool_use": for_tools} if for_tools else default
        return tokenizer

    def _template(self, suffix: str, bos: int | None) -> str | None:
        template = self._file.text(f"tokenizer.chat_template{suffix}", "")
        # llama.cpp starts a chat with BOS if it starts a text so, and some publishers strip it from the template.
        if template and bos is not None and "bos_token" not in template and self._tokens[bos] not in template:
            return "{{ bos_token }}" + template
        return template or None

    def _pre_tokenizer(self) -> _PreTokenizer:
        if (name := self._keys.text("pre", "default")) == "default":
            raise UnsupportedError(
                "it is an old conversion that names no pre-tokenizer, so texts would be split wrongly"
            )
        if name not in _PRE_TOKENIZERS:
            raise UnsupportedError(
                f"its pre-tokenizer, {name[:50]!r}, is not supported. These are: {', '.join(sorted(_PRE_TOKENIZERS))}"
            )
        return _PRE_TOKENIZERS[name]

    def _for_each_token(self, key: str, count: int, default: float) -> Sequence[float]:
        values = self._keys.items(key, int, float) if key in self._keys else [default] * count
        if len(values) < count:
            raise ValueError(f"its tokenizer.ggml.{key} has {len(values):,} entries for {count:,} tokens")
        return values

    def _id(self, name: str) -> int | None:
        """Converters have written ids outside the vocabulary, such as -1, for a token that a model lacks."""
        default = len(self) if self._lists_merges else _SENTENCEPIECE_IDS.get(name, len(self))
        try:
            id_ = self._keys.count(f"{name}_token_id", default)
        except ValueError:
            return None
        return id_ if id_ < len(self) else None

    def _affix(self, name: str, default: bool) -> dict[str, int]:
        """The token that goes before or after every text, if any does."""
        if not self._keys.flag(f"add_{name}_token", default):
            return {}
        if (id_ := self._id(name)) is None:
            raise ValueError(f"it adds {name.upper()} to every text, but has no tokenizer.ggml.{name}_token_id")
        return {name: id_}

    def _find_ends(self) -> frozenset[int]:
        spellings = {token for token in _ENDS if token in self._ids}
        if spellings & {"<|call|>", "<|calls|>"} and spellings & {"<|return|>", "<|flush|>"}:
            spellings.discard("<|end|>")  # in Harmony it ends the reasoning, and the answer follows
        if "<|tool_response>" in spellings:
            spellings.discard("</s>")  # an HTML tag there
        for name, tokens in _CODE_ENDS.items():
            if self._id(name) is None:
                spellings.update([token for token in tokens if token in self._ids][:1])
        stated = (self._id(name) for name in ("eos", "eot", "eom", *_CODE_ENDS))
        return frozenset(id_ for id_ in (*stated, *map(self._ids.get, spellings)) if id_ is not None)

    def _added_tokens(self) -> dict[int, AddedToken]:
        """Those that are found in a text before it is split into words."""
        # No key says that Phi-3's tokens swallow the whitespace after them.
        strips = any(name in self._file.text("general.name", "").lower() for name in ("phi-3", "phi3"))
        special = {TokenType.CONTROL, TokenType.UNKNOWN}
        added = {}
        for id_, (token, kind) in enumerate(zip(self._tokens, self._types, strict=False)):
            is_special = kind in special or id_ in self.end_ids
            if is_special or kind == TokenType.USER_DEFINED:
                rstrip = strips and token not in ("<unk>", "<s>", "<|endoftext|>")
                added[id_] = AddedToken(token, special=is_special, normalized=False, rstrip=rstrip)
        return added

    def _listed_merges(self) -> list[tuple[str, str]]:
        ids, merges = self._ids, []
        for merge in dict.fromkeys(self._keys.items("merges", str)):
            left, _, right = merge.partition(" ")
            if left in ids and right in ids and left + right in ids:
                merges.append((left, right))
        return merges

    def _byte_level(self, rules: _PreTokenizer) -> Tokenizer:
        tokenizer = Tokenizer(models.BPE(self._ids, self._listed_merges(), ignore_merges=rules.ignores_merges))
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rules.splits]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    def _sentencepiece(self) -> Tokenizer:
        unknown = None if (id_ := self._id("unknown")) is None else self._tokens[id_]
        merges = self._listed_merges() if self._lists_merges else self._merges_by_score()
        tokenizer = Tokenizer(models.BPE(self._ids, merges, unk_token=unknown, byte_fallback=True))
        encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
        decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if self._keys.flag("add_space_prefix", not self._lists_merges):  # at the start, and after each added token
            encoding.insert(0, normalizers.Prepend(_SPACE))
            decoding.append(decoders.Strip(" ", left=1))
        tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
        return tokenizer

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """SentencePiece joins the neighbours that make the token with the best score, and the leftmost in a tie.

        Tokens tie where they are runs of spaces. There, to prefer the longest left half is to prefer the leftmost.
        """
        scores, ids = self._for_each_token("scores", len(self), 0.0), self._ids
        normal = [id_ for id_ in range(len(self)) if self._types[id_] == TokenType.NORMAL and id_ not in self.end_ids]
        if len({scores[id_] for id_ in normal}) == 1:  # converted from a tokenizer.json, whose ids are in merge order
            scores = range(0, -len(self), -1)
        ranked = []
        for id_ in normal:
            token = self._tokens[id_]
            for cut in range(1, len(token) if len(token) <= _MAX_PIECE else 0):
                if token[:cut] in ids and token[cut:] in ids:
                    ranked.append((-scores[id_], -cut, id_))
        return [(self._tokens[id_][:-cut], self._tokens[id_][-cut:]) for _, cut, id_ in sorted(ranked)]
