"""A model's files: its config and tokenizer at once, its tensors on demand."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

from torch import Tensor
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig, PreTrainedTokenizerBase, dynamic_module_utils
from transformers import __version__ as transformers_version

from ...comm.messages import Identity
from ..errors import ModelError, summary
from .bucket import BucketSnapshot
from .file_names import INDEX_SUFFIX, is_inside, read_settings, small_files, weights_entry
from .header import ByteRange, StoredTensor
from .hub import Snapshot
from .progress import metering
from .range_cache import RangeCache, check_room
from .tokenizer import load_tokenizer
from .weight_file import WeightFile, changed

_AUTO_CLASSES = ("AutoConfig", "AutoModelForCausalLM", "AutoTokenizer")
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
        self._report: Callable[[str], None] = lambda detail: None  # of the load that is under way
        self.small_files = self._hash_small_files(fetch=True)  # before any is parsed, so that no change goes unseen
        self.runs_own_code = trust_code and any(map(self._names_code, ("config.json", "tokenizer_config.json")))
        self.config = self._read_config()
        self._entry = weights_entry(model, self.read_json("config.json"), self._has)
        self.index = self._read_index() if self._entry.endswith(INDEX_SUFFIX) else None
        self.tokenizer = self._read_tokenizer()
        self.identity: Identity | None = None  # set by `identify`, since it may take hashing

    @property
    def commit(self) -> str | None:
        """The pinned revision of the Hub or a bucket, or None for a folder."""
        return self._snapshot.commit if self._snapshot else None

    @property
    def source(self) -> Literal["folder", "Hub", "bucket"]:
        if self._snapshot is None:
            return "folder"
        return "bucket" if isinstance(self._snapshot, BucketSnapshot) else "Hub"

    @property
    def files(self) -> list[str]:
        """The names of all the weight files."""
        return sorted(set(self.index.values())) if self.index else [self._entry]

    @property
    def tensor_files(self) -> dict[str, str]:
        """The file of each stored tensor."""
        return self.index or dict.fromkeys(self.header(self._entry), self._entry)

    def weight_file(self, file: str) -> WeightFile:
        if (found := self._find(file)) is None:
            raise ModelError(f"{self.name} lacks {file}, which its {self._entry} names. Use a complete checkpoint.")
        return found

    def header(self, file: str) -> dict[str, StoredTensor]:
        return self.weight_file(file).header

    def stored(self, name: str) -> StoredTensor:
        file = self._file_of(name)
        if (stored := self.header(file).get(name)) is None:
            raise self._unreadable(self._entry, ValueError(f"it puts {name} in {file}, which has no such tensor"))
        return stored

    def read_tensor(self, name: str) -> Tensor:
        """As it was when its file was hashed, or downloaded. A damaged download is fetched again."""
        self.stored(name)  # fails if the index is wrong
        return self.weight_file(self._file_of(name)).read_tensor(name, partial(self.download, [name], self._report))

    def hash(self, files: Iterable[str], report: Callable[[str], None]) -> None:
        """Hashes those of these weight files that are whole on this disk, unless their digests are cached."""
        opened = {file: self.weight_file(file) for file in sorted(files)}
        if unhashed := {file: count for file, each in opened.items() if (count := each.unhashed())}:
            with metering("Hashing", self.name, unhashed, lambda done: report(f"hashing the weights: {done}")) as meter:
                for file in unhashed:
                    opened[file].hash(partial(meter.update, file))
        for each in opened.values():
            each.hash()

    @contextmanager
    def loading(self, report: Callable[[str], None]) -> Iterator[None]:
        """Surrounds a stage's load. `report` is told of the download of any tensor that turns out to be damaged.

        The config and the tokenizer are in memory, but transformers imports a model's own code anew from its files.
        """
        if self.runs_own_code:
            self.check_small_files()
        earlier, self._report = self._report, report
        try:
            yield
        finally:
            self._report = earlier
        if self.runs_own_code:
            self.check_small_files()

    def check_small_files(self) -> None:
        """Fails unless they are as first found."""
        found = self._hash_small_files()
        if self._snapshot and found != self.small_files:  # opening it anew mends the cache
            self._snapshot = type(self._snapshot)(self.name, self.commit, self.trust_code)
            found = self._hash_small_files()
        if differing := sorted({name for name, _ in found.items() ^ self.small_files.items()}):
            raise changed(f"{differing[0]} of {self.name}")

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
        names = list(names)
        self.hash(set(map(self._file_of, names)), report)  # a whole file may turn out to be damaged
        remote = self._remote(names)
        lacking = {file: count for file, (cache, ranges) in remote.items() if (count := cache.lacking(ranges))}
        if not lacking:
            return
        check_room(remote[next(iter(lacking))][0].folder, sum(lacking.values()))
        with metering("Downloading", self.name, lacking, report) as meter:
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

    def _file_of(self, name: str) -> str:
        return self.index[name] if self.index else self._entry

    def _has(self, file: str) -> bool:
        return (self.folder / file).is_file() if file.endswith(INDEX_SUFFIX) else self._find(file) is not None

    def _hash_small_files(self, fetch: bool = False) -> dict[str, str | None]:
        """None for one that cannot be read, which whatever parses it will explain."""
        names = self._snapshot.small_files if self._snapshot else small_files(self.folder, self.trust_code)
        paths = {name: self.folder / name for name in names}
        if self.trust_code:
            paths |= _foreign_code(self.folder, fetch)
        return {name: _sha256(path) for name, path in paths.items()}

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
            ranges[self._file_of(name)].add(self.stored(name).place)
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

    def _read_index(self) -> dict[str, str]:
        index = self.read_json(self._entry).get("weight_map")
        if not index or not isinstance(index, dict) or not all(isinstance(file, str) for file in index.values()):
            raise self._unreadable(self._entry, ValueError("no weight_map of tensor names to file names"))
        for file in set(index.values()):
            if not is_inside(file) or not file.endswith(".safetensors"):
                raise ModelError(
                    f"Cannot serve {self.name}: its {self._entry} names {file!r}, and only safetensors files inside "
                    "the model's folder are read. Mend the index, or choose another model."
                )
        return index

    def _read_tokenizer(self) -> PreTrainedTokenizerBase:
        try:
            return load_tokenizer(self.name, self.folder, self.config, self.trust_code)
        except ModelError:
            raise
        except Exception as error:
            raise self._unloadable("the tokenizer", "tokenizer_config.json", error) from error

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


def _foreign_code(folder: Path, fetch: bool) -> dict[str, Path]:
    """The modules that a model takes from other repositories, as `owner/repository--module.Class` does."""
    paths = {}
    for file in "config.json", "tokenizer_config.json":
        classes = read_settings(folder / file).get("auto_map")
        named = [classes.get(auto) for auto in _AUTO_CLASSES] if isinstance(classes, dict) else [classes]
        for name in (each for entry in named for each in (entry if isinstance(entry, list) else [entry])):
            if not isinstance(name, str) or "--" not in name:
                continue
            repository, _, module = name.rpartition(".")[0].partition("--")
            with suppress(OSError, ImportError, ValueError):  # loading the class explains it
                cached = dynamic_module_utils.get_cached_module_file(
                    repository, f"{module}.py", local_files_only=not fetch
                )
                path = Path(dynamic_module_utils.HF_MODULES_CACHE, cached)  # type: ignore[attr-defined]
                for each in path, *map(Path, dynamic_module_utils.get_relative_import_files(path)):
                    paths[f"{repository}--{each.name}"] = each
    return paths


def _sha256(path: Path) -> str | None:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError:
        return None
