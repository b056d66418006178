"""Opens a model from a disk, the Hub or a bucket: its config and tokenizer at once, and its tensors on demand."""

import copy
import json
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

import msgspec
import transformers
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase, dynamic_module_utils

from ...comm.messages import Identity
from ...comm.paths import expand_home
from ..errors import ModelError, summary
from . import file_names, gguf_names, references
from .adapter import Adapter
from .allow_list import AllowList
from .bucket import BucketSnapshot
from .context import check_max_model_len, check_yarn_place, default_context
from .file_names import INDEX_SUFFIX, VOCABULARY_FILES, is_safe_path, read_settings, small_files, weights_entry
from .gguf import MAGIC
from .gguf_model import GgufModel
from .hub import HubSnapshot
from .origin import Origin, find_origin
from .progress import show_progress
from .range_cache import RangeCache, check_disk_space
from .source import ByteRange, StoredTensor
from .tiktoken_rules import apply_own_rules
from .weight_file import WeightFile, changed_error, hash_small_file

_AUTO_CLASSES = ("AutoConfig", "AutoModelForCausalLM", "AutoTokenizer")
_ADAPTER = "the adapter"  # stands for its weight file, among the names of the model's own
_TRUST_HINT = "If you have read that code and trust it, start each worker with --model and --trust-remote-code."


class _ProcessorTemplate(msgspec.Struct):
    chat_template: str


class Checkpoint:
    """A Hugging Face id, an fsspec URL, a folder or a GGUF file. Weights are fetched only when they are asked for."""

    def __init__(
        self,
        model: str,
        revision: str | None = None,
        trust_code: bool = False,
        max_model_len: int | None = None,
        adapter: str | None = None,
        allowed: AllowList | None = None,
    ) -> None:
        """`allowed` is given for a model that the worker's owner did not name. Such a one's own code never runs."""
        origin = find_origin(model, allowed)
        adapter_origin = find_origin(adapter, allowed, is_adapter=True) if adapter else Origin.ANY
        trust_code = trust_code and allowed is None
        self.name = model
        self.allowed = allowed
        self._origin = origin
        self.max_model_len = max_model_len
        self.trust_code = trust_code  # without it, none of the model's own code runs or is downloaded
        self._snapshot: BucketSnapshot | HubSnapshot | None = None
        if origin.may_be_local and (local := _find_on_disk(model)):
            self.folder, self._gguf_files = local
            if revision:
                what = "file" if self._gguf_files else "folder"
                raise ModelError(f"{model} is a {what}, which has no revisions. Leave out --revision.")
        elif origin is Origin.DISK:
            raise ModelError(f"There is no folder or GGUF file {model} on this worker. Check the path.")
        else:
            self._snapshot = self._open_snapshot(revision)
            self.folder, self._gguf_files = self._snapshot.folder, self._snapshot.gguf_files
        self.commit = self._snapshot.commit if self._snapshot else None  # the pinned revision
        self.source: Literal["folder", "Hub", "bucket"] = self._snapshot.source if self._snapshot else "folder"
        self.adapter = Adapter(adapter, adapter_origin) if adapter else None  # read by name, as the model's tensors are
        self._opened: dict[str, WeightFile] = {_ADAPTER: self.adapter.file} if self.adapter else {}
        self._report: Callable[[str], None] = lambda detail: None  # of the load that is under way
        self.small_files = self._hash_small_files(fetch=True)  # before any is parsed, so that no change goes unseen
        self.runs_own_code = trust_code and any(map(self._has_auto_map, ("config.json", "tokenizer_config.json")))
        self.gguf = self._read_gguf() if self._gguf_files else None
        self.file_type = self.gguf.file_type if self.gguf else None  # such as "Q4_K_M"
        self.config = self.gguf.config if self.gguf else self._read_config()
        self._entry = self._gguf_files[0] if self.gguf else weights_entry(model, self.folder, self._has)
        self.index = self.gguf.tensor_files if self.gguf else self._read_index()
        self.tokenizer = self.gguf.read_tokenizer() if self.gguf else self._read_tokenizer()
        self.identity: Identity | None = None  # set by `identify`, since it may take hashing

    @property
    def context_limit(self) -> int:
        """The most tokens in a sequence. It refuses a `max_model_len` that the model cannot reach."""
        if self.max_model_len is None:
            return default_context(self.config)
        check_max_model_len(self.name, self.config, self.max_model_len)
        return self.max_model_len

    @property
    def files(self) -> list[str]:
        """The names of all the weight files."""
        return self._gguf_files or (sorted(set(self.index.values())) if self.index else [self._entry])

    @property
    def tensor_files(self) -> dict[str, str]:
        """The file of each stored tensor."""
        return self.index or dict.fromkeys(self.header(self._entry), self._entry)

    def weight_file(self, file: str) -> WeightFile:
        if (found := self._find(file)) is None:
            raise ModelError(f"{self.name} lacks {file}, which its {self._entry} names. Use a complete checkpoint.")
        return found

    def header(self, file: str) -> dict[str, StoredTensor]:
        return self.weight_file(file).header.tensors

    def stored(self, name: str) -> StoredTensor:
        file = self._file_of(name)
        if (stored := self.header(file).get(name)) is None:
            raise self._read_error(self._entry, ValueError(f"it puts {name} in {file}, which has no such tensor"))
        return stored

    def read_tensor(self, name: str) -> Tensor:
        """The tensor as it was when its file was hashed or downloaded. A damaged download is fetched again."""
        self.stored(name)  # fails if the index is wrong
        return self.weight_file(self._file_of(name)).read_tensor(name, partial(self.download, [name], self._report))

    def hash(self, files: Iterable[str], report: Callable[[str], None]) -> None:
        """Hashes those of these weight files that are whole on this disk, unless their digests are cached."""
        opened = {file: self.weight_file(file) for file in sorted(files)}
        if unhashed := {file: count for file, each in opened.items() if (count := each.unhashed_bytes())}:
            with show_progress(
                "Hashing", self.name, unhashed, lambda done: report(f"hashing the weights: {done}")
            ) as meter:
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
        """Raises if a small file has changed since the checkpoint was opened. In GGUF, the headers stand for those."""
        for file, header in self.gguf.headers.items() if self.gguf else ():
            if self.weight_file(file).header != header:  # hashing has shown up the copy from which it was read
                raise ModelError(
                    f"{file} of {self.name} is damaged in the Hugging Face cache. Delete {self.folder / file} and the "
                    "file that it links to, and start again."
                )
        found = self._hash_small_files()
        if self._snapshot and found != self.small_files:  # opening it again repairs the cache
            self._snapshot = self._open_snapshot(self.commit)
            found = self._hash_small_files()
        if differing := sorted({name for name, _ in found.items() ^ self.small_files.items()}):
            raise changed_error(f"{differing[0]} of {self.name}")

    def missing_bytes(self, names: Iterable[str]) -> int:
        """The bytes of these tensors that are not on this disk."""
        return sum(cache.missing_bytes(ranges) for cache, ranges in self._remote(names).values())

    def check_access(self, names: Iterable[str]) -> None:
        """Fails unless those of these tensors that are not on this disk can be fetched now."""
        for cache, ranges in self._remote(names).values():
            if cache.missing_bytes(ranges):
                cache.probe()
                return

    def download(self, names: Iterable[str], report: Callable[[str], None]) -> None:
        """Puts these tensors on this disk. `report` is given the progress, and may raise to cancel."""
        names = list(names)
        self.hash(set(map(self._file_of, names)), report)  # a whole file may turn out to be damaged
        remote = self._remote(names)
        missing = {file: count for file, (cache, ranges) in remote.items() if (count := cache.missing_bytes(ranges))}
        if not missing:
            return
        check_disk_space(remote[next(iter(missing))][0].folder, sum(missing.values()))
        with show_progress("Downloading", self.name, missing, report) as meter:
            for file in missing:
                cache, ranges = remote[file]
                cache.fetch(ranges, partial(meter.update, file))

    def verify(self, names: Iterable[str]) -> None:
        """Reads these downloaded tensors back, so that a damaged one is fetched again now, and not during a load."""
        for cache, ranges in self._remote(names).values():
            for wanted in sorted(ranges):
                cache.verify(wanted)

    def read_json(self, file: str) -> dict[str, Any]:
        """One of the small files, or nothing if the model has none by that name."""
        if self._gguf_files:  # whatever lies beside them is not theirs
            return {}
        try:
            content = json.loads((self.folder / file).read_bytes())
        except FileNotFoundError:
            return {}
        except (OSError, ValueError) as error:
            raise self._read_error(file, error) from error
        if not isinstance(content, dict):
            raise self._read_error(file, ValueError("not a JSON object"))
        return content

    def _open_snapshot(self, revision: str | None) -> BucketSnapshot | HubSnapshot:
        if "://" in self.name:
            return BucketSnapshot(self.name, revision, self.trust_code)
        return HubSnapshot(self.name, revision, self.trust_code, anonymous=self._origin is Origin.PUBLIC_HUB)

    def _file_of(self, name: str) -> str:
        if self.adapter and name in self.adapter.tensors:
            return _ADAPTER
        return self.index[name] if self.index else self._entry

    def _has(self, file: str) -> bool:
        return (self.folder / file).is_file() if file.endswith(INDEX_SUFFIX) else self._find(file) is not None

    def _hash_small_files(self, fetch: bool = False) -> dict[str, str | None]:
        """None for a file that cannot be read. Its parser will report the error."""
        if self._gguf_files:
            return {}
        names = self._snapshot.small_files if self._snapshot else small_files(self.folder, self.trust_code)
        paths = {name: self.folder / name for name in names}
        if self.trust_code:
            paths |= _external_code(self.folder, fetch)
        return {name: hash_small_file(path) for name, path in paths.items()}

    def _find(self, file: str) -> WeightFile | None:
        if file not in self._opened:
            path = self.folder / file
            stored = self._snapshot.remote_file(file) if self._snapshot else path if path.is_file() else None
            if stored is None:
                return None
            name = self.name if self._gguf_files and self.name.endswith(file) else f"{file} of {self.name}"
            self._opened[file] = WeightFile(name, stored, is_gguf=bool(self._gguf_files))
        return self._opened[file]

    def _remote(self, names: Iterable[str]) -> dict[str, tuple[RangeCache, set[ByteRange]]]:
        ranges: dict[str, set[ByteRange]] = defaultdict(set)
        for name in names:
            ranges[self._file_of(name)].add(self.stored(name).byte_range)
        return {file: (cache, ranges[file]) for file in sorted(ranges) if (cache := self.weight_file(file).cache)}

    def _has_auto_map(self, file: str) -> bool:
        return bool(self.read_json(file).get("auto_map"))

    def _read_gguf(self) -> GgufModel:
        for file in self._gguf_files:
            if self._find(file) is None:
                raise ModelError(f"{self.name} lacks its part {file}. Put all {len(self.files)} parts in one folder.")
        return GgufModel(self.name, {file: self.weight_file(file).header for file in self._gguf_files})

    def _read_config(self) -> PreTrainedConfig:
        stored = self.read_json("config.json")
        if not stored:
            file_names.check_not_adapter(self.name, self._has)
            raise ModelError(f"{self.name} has no config.json. Name a model in the transformers format.")
        architecture, has_code = str(stored.get("model_type")), self._has_auto_map("config.json")
        if architecture not in transformers.CONFIG_MAPPING and not (has_code and self.trust_code):
            remedy = (
                f"The model brings its own code. {_TRUST_HINT}" if has_code else "Upgrade it or choose another model."
            )
            raise ModelError(
                f"Cannot serve {self.name}: transformers {transformers.__version__} does not know its architecture, "
                f"{architecture}. {remedy}"
            )
        check_yarn_place(self.name, stored)
        if not self.runs_own_code:
            references.check_config_files(self.name, self.folder, self.small_files)
        try:
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # of a published config's old names
                config: PreTrainedConfig = AutoConfig.from_pretrained(self.folder, trust_remote_code=self.trust_code)
        except Exception as error:
            raise self._load_error("config.json", "config.json", error) from error
        if not self.runs_own_code:
            references.blank_config(config)
        return config

    def _read_index(self) -> dict[str, str] | None:
        if not self._entry.endswith(INDEX_SUFFIX):
            return None
        index = self.read_json(self._entry).get("weight_map")
        if not index or not isinstance(index, dict) or not all(isinstance(file, str) for file in index.values()):
            raise self._read_error(self._entry, ValueError("no weight_map of tensor names to file names"))
        for file in set(index.values()):
            if not is_safe_path(file) or not file.endswith(".safetensors"):
                raise ModelError(
                    f"Cannot serve {self.name}: its {self._entry} names {file!r}, and only safetensors files inside "
                    "the model's folder are read. Mend the index, or choose another model."
                )
        return index

    def _read_tokenizer(self) -> PreTrainedTokenizerBase:
        """With its chat template, as transformers loads them."""
        settings = read_settings(self.folder / "tokenizer_config.json")
        named = settings.get("auto_map") or settings.get("fast_tokenizer_files")
        # Given no files, transformers would make up an empty tokenizer.
        if not named and not any((self.folder / file).is_file() for file in ("tokenizer.json", *VOCABULARY_FILES)):
            raise ModelError(
                f"{self.name} has no tokenizer. "
                "Put its tokenizer.json, tokenizer.model or other vocabulary beside config.json."
            )
        # tiktoken would keep a copy of a vocabulary under its path, and read that after the file has changed.
        os.environ.setdefault("TIKTOKEN_CACHE_DIR", "")
        # transformers corrects the tokenizer class of some models by their names on the Hub, which the folder's is not.
        config = copy.copy(self.config)
        config.name_or_path = self.name
        overrides = {} if self.runs_own_code else references.tokenizer_overrides(self.name, self.folder, config)
        try:  # without `mistral_format`, the tokenizer would depend on whether mistral-common happens to be installed
            tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
                self.folder, config=config, trust_remote_code=self.trust_code, mistral_format=False, **overrides
            )
        except Exception as error:
            raise self._load_error("the tokenizer", "tokenizer_config.json", error) from error
        if not (self.folder / "tokenizer.json").is_file():
            apply_own_rules(tokenizer, settings)
        templates = [file for file in file_names.PROCESSOR_TEMPLATE_FILES if file in self.small_files]
        if not tokenizer.chat_template and templates:
            path = self.folder / templates[0]
            try:
                tokenizer.chat_template = msgspec.json.decode(path.read_bytes(), type=_ProcessorTemplate).chat_template
            except (OSError, msgspec.DecodeError) as error:
                raise ModelError(f"Cannot read {path.name} of {self.name} ({summary(error)}). Replace it.") from error
        return self.adapter.read_tokenizer(tokenizer, config) if self.adapter else tokenizer

    def _load_error(self, what: str, settings: str, error: Exception) -> ModelError:
        if not self._has_auto_map(settings):
            return self._read_error(what, error)
        if not self.trust_code:
            return ModelError(
                f"Cannot serve {self.name}: {what} does not load without the model's own code. {_TRUST_HINT}"
            )
        return ModelError(
            f"Cannot serve {self.name}: its own code for {what} failed ({summary(error)}). "
            f"Install what it imports, or choose a --revision that suits transformers {transformers.__version__}."
        )

    def _read_error(self, what: str, error: Exception) -> ModelError:
        where = self.name if self.source == "bucket" else self.folder
        return ModelError(f"Cannot read {what} of {self.name} ({summary(error)}). Replace it in {where}.")


def _find_on_disk(model: str) -> tuple[Path, list[str]] | None:
    """The model's folder, and its GGUF files if it is in that format. None for a model that lies elsewhere."""
    if not model or "://" in model:
        return None
    path = expand_home(model)
    if path.is_dir():
        if not any(path.glob("*.safetensors")):
            gguf_names.check_not_only_gguf(model, gguf_names.list_folder(path))
        return path, []
    if path.is_file() and (gguf_names.is_gguf(model) or _starts_like_gguf(path)):  # Ollama's files have no suffix
        return path.parent, gguf_names.parts_of(path.name)
    place, tag = gguf_names.split_tag(model)
    folder = expand_home(place)
    is_in_folder = tag is not None and bool(place) and folder.is_dir()
    if not is_in_folder and gguf_names.is_gguf(model) and (tag is None or model.startswith(("/", ".", "~"))):
        raise ModelError(f"There is no file {model}. Check the path, or for one on the Hub give ORG/REPO:{path.name}.")
    if tag is None or not is_in_folder:
        return None
    return folder, gguf_names.parts_of(gguf_names.find_in_folder(place, folder, tag))


def _starts_like_gguf(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC
    return False


def _external_code(folder: Path, fetch: bool) -> dict[str, Path]:
    """The modules that a model takes from other repositories, as `owner/repository--module.Class` does."""
    paths = {}
    for file in "config.json", "tokenizer_config.json":
        classes = read_settings(folder / file).get("auto_map")
        named = [classes.get(auto) for auto in _AUTO_CLASSES] if isinstance(classes, dict) else [classes]
        for name in (each for entry in named for each in (entry if isinstance(entry, list) else [entry])):
            if not isinstance(name, str) or "--" not in name:
                continue
            repository, _, module = name.rpartition(".")[0].partition("--")
            with suppress(OSError, ImportError, ValueError):  # loading the class reports the error
                cached = dynamic_module_utils.get_cached_module_file(
                    repository, f"{module}.py", local_files_only=not fetch
                )
                path = Path(dynamic_module_utils.HF_MODULES_CACHE, cached)  # type: ignore[attr-defined]
                for each in path, *map(Path, dynamic_module_utils.get_relative_import_files(path)):
                    paths[f"{repository}--{each.name}"] = each
    return paths
