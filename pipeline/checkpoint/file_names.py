"""Which of a model's files transformers would read, found by asking for names, since a mirror may list none."""

import json
import posixpath
import re
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from ..errors import ModelError

CONFIG_FILE = "config.json"
SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
INDEX_SUFFIX = ".safetensors.index.json"
ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_FILE = "adapter_model.safetensors"
TEMPLATE_FILE = "chat_template.jinja"
NAMED_TEMPLATE_FILE = "additional_chat_templates/default.jinja"
TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
# Where the processor of a multimodal model may keep the template that its tokenizer lacks.
PROCESSOR_TEMPLATE_FILES = ("chat_template.json", "processor_config.json")
# Where GPTQ, AWQ and ModelOpt describe their weights, if config.json does not.
QUANTIZATION_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
# A tokenizer is converted from these if there is no tokenizer.json.
VOCABULARY_FILES = (
    "tokenizer.model",
    "tiktoken.model",
    "tekken.json",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "spiece.model",
    "spm.model",
    "sentencepiece.model",
    "sentencepiece.bpe.model",
)

# What a trainer may save of its tokenizer beside an adapter.
ADAPTER_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *(TEMPLATE_FILE, NAMED_TEMPLATE_FILE, TOOL_TEMPLATE_FILE),
)

# Glob patterns that cover the weights and `small_files`, for storage that can be listed.
MODEL_FILES = (
    *("*.safetensors", f"*{INDEX_SUFFIX}"),
    *(CONFIG_FILE, "config.*.json", "generation_config.json", *QUANTIZATION_FILES),
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json"),
    *("tekken.json", "vocab.json", "vocab.txt", "merges.txt", "*.model"),
    *(TEMPLATE_FILE, NAMED_TEMPLATE_FILE, TOOL_TEMPLATE_FILE, *PROCESSOR_TEMPLATE_FILES),
    *("*.py", "*.tiktoken"),  # the model's own code, and its data
)

_RELATIVE_IMPORT = re.compile(r"^\s*from\s+(\.+)([\w.]*)\s+import\s+(\w*)", re.MULTILINE)
_DATA_FILE = re.compile(r"""["']([\w.-]+\.(?:model|tiktoken|json|txt))["']""")

HasFile = Callable[[str], bool]  # may download a small file into the folder to find out


def small_files(folder: Path, with_code: bool, has: HasFile | None = None) -> list[str]:
    """The files of the config, the tokenizer, the chat template and the model's own code. Not the shard index."""
    found: dict[str, bool] = {}

    def find(*files: str) -> bool:
        for file in files:
            if file not in found:
                found[file] = is_safe_path(file) and (has(file) if has else (folder / file).is_file())
        return any(found[file] for file in files)

    def read(file: str) -> dict[str, Any]:
        return read_settings(folder / file) if find(file) else {}

    config, tokenizer = read(CONFIG_FILE), read("tokenizer_config.json")
    find("generation_config.json", "special_tokens_map.json", "added_tokens.json", TEMPLATE_FILE, NAMED_TEMPLATE_FILE)
    find(*_strings(config.get("configuration_files")), *_strings(tokenizer.get("fast_tokenizer_files")))
    if not config.get("quantization_config"):
        find(*QUANTIZATION_FILES)
    if find(TEMPLATE_FILE, NAMED_TEMPLATE_FILE):
        find(TOOL_TEMPLATE_FILE)
    elif not tokenizer.get("chat_template"):
        own_file, processor_config = PROCESSOR_TEMPLATE_FILES
        if not find(own_file) and any(key.endswith("_config") and key != "quantization_config" for key in config):
            # Its other settings are for images, and are no part of what is served.
            found[processor_config] = bool(read(processor_config).get("chat_template"))
    if not find("tokenizer.json") or (with_code and tokenizer.get("auto_map")):
        find(*VOCABULARY_FILES)
    if with_code:
        # A class is written `module.Class`, or `owner/repository--module.Class` if it is another model's.
        classes = _strings([config.get("auto_map"), tokenizer.get("auto_map")])
        modules = [f"{name.rpartition('.')[0]}.py" for name in classes if "--" not in name]
        while modules:
            if (module := modules.pop()) not in found and find(module):
                code = (folder / module).read_text("utf-8", "replace")
                modules += _imported(module, code)
                find(*(name for name in _DATA_FILE.findall(code) if not name.endswith(INDEX_SUFFIX)))
    return sorted(file for file, there in found.items() if there)


def weights_entry(model: str, folder: Path, has: HasFile) -> str:
    """The safetensors file, or the index of shards, that `from_pretrained` or else AutoGPTQ would start from."""
    config = read_settings(folder / CONFIG_FILE)
    named = config.get("transformers_weights")
    if named is not None and not (
        isinstance(named, str) and is_safe_path(named) and named.endswith((".safetensors", INDEX_SUFFIX))
    ):
        raise ModelError(
            f"Cannot serve {model}: transformers_weights in its config.json is {named!r}, and only safetensors files "
            "inside the model's folder are read. Mend the config, or choose another model."
        )
    # A single file wins over an index that an earlier save left behind.
    for file in (named,) if named else (SINGLE_FILE, INDEX_FILE, *_auto_gptq_files(folder, config)):
        if has(file):
            return file
    if named:
        raise ModelError(f"{model} lacks {named}, which its config.json names. Use a complete checkpoint.")
    check_not_adapter(model, has)  # some trainers save the base's config.json beside one
    raise ModelError(
        f"{model} has no safetensors weights ({SINGLE_FILE} or {INDEX_FILE}). "
        "Rename its safetensors file if it has one, convert it with transformers' save_pretrained, or name a GGUF file."
    )


def check_not_adapter(model: str, has: HasFile) -> None:
    if has(ADAPTER_FILE):
        raise ModelError(f"{model} is an adapter. Name its base model, and add --adapter {model}.")


def _auto_gptq_files(folder: Path, config: dict[str, Any]) -> list[str]:
    """AutoGPTQ names the weights as its settings say, or else after their bits and group size."""
    settings = config.get("quantization_config") or read_settings(folder / QUANTIZATION_FILES[0])
    if not isinstance(settings, dict) or settings.get("quant_method", "gptq") != "gptq" or "bits" not in settings:
        return []
    stems = settings.get("model_file_base_name"), f"gptq_model-{settings['bits']}bit-{settings.get('group_size', -1)}g"
    files = (f"{stem}{suffix}" for stem in stems if stem for suffix in (".safetensors", INDEX_SUFFIX))
    return list(filter(is_safe_path, files))


def is_safe_path(file: str) -> bool:
    """Whether a name that one of the model's files gives stays within the model's folder."""
    path = PurePosixPath(file)
    return bool(path.parts) and file.isprintable() and not path.is_absolute() and ".." not in path.parts


def read_settings(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged. The checkpoint reports that, when it loads the file."""
    try:
        settings = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return settings if isinstance(settings, dict) else {}


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _imported(module: str, code: str) -> Iterator[str]:
    for dots, name, first in _RELATIVE_IMPORT.findall(code):
        parts = [*[".."] * len(dots), *(name or first).split(".")]
        yield posixpath.normpath(posixpath.join(module, *parts)) + ".py"
