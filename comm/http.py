"""HTTP calls to a coordinator, with its failures turned into two kinds of error."""

import ipaddress
import re
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import urlsplit

if TYPE_CHECKING:  # imported on first use, since it would be half of the time that `towline --help` takes
    import requests

DEFAULT_PORT = 5000
DEFAULT_URL = f"http://127.0.0.1:{DEFAULT_PORT}"
_CONNECT_SECONDS = 5
_PIN = "#sha256="
_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")  # OpenSSL's words for a reply in plain text


class TowlineError(Exception):
    """A call to the coordinator did not succeed."""


class Unavailable(TowlineError):
    """No answer, or one that says to come back. The call may have taken effect."""


class Busy(Unavailable):
    """The queue is full, and the call had no effect."""

    def __init__(self, message: str, retry_after: float) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Refused(TowlineError):
    """The coordinator said no or, with `status` 0, cannot be trusted. Trying again will not help."""

    def __init__(self, message: str, status: int, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    def __reduce__(self) -> tuple[Any, ...]:
        """So that it can come back from another process, such as a Ray task."""
        return type(self), (str(self), self.status, self.code, self.param)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def check_secret(secret: str, source: str) -> str:
    """`requests` would refuse a bad header by quoting it."""
    if not re.fullmatch("[!-~]+", secret):
        raise TowlineError(f"{source} cannot be used: a secret is printable ASCII, with no spaces.")
    return secret


def pinned(url: str, fingerprint: str) -> str:
    """A URL at which a `Connection` accepts just the certificate with this SHA-256, whatever names it holds."""
    return url + _PIN + fingerprint


class Connection:
    """Safe to share between threads: each gets its own socket. `secret` is an API key or a join token."""

    def __init__(self, url: str, secret: str | None = None, ca_file: Path | None = None) -> None:
        url, _, self._fingerprint = url.partition(_PIN)
        # People paste `host:port`, or the base URL that they gave an OpenAI client.
        scheme = "" if "://" in url else "https://" if ca_file else "http://"
        self.url = (scheme + url).rstrip("/").removesuffix("/v1")
        try:
            parts = urlsplit(self.url)
            valid = parts.scheme in ("http", "https") and parts.port != 0
        except ValueError:
            valid = False
        if not valid or not parts.hostname:
            raise TowlineError(f"{url!r} is not a coordinator's URL. Give one like {DEFAULT_URL}.")
        self._local = is_loopback(parts.hostname)
        self._plain = parts.scheme == "http"
        self._secret = secret and check_secret(secret, "The API key or join token")
        self._verify = False if self._fingerprint else True if ca_file is None else _authority(ca_file)
        self._answered = False
        self._thread = threading.local()

    def call(
        self,
        method: str,
        path: str,
        *,
        timeout: float | None = 60,
        headers: Mapping[str, str] | None = None,
        **options: Any,
    ) -> "requests.Response":
        import requests

        options |= {"headers": headers, "timeout": (_CONNECT_SECONDS, timeout), "verify": self._verify}
        try:
            response = self._session().request(method, self.url + path, **options)
        except requests.RequestException as error:
            raise self._failure(_root_cause(error)) from error
        self._answered = True
        if response.ok:
            return response
        try:
            detail = response.json()["error"]
            message, code, param = detail["message"], detail["code"], detail.get("param")
        except (ValueError, KeyError, TypeError):
            message = f"{self.url} answered {response.status_code}. Is it a Towline coordinator?"
            code = param = None
        if response.status_code == 429:
            pause = response.headers.get("Retry-After", "")
            raise Busy(message, max(1, int(pause)) if pause.isdecimal() else 1)
        if response.status_code >= 500:
            raise Unavailable(message)
        raise Refused(message, response.status_code, code, param)

    def _failure(self, cause: BaseException) -> TowlineError:
        import ssl

        if isinstance(cause, ssl.SSLCertVerificationError):
            complaint = f"The certificate of {self.url} is not trusted: {cause.verify_message.rstrip('.')}."
            remedy = "Use a name that it holds, and give its authority with --ca-file or TOWLINE_CA_FILE."
            return Refused(f"{complaint} {remedy}", 0, "tls_failed")
        if isinstance(cause, ssl.SSLError) and cause.reason in _NOT_TLS and not self._answered:
            return Refused(f"{self.url} does not speak TLS. Use http://, or give it --tls-cert.", 0, "tls_failed")
        message = f"No answer from the coordinator at {self.url} ({getattr(cause, 'strerror', None) or cause})."
        # Only a hint, since a tunnel with nothing yet behind it hangs up in the same way.
        if isinstance(cause, ConnectionResetError) and self._plain and not self._answered:
            message += " If it uses TLS, its URL starts with https://."
        return Unavailable(message)

    def _session(self) -> "requests.Session":
        import requests

        if hasattr(self._thread, "session"):
            return cast("requests.Session", self._thread.session)
        session = self._thread.session = requests.Session()
        # A proxy cannot reach our loopback, and connections through one would go without the pin.
        session.trust_env = not (self._local or self._fingerprint)
        if self._secret:
            session.auth = self._sign  # a plain header would give way to ~/.netrc
        if self._fingerprint:
            adapter = requests.adapters.HTTPAdapter()
            adapter.init_poolmanager(1, 1, assert_fingerprint=self._fingerprint)
            session.mount("https://", adapter)
        return session

    def _sign(self, request: "requests.PreparedRequest") -> "requests.PreparedRequest":
        request.headers["Authorization"] = f"Bearer {self._secret}"
        return request


def _authority(ca_file: Path) -> str:
    import ssl

    path = str(ca_file.expanduser())
    try:
        ssl.create_default_context(cafile=path)
    except OSError as error:
        cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise TowlineError(f"Cannot use the CA file {ca_file}: {cause}.") from None
    return path


def _root_cause(error: BaseException) -> BaseException:
    """What the socket said, from under the errors of `requests` and urllib3."""
    while error.__context__ is not None:
        error = error.__context__
        if isinstance(error, OSError):
            break
    return error
