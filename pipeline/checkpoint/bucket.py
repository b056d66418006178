"""A snapshot of a model behind an fsspec URL: its small files whole, and its weights by byte range."""

import re
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Final

import msgspec
from loguru import logger

from ..errors import FilesChanged, ModelError, ModelUnavailable, summary
from . import gguf_names
from .file_names import INDEX_SUFFIX, MODEL_FILES, NAMED_TEMPLATE_FILE, small_files
from .range_cache import RangeCache, RemoteFile, cache_root, json_digest, read_record, write_atomically
from .source import ByteRange, TransientError

_REQUEST_BYTES = 8 << 20  # bytes in one request
_MAX_REQUESTS = 8  # requests at once, since one connection to a bucket is slower than most networks
_QUICK_SECONDS = 2.0
# Drivers' names for the field that changes with a file's content. Hashes come before times.
_VERSIONS = ("ETag", "md5Hash", "etag", "blob_id", "Last-Modified", "last_modified", "mtime", "modify")
# S3's ETag, whole or multipart, git's SHA-1, and an MD5 in base64. A web server's ETag is often a time and a size.
_HASH = re.compile(r'"?([0-9a-f]{32}(-\d+)?|[0-9a-f]{40}|[A-Za-z0-9+/]{22}==)"?')
_ESCAPED_SLASH = re.compile(r"%(25)*(2f|5c)|\\", re.IGNORECASE)
_SECRETS = re.compile(r"(?<=://)[^/\s]*@|\?[^\s'\"]+")  # of an endpoint, or of a signed address


class ObjectInfo(msgspec.Struct, frozen=True):
    """One file as it was listed. It is stored in the cache, and hashed into revisions and cache keys."""

    version: str
    size: int

    @property
    def is_hash(self) -> bool:
        """Whether the version is made from the content, so that it means the same in any bucket."""
        return bool(_HASH.fullmatch(self.version))


class _Bucket:
    """A folder on any of fsspec's file systems. Its methods raise whatever the driver does."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._connection: tuple[Any, str] | None = None

    def names(self, subfolder: str = "") -> list[str]:
        system, folder = self._connect()
        return [path.rstrip("/").rpartition("/")[2] for path in system.ls(f"{folder}/{subfolder}", detail=False)]

    def info(self, file: str) -> ObjectInfo:
        system, folder = self._connect()
        system.invalidate_cache()
        facts = system.info(f"{folder}/{file}")
        version = next((facts[key] for key in _VERSIONS if facts.get(key)), None)
        if version is None or facts["size"] is None:
            raise ModelError(
                f"{self.url} does not give the size of {file}, or when it changed, so its parts cannot be cached. "
                "Copy the model to a folder."
            )
        if "ino" in facts:  # a mounted file, whose mtime a copy can keep, but not its ctime
            version = f"{version} {Path(facts['name']).stat().st_ctime_ns}"
        return ObjectInfo(str(version), int(facts["size"]))

    def read(self, file: str, pieces: list[ByteRange]) -> list[bytes | Exception]:
        system, folder = self._connect()
        starts, ends = map(list, zip(*pieces, strict=True))
        return list(system.cat_ranges([f"{folder}/{file}"] * len(pieces), starts, ends, on_error="return"))

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        """Turns a driver's failure into `TransientError`, or into `ModelError` if the user must act."""
        try:
            yield
        except (ModelError, MemoryError):
            raise
        except Exception as error:  # every driver has its own
            if self._connection and not self._connection[0].async_impl:
                self._connection = None  # FTP and SFTP hold one connection, and never dial again
            cause = _SECRETS.sub("", summary(error))
            if _is_access_denied(error):
                raise ModelError(f"Access to {self.url} was refused ({cause}). {self._credentials_hint()}") from None
            raise TransientError(cause) from None

    def _connect(self) -> tuple[Any, str]:
        if self._connection is None:
            import fsspec

            for protocol in re.findall(r"([^:/]+)://", self.url):
                try:
                    fsspec.get_filesystem_class(protocol)
                except ValueError:
                    raise ModelError(f"Cannot read {self.url}: fsspec knows no {protocol}://. Check the URL.") from None
                except ImportError as error:
                    extra = 'In Towline\'s folder, run: pip install ".[s3]"'
                    remedy = extra if protocol in ("s3", "s3a") else str(error)
                    raise ModelError(f"{self.url} needs a driver that is not installed. {remedy}") from None
            system, folder = fsspec.url_to_fs(self.url, skip_instance_cache=True)
            self._connection = system, folder.rstrip("/")
        return self._connection

    def _credentials_hint(self) -> str:
        if self.url.startswith(("s3://", "s3a://")):
            return (
                "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, to credentials that may list and "
                "read it. For a public bucket, set FSSPEC_S3_ANON=true."
            )
        return "Give its fsspec driver credentials that may list and read it."


class _BucketFile:
    """One file, as a `Source` of byte ranges."""

    def __init__(self, bucket: _Bucket, file: str, info: ObjectInfo) -> None:
        self.name, self.size = f"{file} of {bucket.url}", info.size
        self._bucket, self._file, self._info = bucket, file, info

    def read(self, wanted: ByteRange) -> Generator[bytes, None, None]:
        """Doubles the parallel requests while they are quick, so a slow link still shows progress and loses little."""
        left = [ByteRange(start, min(start + _REQUEST_BYTES, wanted.end)) for start in range(*wanted, _REQUEST_BYTES)]
        count = 1
        while left:
            began = time.monotonic()
            chunks, left = self._fetch(left[:count]), left[count:]
            count = min(2 * count, _MAX_REQUESTS) if time.monotonic() < began + _QUICK_SECONDS else max(1, count // 2)
            yield from chunks

    def _fetch(self, pieces: list[ByteRange]) -> list[bytes]:
        chunks = []
        with self._bucket.translating_errors():
            answers = self._bucket.read(self._file, pieces)
            # Asked afterwards, so that bytes of a newer file are never passed on. fsspec has no conditional read.
            if isinstance(answers[0], FileNotFoundError) or self._bucket.info(self._file) != self._info:
                raise FilesChanged(
                    f"{self.name} has been replaced or deleted since the model was opened.",
                    "Once the upload is complete, restart all of the model's workers.",
                )
            for piece, answer in zip(pieces, answers, strict=True):
                if isinstance(answer, Exception):
                    raise answer
                if len(answer) > piece.size:
                    raise ModelError(f"{self._bucket.url} does not serve byte ranges. Copy the model to a folder.")
                if len(answer) < piece.size:
                    raise EOFError("an answer that ended early")
                chunks.append(answer)
        return chunks


def _is_access_denied(error: Exception) -> bool:
    # The classes of botocore, paramiko and Google's and Azure's libraries are known here only by name.
    by_name = re.search("Credential|Authentication|ProfileNotFound|Token", type(error).__name__)
    return isinstance(error, PermissionError) or bool(by_name) or getattr(error, "status", None) in (401, 403)


Listing = dict[str, ObjectInfo]  # by file name


class BucketSnapshot:
    """A bucket has no commits, so a digest of its files' versions stands in for one."""

    source: Final = "bucket"

    def __init__(self, url: str, revision: str | None, with_code: bool) -> None:
        folder, _, file = url.rpartition("/")
        self.gguf_files = gguf_names.parts_of(file) if gguf_names.is_gguf(file) else []
        self._bucket = _Bucket(folder if self.gguf_files else url)
        plain = url.rstrip("/")
        self._cache = cache_root() / f"{re.sub('[^A-Za-z0-9]+', '-', plain)[-100:]}-{json_digest(plain)[:8]}"
        self._listing = self._pinned(revision) if revision else self._latest()
        self.commit = json_digest(self._listing)
        self.folder = self._cache / "snapshots" / self.commit
        self.small_files = small_files(self.folder, with_code, self._copy)
        for file in self._listing:
            if file.endswith(INDEX_SUFFIX):
                self._copy(file)
        # Last, so that a start without the bucket finds a snapshot that is complete.
        for name in (self.commit,) if revision else (self.commit, "latest"):
            if read_record(self._listing_path(name), Listing) != self._listing:
                write_atomically(self._listing_path(name), msgspec.json.encode(self._listing))

    def remote_file(self, file: str) -> RemoteFile | None:
        """None if the model has no such file."""
        if (info := self._listing.get(file)) is None:
            return None
        # Files at two URLs can have the same size and time, and still differ.
        url = "" if info.is_hash else f"{self._bucket.url.rstrip('/')}/{file}"
        return RemoteFile(f"{url} {info.version} {info.size}", self._ranges(file))

    def _ranges(self, file: str) -> RangeCache:
        # Keyed by version, so a replaced file starts afresh, and the others cost no download.
        info = self._listing[file]
        return RangeCache(self._cache / "ranges" / json_digest((file, info)), _BucketFile(self._bucket, file, info))

    def _copy(self, file: str) -> bool:
        """False if there is no such file. It copies the cached range, which has a checksum, so damage is repaired."""
        if file not in self._listing:
            return False
        content = self._ranges(file).read(ByteRange(0, self._listing[file].size))
        with suppress(OSError):
            if (self.folder / file).read_bytes() == content:
                return True
        write_atomically(self.folder / file, content)
        return True

    def _pinned(self, revision: str) -> Listing:
        listing = read_record(self._listing_path(revision), Listing) or self._latest()
        if json_digest(listing) != revision:
            raise FilesChanged(
                f"The files in {self._bucket.url} are not those of revision {revision}, and a bucket has only its "
                "latest.",
                "Leave out --revision, and restart any workers that serve other files under the same name.",
            )
        return listing

    def _latest(self) -> Listing:
        url = self._bucket.url
        try:
            with self._bucket.translating_errors():
                return self._list()
        except TransientError as error:
            if cached := read_record(self._listing_path("latest"), Listing):
                logger.warning("Cannot reach {} ({}), so its files are taken to be as they last were", url, error)
                return cached
            raise ModelUnavailable(
                f"{url} is not in the cache, and could not be listed ({error}). Check the URL and the connection"
                + (", and AWS_ENDPOINT_URL if the bucket is not Amazon's." if url.startswith("s3") else ".")
            ) from None

    def _list(self) -> Listing:
        if self.gguf_files:  # by name, so a web server need not list its folder
            return {file: self._gguf_info(file) for file in self.gguf_files}
        try:
            names = set(self._bucket.names())
        except (FileNotFoundError, NotADirectoryError):
            raise ModelError(
                f"There is no bucket or folder at {self._bucket.url}, or it cannot be listed. Check the URL."
            ) from None
        gguf_names.check_not_only_gguf(self._bucket.url, names, by_tag=False)
        if "config.json" not in names or self._bucket.url.endswith("/config.json"):
            raise ModelError(f"{self._bucket.url} has no config.json. Give the URL of the folder that holds it.")
        if (templates := NAMED_TEMPLATE_FILE.partition("/")[0]) in names:
            names.update(f"{templates}/{name}" for name in self._bucket.names(f"{templates}/"))
        # A web server's links are escaped, and one that hides a slash would lead out of the folder.
        names = {name for name in names if not _ESCAPED_SLASH.search(name)}
        wanted = sorted(name for name in names if any(fnmatchcase(name, pattern) for pattern in MODEL_FILES))
        return {name: self._bucket.info(name) for name in wanted}

    def _gguf_info(self, file: str) -> ObjectInfo:
        try:
            return self._bucket.info(file)
        except FileNotFoundError as error:
            if isinstance(error.__cause__, OSError | TimeoutError) and not isinstance(
                error.__cause__, FileNotFoundError
            ):
                raise  # the HTTP driver says this of a server that it cannot reach, too
            raise ModelError(f"There is no file {self._bucket.url}/{file}. Check the URL.") from None

    def _listing_path(self, name: str) -> Path:
        return self._cache / "listings" / f"{Path(name).name}.json"
