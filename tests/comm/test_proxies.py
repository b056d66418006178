"""What a call makes of answers that are not the coordinator's, and of a proxy set in the environment."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.cluster import free_port
from tests.support.messages import make_worker
from tests.support.nginx import Nginx
from towline.comm.http import Connection, Refused, Unavailable
from towline.worker.coordinator_client import CoordinatorClient

OTHERS_ERROR = '{"error": {"code": 404, "message": "No route", "status": "NOT_FOUND"}}'
ANSWERS = {
    "return 404;": "404 Not Found",
    "return 401;": "401 Unauthorized",
    "return 413;": "413 Request Entity Too Large",
    "return 429;": "429 Too Many Requests",
    "": "502 Bad Gateway",
    "return 302 /login;": "302 Moved Temporarily, a redirect to '.*/login'",
    "default_type text/html; return 200 '<h1>Back soon</h1>';": "200 OK with text/html",
    f"default_type application/json; return 404 '{OTHERS_ERROR}';": "404 Not Found",
}


@pytest.mark.parametrize(("directives", "named"), ANSWERS.items())
def test_a_proxys_own_answer_is_an_outage_that_names_it(directives, named):
    with Nginx(free_port(), directives) as nginx:
        connection = Connection(nginx.url)
        for call in (
            lambda: connection.call("GET", "/jobs"),
            lambda: CoordinatorClient(connection).join(make_worker("a")),
        ):
            with pytest.raises(Unavailable, match=f"{nginx.url} answered {named}.*proxy") as outage:
                call()
            assert outage.type is Unavailable  # not `Busy`, which promises that the call had no effect


@pytest.mark.parametrize("directives", ["return 204;", "default_type application/msgpack; return 200 'x';"])
def test_a_success_without_the_reply_is_an_outage_for_a_worker(directives):
    with Nginx(free_port(), directives) as nginx, pytest.raises(Unavailable, match="sent no JoinResponse"):
        CoordinatorClient(Connection(nginx.url)).join(make_worker("a"))


def test_a_request_over_the_proxys_limit_is_refused_to_a_user_and_an_outage_for_a_worker():
    with Nginx(free_port(), "client_max_body_size 100k;") as nginx:
        with pytest.raises(Refused, match=r"413.*client_max_body_size"):
            Connection(nginx.url).call("POST", "/jobs", data=bytes(200_000))
        with pytest.raises(Unavailable, match=r"413.*client_max_body_size"):
            CoordinatorClient(Connection(nginx.url)).join(make_worker("a" * 100_000))


@pytest.fixture
def forward_proxy(monkeypatch):
    """It refuses everything and keeps what it is sent. Meanwhile every name resolves to loopback."""
    heard = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            heard.append(f"{self.requestline}\n{self.headers}")
            self.send_error(403)

        def do_CONNECT(self):
            self.do_GET()

    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest, **named: resolve("127.0.0.1", *rest, **named))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        server.heard, server.where = heard, f"127.0.0.1:{server.server_port}"
        for variable in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(variable, f"http://me:hunter2@{server.where}")
        monkeypatch.setenv("no_proxy", "other.test")
        yield server
        server.shutdown()


def test_a_secret_never_goes_to_a_proxy_in_plain_text(forward_proxy):
    with pytest.raises(Unavailable, match=f"did not go through the proxy {forward_proxy.where} .http_proxy."):
        Connection(f"http://coordinator.test:{free_port()}", "s3cret").call("GET", "/health")
    with Nginx(free_port(), "default_type application/json; return 200 '{}';") as coordinator:
        assert Connection(f"http://coordinator.test:{coordinator.port}", "s3cret").call("GET", "/health").ok
    assert forward_proxy.heard == []


@pytest.mark.parametrize(("scheme", "secret"), [("http", None), ("https", "s3cret")])
def test_a_proxy_that_is_used_is_named_without_its_password(forward_proxy, scheme, secret):
    named = f"403.* went through the proxy {forward_proxy.where} .{scheme}_proxy.*add coordinator.test to no_proxy"
    with pytest.raises(Unavailable, match=named) as outage:
        Connection(f"{scheme}://coordinator.test:{free_port()}", secret).call("GET", "/health")
    (heard,) = forward_proxy.heard
    assert "s3cret" not in heard
    assert "hunter2" not in str(outage.value)


def test_no_proxy_is_named_for_a_host_that_is_exempt(forward_proxy):
    with pytest.raises(Unavailable) as outage:
        Connection(f"http://other.test:{free_port()}", "s3cret").call("GET", "/health")
    assert "proxy" not in str(outage.value)
