"""HTTP calls to a coordinator, with its failures turned into two kinds of error."""

import ipaddress
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

if TYPE_CHECKING:  # imported on first use, since it would be half of the time that `towline --help` takes
    import requests

DEFAULT_PORT = 5000
DEFAULT_URL = f"http://127.0.0.1:{DEFAULT_PORT}"
_CONNECT_SECONDS = 5


class TowlineError(Exception):
    """A call to the coordinator did not succeed."""


class Unavailable(TowlineError):
    """No answer, or one that says to come back. The call may have taken effect."""


class Refused(TowlineError):
    """The coordinator understood and said no, so trying again will not help."""

    def __init__(self, message: str, status: int, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Connection:
    """Safe to share between threads: each gets its own socket."""

    def __init__(self, url: str) -> None:
        # People paste `host:port`, or the base URL that they gave an OpenAI client.
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        try:
            parts = urlsplit(self.url)
            valid = parts.scheme in ("http", "https") and parts.port != 0
        except ValueError:
            valid = False
        if not valid or not parts.hostname:
            raise TowlineError(f"{url!r} is not a coordinator's URL. Give one like {DEFAULT_URL}.")
        self._local = is_loopback(parts.hostname)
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

        try:
            response = self._session().request(
                method, self.url + path, headers=headers, timeout=(_CONNECT_SECONDS, timeout), **options
            )
        except requests.RequestException as error:
            raise Unavailable(f"No answer from the coordinator at {self.url} ({_root_cause(error)}).") from error
        if response.ok:
            return response
        try:
            detail = response.json()["error"]
            message, code = detail["message"], detail["code"]
        except (ValueError, KeyError, TypeError):
            message, code = f"{self.url} answered {response.status_code}. Is it a Towline coordinator?", None
        if response.status_code == 429 or response.status_code >= 500:
            raise Unavailable(message)
        raise Refused(message, response.status_code, code)

    def _session(self) -> "requests.Session":
        import requests

        if not hasattr(self._thread, "session"):
            self._thread.session = requests.Session()
            self._thread.session.trust_env = not self._local  # a proxy cannot reach our loopback
        session: requests.Session = self._thread.session
        return session


def _root_cause(error: BaseException) -> str:
    while error.__context__ is not None:
        error = error.__context__
    return getattr(error, "strerror", None) or str(error)
