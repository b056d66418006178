"""A real rank 1, called by bare sockets in place of rank 0."""

import socket

import pytest
import zmq
from zmq.utils.monitor import recv_monitor_message

from tests.comm.ranks import PATIENCE, Rank, form, plan, step
from towline.comm.control_link import PART_BYTES, Inlet
from towline.comm.edge import Edge
from towline.comm.packet import encode
from towline.comm.ring import Arrival, Endpoint, RingBroken

HANDSHAKES = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_HANDSHAKE_FAILED_AUTH


class Stand:
    def __init__(self, own):
        self.context = zmq.Context()
        self.first, self.last = own(Rank()), own(Rank())
        self.assignments = plan([self.first, self.last], ["inline"])
        self.epoch = self.assignments[0].epoch
        self.key = Edge(self.assignments[0], 0).key.encode()
        self.last.begin(self.assignments[1])
        # Rank 0's listening half, which rank 1 calls in turn.
        own(Inlet(self.first.endpoint, Edge(self.assignments[0], 1), PATIENCE, lambda: None, lambda _: None))
        self._sockets = []

    def dial(self, endpoint, greeting):
        """The socket, and whether its key was admitted."""
        dealer = self.context.socket(zmq.DEALER)
        dealer.curve_publickey, dealer.curve_secretkey = endpoint.public_key.encode(), endpoint.secret_key
        dealer.curve_serverkey = self.last.public_key.encode()
        dealer.reconnect_ivl = 10
        monitor = dealer.get_monitor_socket(HANDSHAKES, f"inproc://monitor-{len(self._sockets)}")
        self._sockets += [dealer, monitor]
        dealer.rcvtimeo = monitor.rcvtimeo = PATIENCE * 1000
        dealer.connect(f"tcp://127.0.0.1:{self.last.port}")
        dealer.send(greeting)
        admitted = recv_monitor_message(monitor)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED
        dealer.disable_monitor()
        return dealer, admitted

    def greet(self):
        dealer, admitted = self.dial(self.first.endpoint, self.key)
        assert admitted and dealer.recv() == self.key
        self.last.connected()
        return dealer

    def packet(self, number, epoch=None):
        return encode(epoch or self.epoch, number, step(number), None, "inline")

    def close(self):
        self.context.destroy(linger=0)


@pytest.fixture
def stand(own):
    return own(Stand(own))


def test_a_key_that_is_not_the_neighbours_is_not_admitted(stand, own):
    _, admitted = stand.dial(own(Endpoint()), stand.key)
    assert not admitted
    stand.greet().send(stand.packet(0))
    assert stand.last.take() == Arrival(step(0), None)


def test_the_neighbours_key_is_admitted_only_once(stand):
    stand.greet()
    _, admitted = stand.dial(stand.first.endpoint, stand.key)
    assert not admitted


def test_a_neighbour_in_another_epoch_delivers_nothing_and_breaks_nothing(stand):
    stale, _ = stand.dial(stand.first.endpoint, b"test/0/0")
    assert stale.recv() == stand.key
    dealer = stand.greet()
    stale.send(encode(stand.epoch, 0, step(99), None, "inline"))
    stale.close(linger=1000)
    for number in range(50):
        dealer.send(stand.packet(number))
        assert stand.last.take() == Arrival(step(number), None)


def test_strangers_that_come_and_go_break_nothing(own):
    ranks = [own(Rank()), own(Rank())]
    form(ranks, ["inline"])
    for number in range(20):
        with socket.create_connection(("127.0.0.1", ranks[1].port)) as stranger:
            stranger.sendall(b"GET / HTTP/1.1\r\n\r\n" * (number % 2))
        ranks[0].send(step(number))
        assert ranks[1].take() == Arrival(step(number), None)


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        (lambda stand: stand.packet(2), "frame 2 came when frame 1 was due"),
        (lambda stand: stand.packet(0), "frame 0 came when frame 1 was due"),
        (lambda stand: stand.packet(1, epoch=10**6), "a frame of epoch 1000000"),
        (lambda stand: b"\0\0\0\3abc", "could not be decoded"),
        (lambda stand: bytes(2 * PART_BYTES), "the connection was closed"),
    ],
    ids=["gap", "repeat", "other epoch", "garbage", "oversized"],
)
def test_a_bad_packet_breaks_the_ring_once(stand, bad, complaint):
    dealer = stand.greet()
    dealer.send(stand.packet(0))
    assert stand.last.take() == Arrival(step(0), None)
    dealer.send(bad(stand))
    dealer.send(stand.packet(1))
    event = stand.last.take()
    assert isinstance(event, RingBroken)
    assert "link from rank 0 (worker-0" in event.cause and complaint in event.cause
    stand.last.leave()
    assert stand.last.inbox.empty()
