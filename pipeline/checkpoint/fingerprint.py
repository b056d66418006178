"""The identity of what a worker serves, so that stages of different models never share a pipeline."""

import json
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase

from msgspec.structs import asdict

from ...comm.messages import Identity
from .checkpoint import Checkpoint
from .context import default_context
from .file_names import QUANTIZATION_FILES, TOOL_TEMPLATE_FILE, read_settings
from .range_cache import json_digest

_CONFIG_FILES = ("config.json", "config.*.json", "generation_config.json", *QUANTIZATION_FILES)
_PROVENANCE = ("transformers_version", "_name_or_path", "name_or_path")


def identify(checkpoint: Checkpoint, report: Callable[[str], None] = lambda detail: None) -> Identity:
    """The identity in the default precision. From now on the checkpoint reads exactly these weights, or raises.

    It is made from the files as stored, since what transformers makes of them changes with its version.
    `report` is told how far hashing has come.
    """
    if checkpoint.identity is not None:
        return checkpoint.identity
    checkpoint.hash(checkpoint.files, report)
    # Asking for the context that the model has anyway changes nothing.
    max_model_len = None if checkpoint.context_limit == default_context(checkpoint.config) else checkpoint.max_model_len
    contents = {file: checkpoint.weight_file(file).content for file in checkpoint.files}
    if gguf := checkpoint.gguf:
        checkpoint.check_small_files()
        # The files' hashes cover the keys too. These two say which part differs.
        config_digest, tokenizer = gguf.digest(f"{gguf.architecture_name}."), gguf.digest("tokenizer.")
        weights = json_digest(list(contents.values()))
        checkpoint.identity = Identity(
            config=config_digest,
            tokenizer=tokenizer,
            code=None,
            weights=weights,
            source=checkpoint.source,
            max_model_len=max_model_len,
        )
        return checkpoint.identity
    # Two shards may hold a tensor of one name, and then the index chooses.
    tensors = sorted((name, contents[file]) for name, file in (checkpoint.index or {}).items())
    files = set(checkpoint.small_files) - {TOOL_TEMPLATE_FILE}  # it is among the metadata's `settings`
    config = {file for file in files if any(fnmatchcase(file, pattern) for pattern in _CONFIG_FILES)}
    code = {file for file in files if file.endswith(".py")}
    checkpoint.check_small_files()  # they were parsed before the hashing, which may have taken minutes
    checkpoint.identity = Identity(
        config=_digest_files(checkpoint, config),
        # transformers chooses the class of some tokenizers by the model's name on the Hub.
        tokenizer=json_digest([type(checkpoint.tokenizer).__name__, _digest_files(checkpoint, files - config - code)]),
        # A model's own code may give other results than transformers' code does with the same weights.
        code=_digest_files(checkpoint, code) if checkpoint.runs_own_code else None,
        weights=json_digest(tensors or list(contents.values())),
        adapter=checkpoint.adapter.digest if checkpoint.adapter else None,
        source=checkpoint.source,
        max_model_len=max_model_len,
    )
    return checkpoint.identity


def fingerprint(identity: Identity) -> str:
    """Users see it as `system_fingerprint`. It does not depend on where the files come from."""
    parts = {name: part for name, part in asdict(identity).items() if part is not None and name != "source"}
    return f"fp_{json_digest(sorted(parts.items()))}"


def _digest_files(checkpoint: Checkpoint, files: Iterable[str]) -> str:
    return json_digest([(file, _content(checkpoint, file)) for file in sorted(files)])


def _content(checkpoint: Checkpoint, file: str) -> str | None:
    """A file's hash, or for JSON its canonical text without the provenance keys."""
    if file.endswith(".json") and (settings := read_settings(checkpoint.folder / file)):
        return json.dumps({key: value for key, value in settings.items() if key not in _PROVENANCE}, sort_keys=True)
    return checkpoint.small_files[file]
