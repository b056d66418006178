"""A short name for a checkpoint's content, so that stages of different models never share a pipeline."""

import hashlib
import json
from collections.abc import Iterator

from .checkpoint import Checkpoint
from .file_names import CODE_FILES, TOKENIZER_FILES
from .header import DTYPE_NAMES, ByteRange
from .weight_file import WeightFile

_PROVENANCE = ("transformers_version", "_name_or_path", "name_or_path")
_SAMPLE_BYTES = 256


def fingerprint(checkpoint: Checkpoint) -> str:
    """Made from the files as stored, since what transformers makes of them changes with its version."""
    # A commit covers every file, however few of them this machine's cache holds.
    parts = [checkpoint.commit.encode()] if checkpoint.commit else list(_folder_parts(checkpoint))
    if checkpoint.runs_own_code:  # it may compute something else than transformers' code for the same weights
        parts.append(b"own code")
    digest = hashlib.sha256()
    for part in parts:
        digest.update(hashlib.sha256(part).digest())
    return digest.hexdigest()[:32]


def _folder_parts(checkpoint: Checkpoint) -> Iterator[bytes]:
    code = CODE_FILES if checkpoint.runs_own_code else ()
    for pattern in ("config.json", "generation_config.json", *TOKENIZER_FILES, *code):
        for path in sorted(checkpoint.folder.glob(pattern)):
            if path.suffix == ".json":
                content = {
                    key: value for key, value in checkpoint.read_json(path.name).items() if key not in _PROVENANCE
                }
                yield json.dumps(content, sort_keys=True).encode()
            else:
                yield path.read_bytes()
    # Sorted, whatever the sharding.
    yield from sorted(sample for file in checkpoint.files for sample in _sample_tensors(checkpoint.weight_file(file)))


def _sample_tensors(file: WeightFile) -> Iterator[bytes]:
    """Each tensor's name, type and shape, with a little of its start, middle and end."""
    for name, stored in file.header.items():
        start, end = stored.place
        size = min(_SAMPLE_BYTES, end - start)
        sample = json.dumps([name, DTYPE_NAMES[stored.dtype], stored.shape]).encode()
        for offset in (start, start + (end - start - size) // 2, end - size):
            sample += file.read_bytes(ByteRange(offset, offset + size))
        yield sample
