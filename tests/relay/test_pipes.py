"""What a relay admits, passes on and bounds."""

import logging
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from tests.relay.harness import BUILT_IN, TIMEOUT, Pipe, probe, tickets
from tests.support.cluster import wait_for
from towline.comm.relay_protocol import FRAME_BYTES, PAIRED, make_ticket
from towline.comm.transport import ConnectionEnded
from towline.coordinator.relay import pipes


def reason(end):
    with pytest.raises(ConnectionClosed) as closed:
        end.recv(TIMEOUT)
    return closed.value.rcvd and closed.value.rcvd.reason


def is_closed(connection):
    connection.settimeout(TIMEOUT)
    with suppress(ConnectionResetError):
        return connection.recv(1) == b""
    return True


def test_each_edge_has_a_pipe_of_its_own_and_no_ticket_is_logged(relay, auto_close, caplog):
    caplog.set_level(logging.DEBUG)
    relay.allow(1, *(pairs := [tickets(1), tickets(1)]))
    one, other = (auto_close(Pipe(relay.client, BUILT_IN, pair)) for pair in pairs)
    one.ends[0].sendall(b"one")
    other.assert_carries()
    assert one.ends[1].recv(10) == b"one"
    assert not any(ticket in caplog.text for pair in pairs for ticket in pair)


def test_it_declines_compression_and_a_web_page(relay):
    assert "Sec-WebSocket-Extensions" not in relay.connect(compression="deflate").response.headers
    with pytest.raises(InvalidStatus, match="403"):
        relay.connect(origin="https://example.org")


def test_a_wrong_ticket_is_refused_with_its_cause(relay, monkeypatch):
    monkeypatch.setattr(pipes, "TABLE_SECONDS", 0.05)
    relay.allow(6, old := tickets(6))
    relay.allow(7, live := tickets(7))
    relay.connect(live[0])
    for ticket, cause in [
        (old[0], "epoch 6, which has ended"),
        (make_ticket(7), "epoch 7, which .* has no such edge"),
        (make_ticket(8), "epoch 8, which the relay has not heard of"),
        ("x" * 50, "not a relay's ticket"),
        ("9" * 5000 + ".0", "not a relay's ticket"),
        (live[0], "in use"),
    ]:
        with pytest.raises(ConnectionEnded, match=cause) as refused:
            probe(relay.client, ticket=ticket)
        assert ticket not in str(refused.value)


def test_a_ticket_that_comes_ahead_of_its_table_waits_for_it(relay):
    pair = tickets(1)
    with ThreadPoolExecutor(1) as thread:
        early = thread.submit(relay.connect, pair[0])
        wait_for(lambda: relay.call(lambda: any(end._request for end in relay.relay.pending)), pause=0.002)
        relay.allow(1, pair)
        relay.connect(pair[1])
        assert early.result().recv(TIMEOUT) == PAIRED


def test_a_pipe_is_closed_with_its_epoch_or_with_either_end(relay):
    ends = relay.pair(1)
    first, second = relay.pair(2)
    assert [reason(end) for end in ends] == ["its epoch has ended"] * 2
    first.send(b"last words")
    first.close()
    assert second.recv(TIMEOUT) == b"last words"
    assert reason(second) == "the other end's connection was closed"
    assert not relay.relay.admitted


def test_an_end_that_stays_alone_and_a_pipe_that_stays_silent_are_closed(relay, monkeypatch):
    assert "nothing crossed" in reason(relay.pair(1, silence=0.1)[0])
    monkeypatch.setattr(pipes, "MIN_PAIRING_SECONDS", 0)
    relay.allow(2, pair := tickets(2), silence=0.05)
    assert "the other end did not connect" in reason(relay.connect(pair[0]))


def test_only_a_paired_end_may_send_data_and_only_in_small_frames(relay):
    unpaired = relay.connect()
    unpaired.send(b"x")
    assert reason(unpaired) == "data came before the pairing"
    first, second = relay.pair()
    first.send(bytes(FRAME_BYTES + 1))
    assert "exceeds limit" in reason(first)
    assert "other end" in reason(second)


def test_connections_without_a_ticket_are_bounded_in_number_size_and_time(relay, monkeypatch):
    monkeypatch.setattr(pipes, "MAX_PENDING", 4)
    first, second = relay.pair()
    with ExitStack() as stack:

        def dial():
            return stack.enter_context(socket.create_connection(("127.0.0.1", relay.port)))

        idle = [dial() for _ in range(6)]
        assert all(map(is_closed, idle[:2]))
        assert probe(relay.client) > 0
        (long := dial()).sendall(b"GET /relay HTTP/1.1\r\nPadding: " + b"x" * pipes.MAX_UNPAIRED_BYTES)
        wait_for(lambda: is_closed(long) and len(relay.relay.pending) <= 3)
        monkeypatch.setattr(pipes, "PENDING_SECONDS", 0.05)
        assert is_closed(dial())
    first.send(b"still here")
    assert second.recv(TIMEOUT) == b"still here"
    wait_for(lambda: not relay.relay.pending)


def test_a_stalled_reader_stops_its_sender_and_loses_nothing(relay, auto_close):
    relay.allow(1, pair := tickets(1))
    pipe = auto_close(Pipe(relay.client, BUILT_IN, pair))
    source, target = pipe.ends
    data = bytes(range(251)) * (200 << 10)  # more than the sockets on the way can hold
    (sender := threading.Thread(target=source.sendall, args=(data,))).start()
    ends = list(relay.relay.admitted.values())

    def held():
        return relay.call(lambda: sum(end._transport.get_write_buffer_size() for end in ends))

    wait_for(lambda: relay.call(lambda: any(end._is_stalled for end in ends)), pause=0.002)
    target.sendall(b"heartbeat")
    assert source.recv(10) == b"heartbeat"
    most, received = held(), bytearray()
    assert sender.is_alive()
    while len(received) < len(data):
        received += target.recv(1 << 20)
        most = max(most, held())
    sender.join()
    assert received == data
    assert most < 1 << 20
