"""A model behind an fsspec URL, as it stood at one moment: its small files whole, and its weights by byte range."""

import hashlib
import re
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

import msgspec
from loguru import logger

from ..errors import ModelError
from .bucket_file import Bucket, BucketFile, Content
from .file_names import CODE_FILES, INDEX_SUFFIX, NAMED_TEMPLATE_FILE, SMALL_FILES, small_files
from .header import ByteRange
from .range_cache import RangeCache, Remote, cache_root, write_whole
from .source import Interrupted

Listing = dict[str, Content]  # by file name


class BucketSnapshot:
    """A bucket has no commits, so a digest of its files' versions stands in for one."""

    def __init__(self, url: str, revision: str | None, with_code: bool) -> None:
        self._bucket = Bucket(url)
        plain = url.rstrip("/")
        self._cache = cache_root() / f"{re.sub('[^A-Za-z0-9]+', '-', plain)[-100:]}-{_digest(plain)[:8]}"
        self._listing = self._pinned(revision) if revision else self._latest()
        self.commit = _digest(self._listing)
        self.folder = self._cache / "snapshots" / self.commit
        self.small_files = small_files(self.folder, with_code, self._copy)
        for file in self._listing:
            if file.endswith(INDEX_SUFFIX):
                self._copy(file)
        # Last, so that a start without the bucket finds a snapshot that is complete.
        for name in (self.commit,) if revision else (self.commit, "latest"):
            if self._recall(name) != self._listing:
                write_whole(self._note(name), msgspec.json.encode(self._listing))

    def store(self, file: str) -> Remote | None:
        """None if the model has no such file."""
        if (content := self._listing.get(file)) is None:
            return None
        # Files in two places can have one size and one time, and still differ.
        place = "" if content.is_hash else f"{self._bucket.url.rstrip('/')}/{file}"
        return Remote(f"{place} {content.version} {content.size}", self._ranges(file))

    def _ranges(self, file: str) -> RangeCache:
        # By version, so a replaced file starts afresh, and the others cost no download.
        content = self._listing[file]
        return RangeCache(self._cache / "ranges" / _digest((file, content)), BucketFile(self._bucket, file, content))

    def _copy(self, file: str) -> bool:
        """False if there is no such file. It copies the cached range, which has a checksum, so damage is mended."""
        if file not in self._listing:
            return False
        content = self._ranges(file).read(ByteRange(0, self._listing[file].size))
        with suppress(OSError):
            if (self.folder / file).read_bytes() == content:
                return True
        write_whole(self.folder / file, content)
        return True

    def _pinned(self, revision: str) -> Listing:
        listing = self._recall(revision) or self._latest()
        if _digest(listing) != revision:
            raise ModelError(
                f"The files in {self._bucket.url} are not those of revision {revision}, and a bucket has only its "
                "latest. Leave out --revision, and restart any workers that serve other files under the same name."
            )
        return listing

    def _latest(self) -> Listing:
        url = self._bucket.url
        try:
            with self._bucket.explaining():
                return self._list()
        except Interrupted as error:
            if cached := self._recall("latest"):
                logger.warning("Cannot reach {} ({}), so its files are taken to be as they last were", url, error)
                return cached
            raise ModelError(
                f"{url} is not in the cache, and could not be listed ({error}). Check the URL and the connection"
                + (", and AWS_ENDPOINT_URL if the bucket is not Amazon's." if url.startswith("s3") else ".")
            ) from None

    def _list(self) -> Listing:
        try:
            names = set(self._bucket.names())
        except (FileNotFoundError, NotADirectoryError):
            raise ModelError(
                f"There is no bucket or folder at {self._bucket.url}, or it cannot be listed. Check the URL."
            ) from None
        if "config.json" not in names or self._bucket.url.endswith("/config.json"):
            raise ModelError(f"{self._bucket.url} has no config.json. Give the URL of the folder that holds it.")
        if (templates := NAMED_TEMPLATE_FILE.partition("/")[0]) in names:
            names.update(f"{templates}/{name}" for name in self._bucket.names(f"{templates}/"))
        wanted = sorted(name for name in names if _matches(name, "*.safetensors", *SMALL_FILES, *CODE_FILES))
        return {name: self._bucket.content(name) for name in wanted}

    def _recall(self, name: str) -> Listing | None:
        try:
            return msgspec.json.decode(self._note(name).read_bytes(), type=Listing)
        except (OSError, msgspec.DecodeError):
            return None

    def _note(self, name: str) -> Path:
        return self._cache / "listings" / f"{Path(name).name}.json"


def _matches(name: str, *patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:32]
