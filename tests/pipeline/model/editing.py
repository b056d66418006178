"""Changes to a saved checkpoint."""

import json
import os
from contextlib import contextmanager

from safetensors.torch import load_file, save_file


@contextmanager
def edit_json(path):
    content = json.loads(path.read_text())
    yield content
    path.write_text(json.dumps(content))


@contextmanager
def edit_tensors(folder):
    tensors = load_file(folder / "model.safetensors", backend="pread")
    yield tensors
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def shard(folder):
    """Splits the weights into a file for each layer, one for the embedding, and one for the rest."""
    tensors = load_file(folder / "model.safetensors", backend="pread")
    (folder / "model.safetensors").unlink()
    index = {}
    for name in tensors:
        part = f"layer{name.split('.')[2]}" if ".layers." in name else "embedding" if "embed" in name else "head"
        index[name] = f"{part}.safetensors"
    for file in set(index.values()):
        save_file({name: tensors[name] for name in index if index[name] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
    return folder


def swap_embedding_rows(folder):
    with edit_tensors(folder) as tensors:
        rows = tensors["model.embed_tokens.weight"]
        rows[[40, 41]] = rows[[41, 40]]


def overwrite(path, content):
    """In place, and with the mtime put back, as `rsync --inplace --times` can leave a file."""
    before = path.stat()
    path.chmod(before.st_mode | 0o200)
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def flip_byte(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    overwrite(path, content)
