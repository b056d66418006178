"""The built-in relay behind a real coordinator's port, and `towline relay`. The workers are invented."""

import asyncio
import socket
import ssl
import threading
from contextlib import closing, suppress

import psutil
import pytest
import requests

from tests.relay.harness import BUILT_IN, TIMEOUT, Pipe, cut_off_world, probe, tickets, tickets_of
from tests.support.cluster import Cluster, free_port, running, wait_for
from tests.support.nginx import Nginx
from towline.comm.http import Connection, pinned
from towline.comm.messages import RelayAddress
from towline.comm.relay_protocol import ALPN_NAME, CarriedEdge, EdgeTable
from towline.comm.secrets import digest_of
from towline.comm.transport import ConnectionEnded
from towline.comm.tunnel import RelayClient
from towline.coordinator.access import Caller
from towline.coordinator.listener import Tls
from towline.coordinator.relay import accepting, built_in
from towline.coordinator.relay.built_in import BuiltInRelay
from towline.coordinator.store.database import open_database

UPGRADE = 'proxy_http_version 1.1; proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection "upgrade";'
PATIENT = "--silence-timeout", 120  # nobody speaks for the invented workers


def relays_of(state):
    return running(each for each in psutil.process_iter(["cmdline"]) if is_relay(each.info["cmdline"] or [], state))


def is_relay(arguments, state):
    return "towline.coordinator.relay.process" in arguments and str(state) in arguments


def test_over_tls_it_starts_when_needed_outlives_its_coordinator_and_is_taken_back(tmp_path, pem, auto_close):
    state = tmp_path / ("deep" * 30)  # past the limit on a socket's path
    with open_database(state) as engine:
        world = cut_off_world(engine)
    with Cluster(state) as cluster:
        connection = Connection(pinned(f"https://127.0.0.1:{cluster.port}", Tls(pem, None).pin))
        client, flags = RelayClient(connection), ["--port", cluster.port, "--state", state, "--tls-cert", pem, *PATIENT]

        def start():
            (coordinator := cluster.start_command("coordinator", *flags, env={"TOWLINE_JOIN_TOKEN": "t"})).says(" at ")
            connection.call("GET", "/health")
            return coordinator

        coordinator = start()
        auto_close(socket.create_connection(("127.0.0.1", cluster.port))).sendall(b"\x16\x03\x01\x02")  # and stalls
        connection.call("GET", "/health")
        without_alpn = requests.get(f"{connection.url}/relay", verify=pem, timeout=TIMEOUT)
        assert "a proxy that speaks TLS" in without_alpn.text
        assert not relays_of(state)

        pipe = auto_close(Pipe(client, BUILT_IN, tickets_of(world)))
        (process,) = relays_of(state)
        assert "TOWLINE_JOIN_TOKEN" not in process.environ()
        coordinator.kill()
        coordinator._reader.join(TIMEOUT)
        assert not coordinator._reader.is_alive()  # the relay holds no pipe of its output, nor its port or lock
        pipe.assert_carries()
        coordinator = start()
        auto_close(Pipe(client, BUILT_IN, tickets_of(world, 1))).assert_carries()
        pipe.assert_carries()
        assert relays_of(state) == [process]

        process.kill()
        wait_for(lambda: len(pipe.causes) == 2 and not relays_of(state))
        with closing(Pipe(client, BUILT_IN, tickets_of(world))) as pipe:
            coordinator.kill()
            pipe.assert_carries()
        wait_for(lambda: not relays_of(state), "the relay to exit", TIMEOUT)
        assert (state / "relay.log").read_text() == ""
        assert not (state / "relay.sock").exists()


def test_behind_nginx_it_needs_the_upgrade_lines_and_says_so(cluster, auto_close):
    with open_database(cluster.state) as engine:
        world = cut_off_world(engine)
    cluster.start_coordinator(*PATIENT)
    with Nginx(cluster.port, prefix="/towline") as nginx:
        client = RelayClient(Connection(nginx.url))
        with pytest.raises(ConnectionEnded, match=r"without its Upgrade header.*proxy_set_header"):
            probe(client)
        nginx.restart("return 404;")
        with pytest.raises(ConnectionEnded, match="a proxy or another server answered 404"):
            probe(client)
        nginx.restart(UPGRADE)
        pipe = auto_close(Pipe(client, BUILT_IN, tickets_of(world)))
        pipe.assert_carries()
        with requests.Session() as session:  # as a proxy that reuses its connections
            assert session.get(f"{cluster.url}/health").ok
            assert session.get(f"{cluster.url}/relay").status_code == 426
        cluster.post("/cluster/drain", {"worker": "a"})  # which ends the epoch
        assert wait_for(lambda: pipe.causes)[0] == "its epoch has ended"


def test_one_elsewhere_learns_its_edges_and_keeps_them_through_an_outage(cluster, auto_close):
    id = f"127.0.0.1:{(port := free_port())}"
    with open_database(cluster.state) as engine:
        world = cut_off_world(engine, relay=False)
        world.core.poll_relay(Caller(), RelayAddress(id, f"https://{id}#sha256={'0' * 64}"))
        world.obey("a", "b", "a")
    cluster.start_coordinator("--no-relay", *PATIENT, env={"TOWLINE_JOIN_TOKEN": "right"})
    flags = ["relay", "--coordinator", cluster.url, "--host", "127.0.0.1", "--port"]
    refused = cluster.start_command(*flags, 0, env={"TOWLINE_JOIN_TOKEN": "wrong"})
    misnamed = cluster.start_command(*flags, 0, "--advertise", "http://example.org")
    relay = cluster.start_command(
        *flags, port, env={"TOWLINE_INVITE": invite(cluster), "TOWLINE_STATE": str(cluster.state)}
    )
    assert refused.says("join token is wrong")
    assert misnamed.says("--advertise takes")
    relay.says(f"as {id}")
    (shown,) = cluster.view()["relays"]
    assert (shown["id"], shown["edges"]) == (id, 2)
    client = RelayClient(Connection(cluster.url))
    with pytest.raises(ConnectionEnded, match="another key"):
        probe(client, RelayAddress(id, pinned(f"https://{id}", "0" * 64)))
    cluster.coordinator.kill()
    relay.says("Trying again")
    auto_close(Pipe(client, RelayAddress(id, shown["url"]), tickets_of(world))).assert_carries()
    relay.process.terminate()
    assert (relay.exit_code(), refused.exit_code()) == (0, 1)
    assert not relays_of(cluster.state)


def invite(cluster):
    return cluster.post("/invites", {}).json()["invite"]


def test_a_stuck_process_is_replaced_and_another_releases_is_left_to_its_edges(tmp_path, monkeypatch, auto_close):
    monkeypatch.setattr(built_in, "_CHECK_SECONDS", 0.02)
    monkeypatch.setattr(built_in, "_RESTART_SECONDS", 0)
    listener, pair = auto_close(socket.create_server(("127.0.0.1", 0))), tickets(1)
    client, supervisors = RelayClient(Connection(f"127.0.0.1:{listener.getsockname()[1]}")), []

    def supervise(store):
        supervisors.append(BuiltInRelay(tmp_path, store, None))
        supervisors[-1].set_table(EdgeTable(1, [CarriedEdge(tuple(map(digest_of, pair)), 60)] * (store == "old")))

    def accept():
        with suppress(OSError):
            while True:
                connection, _ = listener.accept()
                supervisors[-1].hand_over(connection)

    threading.Thread(target=accept, daemon=True).start()
    supervise("old")
    with closing(Pipe(client, BUILT_IN, pair)) as pipe:
        (old,) = relays_of(tmp_path)
        supervisors[0].close()
        supervise("new")
        probe(client)
        pipe.assert_carries()
    (new,) = wait_for(lambda: not running([old]) and relays_of(tmp_path), "the old relay to exit", TIMEOUT)
    assert (tmp_path / "relay.sock").stat().st_mode & 0o077 == 0
    supervisors[1]._channel.settimeout(0.2)
    supervisors[1].set_table(EdgeTable(1))
    wait_for(supervisors[1]._tasks.empty, "the check that began with the longer timeout to end", TIMEOUT)
    with suppress(psutil.NoSuchProcess):  # on a loaded host it may have been too slow already
        new.suspend()
    wait_for(lambda: not running([new]), "the stuck relay to be killed", TIMEOUT)
    assert probe(client) > 0
    supervisors[1].close()
    listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("names", [[ALPN_NAME, "http/1.1"], ["http/1.1"]])
def test_a_hello_in_pieces_is_waited_for_but_not_for_ever(names, auto_close, monkeypatch):
    context, sent = ssl.create_default_context(), ssl.MemoryBIO()
    context.set_alpn_protocols(names)
    with pytest.raises(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname="towline-relay").do_handshake()
    hello, (near, far) = sent.read(), map(auto_close, socket.socketpair())
    far.setblocking(False)

    async def sniff():
        near.sendall(hello[:3])
        with monkeypatch.context() as patch, pytest.raises(TimeoutError):
            patch.setattr(accepting, "HELLO_SECONDS", 0.02)
            await accepting.wants_relay(far)
        asyncio.get_running_loop().call_soon(near.sendall, hello[3:])
        return await accepting.wants_relay(far)

    assert asyncio.run(sniff()) == (ALPN_NAME in names)
    assert far.recv(1 << 16) == hello
