"""Changes to a saved checkpoint."""

import json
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
