"""A short name for a checkpoint's content, so that stages of different models never share a pipeline."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

from .checkpoint import Checkpoint
from .hub import TOKENIZER_FILES

_PROVENANCE = ("transformers_version", "_name_or_path", "name_or_path")
_SAMPLE_BYTES = 256


def fingerprint(checkpoint: Checkpoint) -> str:
    """Made from the files as stored, since what transformers makes of them changes with its version."""
    # A commit covers every file, however few of them this machine's cache holds.
    parts = [checkpoint.commit.encode()] if checkpoint.commit else _folder_parts(checkpoint)
    digest = hashlib.sha256()
    for part in parts:
        digest.update(hashlib.sha256(part).digest())
    return digest.hexdigest()[:32]


def _folder_parts(checkpoint: Checkpoint) -> Iterator[bytes]:
    for pattern in ("config.json", "generation_config.json", *TOKENIZER_FILES):
        for path in sorted(checkpoint.folder.glob(pattern)):
            if path.suffix == ".json":
                content = {
                    key: value for key, value in checkpoint.read_json(path.name).items() if key not in _PROVENANCE
                }
                yield json.dumps(content, sort_keys=True).encode()
            else:
                yield path.read_bytes()
    samples: list[bytes] = []
    for file in checkpoint.files:
        # Opening a file checks its header against its length.
        with checkpoint.open(file):
            samples.extend(_sample_tensors(checkpoint.folder / file))
    yield from sorted(samples)  # whatever the sharding


def _sample_tensors(path: Path) -> Iterator[bytes]:
    """Each tensor's name, type and shape, with a little of its start, middle and end."""
    with path.open("rb", buffering=0) as file:
        header_size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_size))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            size = min(_SAMPLE_BYTES, end - start)
            sample = json.dumps([name, entry["dtype"], entry["shape"]]).encode()
            for offset in (start, start + (end - start - size) // 2, end - size):
                file.seek(8 + header_size + offset)
                sample += file.read(size)
            yield sample
