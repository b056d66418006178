"""The rules by which a tokenizer splits words, where only the model's own code states them.

A tiktoken file is just a vocabulary, and transformers takes Llama 3's rules for every one.
"""

from typing import Any

from tokenizers import Regex, pre_tokenizers
from transformers import PreTrainedTokenizerBase

_LEAD, _SUFFIX = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_UPPER, _LOWER = (rf"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cased in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
_KIMI = (
    rf"\p{{Han}}+|{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_RULES = {"tokenization_kimi.TikTokenTokenizer": _KIMI}  # by the class in a tokenizer's `auto_map`


def apply_own_rules(tokenizer: PreTrainedTokenizerBase, settings: dict[str, Any]) -> None:
    """For a tokenizer that was not read from a tokenizer.json. `settings` are its tokenizer_config.json."""
    for name, rule in _RULES.items():
        if name in str(settings.get("auto_map")) and hasattr(tokenizer, "backend_tokenizer"):
            to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
            split = pre_tokenizers.Split(Regex(rule), behavior="isolated")
            tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
