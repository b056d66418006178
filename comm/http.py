"""HTTP calls to a coordinator, whose failures become `Unavailable` (retry) or `Refused` (do not)."""

import ipaddress
import re
import socket
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, cast
from urllib.parse import urlsplit

import msgspec

from .paths import expand_home

if TYPE_CHECKING:  # imported on first use, since it would be half of the time that `towline --help` takes
    import requests

DEFAULT_PORT = 5000
DEFAULT_URL = f"http://127.0.0.1:{DEFAULT_PORT}"
PROXY_LIMIT = "proxy_limit"  # the code of a refusal by a proxy, for a request's size
TLS_REQUIRED = "tls_required"  # the code of the answer to plain HTTP on a port that speaks TLS
_LARGE_BYTES = 64 << 10  # no proxy's limit is lower, so a 413 for a smaller request is an outage
_USERS_MEDIA_TYPES = ("application/json", "text/event-stream")
_CONNECT_SECONDS = 5
_PIN = "#sha256="
_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")  # OpenSSL's words for a reply in plain text


class TowlineError(Exception):
    """A call to the coordinator did not succeed."""


class Unavailable(TowlineError):
    """No answer from the coordinator itself, or one that says to come back. The call may have taken effect."""


class Busy(Unavailable):
    """The queue is full, and the call had no effect."""

    def __init__(self, message: str, retry_after: float) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Refused(TowlineError):
    """The coordinator refused the request or, with `status` 0, failed the TLS check. Trying again will not help."""

    def __init__(self, message: str, status: int, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    def __reduce__(self) -> tuple[Any, ...]:
        """So that it can come back from another process, such as a Ray task."""
        return type(self), (str(self), self.status, self.code, self.param)


class _Error(msgspec.Struct):
    message: str
    type: Literal["invalid_request_error", "server_error"]
    code: str | None
    param: str | None


class _ErrorBody(msgspec.Struct):
    """Every error of a coordinator's own has this shape."""

    error: _Error


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def check_secret(secret: str, source: str) -> str:
    """Checked here, because the error that `requests` gives for a bad header would quote the secret."""
    if not re.fullmatch("[!-~]+", secret):
        raise TowlineError(f"{source} cannot be used: a secret is printable ASCII, with no spaces.")
    return secret


def pinned(url: str, pin: str) -> str:
    """A URL at which a `Connection` accepts just the public key with this SHA-256, whatever its certificate names."""
    return url + _PIN + pin


@dataclass(frozen=True)
class Target:
    """Whom a `Connection` calls, how it knows them, and what it tells them."""

    url: str
    secret: str | None = field(default=None, repr=False)
    pin: str | None = None
    ca_file: str | None = None
    check: Callable[[], None] | None = field(default=None, compare=False)  # raises if a new socket must not be used
    network_address: str | None = None  # by which other machines know a coordinator that was found on this one

    @classmethod
    def parse(cls, url: str, secret: str | None = None, ca_file: Path | None = None) -> Self:
        url, has_pin, pin = url.partition(_PIN)
        # People paste `host:port`, or the base URL that they gave an OpenAI client.
        scheme = "" if "://" in url else "https://" if ca_file or has_pin else "http://"
        whole = (scheme + url).rstrip("/").removesuffix("/v1")
        try:
            parts = urlsplit(whole)
            valid = parts.scheme in ("http", "https") and parts.port != 0 and "#" not in whole
        except ValueError:
            valid = False
        if not valid or not parts.hostname:
            raise TowlineError(f"{url!r} is not a coordinator's URL. Give one like {DEFAULT_URL}.")
        if has_pin and not re.fullmatch("[0-9a-fA-F]{64}", pin):
            raise TowlineError(f"The pin after {whole} is not whole: {_PIN} is followed by 64 hex digits.")
        if has_pin and parts.scheme == "http":
            raise TowlineError(f"{whole} has a pin, which only TLS can check. Start it with https://.")
        secret = secret and check_secret(secret, "The API key or join token")
        return cls(whole, secret, pin.lower() or None, _check_ca_file(ca_file) if ca_file and not pin else None)

    @property
    def pinned_url(self) -> str:
        return pinned(self.url, self.pin) if self.pin else self.url

    @property
    def plain(self) -> bool:
        return urlsplit(self.url).scheme == "http"

    @property
    def hides_secret(self) -> bool:
        parts = urlsplit(self.url)
        return self.plain and not is_loopback(parts.hostname or "") and bool(self.secret or parts.password)

    @property
    def direct(self) -> bool:
        """A proxy from the environment cannot reach this machine's own coordinator, and could read a plain secret."""
        return is_loopback(urlsplit(self.url).hostname or "") or self.check is not None or self.hides_secret

    @property
    def proxy(self) -> str | None:
        """The forward proxy that may be used."""
        return None if self.direct else _proxy_for(self.url)

    def check_socket(self, opened: socket.socket) -> None:
        """After the handshake, and before anything is sent."""
        if self.pin and (shown := _pin_shown(opened)) != self.pin:
            opened.close()
            complaint = f"{self.url} has another key than the one pinned: its SHA-256 is {shown}, not {self.pin}."
            remedy = "It is not that coordinator, or its key was replaced: then get a new invite or pinned URL."
            raise Refused(f"{complaint} {remedy}", 0, "tls_failed")
        if self.check:
            self.check()


class Connection:
    """Safe to share between threads: each gets its own socket. `secret` is an API key or a join token."""

    def __init__(self, url: str, secret: str | None = None, ca_file: Path | None = None) -> None:
        self.target = Target.parse(url, secret, ca_file)
        self._answered = False
        self._is_proxied: bool | None = None  # for a pinned URL, once its key has been seen
        self._thread = threading.local()

    @property
    def url(self) -> str:
        """Without its pin."""
        return self.target.url

    def open_socket(self, alpn: Sequence[str] = ()) -> socket.socket:
        """A blocking socket to the URL's port, by the way that calls take. For https:// it is verified TLS."""
        return self._socket_to(self.target, alpn)

    def _socket_to(self, target: Target, alpn: Sequence[str] = ()) -> socket.socket:
        # A pinned URL is often on a network that the proxy cannot reach. So the proxy is tried only if it cannot be
        # dialled, and the way by which its key is first seen is kept.
        proxy = target.proxy
        if not (proxy and target.pin) or self._is_proxied is not None:
            return self._open(target, None if self._is_proxied is False else proxy, alpn)
        try:
            opened, self._is_proxied = self._open(target, None, alpn), False
        except Unavailable as outage:
            try:
                opened, self._is_proxied = self._open(target, proxy, alpn), True
            except TowlineError as error:  # another key may be only the proxy's own, so it is no refusal
                cause = _in_words(error.__cause__) if error.__cause__ else "it shows another key than the one pinned"
                raise Unavailable(f"{outage} Nor through {self._named(proxy)}: {cause}.") from outage.__cause__
        return opened

    def _open(self, target: Target, proxy: str | None, alpn: Sequence[str]) -> socket.socket:
        import ssl

        from requests.utils import DEFAULT_CA_BUNDLE_PATH

        try:
            opened = dial(target.url, proxy)
            if not target.plain:
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
                if target.pin and not target.ca_file:
                    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
                else:
                    context.load_verify_locations(target.ca_file or DEFAULT_CA_BUNDLE_PATH)
                context.set_alpn_protocols(alpn)
                opened = context.wrap_socket(opened, server_hostname=urlsplit(target.url).hostname)
        except OSError as error:
            raise self._failure(error) from error
        target.check_socket(opened)
        opened.settimeout(None)
        return opened

    def call(
        self,
        method: str,
        path: str,
        *,
        timeout: float | None = 60,
        headers: Mapping[str, str] | None = None,
        media_types: Collection[str] = _USERS_MEDIA_TYPES,
        **options: Any,
    ) -> "requests.Response":
        """An answer with a body must be of one of `media_types`, or it is taken for a proxy's."""
        import requests

        target = self.target
        verify = target.ca_file or not target.pin
        options |= {"headers": headers, "timeout": (_CONNECT_SECONDS, timeout), "verify": verify}
        try:
            response = self._session(target).request(method, target.url + path, allow_redirects=False, **options)
        except requests.RequestException as error:
            raise self._failure(_root_cause(error)) from error
        status = response.status_code
        if status == HTTPStatus.NO_CONTENT or (status < 300 and _media_type(response) in media_types):
            self._answered = True
            return response
        with response:
            own = None if response.ok else _coordinator_error(response)
        if own is not None and own.code == TLS_REQUIRED:
            message = f"{self.url} refused the call. {own.message}"
            if is_loopback(urlsplit(self.url).hostname or ""):
                message += " On its machine, commands find it if they run as its user, with its --state."
            # After other answers, it was restarted without --no-tls, which its operator may yet mend.
            raise Unavailable(message) if self._answered else Refused(message, 0, own.code)
        self._answered = True
        if own is None:
            raise self._proxy_error(response)
        if status == HTTPStatus.TOO_MANY_REQUESTS:
            pause = response.headers.get("Retry-After", "")
            raise Busy(own.message, max(1, int(pause)) if pause.isdecimal() else 1)
        if status >= 500:
            raise Unavailable(own.message)
        raise Refused(own.message, status, own.code, own.param)

    def _failure(self, cause: BaseException) -> TowlineError:
        import ssl

        if isinstance(cause, ssl.SSLCertVerificationError):
            complaint = f"The certificate of {self.url} is not trusted: {cause.verify_message.rstrip('.')}."
            remedy = "Use its pinned URL, or a name that it holds with the certificate or its authority in --ca-file."
            return Refused(f"{complaint} {remedy}{self._proxy_note()}", 0, "tls_failed")
        if isinstance(cause, ssl.SSLError) and cause.reason in _NOT_TLS and not self._answered:
            return Refused(f"{self.url} does not speak TLS. Use http://, or give it --tls-cert.", 0, "tls_failed")
        message = f"No answer from the coordinator at {self.url} ({_in_words(cause)})."
        # Only a hint, since a tunnel with nothing yet behind it hangs up in the same way.
        if isinstance(cause, ConnectionResetError) and self.target.plain and not self._answered:
            message += " If it uses TLS, its URL starts with https://."
        return Unavailable(message + self._proxy_note())

    def _proxy_error(self, response: "requests.Response") -> TowlineError:
        """For an answer that is not the coordinator's own, and so says nothing of what the coordinator would do."""
        answer = f"{response.status_code} {response.reason or ''}".strip()
        if response.is_redirect:
            answer += f", a redirect to {response.headers['Location']!r}"
        elif response.ok:
            answer += f" with {_media_type(response) or 'no content type'}"
        message = f"{self.url} answered {answer}. That is not a Towline coordinator, but a proxy or another server."
        if response.status_code == HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
            message += " Raise the proxy's limit on a request's size (client_max_body_size in nginx)."
            if int(response.request.headers.get("Content-Length", 0)) >= _LARGE_BYTES:
                return Refused(message + self._proxy_note(), response.status_code, PROXY_LIMIT)
        return Unavailable(message + self._proxy_note())

    def _proxy_note(self) -> str:
        """Says whether the call used the proxy that the environment sets for this URL, if it sets one."""
        target = self.target
        if target.hides_secret and (proxy := _proxy_for(target.url)):
            unused = f" The call did not go through {self._named(proxy)}, which could read its key or token."
            return f"{unused} An https:// URL would."
        if (proxy := target.proxy) and (self._is_proxied or not target.pin):
            used = f" The call went through {self._named(proxy)}."
            return f"{used} To call directly, add {urlsplit(self.url).hostname} to no_proxy."
        return ""

    def _named(self, proxy: str) -> str:
        """Without its user and password."""
        from requests.utils import get_environ_proxies

        scheme = urlsplit(self.url).scheme
        variable = scheme if scheme in get_environ_proxies(self.url) else "all"
        return f"the proxy {proxy.rpartition('@')[2]} ({variable}_proxy)"

    def _session(self, target: Target) -> "requests.Session":
        import requests

        from .checked_adapter import checked_adapter

        if getattr(self._thread, "target", None) is target:
            return cast("requests.Session", self._thread.session)

        def add_bearer(request: requests.PreparedRequest) -> requests.PreparedRequest:
            request.headers["Authorization"] = f"Bearer {target.secret}"
            return request

        session = requests.Session()
        session.trust_env = not (target.direct or target.pin)
        if target.secret:
            session.auth = add_bearer  # ~/.netrc would override a plain header
        if target.pin or target.check:
            adapter = checked_adapter(lambda: self._socket_to(target))
            session.mount("http://" if target.plain else "https://", adapter)
        self._thread.target, self._thread.session = target, session
        return session


def dial(url: str, proxy: str | None) -> socket.socket:
    """A TCP connection to the URL's port, or a tunnel to it through `proxy`. Its timeout is that of a connect."""
    parts = urlsplit(url)
    address = parts.hostname or "", parts.port or (80 if parts.scheme == "http" else 443)
    try:
        opened = _tunnel_through(proxy, *address) if proxy else socket.create_connection(address, _CONNECT_SECONDS)
    except ValueError:  # its text could quote the proxy's password
        raise OSError("its name, or the proxy's, is not valid") from None
    opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return opened


def _proxy_for(url: str) -> str | None:
    from requests.utils import get_environ_proxies, select_proxy

    return select_proxy(url, get_environ_proxies(url))


def _in_words(error: BaseException) -> str:
    return str(getattr(error, "strerror", None) or error)


def _tunnel_through(proxy: str, host: str, port: int) -> socket.socket:
    import http.client

    from requests.utils import get_auth_from_url
    from urllib3.util import make_headers

    parts = urlsplit(proxy := proxy if "://" in proxy else f"http://{proxy}")
    if parts.scheme != "http":
        raise OSError(f"a tunnel needs an http:// proxy, not a {parts.scheme}:// one")
    login = make_headers(proxy_basic_auth=":".join(get_auth_from_url(proxy))) if parts.username else {}
    connection = http.client.HTTPConnection(parts.hostname or "", parts.port or 80, _CONNECT_SECONDS)
    connection.set_tunnel(f"[{host}]" if ":" in host else host, port, login)
    try:
        connection.connect()
    except http.client.HTTPException:
        connection.close()
        raise OSError("the proxy's answer is not HTTP") from None
    return cast(socket.socket, connection.sock)


def _pin_shown(opened: socket.socket) -> str:
    import ssl

    from cryptography.exceptions import UnsupportedAlgorithm

    from .tls import pin_of

    try:
        return pin_of(cast(ssl.SSLSocket, opened).getpeercert(binary_form=True) or b"")
    except (ValueError, UnsupportedAlgorithm):
        return "unreadable"


def _media_type(response: "requests.Response") -> str:
    return response.headers.get("Content-Type", "").partition(";")[0].strip()


def _coordinator_error(response: "requests.Response") -> _Error | None:
    import requests

    try:
        return msgspec.json.decode(response.content, type=_ErrorBody).error
    except (ValueError, RecursionError, requests.RequestException):  # a streamed body is read only now
        return None


def _check_ca_file(ca_file: Path) -> str:
    import ssl

    path = str(expand_home(ca_file))
    try:
        ssl.create_default_context(cafile=path)
    except OSError as error:
        cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise TowlineError(f"Cannot use the CA file {ca_file}: {cause}.") from None
    return path


def _root_cause(error: BaseException) -> BaseException:
    """The socket's own error, which `requests` and urllib3 have wrapped."""
    while error.__context__ is not None:
        error = error.__context__
        if isinstance(error, OSError):
            break
    return error
