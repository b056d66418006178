"""A model's files: its config and tokenizer at once, its tensors on demand."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any

from torch import Tensor
from transformers import CONFIG_MAPPING, AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase
from transformers import __version__ as transformers_version

from .bucket import BucketSnapshot
from .disk import check_room
from .errors import ModelError, summary
from .file_names import INDEX_FILE, SINGLE_FILE
from .header import ByteRange, StoredTensor
from .hub import Snapshot
from .meter import metering
from .ranges import RangeCache
from .weight_file import WeightFile

_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model", "*.tiktoken")
_TRUST = "If you have read that code and trust it, start each worker with --trust-remote-code."


class Checkpoint:
    """A Hugging Face id, an fsspec URL or a folder. Weights are fetched only when they are asked for."""

    def __init__(self, model: str, revision: str | None = None, trust_code: bool = False) -> None:
        self.name = model
        self.trust_code = trust_code  # without it, none of the model's own code runs or is downloaded
        folder = Path(model).expanduser()
        remote = BucketSnapshot if "://" in model else Snapshot
        self._snapshot = None if model and folder.is_dir() else remote(model, revision, trust_code)
        if revision and not self._snapshot:
            raise ModelError(f"{model} is a folder, which has no revisions. Leave out --revision.")
        self.folder = self._snapshot.folder if self._snapshot else folder
        self._opened: dict[str, WeightFile] = {}
        self.config = self._read_config()
        self._index = self._read_index()
        self.tokenizer = self._read_tokenizer()

    @property
    def commit(self) -> str | None:
        """The pinned revision of the Hub or a bucket, or None for a folder."""
        return self._snapshot.commit if self._snapshot else None

    @property
    def runs_own_code(self) -> bool:
        return self.trust_code and any(map(self._names_code, ("config.json", "tokenizer_config.json")))

    @property
    def files(self) -> list[str]:
        """The names of all the weight files."""
        return sorted(set(self._index.values())) if self._index else [SINGLE_FILE]

    @cached_property
    def tensor_files(self) -> dict[str, str]:
        """The file of each stored tensor."""
        return self._index or dict.fromkeys(self.header(SINGLE_FILE), SINGLE_FILE)

    def weight_file(self, file: str) -> WeightFile:
        if (found := self._find(file)) is None:
            raise ModelError(f"{self.name} lacks {file}, which its {INDEX_FILE} names. Use a complete checkpoint.")
        return found

    def header(self, file: str) -> dict[str, StoredTensor]:
        return self.weight_file(file).header

    def stored(self, name: str) -> StoredTensor:
        file = self.tensor_files[name]
        if (stored := self.header(file).get(name)) is None:
            raise self._unreadable(INDEX_FILE, ValueError(f"it puts {name} in {file}, which has no such tensor"))
        return stored

    def read_tensor(self, name: str) -> Tensor:
        return self.weight_file(self.tensor_files[name]).read_tensor(self.stored(name))

    def map_tensor(self, name: str) -> Tensor:
        return self.weight_file(self.tensor_files[name]).map_tensor(self.stored(name))

    def lacking(self, names: Iterable[str]) -> int:
        """The bytes of these tensors that are not on this disk."""
        return sum(cache.lacking(ranges) for cache, ranges in self._remote(names).values())

    def check_access(self, names: Iterable[str]) -> None:
        """Fails unless those of these tensors that are not on this disk can be fetched now."""
        for cache, ranges in self._remote(names).values():
            if cache.lacking(ranges):
                cache.probe()
                return

    def download(self, names: Iterable[str], report: Callable[[str], None]) -> None:
        """Puts these tensors on this disk. `report` is told how far it has come, and may raise to give up."""
        remote = self._remote(names)
        lacking = {file: count for file, (cache, ranges) in remote.items() if (count := cache.lacking(ranges))}
        if not lacking:
            return
        check_room(remote[next(iter(lacking))][0].folder, sum(lacking.values()))
        with metering(self.name, lacking, report) as meter:
            for file in lacking:
                cache, ranges = remote[file]
                cache.fetch(ranges, partial(meter.update, file))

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

    def _find(self, file: str) -> WeightFile | None:
        if file not in self._opened:
            path = self.folder / file
            store = self._snapshot.store(file) if self._snapshot else path if path.is_file() else None
            if store is None:
                return None
            self._opened[file] = WeightFile(f"{file} of {self.name}", store)
        return self._opened[file]

    def _remote(self, names: Iterable[str]) -> dict[str, tuple[RangeCache, set[ByteRange]]]:
        ranges: dict[str, set[ByteRange]] = defaultdict(set)
        for name in names:
            ranges[self.tensor_files[name]].add(self.stored(name).place)
        return {file: (cache, ranges[file]) for file in sorted(ranges) if (cache := self.weight_file(file).cache)}

    def _names_code(self, file: str) -> bool:
        return bool(self.read_json(file).get("auto_map"))

    def _read_config(self) -> PreTrainedConfig:
        stored = self.read_json("config.json")
        if not stored:
            raise ModelError(f"{self.name} has no config.json. Name a model in the transformers format.")
        architecture, has_code = str(stored.get("model_type")), self._names_code("config.json")
        if architecture not in CONFIG_MAPPING and not (has_code and self.trust_code):
            remedy = f"The model brings its own code. {_TRUST}" if has_code else "Upgrade it or choose another model."
            raise ModelError(
                f"Cannot serve {self.name}: transformers {transformers_version} does not know its architecture, "
                f"{architecture}. {remedy}"
            )
        try:
            config: PreTrainedConfig = AutoConfig.from_pretrained(self.folder, trust_remote_code=self.trust_code)
        except Exception as error:
            raise self._unloadable("config.json", "config.json", error) from error
        if any(getattr(part, "quantization_config", None) for part in (config, getattr(config, "text_config", None))):
            raise ModelError(
                f"Cannot serve {self.name}: its weights are pre-quantized. "
                "Use a float32, bfloat16 or float16 checkpoint of the model."
            )
        return config

    def _read_index(self) -> dict[str, str] | None:
        # As in transformers, a single file wins over an index that an earlier save left behind.
        if (self.folder / SINGLE_FILE).is_file() and not self._snapshot:
            return None
        if (self.folder / INDEX_FILE).is_file():
            index = self.read_json(INDEX_FILE).get("weight_map")
            if not index or not isinstance(index, dict) or not all(isinstance(file, str) for file in index.values()):
                raise self._unreadable(INDEX_FILE, ValueError("no weight_map of tensor names to file names"))
            for file in set(index.values()):
                path = PurePosixPath(file)
                if path.is_absolute() or ".." in path.parts or path.suffix != ".safetensors" or not file.isprintable():
                    raise ModelError(
                        f"Cannot serve {self.name}: its {INDEX_FILE} names {file!r}, and only safetensors files inside "
                        "the model's folder are read. Mend the index, or choose another model."
                    )
            return index
        if self._find(SINGLE_FILE):
            return None
        raise ModelError(
            f"{self.name} has no safetensors weights ({SINGLE_FILE} or {INDEX_FILE}), and no other format is read. "
            "Load it in transformers and call save_pretrained to convert it."
        )

    def _read_tokenizer(self) -> PreTrainedTokenizerBase:
        # Given no files, transformers would make up an empty tokenizer.
        if not any(any(self.folder.glob(pattern)) for pattern in _VOCABULARIES):
            raise ModelError(f"{self.name} has no tokenizer. Put the model's tokenizer.json beside its config.json.")
        try:
            tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
                self.folder, trust_remote_code=self.trust_code
            )
        except Exception as error:
            raise self._unloadable("the tokenizer", "tokenizer_config.json", error) from error
        return tokenizer

    def _unloadable(self, what: str, settings: str, error: Exception) -> ModelError:
        if not self._names_code(settings):
            return self._unreadable(what, error)
        if not self.trust_code:
            return ModelError(f"Cannot serve {self.name}: {what} does not load without the model's own code. {_TRUST}")
        return ModelError(
            f"Cannot serve {self.name}: its own code for {what} failed ({summary(error)}). "
            f"Install what it imports, or choose a --revision that suits transformers {transformers_version}."
        )

    def _unreadable(self, what: str, error: Exception) -> ModelError:
        place = self.name if isinstance(self._snapshot, BucketSnapshot) else self.folder
        return ModelError(f"Cannot read {what} of {self.name} ({summary(error)}). Replace it in {place}.")
