"""A model's tokenizer and chat template, as transformers loads them."""

import copy
import os
from pathlib import Path

import msgspec
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from ..errors import ModelError, summary
from .file_names import PROCESSOR_TEMPLATE_FILE, VOCABULARY_FILES, read_settings


class _ProcessorTemplate(msgspec.Struct):
    chat_template: str


def load_tokenizer(model: str, folder: Path, config: PreTrainedConfig, trust_code: bool) -> PreTrainedTokenizerBase:
    """Raises `ModelError` for files that are missing, and lets transformers' own errors through."""
    settings = read_settings(folder / "tokenizer_config.json")
    named = settings.get("auto_map") or settings.get("fast_tokenizer_files")
    # Given no files, transformers would make up an empty tokenizer.
    if not named and not any((folder / file).is_file() for file in ("tokenizer.json", *VOCABULARY_FILES)):
        raise ModelError(
            f"{model} has no tokenizer. Put its tokenizer.json, tokenizer.model or other vocabulary beside config.json."
        )
    # tiktoken would keep a copy of a vocabulary under its path, and read that after the file has changed.
    os.environ.setdefault("TIKTOKEN_CACHE_DIR", "")
    # transformers corrects the tokenizer class of some models by their names on the Hub, which the folder's is not.
    config = copy.copy(config)
    config.name_or_path = model
    # Otherwise the tokenizer would depend on whether mistral-common happens to be installed.
    tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
        folder, config=config, trust_remote_code=trust_code, mistral_format=False
    )
    if not tokenizer.chat_template and (path := folder / PROCESSOR_TEMPLATE_FILE).is_file():
        try:
            tokenizer.chat_template = msgspec.json.decode(path.read_bytes(), type=_ProcessorTemplate).chat_template
        except (OSError, msgspec.DecodeError) as error:
            raise ModelError(f"Cannot read {path.name} of {model} ({summary(error)}). Replace it.") from error
    return tokenizer
