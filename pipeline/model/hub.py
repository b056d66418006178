"""One revision of a model on the Hugging Face Hub: its small files whole, and its weights by byte range."""

import errno
import hashlib
from pathlib import Path
from typing import Any

import huggingface_hub
import msgspec
from huggingface_hub import constants
from huggingface_hub.errors import HFValidationError, RemoteEntryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils.tqdm import tqdm
from loguru import logger

from .disk import cache_root, write_whole
from .errors import ModelError, summary
from .file_names import CODE_FILES, SMALL_FILES
from .hub_file import HubFile, explaining, refusal
from .ranges import RangeCache
from .source import Interrupted, Retries

# Beside a tokenizer.json these are not read, and without one the tokenizer fails for want of them.
_SPARE_FILES = ["vocab.json", "vocab.txt", "merges.txt", "*.model"]


class _Content(msgspec.Struct):
    """What a commit holds under one file name."""

    etag: str
    size: int


class Snapshot:
    """Pinned to one commit, so that a push during start-up cannot mix two revisions."""

    def __init__(self, repository: str, revision: str | None, with_code: bool) -> None:
        self._repository = repository
        self.folder = _fetch_small_files(repository, revision, [*SMALL_FILES, *(CODE_FILES if with_code else ())])
        self.commit = self.folder.name
        self._ranges = cache_root() / repository.replace("/", "--")

    def store(self, file: str) -> Path | RangeCache | None:
        """The whole file if the Hub's cache has it, or else its ranges. None if the model has no such file."""
        if (self.folder / file).is_file():
            return self.folder / file
        if (content := self._content(file)) is None:
            return None
        # Both go by content, so a commit that changes only the README costs no download.
        blob = self.folder.parents[1] / "blobs" / Path(content.etag).name
        if blob.is_file() and blob.stat().st_size == content.size:
            return blob
        folder = self._ranges / "ranges" / hashlib.sha256(msgspec.json.encode(content)).hexdigest()[:32]
        return RangeCache(folder, HubFile(self._repository, self.commit, file, content.size))

    def _content(self, file: str) -> _Content | None:
        """Asks the Hub once for each commit, so that later starts need no network."""
        note = self._ranges / "commits" / self.commit / f"{file}.json"
        try:
            return msgspec.json.decode(note.read_bytes(), type=_Content)
        except (OSError, msgspec.DecodeError):
            pass
        if content := self._ask(file):
            write_whole(note, msgspec.json.encode(content))
        return content

    def _ask(self, file: str) -> _Content | None:
        url = huggingface_hub.hf_hub_url(self._repository, file, revision=self.commit)
        retries = Retries(f"{file} of {self._repository}")
        while True:
            try:
                with explaining(self._repository, file):
                    try:
                        answer = huggingface_hub.get_hf_file_metadata(url)
                    except RemoteEntryNotFoundError:
                        return None
            except Interrupted as error:
                logger.warning("Cannot reach {} of {} ({})", file, self._repository, error)
                retries.wait(error)
                continue
            if answer.size is None:
                raise ModelError(f"{constants.ENDPOINT} does not give the size of {file}. Check HF_ENDPOINT.")
            return _Content(answer.etag or f"{self.commit}/{file}", answer.size)


class _NoBar(tqdm):
    """The Hub's client would draw progress bars at every start, even with nothing to fetch."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]


def _fetch_small_files(repository: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        return Path(
            huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=patterns, tqdm_class=_NoBar)
        )
    except HFValidationError as error:
        raise ModelError(f"{repository!r} is neither a folder nor a Hugging Face id. Check the path.") from error
    except RevisionNotFoundError as error:
        raise ModelError(
            f"{repository} has no revision {revision or 'main'!r}. Give --revision a branch, a tag or a commit of it."
        ) from error
    # The Hub's client lets its HTTP library's errors through, and that library differs between releases.
    except Exception as error:
        if cached := _cached(repository, revision, patterns):
            return cached
        full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
        raise ModelError(
            refusal(repository, error)
            or f"{repository}{f' at {revision}' if revision else ''} is not a folder, is not in the cache, and could "
            f"not be downloaded ({summary(error)}). "
            + (f"Make room in {constants.HF_HUB_CACHE}." if full else "Check the name and the connection to the Hub.")
        ) from error


def _cached(repository: str, revision: str | None, patterns: list[str]) -> Path | None:
    """Not a snapshot that a cut download left incomplete: it could lack the chat template, or the EOS ids."""
    try:
        folder = huggingface_hub.snapshot_download(
            repository, revision=revision, allow_patterns=patterns, ignore_patterns=_SPARE_FILES, local_files_only=True
        )
    except OSError:
        return None
    return Path(folder) if Path(folder, "config.json").is_file() else None
