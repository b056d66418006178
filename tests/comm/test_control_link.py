"""A real rank 1, dialled by bare connections that play rank 0."""

import random
import socket
from contextlib import ExitStack, closing, suppress

import psutil
import pytest
import zmq

from tests.comm.ranks import LONG_TIMEOUT, TIMEOUT, Rank, form, make_assignments, step
from tests.support.cluster import wait_for
from towline.comm.control_link import ControlLink
from towline.comm.edge import Edge
from towline.comm.endpoint import MAX_PENDING_BYTES, MAX_PENDING_CONNECTIONS
from towline.comm.messages import Member
from towline.comm.packet import encode
from towline.comm.ring import Arrival, Endpoint, RingBroken
from towline.comm.transport import (
    ACK,
    EXPECTED,
    PART_BYTES,
    PROBE,
    READY,
    UP,
    ConnectionEnded,
    NotAdmitted,
    Reassembler,
    Waker,
    dial,
    send_parts,
)


class Harness:
    def __init__(self, auto_close):
        self.first, self.last = auto_close(Rank()), auto_close(Rank())
        self.assignments = make_assignments([self.first, self.last], ["inline"])
        self.epoch = self.assignments[0].epoch
        self.key = Edge(self.assignments[0], 0).key.encode()
        self.last.begin(self.assignments[1])
        # Rank 0's end of the edge back.
        back = auto_close(ControlLink(self.first.endpoint, Edge(self.assignments[0], 1), *[lambda *_: None] * 3))
        back.start()
        back.set_ready()
        self._connections = ExitStack()
        self._waker = self._connections.enter_context(closing(Waker()))

    def dial(self, endpoint):
        return self._connections.enter_context(
            dial(endpoint.keys, self.assignments[0].members[1], TIMEOUT, self._waker)
        )

    def admit_probes(self, endpoint):
        self.last.endpoint.admit_probes([Member("peer", "127.0.0.1", 1, endpoint.public_key)], lambda _: None)

    def handshake(self):
        connection = self.dial(self.first.endpoint)
        wait_for(lambda: ask(connection, READY + self.key) == UP)
        self.last.connected()
        return connection

    def packet(self, number, epoch=None):
        return encode(epoch or self.epoch, number, step(number), None, "inline")

    def assert_carries(self, connection):
        for number in range(20):
            connection.send(self.packet(number))
            assert self.last.take() == Arrival(step(number), None)

    def close(self):
        self._connections.close()


def ask(connection, message):
    connection.send(message)
    return connection.receive(TIMEOUT)


def assert_disconnected(connection):
    with pytest.raises(ConnectionEnded, match="lost"):
        while True:
            assert connection.receive(TIMEOUT) == ACK


@pytest.fixture
def harness(auto_close):
    return auto_close(Harness(auto_close))


def test_a_key_that_is_not_the_neighbours_is_not_admitted(harness, auto_close):
    with pytest.raises(NotAdmitted):
        harness.dial(auto_close(Endpoint()))
    harness.assert_carries(harness.handshake())


def test_the_neighbour_is_not_admitted_once_the_epoch_has_ended(harness):
    harness.handshake()
    harness.last.leave()
    with pytest.raises(NotAdmitted):
        harness.dial(harness.first.endpoint)


@pytest.mark.parametrize("intruder", ["a prober", "the neighbour again", "the neighbour in another epoch"])
def test_an_admitted_connection_that_is_not_the_link_delivers_nothing_and_breaks_nothing(harness, auto_close, intruder):
    endpoint = auto_close(Endpoint()) if intruder == "a prober" else harness.first.endpoint
    harness.admit_probes(endpoint)
    wait_for(lambda: harness.last.waited_for)
    link = harness.handshake() if intruder == "the neighbour again" else None
    connection = harness.dial(endpoint)
    for _ in range(3):
        assert ask(connection, READY + (b"test/0/0" if "epoch" in intruder else harness.key)) == (
            EXPECTED if link else ACK
        )
    connection.send(encode(harness.epoch, 0, step(99), None, "inline"))
    assert_disconnected(connection)
    harness.assert_carries(link or harness.handshake())


def test_a_prober_that_is_forgotten_is_disconnected(harness, auto_close):
    harness.admit_probes(prober := auto_close(Endpoint()))
    connection = harness.dial(prober)
    assert ask(connection, PROBE) == ACK
    harness.last.endpoint.admit_probes([], lambda _: None)
    connection.send(PROBE)
    assert_disconnected(connection)


@pytest.mark.parametrize("multipart", [False, True])
def test_a_prober_whose_message_never_ends_is_disconnected(harness, auto_close, multipart):
    link = harness.handshake()
    harness.admit_probes(prober := auto_close(Endpoint()))
    connection = harness.dial(prober)
    # ZeroMQ sends nothing of a multipart message before its last part. This one is cut off long before that arrives.
    part, count = zmq.Frame(PROBE * PART_BYTES), 200 * MAX_PENDING_BYTES // PART_BYTES
    with suppress(zmq.Again):
        for left in reversed(range(count)):
            connection._dealer.send(part, zmq.DONTWAIT | (zmq.SNDMORE if multipart and left else 0), copy=False)
    with pytest.raises(ConnectionEnded, match="lost"):
        connection.receive(TIMEOUT)
    harness.assert_carries(link)


@pytest.mark.parametrize("size", [0, 1, PART_BYTES - 1, PART_BYTES, PART_BYTES + 1, 3 * PART_BYTES])
def test_a_message_of_any_size_arrives_whole_and_none_is_multipart(size):
    """libzmq 4.3.5 can abort the process while a multipart message is half sent."""
    message, parts, arrived = random.Random(size).randbytes(size), Reassembler(), []
    with zmq.Context() as context, context.socket(zmq.PAIR) as sender, context.socket(zmq.PAIR) as receiver:
        receiver.bind("inproc://parts")
        sender.connect("inproc://parts")
        for each in (message, b"next"):
            send_parts(sender, each)
        while receiver.poll(0):
            (part,) = receiver.recv_multipart()
            arrived.append(parts.add(part))
    assert [each for each in arrived if each is not None] == [message, b"next"]


def test_unknown_clients_that_come_and_go_break_nothing(auto_close):
    ranks = [auto_close(Rank()), auto_close(Rank())]
    form(ranks, ["inline"])
    for number in range(20):
        with socket.create_connection(("127.0.0.1", ranks[1].port)) as client:
            client.sendall(b"GET / HTTP/1.1\r\n\r\n" * (number % 2))
        ranks[0].send(step(number))
        assert ranks[1].take() == Arrival(step(number), None)


def test_only_so_many_unknown_clients_can_stay(auto_close):
    ranks = [auto_close(Rank()), auto_close(Rank())]
    form(ranks, ["inline"], silence=LONG_TIMEOUT)
    clients = [
        auto_close(socket.create_connection(("127.0.0.1", ranks[1].port))) for _ in range(2 * MAX_PENDING_CONNECTIONS)
    ]
    # By both ends, since the kernel may give the ring's link to rank 0 the same local port as a client.
    ends = {(client.getsockname(), client.getpeername()) for client in clients}

    def staying():
        connections = psutil.Process().net_connections()
        return sum(each.status == "ESTABLISHED" and (each.laddr, each.raddr) in ends for each in connections)

    wait_for(lambda: 0 < staying() <= MAX_PENDING_CONNECTIONS, seconds=TIMEOUT)
    ranks[0].send(step(0))
    assert ranks[1].take() == Arrival(step(0), None)
    form(ranks, ["inline"], silence=LONG_TIMEOUT)


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        (lambda harness: harness.packet(2), "frame 2 came when frame 1 was due"),
        (lambda harness: harness.packet(0), "frame 0 came when frame 1 was due"),
        (lambda harness: harness.packet(1, epoch=10**6), "a frame of epoch 1000000"),
        (lambda harness: b"\0\0\0\3abc", "could not be decoded"),
        (lambda harness: bytes(2 * PART_BYTES), "the connection was closed"),
    ],
    ids=["gap", "repeat", "other epoch", "garbage", "oversized"],
)
def test_a_bad_packet_breaks_the_ring_once(harness, bad, complaint):
    connection = harness.handshake()
    connection.send(harness.packet(0))
    assert harness.last.take() == Arrival(step(0), None)
    connection._dealer.send(bad(harness))  # as one part
    connection.send(harness.packet(1))
    event = harness.last.take()
    assert isinstance(event, RingBroken)
    assert "link from rank 0 (worker-0" in event.cause and complaint in event.cause
    harness.last.leave()
    assert harness.last.inbox.empty()
