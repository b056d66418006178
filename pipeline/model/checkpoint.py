"""A model's files: its config and tokenizer at once, its tensors on demand."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import CONFIG_MAPPING, AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase
from transformers import __version__ as transformers_version

from .errors import ModelError, summary
from .hub import Snapshot

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model")


class Checkpoint:
    """A Hugging Face id or a folder. Opening it reads no weights, and none of the model's own code ever runs."""

    def __init__(self, model: str, revision: str | None = None, trust_code: bool = False) -> None:
        self.name = model
        self.trust_code = trust_code
        folder = Path(model).expanduser()
        self._snapshot = None if model and folder.is_dir() else Snapshot(model, revision)
        self.folder = self._snapshot.folder if self._snapshot else folder
        self.config = self._read_config()
        self._index = self._read_index()
        self.tokenizer = self._read_tokenizer()

    @property
    def commit(self) -> str | None:
        """The pinned Hub revision, or None for a folder."""
        return self._snapshot.commit if self._snapshot else None

    @property
    def files(self) -> list[str]:
        """The names of all the weight files."""
        return sorted(set(self._index.values())) if self._index else [_SINGLE]

    @cached_property
    def tensor_files(self) -> dict[str, str]:
        """The file of each stored tensor. An unsharded checkpoint has to be downloaded to know its tensors."""
        if self._index:
            return self._index
        with self.open(_SINGLE) as tensors:
            return dict.fromkeys(tensors.keys(), _SINGLE)

    def needs_download(self, file: str) -> bool:
        return self._snapshot is not None and not (self.folder / file).is_file()

    def download(self, file: str) -> None:
        if self._snapshot and self.needs_download(file):
            self._snapshot.fetch(file)

    def read_tensor(self, name: str) -> Tensor:
        with self.open(self.tensor_files[name]) as tensors:
            tensor: Tensor = tensors.get_tensor(name)
            return tensor

    @contextmanager
    def open(self, file: str) -> Iterator[Any]:
        """A weight file, read and not mapped: mapped pages would count as this process's memory."""
        self.download(file)
        try:
            with safe_open(self.folder / file, framework="pt", backend="pread") as tensors:
                yield tensors
        except (SafetensorError, OSError) as error:
            raise self._unreadable(file, error) from error

    def read_json(self, file: str) -> dict[str, Any]:
        """One of the small files, or nothing if the model has none by that name."""
        try:
            content = json.loads((self.folder / file).read_bytes())
        except FileNotFoundError:
            return {}
        except (OSError, ValueError) as error:
            raise self._unreadable(file, error) from error
        if not isinstance(content, dict):
            raise self._unreadable(file, ValueError("not a JSON object"))
        return content

    def _read_config(self) -> PreTrainedConfig:
        stored = self.read_json("config.json")
        if not stored:
            raise ModelError(f"{self.name} has no config.json. Name a model in the transformers format.")
        architecture = str(stored.get("model_type"))
        if architecture not in CONFIG_MAPPING:
            raise ModelError(
                f"Cannot serve {self.name}: transformers {transformers_version} does not know its architecture, "
                f"{architecture}, and a model's own code is never run. Upgrade transformers or choose another model."
            )
        try:
            config: PreTrainedConfig = AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:
            raise self._unreadable("config.json", error) from error
        if any(getattr(part, "quantization_config", None) for part in (config, getattr(config, "text_config", None))):
            raise ModelError(
                f"Cannot serve {self.name}: its weights are pre-quantized. "
                "Use a float32, bfloat16 or float16 checkpoint of the model."
            )
        return config

    def _read_index(self) -> dict[str, str] | None:
        # As in transformers, a single file wins over an index that an earlier save left behind.
        if (self.folder / _SINGLE).is_file() and not self._snapshot:
            return None
        if (self.folder / _INDEX).is_file():
            index = self.read_json(_INDEX).get("weight_map")
            if not index or not isinstance(index, dict) or not all(isinstance(file, str) for file in index.values()):
                raise self._unreadable(_INDEX, ValueError("no weight_map of tensor names to file names"))
            return index
        if self._snapshot and self._snapshot.has(_SINGLE):
            return None
        raise ModelError(
            f"{self.name} has no safetensors weights ({_SINGLE} or {_INDEX}), and no other format is read. "
            "Load it in transformers and call save_pretrained to convert it."
        )

    def _read_tokenizer(self) -> PreTrainedTokenizerBase:
        # Given no files, transformers would make up an empty tokenizer.
        if not any(any(self.folder.glob(pattern)) for pattern in _VOCABULARIES):
            raise ModelError(f"{self.name} has no tokenizer. Put the model's tokenizer.json beside its config.json.")
        try:
            tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:
            raise self._unreadable("the tokenizer", error) from error
        return tokenizer

    def _unreadable(self, what: str, error: Exception) -> ModelError:
        return ModelError(f"Cannot read {what} of {self.name} ({summary(error)}). Replace it in {self.folder}.")
