"""Keeps transformers from following a model's settings to other files, repositories or code.

It hands most of a model's JSON to constructors as it is. What published models leave there by accident, such as a path
on their author's machine, is blanked. What only a made-up model would say is refused.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES, tokenizer_class_from_name

from ..errors import ModelError
from .file_names import is_safe_path, read_settings

_NAMES_A_FILE = re.compile(r"(vocab|merges|.*_(file|path|dir|kwargs))", re.DOTALL)  # of a tokenizer's arguments
_LOADS_WEIGHTS = re.compile("pretrained|checkpoint|cache_dir")  # of timm's arguments
_NAMES_A_KERNEL = re.compile(r"_?(attn|experts)_implementation(_internal)?")
_OVERRULING_CLASSES = ("TokenizersBackend", "MistralCommonBackend")  # are taken whatever class the settings name


def check_config_files(model: str, folder: Path, files: Iterable[str]) -> None:
    """Before transformers reads them. A vision tower's config can name another model to start from."""
    for file in filter(re.compile(r"config\.(.*\.)?json").fullmatch, files):
        settings = read_settings(folder / file)
        for part in () if _is_text_only(str(settings.get("model_type"))) else _dicts(settings):
            if isinstance(part.get("backbone"), str) and not part.get("backbone_config"):
                raise _refusal(model, file, "backbone")
            if isinstance(architecture := part.get("architecture"), str) and ":" in architecture:
                raise _refusal(model, file, "architecture")
            if isinstance(arguments := part.get("model_args"), dict) and any(map(_LOADS_WEIGHTS.search, arguments)):
                raise _refusal(model, file, "model_args")


def blank_config(config: PreTrainedConfig) -> None:
    """A kernel on the Hub is code, and a wrapper builds its inner models without being told to distrust theirs."""
    for part in list(_dicts(config)):
        for key in [key for key in part if isinstance(key, str) and _NAMES_A_KERNEL.fullmatch(key)]:
            part[key] = None
        if part is not vars(config):
            part.pop("auto_map", None)


def tokenizer_overrides(model: str, folder: Path, config: PreTrainedConfig) -> dict[str, Any]:
    """Arguments for `AutoTokenizer.from_pretrained`, with which it reads only this folder."""
    settings = read_settings(folder / "tokenizer_config.json")
    versions = settings.get("fast_tokenizer_files") or []
    if not isinstance(versions, list) or not all(isinstance(file, str) and is_safe_path(file) for file in versions):
        raise _refusal(model, "tokenizer_config.json", "fast_tokenizer_files")
    if settings.get("init_inputs"):
        raise _refusal(model, "tokenizer_config.json", "init_inputs")
    # Any key of this file overrules even the arguments.
    if keys := _file_keys(read_settings(folder / "special_tokens_map.json")):
        raise _refusal(model, "special_tokens_map.json", keys[0])
    named = settings.get("tokenizer_class"), getattr(config, "tokenizer_class", None)
    usual = TOKENIZER_MAPPING_NAMES.get(config.model_type)
    for name in *named, usual:
        if name == "AutoTokenizer" and usual in _OVERRULING_CLASSES and "auto_map" not in settings:
            continue
        if isinstance(name, str) and not all(map(_is_tokenizer, {name, name.removesuffix("Fast")})):
            raise ModelError(f"Cannot serve {model}: the class of its tokenizer, {name}, is no single tokenizer.")
    return dict.fromkeys(set(_file_keys(settings)) - {"name_or_path"})


def _is_text_only(model_type: str) -> bool:
    """Then no tower is built, and what names another model is only a note, such as a trainer's arguments."""
    return model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not CONFIG_MAPPING[model_type].sub_configs


def _file_keys(settings: dict[str, Any]) -> list[str]:
    """A vocabulary may also be given in place."""
    return [
        key
        for key, value in settings.items()
        if value and _NAMES_A_FILE.fullmatch(key) and (isinstance(value, str) or key not in ("vocab", "merges"))
    ]


def _is_tokenizer(name: str) -> bool:
    """transformers would call `from_pretrained` on any of its classes. For a name that it lacks, it takes a default."""
    try:
        found = tokenizer_class_from_name(name)
    except ImportError:  # so nothing of it can run
        return True
    is_placeholder = getattr(found, "is_dummy", False)  # for a class whose library is not installed
    return found is None or is_placeholder or (isinstance(found, type) and issubclass(found, PreTrainedTokenizerBase))


def _dicts(root: object) -> Iterator[dict[Any, Any]]:
    pending, seen = [root], set()
    while pending:
        value = pending.pop()
        value = vars(value) if isinstance(value, PreTrainedConfig) else value
        if isinstance(value, dict | list) and id(value) not in seen:
            seen.add(id(value))
            pending += value.values() if isinstance(value, dict) else value
            if isinstance(value, dict):
                yield value


def _refusal(model: str, file: str, key: str) -> ModelError:
    return ModelError(
        f"Cannot serve {model}: {key!r:.60} in its {file} may name something outside the model, which is never read. "
        "Take it out, or choose another model."
    )
