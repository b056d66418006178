"""One file behind an fsspec URL, as a source of byte ranges."""

import re
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from ..errors import ModelError, summary
from .header import ByteRange
from .source import Interrupted

_PIECE = 8 << 20  # bytes in one request
_MOST_PIECES = 8  # requests at once, since one connection to a bucket is slower than most networks
_QUICK_SECONDS = 2.0
# What drivers call the mark that changes with a file's content. Hashes come before times.
_VERSIONS = ("ETag", "md5Hash", "etag", "blob_id", "Last-Modified", "last_modified", "mtime", "modify")
# S3's ETag, whole or multipart, git's SHA-1, and an MD5 in base64. A web server's ETag is often a time and a size.
_HASH = re.compile(r'"?([0-9a-f]{32}(-\d+)?|[0-9a-f]{40}|[A-Za-z0-9+/]{22}==)"?')
_SECRETS = re.compile(r"(?<=://)[^/\s]*@|\?[^\s'\"]+")  # of an endpoint, or of a signed address


class Content(msgspec.Struct, frozen=True):
    """What a bucket held under one name when it was listed."""

    version: str
    size: int

    @property
    def is_hash(self) -> bool:
        """Whether the version is made from the content, so that it means the same in any bucket."""
        return bool(_HASH.fullmatch(self.version))


class Bucket:
    """A folder on any of fsspec's file systems. Its methods raise whatever the driver does."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._connection: tuple[Any, str] | None = None

    def names(self, subfolder: str = "") -> list[str]:
        system, folder = self._connect()
        return [path.rstrip("/").rpartition("/")[2] for path in system.ls(f"{folder}/{subfolder}", detail=False)]

    def content(self, file: str) -> Content:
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
        return Content(str(version), int(facts["size"]))

    def read(self, file: str, pieces: list[ByteRange]) -> list[bytes | Exception]:
        system, folder = self._connect()
        starts, ends = map(list, zip(*pieces, strict=True))
        return list(system.cat_ranges([f"{folder}/{file}"] * len(pieces), starts, ends, on_error="return"))

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Sorts the driver's failures into those that may pass and those that the user must mend."""
        try:
            yield
        except (ModelError, MemoryError):
            raise
        except Exception as error:  # every driver has its own
            if self._connection and not self._connection[0].async_impl:
                self._connection = None  # FTP and SFTP hold one connection, and never dial again
            cause = _SECRETS.sub("", summary(error))
            if _is_refusal(error):
                raise ModelError(f"Access to {self.url} was refused ({cause}). {self._credentials()}") from None
            raise Interrupted(cause) from None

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

    def _credentials(self) -> str:
        if self.url.startswith(("s3://", "s3a://")):
            return (
                "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, to credentials that may list and "
                "read it. For a public bucket, set FSSPEC_S3_ANON=true."
            )
        return "Give its fsspec driver credentials that may list and read it."


@dataclass(frozen=True)
class BucketFile:
    bucket: Bucket
    file: str
    content: Content

    @property
    def name(self) -> str:
        return f"{self.file} of {self.bucket.url}"

    @property
    def size(self) -> int:
        return self.content.size

    def read(self, wanted: ByteRange) -> Generator[bytes, None, None]:
        """In rounds that grow while they are quick, so that a slow link still shows progress and loses little."""
        left = [ByteRange(start, min(start + _PIECE, wanted.end)) for start in range(*wanted, _PIECE)]
        count = 1
        while left:
            began = time.monotonic()
            chunks, left = self._fetch(left[:count]), left[count:]
            count = min(2 * count, _MOST_PIECES) if time.monotonic() < began + _QUICK_SECONDS else max(1, count // 2)
            yield from chunks

    def _fetch(self, pieces: list[ByteRange]) -> list[bytes]:
        chunks = []
        with self.bucket.explaining():
            answers = self.bucket.read(self.file, pieces)
            # Asked afterwards, so that bytes of a newer file are never passed on. fsspec has no conditional read.
            if isinstance(answers[0], FileNotFoundError) or self.bucket.content(self.file) != self.content:
                raise ModelError(
                    f"{self.name} has been replaced or deleted since the model was opened. "
                    "Once the upload is complete, restart all of the model's workers."
                )
            for piece, answer in zip(pieces, answers, strict=True):
                if isinstance(answer, Exception):
                    raise answer
                if len(answer) > piece.size:
                    raise ModelError(f"{self.bucket.url} does not serve byte ranges. Copy the model to a folder.")
                if len(answer) < piece.size:
                    raise EOFError("an answer that ended early")
                chunks.append(answer)
        return chunks


def _is_refusal(error: Exception) -> bool:
    # The classes of botocore, paramiko and Google's and Azure's libraries are known here only by name.
    by_name = re.search("Credential|Authentication|ProfileNotFound|Token", type(error).__name__)
    return isinstance(error, PermissionError) or bool(by_name) or getattr(error, "status", None) in (401, 403)
