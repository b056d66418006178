"""One commit of a model on the Hugging Face Hub: its small files whole, and its weights by byte range.

Small files go into the Hub's own cache. What the Hub says of each name, even that there is no such file, is noted
in ours. So a commit is asked about once, and a start without the Hub can tell a missing file from a cut download.
"""

import hashlib
import re
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Any

import huggingface_hub
import msgspec
from huggingface_hub import constants, errors
from huggingface_hub.utils import validate_repo_id
from loguru import logger

from ..errors import ModelError
from .file_names import (
    CONFIG_FILE,
    INDEX_FILE,
    INDEX_SUFFIX,
    NAMED_TEMPLATE_FILE,
    PROCESSOR_TEMPLATE_FILE,
    SINGLE_FILE,
    TEMPLATE_FILE,
    VOCABULARY_FILES,
    Has,
    is_inside,
    read_settings,
    small_files,
    weights_entry,
)
from .header import read_local_header
from .hub_file import COMMIT, Content, HubFile, HubRepository, NoRevision
from .range_cache import RangeCache, Remote, cache_root, write_whole
from .source import Interrupted, Retries

_CACHED_TIMEOUT = 10  # seconds of silence after which a model that is cached starts without the Hub
_HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_DOUBTFUL = "doubtful"  # the note for a file that a mirror lacked, but may yet get


class _Unknown(Enum):
    """The cache does not say whether the commit has a file."""

    UNKNOWN = "unknown"


class _Incomplete(Exception):
    """Names a file without which the cache cannot stand in for the Hub."""


class Snapshot:
    """Pinned to one commit, so that a push during start-up cannot mix two revisions."""

    def __init__(self, repository: str, revision: str | None, with_code: bool) -> None:
        try:
            validate_repo_id(repository)
        except errors.HFValidationError as error:
            raise ModelError(f"{repository!r} is neither a folder nor a Hugging Face id. Check the path.") from error
        if revision and not is_inside(revision):
            raise ModelError(f"{revision!r} is not a revision. Give --revision a branch, a tag or a commit.")
        self._files, self.small_files = _open(repository, revision or constants.DEFAULT_REVISION, with_code)
        self.commit = self._files.hub.commit
        self.folder = self._files.folder

    def store(self, file: str) -> Remote | None:
        """None if the model has no such file."""
        files, retries = self._files, Retries(f"{file} of {self._files.hub.name}")
        while True:
            try:
                content = files.content(file)
                break
            except Interrupted as error:
                retries.wait(error)
        if content is None:
            return None
        # Both go by content, so a commit that changes only the README costs no download. But a web server's ETag is
        # made of a time and a size, which two files can share.
        is_hash = _HASH.fullmatch(content.etag)
        version = content.etag if is_hash else f"{self.commit}/{file}"
        copies = [self.folder / file, *([self.folder.parents[1] / "blobs" / version] if is_hash else [])]
        whole = next((path for path in copies if path.is_file() and path.stat().st_size == content.size), None)
        key = hashlib.sha256(msgspec.json.encode(Content(version, content.size))).hexdigest()[:32]
        return Remote(version, RangeCache(files.assets / "ranges" / key, HubFile(files.hub, file, content)), whole)


def _open(repository: str, revision: str, with_code: bool) -> tuple["_Files", list[str]]:
    """The Hub's commit if the Hub answers, and otherwise the last one, if the cache has all of its small files."""
    ref = _hub_cache(repository) / "refs" / revision
    last = revision if COMMIT.fullmatch(revision) else _read_ref(ref)
    cached, lacking = None, ""
    if last:
        try:
            files = _Files(HubRepository(repository, revision, last))
            cached = files, files.recall(with_code)
        except _Incomplete as error:
            lacking = str(error)
        except ModelError:  # about that commit, which a later one may have mended
            if last == revision or constants.is_offline_mode():
                raise
    what = f"{lacking} of {repository}" if lacking else repository
    retries = Retries(what if revision == constants.DEFAULT_REVISION else f"{what} at {revision}")
    while not constants.is_offline_mode():
        try:
            hub = HubRepository(repository, revision)
            with hub.impatient(_CACHED_TIMEOUT if cached else None):
                files = _Files(hub)
                names = files.fetch(with_code)
        except (Interrupted, ModelError) as error:
            if cached and (last == revision or not isinstance(error, NoRevision)):
                logger.warning("Starting from commit {} of {} in the cache: {}", last, repository, error)
                return cached
            if not isinstance(error, Interrupted):
                raise
            retries.wait(error)
            continue
        if hub.commit != last:
            if cached:
                logger.warning("{} has a new commit. To keep the one in the cache, pass --revision {}", what, last)
            _remember(ref, hub.commit.encode())
        return files, names
    if cached:
        return cached
    raise ModelError(
        f"{what} is not in the cache, and HF_HUB_OFFLINE is set. Unset it for one start."
        + (f" If the model has no such file, give its folder as the model: {files.folder}" if lacking else "")
    )


class _Files:
    """What the two caches hold of one commit."""

    def __init__(self, hub: HubRepository) -> None:
        self.hub = hub
        self.folder = _hub_cache(hub.name) / "snapshots" / hub.commit
        self.assets = cache_root() / hub.name.replace("/", "--")
        self._known: dict[str, Content | None] = {}
        self._recalled = False

    def fetch(self, with_code: bool) -> list[str]:
        """Downloads the small files and the shard index that the cache lacks, and returns the names of the former."""
        names = small_files(self.folder, with_code, self._fetch_small)
        self._find_weights(self._fetch_small, lambda file: self.content(file) is not None)
        return names

    def recall(self, with_code: bool) -> list[str]:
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
            if exists is None and file == SINGLE_FILE and (self.folder / INDEX_FILE).is_file():
                self._known[file] = None
            elif exists is None:
                raise _Incomplete(file)
            return bool(exists)

        self._recalled = True
        names = small_files(self.folder, with_code, has)
        needed = {CONFIG_FILE, "generation_config.json", "tokenizer_config.json", "tokenizer.json"}
        templates = {NAMED_TEMPLATE_FILE, PROCESSOR_TEMPLATE_FILE}
        if templates.isdisjoint(names) and not self._settings("tokenizer_config.json").get("chat_template"):
            needed.add(TEMPLATE_FILE)
        if {"tokenizer.json", *VOCABULARY_FILES}.isdisjoint(names):
            needed.update(VOCABULARY_FILES)
        elif "vocab.json" in names:
            needed.add("merges.txt")
        for file in unknown:
            if file in needed or file.endswith(".py"):
                raise _Incomplete(file)
        self._find_weights(has, has_weights)
        return names

    def content(self, file: str) -> Content | None:
        """Of a weight file. None if the commit has none by that name."""
        if not isinstance(noted := self._noted(file), _Unknown):
            return noted
        path = self.folder / file
        is_whole = _is_whole(path)
        if is_whole and path.is_symlink():  # the Hub's cache names a blob by its ETag
            return Content(path.readlink().name, path.stat().st_size)
        if is_whole and self._recalled:  # a cache without links. The Hub's ETag of a large file is this hash
            with path.open("rb") as opened:
                return self._note(file, Content(hashlib.file_digest(opened, "sha256").hexdigest(), opened.tell()))
        return None if self._exists(file) is False else self._note(file, self.hub.content(file))

    def _find_weights(self, has_small: Has, has_weights: Has) -> None:
        def has(file: str) -> bool:
            return has_small(file) if file.endswith(INDEX_SUFFIX) else has_weights(file)

        weights_entry(self.hub.name, self._settings(CONFIG_FILE), has)

    def _fetch_small(self, file: str) -> bool:
        if self._is_intact(file):
            return True
        if self._exists(file) is False:
            return False
        data = self.hub.download(file)
        if data is not None:
            write_whole(self.folder / file, data)
        return self._note(file, None if data is None else _content_of(data)) is not None

    def _is_intact(self, file: str) -> bool:
        """Whether a small file is cached, and hashes to our note of it, or else to the name of its blob."""
        path = self.folder / file
        try:
            data = path.read_bytes()
        except OSError:
            return False
        if isinstance(noted := self._noted(file), Content):
            return noted == _content_of(data)
        if path.is_symlink() and _HASH.fullmatch(etag := path.readlink().name):
            return etag in (_content_of(data).etag, hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest())
        return True

    def _exists(self, file: str) -> bool | None:
        """Whether the commit has the file, going by our notes and those of the Hub's client. None if none says."""
        if not isinstance(noted := self._noted(file), _Unknown):
            return noted is not None
        name, commit = self.hub.name, self.hub.commit
        if huggingface_hub.try_to_load_from_cache(name, file, revision=commit) is huggingface_hub._CACHED_NO_EXIST:
            return False
        try:
            return any(entry.path == file for entry in huggingface_hub.get_cached_repo_tree(name, revision=commit))
        except errors.CachedRepoTreeNotFoundError:
            return None

    def _noted(self, file: str) -> Content | _Unknown | None:
        if file not in self._known:
            try:
                noted = msgspec.json.decode(self._note_path(file).read_bytes(), type=Content | str | None)
            except (OSError, msgspec.DecodeError):
                return _Unknown.UNKNOWN
            if noted == _DOUBTFUL and (not self._recalled or (self.folder / file).is_file()):
                return _Unknown.UNKNOWN
            self._known[file] = noted if isinstance(noted, Content) else None
        return self._known[file]

    def _note(self, file: str, content: Content | None) -> Content | None:
        self._known[file] = content
        is_sure = content is not None or file in self.hub.surely_missing
        _remember(self._note_path(file), msgspec.json.encode(content if is_sure else _DOUBTFUL))
        return content

    def _note_path(self, file: str) -> Path:
        return self.assets / "commits" / self.hub.commit / f"{file}.json"

    def _settings(self, file: str) -> dict[str, Any]:
        return read_settings(self.folder / file)


def _is_whole(path: Path) -> bool:
    """Whether a weight file is cached, and has the size that its header implies."""
    try:
        read_local_header(path)
    except (OSError, ValueError, msgspec.DecodeError):
        return False
    return True


def _content_of(data: bytes) -> Content:
    return Content(hashlib.sha256(data).hexdigest(), len(data))


def _hub_cache(repository: str) -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser() / f"models--{repository.replace('/', '--')}"


def _read_ref(path: Path) -> str | None:
    try:
        commit = path.read_text("ascii", "replace").strip()
    except OSError:
        return None
    return commit if COMMIT.fullmatch(commit) else None


def _remember(path: Path, content: bytes) -> None:
    """A cache that is read-only, and holds all that is needed, serves without notes."""
    with suppress(ModelError):
        write_whole(path, content)
