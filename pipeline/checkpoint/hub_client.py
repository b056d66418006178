"""Requests to the Hugging Face Hub or a mirror for files by name, and what their failures mean.

Only the `resolve` route is needed, because a mirror may have no other. huggingface_hub makes the requests, but not with
its download functions, which take any failure for a missing file and sleep without a heartbeat for the watchdog.
"""

import email.utils
import re
import time
import uuid
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property, partial
from http import HTTPStatus
from typing import TypeVar
from urllib.parse import quote

import huggingface_hub
import msgspec
from huggingface_hub import HfFileMetadata, constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, httpx, parse_ratelimit_headers
from loguru import logger

from ..errors import FilesChanged, ModelError, summary
from .file_names import ADAPTER_CONFIG_FILE, CONFIG_FILE
from .source import ByteRange, RateLimited, TransientError, heartbeat

COMMIT = re.compile(r"[0-9a-f]{40}")
_MAX_TIMEOUT = 300  # seconds of silence: half of what the worker's watchdog allows
_COMMIT_HEADER = "X-Repo-Commit"

_T = TypeVar("_T")


class FileInfo(msgspec.Struct, frozen=True):
    """One file of a commit. It is stored in the cache, and hashed into cache keys."""

    etag: str
    size: int


class _Sibling(msgspec.Struct):
    rfilename: str


class _Listing(msgspec.Struct):
    siblings: list[_Sibling]


class _ClientError(ModelError):
    """A 4xx from the Hub itself, and not from its CDN."""

    def __init__(self, message: str, response: httpx.Response) -> None:
        super().__init__(message)
        self.status = response.status_code
        self.code = response.headers.get("X-Error-Code")  # most mirrors give none


class NoRevision(ModelError):
    """The Hub knows the model, but not that branch, tag or commit."""


class HubClient:
    """One commit of a model. Its methods raise `TransientError` if a later attempt may work, or else `ModelError`."""

    def __init__(
        self, name: str, revision: str, commit: str | None = None, anchor: str = CONFIG_FILE, anonymous: bool = False
    ) -> None:
        self.name = name
        self.anonymous = anonymous
        self._token = False if anonymous else None  # as huggingface_hub takes it: None is the user's own
        self.anchor = anchor  # a file that the model has, whose answers tell the commit
        self.confirmed_missing: set[str] = set()  # by X-Error-Code. A bare 404 may be a mirror that is catching up
        self.max_timeout: float | None = None  # seconds of silence, to fail sooner than usual
        self._revision = revision
        self._commit = commit or (self._revision if COMMIT.fullmatch(self._revision) else None)

    @cached_property
    def commit(self) -> str:
        """The one that the files come from. A mirror's API can name another."""
        if self._commit:
            return self._commit
        commit = _retry_once(lambda: self._head(self.anchor, self._revision)).commit_hash
        if not commit or not COMMIT.fullmatch(commit):
            raise ModelError(
                f"{_host()} does not say which commit of {self.name} it serves ({_COMMIT_HEADER}), so it is not a "
                "Hugging Face Hub or a mirror of one. Check HF_ENDPOINT and any proxy."
            )
        return commit

    def check_access(self) -> None:
        _retry_once(lambda: self._head(self.anchor, self._url_revision))

    def list_files(self) -> list[str] | None:
        """None if the server lists nothing. A mirror's list may be of another commit, so it is only a hint."""
        url = f"{constants.ENDPOINT}/api/models/{self.name}/revision/{quote(self._revision, safe='')}"
        try:
            with self._translating_errors("the list of files"):
                response = huggingface_hub.get_session().get(
                    url, headers=build_hf_headers(token=self._token), follow_redirects=True, timeout=self._timeout
                )
                hf_raise_for_status(response)
            return [each.rfilename for each in msgspec.json.decode(response.content, type=_Listing).siblings] or None
        except (_ClientError, NoRevision, msgspec.DecodeError):  # a request for a file will tell what is wrong
            return None

    def find_anchor(self, candidates: list[str]) -> bool:
        """Whether the model has one of these files. The first that it has becomes the anchor."""
        revisions = [self._revision, constants.DEFAULT_REVISION] if self._commit else [self._revision]
        for revision in revisions:  # a mirror may know only branches
            for file in candidates:
                try:
                    _retry_once(partial(self._head, file, revision))
                except _ClientError as error:
                    is_bare = error.code is None and error.status in (HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN)
                    if not is_bare and error.code != "EntryNotFound":
                        raise
                else:
                    self.anchor = file
                    return True
        return False

    def download(self, file: str) -> bytes | None:
        """A whole small file, or None if the commit has no such file."""

        def get() -> bytes:
            with self.stream(file) as response:
                data = response.read()
            if not (_hub_header(response, _COMMIT_HEADER) or _hub_header(response, "ETag")):
                answer = self._head(file, self._url_revision)
                if not answer.commit_hash or answer.size not in (None, len(data)):
                    raise TransientError(f"an answer from {response.url.host} that is not the file")
            return data

        return self._unless_missing(file, get)

    def info(self, file: str) -> FileInfo | None:
        """None if the commit has no such file."""
        if (answer := self._unless_missing(file, lambda: self._head(file, self._url_revision))) is None:
            return None
        self._check_commit(answer.commit_hash)
        return FileInfo(
            answer.etag or f"{self.commit}/{file}", answer.size or _retry_once(lambda: self._size_by_get(file))
        )

    @contextmanager
    def stream(self, file: str, wanted: ByteRange | None = None) -> Iterator[httpx.Response]:
        # Each request starts at the Hub, because the signed address to which it redirects expires. The client drops
        # the token when a redirect leads to another host.
        url = huggingface_hub.hf_hub_url(self.name, file, revision=self._url_revision)
        headers = build_hf_headers(token=self._token)
        if wanted:
            headers |= {"Range": f"bytes={wanted.start}-{wanted.end - 1}", "Accept-Encoding": "identity"}
        session = huggingface_hub.get_session()
        with (
            self._translating_errors(file),
            session.stream("GET", url, headers=headers, follow_redirects=True, timeout=self._timeout) as response,
        ):
            hf_raise_for_status(response)
            self._check_commit(_hub_header(response, _COMMIT_HEADER))
            if response.headers.get("Content-Type", "").startswith("text/html") and not _hub_header(response, "ETag"):
                raise TransientError(f"a web page from {response.url.host} in place of the file")
            yield response

    @property
    def _timeout(self) -> float:
        """Users raise either setting for a mirror that fetches a file before it answers."""
        configured = max(constants.HF_HUB_ETAG_TIMEOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT)
        return min(configured, self.max_timeout or _MAX_TIMEOUT)

    @cached_property
    def _url_revision(self) -> str:
        """The commit, or its branch on a mirror that knows only branches. Either way each answer is checked."""
        commit = self.commit
        if constants.is_offline_mode():  # so that the error names the file that is wanted
            return commit
        try:
            self._check_commit(_retry_once(lambda: self._head(self.anchor, commit)).commit_hash)
        except (_ClientError, NoRevision):
            branch = constants.DEFAULT_REVISION if self._revision == commit else self._revision
            with suppress(_ClientError, NoRevision):
                if self._head(self.anchor, branch).commit_hash == commit:
                    return branch
            raise
        return commit

    def _head(self, file: str, revision: str) -> HfFileMetadata:
        url = huggingface_hub.hf_hub_url(self.name, file, revision=revision)
        with self._translating_errors(file):
            return huggingface_hub.get_hf_file_metadata(url, token=self._token, timeout=self._timeout)

    def _size_by_get(self, file: str) -> int:
        """For a mirror whose answer to HEAD has no length."""
        with self.stream(file, ByteRange(0, 1)) as response:
            whole = response.headers.get("Content-Range", response.headers.get("Content-Length", ""))
            size = whole.rpartition("/")[2]
            return int(size) if size.isdecimal() else sum(map(len, _chunks(response)))

    def _unless_missing(self, file: str, request: Callable[[], _T]) -> _T | None:
        """A file that is wrongly taken for missing could be the chat template, so a bare status is cross-checked."""
        revision = self._url_revision
        try:
            return request()
        except _ClientError as error:
            if error.code == "EntryNotFound":
                self.confirmed_missing.add(file)
                return None
        try:
            self._check_commit(self._head(self.anchor, revision).commit_hash)
        except _ClientError as error:
            raise TransientError(f"HTTP {error.status} from {_host()} for a file that it had") from error
        try:
            return request()
        except _ClientError as error:
            if error.code in (None, "EntryNotFound") and self._means_missing(error.status):
                return None
            raise

    def _means_missing(self, status: int) -> bool:
        """A mirror on object storage answers 403 for what it lacks."""
        if status == HTTPStatus.NOT_FOUND:
            return True
        try:
            self._head(uuid.uuid4().hex, self._url_revision)
        except _ClientError as error:
            return error.status == status
        return False

    def _check_commit(self, served: str | None) -> None:
        if served not in (None, self.commit):
            raise FilesChanged(
                f"{_host()} answers with commit {served} of {self.name} when asked for {self.commit}, and two commits "
                "are never mixed.",
                "Restart all of the model's workers to take the new one, or check HF_ENDPOINT.",
            )

    @contextmanager
    def _translating_errors(self, file: str) -> Iterator[None]:
        """Turns a request's failure into `TransientError`, or into `ModelError` if the user must act."""
        heartbeat.get()()
        try:
            yield
        except errors.OfflineModeIsEnabled as error:
            raise ModelError(
                f"{file} of {self.name} is not in the cache, or not the part that is needed, and HF_HUB_OFFLINE is "
                "set. Unset it for one start."
            ) from error
        except errors.HfHubHTTPError as error:
            raise self._classify(file, error) from error
        except httpx.TimeoutException as error:
            raise TransientError(f"no answer from {_host()} in {self._timeout:g} s") from error
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            raise TransientError(f"{summary(error)}, at {_host()}") from error

    def _classify(self, file: str, error: errors.HfHubHTTPError) -> Exception:
        response, status = error.response, error.response.status_code
        answer = f"HTTP {status} from {response.url.host}"  # not the error's text, which holds the signed URL
        if (seconds := _retry_after(response)) or status == HTTPStatus.TOO_MANY_REQUESTS:
            return RateLimited(answer, seconds)
        from_cdn = any(_COMMIT_HEADER in hop.headers for hop in response.history)
        if from_cdn or response.is_server_error or status == HTTPStatus.REQUEST_TIMEOUT:
            return TransientError(answer)
        is_adapter = self.anchor == ADAPTER_CONFIG_FILE
        if isinstance(error, errors.RevisionNotFoundError):
            how = "Put after the @" if is_adapter else "Give --revision"
            return NoRevision(
                f"{self.name} has no revision {self._revision!r}. {how} a branch, a tag or a commit of it."
            )
        if self.anonymous and isinstance(error, errors.GatedRepoError | errors.RepositoryNotFoundError):
            problem = "is gated" if isinstance(error, errors.GatedRepoError) else "is not on the Hub, or is private"
            message = (
                f"{self.name} {problem}. A worker uses its HF_TOKEN for a requested model only if its --allow-model "
                "covers that model."
            )
        elif isinstance(error, errors.GatedRepoError):
            message = f"{self.name} is gated. Accept its terms on the Hugging Face Hub, then set HF_TOKEN."
        elif isinstance(error, errors.RepositoryNotFoundError):
            message = (
                f"{self.name} is not a folder, and the Hugging Face Hub has no such model. "
                "Check the name, or set HF_TOKEN if the model is private."
            )
        elif isinstance(error, errors.RemoteEntryNotFoundError):
            wanted = "a model in the transformers format, and give an adapter with --adapter"
            wanted = "an adapter in PEFT's format" if is_adapter else wanted
            message = f"{self.name} has no {file}. Name {wanted}."
        else:
            reason = response.headers.get("X-Error-Message")
            remedy = "the model's name, --revision" if status == HTTPStatus.NOT_FOUND else "HF_TOKEN"
            remedy += ", --allow-model" * self.anonymous
            message = (
                f"Cannot download {file} of {self.name} ({answer}{f': {reason}' if reason else ''}). "
                f"Check {remedy} and HF_ENDPOINT."
            )
        return _ClientError(message, response)


class HubFile:
    """One weight file, as a `Source` of byte ranges."""

    def __init__(self, client: HubClient, file: str, info: FileInfo) -> None:
        self.name, self.size = f"{file} of {client.name}", info.size
        self._client, self._file, self._etag = client, file, info.etag

    def read(self, wanted: ByteRange) -> Generator[bytes, None, None]:
        try:
            yield from self._read(wanted)
        except _ClientError:  # before any byte. A mirror is its own CDN, and can have the same transient faults
            yield from self._read(wanted)

    def _read(self, wanted: ByteRange) -> Iterator[bytes]:
        with self._client.stream(self._file, wanted) as response:
            # Not the ETag, which a CDN makes from another hash.
            etag = _hub_header(response, "X-Linked-ETag")
            if etag and etag.removeprefix("W/").strip('"') != self._etag:
                raise ModelError(
                    f"{self.name} has changed on {_host()} within commit {self._client.commit}. Check HF_ENDPOINT."
                )
            asked, given = f"bytes {wanted.start}-{wanted.end - 1}/{self.size}", response.headers.get("Content-Range")
            if response.status_code == HTTPStatus.PARTIAL_CONTENT:
                if given != asked:
                    raise ModelError(
                        f"{response.url.host} does not serve byte ranges: asked for {asked} of {self.name}, it sent "
                        f"{given}. Check HF_ENDPOINT and any proxy, or first fetch the whole file with "
                        f"`hf download {self._client.name} {self._file} --revision {self._client.commit}`."
                    )
                yield from response.iter_bytes()
                return
            if (length := response.headers.get("Content-Length")) not in (None, str(self.size)):
                raise TransientError(f"an answer of {length} bytes from {response.url.host}, for a file of {self.size}")
            _warn_of_whole_files(response.url.host, self._client.name)
            position = 0
            for chunk in _chunks(response):
                if part := chunk[max(0, wanted.start - position) : wanted.end - position]:
                    yield part
                if (position := position + len(chunk)) >= wanted.end:
                    return


def _retry_once(request: Callable[[], _T]) -> _T:
    """One bare 403 or 404 may come from a proxy on the way."""
    try:
        return request()
    except _ClientError as error:
        if error.code:
            raise
    return request()


def _chunks(response: httpx.Response) -> Iterator[bytes]:
    for chunk in response.iter_bytes():
        heartbeat.get()()
        yield chunk


def _hub_header(response: httpx.Response, name: str) -> str | None:
    """From the first answer that has it: the Hub's, before it redirected to its CDN."""
    return next((hop.headers[name] for hop in (*response.history, response) if name in hop.headers), None)


def _retry_after(response: httpx.Response) -> float:
    """The seconds that a busy server asks its clients to wait, or 0."""
    if response.status_code not in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE):
        return 0
    if (limit := parse_ratelimit_headers(response.headers)) and limit.remaining == 0:
        return limit.reset_in_seconds
    if (after := response.headers.get("Retry-After", "").strip()).isdecimal():
        return float(after)
    date = email.utils.parsedate_tz(after)
    return max(0, email.utils.mktime_tz(date) - time.time()) if date else 0


def _host() -> str:
    return httpx.URL(constants.ENDPOINT).host or constants.ENDPOINT


@cache
def _warn_of_whole_files(host: str, repository: str) -> None:
    logger.warning(
        "{} does not serve byte ranges, so each part of a file is read from the file's start. "
        "It is quicker to run `hf download {}` first",
        host,
        repository,
    )
