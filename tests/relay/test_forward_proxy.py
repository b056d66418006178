"""Calls and relays' connections from a network that has a forward proxy."""

import socket
import threading
from socketserver import BaseRequestHandler, ThreadingTCPServer

import pytest

from tests.relay.harness import LocalRelay, probe
from tests.support.cluster import free_port
from towline.comm.http import Connection, Refused, Unavailable, pinned
from towline.comm.messages import RelayAddress
from towline.comm.route import NoRouteYet, Route, find_route
from towline.comm.transport import ConnectionEnded
from towline.comm.tunnel import RelayClient
from towline.coordinator.listener import Tls
from towline.coordinator.relay.pipes import tls_context

ANSWERED = "answered 426"  # a relay stands in for the coordinator, and says this to any call


@pytest.fixture
def proxy(pem, auto_close, monkeypatch):
    """It takes every name for a relay's. Without it, only the names in `known` resolve, and to loopback."""
    relay, resolve = auto_close(LocalRelay(tls_context(pem, pem))), socket.getaddrinfo

    class Tunnel(BaseRequestHandler):
        def handle(self):
            with self.request.makefile("rb", buffering=0) as lines:
                server.heard.append(b"".join(iter(lines.readline, b"\r\n")).decode())
            self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            relay.call(relay.relay.adopt, socket.socket(fileno=self.request.detach()), tls_context(pem, pem))

    def look_up(host, *rest, **named):
        server.dialled.append(host)
        if host not in server.known:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return resolve("127.0.0.1", *rest, **named)

    with ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as server:
        server.heard, server.dialled, server.known = [], [], {"127.0.0.1"}
        server.url = pinned(f"https://head.example:{relay.port}", Tls(pem, None).pin)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(socket, "getaddrinfo", look_up)
        monkeypatch.setenv("https_proxy", f"http://me:secret@127.0.0.1:{server.server_address[1]}")
        monkeypatch.setenv("no_proxy", "")
        yield server
        server.shutdown()


def call(connection):
    with pytest.raises(Unavailable) as outcome:
        connection.call("GET", "/health")
    assert "secret" not in str(outcome.value)
    return str(outcome.value)


def test_a_worker_whose_only_way_out_is_a_proxy_calls_and_reaches_any_relay_by_their_pins(proxy):
    connection = Connection(proxy.url, "t0ken")
    assert find_route(connection.url, None) == Route("127.0.0.1", "127.0.0.1")
    proxy.dialled.clear()
    assert ANSWERED in call(connection)
    client, far = RelayClient(connection), RelayAddress("far", pinned("https://[fd00::1]:5001", connection.target.pin))
    assert probe(client) and probe(client, far) and probe(client, far)
    hosts = [request.split()[1].rpartition(":")[0] for request in proxy.heard]
    assert hosts == ["head.example"] * 3 + ["[fd00::1]"] * 2
    assert all("Basic bWU6c2VjcmV0" in request and "t0ken" not in request for request in proxy.heard)
    assert [host for host in proxy.dialled if host != "127.0.0.1"] == ["head.example", "fd00::1"], "each only once"


@pytest.mark.parametrize(
    "url", ["http://127.0.0.1:{}/admin?", "https://127.0.0.1:{}", "https://127.0.0.1:{}/x#sha256="]
)
def test_a_coordinator_cannot_pass_a_page_off_as_a_relay(proxy, url):
    page = url.format(proxy.server_address[1]) + "0" * 64 * url.endswith("=")
    with pytest.raises(ConnectionEnded, match="not an address with a pin"):
        probe(RelayClient(Connection(proxy.url)), RelayAddress("far", page))
    assert proxy.dialled == []


def test_a_url_without_a_pin_takes_the_proxy_at_once(proxy, pem):
    assert probe(RelayClient(Connection("https://head.example:5000", ca_file=pem)))
    assert len(proxy.heard) == 1 and "head.example" not in proxy.dialled


def test_a_pinned_url_that_has_answered_directly_never_takes_the_proxy(proxy):
    proxy.known.add("head.example")
    assert ANSWERED in call(connection := Connection(proxy.url))
    proxy.known.remove("head.example")
    assert "proxy" not in call(connection) and not proxy.heard


def test_loopback_and_no_proxy_are_respected(proxy, monkeypatch):
    monkeypatch.setenv("no_proxy", ".example")
    for url in proxy.url, pinned(f"https://127.0.0.1:{free_port()}", "0" * 64):
        assert "proxy" not in call(Connection(url))
    with pytest.raises(NoRouteYet):
        find_route(Connection(proxy.url).url, None)
    assert not proxy.heard


def test_another_key_is_an_outage_through_a_proxy_which_may_end_tls_itself_and_a_refusal_without(proxy):
    connection = Connection(proxy.url[:-64] + "0" * 64)
    assert "(https_proxy): it shows another key than the one pinned" in call(connection)
    proxy.known.add("head.example")
    with pytest.raises(Refused, match="another key"):
        connection.call("GET", "/health")


@pytest.mark.parametrize("value", ["http://me:secret@127.0.0.1:port", "socks5://me:secret@127.0.0.1:1"])
def test_a_proxy_that_cannot_be_used_is_named_beside_the_direct_failure(proxy, monkeypatch, value):
    monkeypatch.setenv("https_proxy", value)
    assert "not known). Nor through the proxy 127.0.0.1:" in call(Connection(proxy.url))
