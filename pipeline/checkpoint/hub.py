"""One commit of a model on the Hugging Face Hub: its small files whole, and its weights by byte range.

Small files go into the Hub's own cache. Ours records the Hub's answer for each name, even "no such file". So a commit
is queried once, and a start without the Hub can tell a file that does not exist from an interrupted download.
"""

import hashlib
import re
from contextlib import suppress
from pathlib import Path
from typing import Final

import huggingface_hub
import msgspec
from huggingface_hub import constants, errors
from huggingface_hub.utils import validate_repo_id
from loguru import logger

from ...comm.paths import expand_home
from ..errors import ModelError
from . import file_names, gguf_names
from .file_names import ADAPTER_CONFIG_FILE, ADAPTER_FILE, CONFIG_FILE, HasFile, read_settings
from .hub_client import COMMIT, FileInfo, HubClient, HubFile, NoRevision
from .range_cache import RangeCache, RemoteFile, cache_root, json_digest, read_record, write_atomically
from .source import Backoff, TransientError
from .weight_file import is_complete

_CACHED_TIMEOUT = 10  # seconds of silence after which a model that is cached starts without the Hub
_HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_UNCONFIRMED = "doubtful"  # the record of a file that a mirror lacked, but may yet get


class _Incomplete(Exception):
    """The cache lacks this file, so the model cannot start without the Hub."""


class HubSnapshot:
    """Pinned to one commit, so that a push during start-up cannot mix two revisions."""

    source: Final = "Hub"

    def __init__(
        self, model: str, revision: str | None, with_code: bool, is_adapter: bool = False, anonymous: bool = False
    ) -> None:
        """If `anonymous`, no token is sent, and the cache gives only what the Hub has given without one."""
        repository, tag = (model, None) if is_adapter else gguf_names.split_tag(model)
        try:
            validate_repo_id(repository)
        except errors.HFValidationError as error:
            raise ModelError(f"{repository!r} is neither a folder nor a Hugging Face id. Check the path.") from error
        if revision and not file_names.is_safe_path(revision):
            raise ModelError(f"{revision!r} is not a revision. Give --revision a branch, a tag or a commit.")
        anchor = ADAPTER_CONFIG_FILE if is_adapter else CONFIG_FILE
        revision = revision or constants.DEFAULT_REVISION
        self._files, names = _open(repository, revision, anchor, with_code, tag, anonymous)
        self.small_files, self.gguf_files = ([], names) if tag else (names, [])
        self.commit = self._files.hub.commit
        self.folder = self._files.folder

    def remote_file(self, file: str) -> RemoteFile | None:
        """None if the model has no such file."""
        files, backoff = self._files, Backoff(f"{file} of {self._files.hub.name}")
        while True:
            try:
                info = files.info(file)
                break
            except TransientError as error:
                backoff.wait(error)
        if info is None:
            return None
        # Both caches are keyed by content hash, so a commit that changes only the README costs no download. A web
        # server's ETag is no such key: it is made of a time and a size, which two files can share.
        is_hash = _HASH.fullmatch(info.etag)
        version = info.etag if is_hash else f"{self.commit}/{file}"
        copies = [self.folder / file, *([self.folder.parents[1] / "blobs" / version] if is_hash else [])]
        whole = next((path for path in copies if path.is_file() and path.stat().st_size == info.size), None)
        key = json_digest(FileInfo(version, info.size))
        return RemoteFile(version, RangeCache(files.assets / "ranges" / key, HubFile(files.hub, file, info)), whole)


def _open(
    repository: str, revision: str, anchor: str, with_code: bool, tag: str | None, anonymous: bool
) -> tuple["_CommitCache", list[str]]:
    """The Hub's commit if the Hub answers, and otherwise the last one, if the cache has all of its small files.

    With it come the names of those, or of the GGUF files that `tag` picks.
    """
    ref = _hub_cache(repository) / "refs" / revision
    last = revision if COMMIT.fullmatch(revision) else _read_ref(ref)
    cached, lacking = None, ""
    # Offline, the owner has nothing to offer but the cache. A token shows that it may hold private models.
    is_guarded = anonymous and (not constants.is_offline_mode() or huggingface_hub.get_token() is not None)
    if last and (not is_guarded or _public_record(repository, last).exists()):
        try:
            files = _CommitCache(HubClient(repository, revision, last, anchor, anonymous))
            cached = files, files.gguf_from_cache(tag) if tag else files.from_cache(with_code)
        except _Incomplete as error:
            lacking = str(error)
        except ModelError:  # about that commit, which a later one may have fixed
            if last == revision or constants.is_offline_mode():
                raise
    if tag and cached and last == revision:
        return cached
    what = f"{lacking} of {repository}" if lacking else repository
    backoff = Backoff(what if revision == constants.DEFAULT_REVISION else f"{what} at {revision}")
    while not constants.is_offline_mode():
        try:
            hub = HubClient(repository, revision, anchor=anchor, anonymous=anonymous)
            hub.max_timeout = _CACHED_TIMEOUT if cached else None
            files, names = _fetch_gguf(hub, tag) if tag else _fetch(hub, with_code)
            hub.max_timeout = None  # the weights may not be cached
        except (TransientError, ModelError) as error:
            if cached and (last == revision or not isinstance(error, NoRevision)):
                logger.warning("Starting from commit {} of {} in the cache: {}", last, repository, error)
                return cached
            if not isinstance(error, TransientError):
                raise
            backoff.wait(error)
            continue
        if anonymous:
            _write_if_possible(_public_record(repository, hub.commit), b"")
        if hub.commit != last:
            if cached:
                flag = f"--adapter {repository}@" if anchor == ADAPTER_CONFIG_FILE else "--revision "
                logger.warning("{} has a new commit. To keep the one in the cache, pass {}{}", what, flag, last)
            _write_if_possible(ref, hub.commit.encode())
        return files, names
    if cached:
        return cached
    if is_guarded:
        raise ModelError(
            f"This worker has a token and HF_HUB_OFFLINE set, so it cannot tell that {repository} is public. "
            f"Unset HF_HUB_OFFLINE, or start it with --allow-model {repository}."
        )
    raise ModelError(
        f"{what} is not in the cache, and HF_HUB_OFFLINE is set. Unset it for one start."
        + (
            f" If the model has no such file, give its folder as the model: {files.folder}"
            if lacking and not tag
            else ""
        )
    )


def _fetch(hub: HubClient, with_code: bool) -> tuple["_CommitCache", list[str]]:
    try:
        if hub.anonymous:  # with a commit whose files are cached, nothing else would ask the Hub
            hub.check_access()
        files = _CommitCache(hub)
        return files, files.fetch(with_code)
    except ModelError:
        with suppress(TransientError):
            gguf_names.check_not_only_gguf(hub.name, hub.list_files() or ())
        raise


def _fetch_gguf(hub: HubClient, tag: str) -> tuple["_CommitCache", list[str]]:
    try:
        listed, failure = hub.list_files(), None
    except TransientError as error:
        listed, failure = None, error
    matches = gguf_names.match_tag(listed or (), tag)
    if len(matches) > 1:  # llama.cpp takes the first too
        logger.warning(
            "Taking {} of {}. For another, put its path after the colon: {}", matches[0], hub.name, matches[1:]
        )
    # The usual names too, since a mirror's list may be out of date.
    if not hub.find_anchor([*matches[:1], *gguf_names.usual_names(hub.name, tag)]):
        if listed:
            raise gguf_names.unknown_tag_error(hub.name, tag, set(listed) - set(matches))
        raise failure or ModelError(
            f"{hub.name} has no {gguf_names.usual_names(hub.name, tag)[0]}, and its server lists no files. Check the "
            f"model's name, and give the file's path, or that of its first part, as in {hub.name}:FILE.gguf."
        )
    files = _CommitCache(hub)
    return files, files.fetch_gguf(tag)


class _CommitCache:
    """One commit's files in the Hub's cache, and our records of them."""

    def __init__(self, hub: HubClient) -> None:
        self.hub = hub
        self.folder = _hub_cache(hub.name) / "snapshots" / hub.commit
        self.assets = _assets(hub.name)
        self._known: dict[str, FileInfo | None] = {}
        self._from_cache = False

    def fetch(self, with_code: bool) -> list[str]:
        """Downloads the small files and the shard index that the cache lacks, and returns the names of the former."""
        if self.hub.anchor == ADAPTER_CONFIG_FILE:
            self.info(ADAPTER_FILE)
            return list(filter(self._fetch_small, (ADAPTER_CONFIG_FILE, *file_names.ADAPTER_TOKENIZER_FILES)))
        names = file_names.small_files(self.folder, with_code, self._fetch_small)
        self._find_weights(self._fetch_small, lambda file: self.info(file) is not None)
        return names

    def from_cache(self, with_code: bool) -> list[str]:
        """As `fetch`, without the Hub. A cache that transformers filled says nothing of files that it did not try."""
        unknown: list[str] = []

        def has(file: str) -> bool:
            if self._is_intact(file):
                return True
            if (self.folder / file).is_file() or (exists := self._exists(file)) is True:
                raise _Incomplete(file)
            if exists is None:
                unknown.append(file)
            return False

        def has_weights(file: str) -> bool:
            exists = (self.folder / file).is_file() or self._exists(file)
            # Offline, transformers too goes by an index unless it knows of a single file.
            if exists is None and file == file_names.SINGLE_FILE and (self.folder / file_names.INDEX_FILE).is_file():
                self._known[file] = None
            elif exists is None:
                raise _Incomplete(file)
            return bool(exists)

        self._from_cache = True
        if self.hub.anchor == ADAPTER_CONFIG_FILE:
            names = list(filter(has, (ADAPTER_CONFIG_FILE, *file_names.ADAPTER_TOKENIZER_FILES)))
            if unknown:  # PEFT downloads no tokenizer
                raise _Incomplete(unknown[0])
            has_weights(ADAPTER_FILE)
            return names
        names = file_names.small_files(self.folder, with_code, has)
        needed = {CONFIG_FILE, "generation_config.json", "tokenizer_config.json", "tokenizer.json"}
        templates = {file_names.NAMED_TEMPLATE_FILE, *file_names.PROCESSOR_TEMPLATE_FILES}
        inline_template = read_settings(self.folder / "tokenizer_config.json").get("chat_template")
        if templates.isdisjoint(names) and not inline_template:
            needed.add(file_names.TEMPLATE_FILE)
        if {"tokenizer.json", *file_names.VOCABULARY_FILES}.isdisjoint(names):
            needed.update(file_names.VOCABULARY_FILES)
        elif "vocab.json" in names:
            needed.add("merges.txt")
        for file in unknown:
            if file in needed or file.endswith(".py"):
                raise _Incomplete(file)
        self._find_weights(has, has_weights)
        return names

    def fetch_gguf(self, tag: str) -> list[str]:
        """Records that the tag means the anchor, and returns the names of its parts."""
        _write_if_possible(self._tag_path(tag), msgspec.json.encode(self.hub.anchor))
        return gguf_names.parts_of(self.hub.anchor)

    def gguf_from_cache(self, tag: str) -> list[str]:
        """As `fetch_gguf`, without the Hub. Another program may have downloaded the whole files."""
        whole = gguf_names.match_tag(gguf_names.list_folder(self.folder), tag)
        first = read_record(self._tag_path(tag), str) or next(iter(whole), None)
        if first is None:
            raise _Incomplete(tag)
        self._from_cache, self.hub.anchor = True, first
        for file in (parts := gguf_names.parts_of(first)):
            if not (self.folder / file).is_file() and not self._exists(file):
                raise _Incomplete(file)
        return parts

    def info(self, file: str) -> FileInfo | None:
        """A weight file's ETag and size. None if the commit has none by that name."""
        if self._load_record(file):
            return self._known[file]
        path = self.folder / file
        complete = is_complete(path)
        if complete and path.is_symlink():  # the Hub's cache names a blob by its ETag
            return FileInfo(path.readlink().name, path.stat().st_size)
        if complete and self._from_cache:  # a cache without links. The Hub's ETag of a large file is this hash
            with path.open("rb") as opened:
                return self._record(file, FileInfo(hashlib.file_digest(opened, "sha256").hexdigest(), opened.tell()))
        return None if self._exists(file) is False else self._record(file, self.hub.info(file))

    def _find_weights(self, has_small: HasFile, has_weights: HasFile) -> None:
        def has(file: str) -> bool:
            return has_small(file) if file.endswith(file_names.INDEX_SUFFIX) else has_weights(file)

        file_names.weights_entry(self.hub.name, self.folder, has)

    def _fetch_small(self, file: str) -> bool:
        if self._is_intact(file):
            return True
        if self._exists(file) is False:
            return False
        data = self.hub.download(file)
        if data is not None:
            write_atomically(self.folder / file, data)
        return self._record(file, None if data is None else _info_of(data)) is not None

    def _is_intact(self, file: str) -> bool:
        """Whether a small file is cached, and hashes to our record of it, or else to the name of its blob."""
        path = self.folder / file
        try:
            data = path.read_bytes()
        except OSError:
            return False
        if self._load_record(file) and self._known[file] is not None:
            return self._known[file] == _info_of(data)
        if path.is_symlink() and _HASH.fullmatch(etag := path.readlink().name):
            return etag in (_info_of(data).etag, hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest())
        return True

    def _exists(self, file: str) -> bool | None:
        """Whether the commit has the file, going by our records and those of huggingface_hub. None if none says."""
        if self._load_record(file):
            return self._known[file] is not None
        name, commit = self.hub.name, self.hub.commit
        if huggingface_hub.try_to_load_from_cache(name, file, revision=commit) is huggingface_hub._CACHED_NO_EXIST:
            return False
        try:
            return any(entry.path == file for entry in huggingface_hub.get_cached_repo_tree(name, revision=commit))
        except errors.CachedRepoTreeNotFoundError:
            return None

    def _load_record(self, file: str) -> bool:
        """Whether our cache says if the commit has the file. If so, the answer is in `_known`."""
        if file not in self._known:
            try:
                recorded = msgspec.json.decode(self._record_path(file).read_bytes(), type=FileInfo | str | None)
            except (OSError, msgspec.DecodeError):
                return False
            if recorded == _UNCONFIRMED and (not self._from_cache or (self.folder / file).is_file()):
                return False
            self._known[file] = recorded if isinstance(recorded, FileInfo) else None
        return True

    def _record(self, file: str, info: FileInfo | None) -> FileInfo | None:
        self._known[file] = info
        is_sure = info is not None or file in self.hub.confirmed_missing
        _write_if_possible(self._record_path(file), msgspec.json.encode(info if is_sure else _UNCONFIRMED))
        return info

    def _tag_path(self, tag: str) -> Path:
        key = tag if gguf_names.is_gguf(tag) else tag.upper()
        return self.assets / "tags" / self.hub.commit / f"{json_digest(key)}.json"

    def _record_path(self, file: str) -> Path:
        return self.assets / "commits" / self.hub.commit / f"{file}.json"


def _info_of(data: bytes) -> FileInfo:
    return FileInfo(hashlib.sha256(data).hexdigest(), len(data))


def _hub_cache(repository: str) -> Path:
    return expand_home(constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"


def _assets(repository: str) -> Path:
    return cache_root() / repository.replace("/", "--")


def _public_record(repository: str, commit: str) -> Path:
    """It exists if the Hub has given this commit to a request with no token."""
    return _assets(repository) / "public" / commit


def _read_ref(path: Path) -> str | None:
    try:
        commit = path.read_text("ascii", "replace").strip()
    except OSError:
        return None
    return commit if COMMIT.fullmatch(commit) else None


def _write_if_possible(path: Path, content: bytes) -> None:
    """A cache that is read-only, and holds all that is needed, works without records."""
    with suppress(ModelError):
        write_atomically(path, content)
