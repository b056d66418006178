"""A real rank 1, called by bare connections in place of rank 0."""

import random
import socket
from contextlib import ExitStack, closing, suppress

import psutil
import pytest
import zmq

from tests.comm.ranks import ENDLESS, PATIENCE, Rank, form, plan, step
from tests.support.cluster import wait_for
from towline.comm.callers import MAX_GUEST_BYTES, MAX_GUESTS
from towline.comm.control_link import ControlLink
from towline.comm.dialling import CallEnded, NotAdmitted, dial
from towline.comm.edge import Edge
from towline.comm.messages import Member
from towline.comm.packet import encode
from towline.comm.ring import Arrival, Endpoint, RingBroken
from towline.comm.wire import EXPECTED, HEARD, PART_BYTES, PROBE, READY, UP, Alarm, Parts, send_parts


class Stand:
    def __init__(self, own):
        self.first, self.last = own(Rank()), own(Rank())
        self.assignments = plan([self.first, self.last], ["inline"])
        self.epoch = self.assignments[0].epoch
        self.key = Edge(self.assignments[0], 0).key.encode()
        self.last.begin(self.assignments[1])
        # Rank 0's end of the edge back.
        back = own(ControlLink(self.first.endpoint, Edge(self.assignments[0], 1), *[lambda *_: None] * 3))
        back.start()
        back.set_ready()
        self._calls = ExitStack()
        self._alarm = self._calls.enter_context(closing(Alarm()))

    def dial(self, endpoint):
        return self._calls.enter_context(dial(endpoint.keys, self.assignments[0].members[1], PATIENCE, self._alarm))

    def admit_probes(self, endpoint):
        self.last.endpoint.admit_probes([Member("peer", "127.0.0.1", 1, endpoint.public_key)], lambda _: None)

    def greet(self):
        call = self.dial(self.first.endpoint)
        wait_for(lambda: ask(call, READY + self.key) == UP)
        self.last.connected()
        return call

    def packet(self, number, epoch=None):
        return encode(epoch or self.epoch, number, step(number), None, "inline")

    def assert_carries(self, call):
        for number in range(20):
            call.send(self.packet(number))
            assert self.last.take() == Arrival(step(number), None)

    def close(self):
        self._calls.close()


def ask(call, message):
    call.send(message)
    return call.receive(PATIENCE)


def assert_hung_up(call):
    with pytest.raises(CallEnded, match="lost"):
        while True:
            assert call.receive(PATIENCE) == HEARD


@pytest.fixture
def stand(own):
    return own(Stand(own))


def test_a_key_that_is_not_the_neighbours_is_not_admitted(stand, own):
    with pytest.raises(NotAdmitted):
        stand.dial(own(Endpoint()))
    stand.assert_carries(stand.greet())


def test_the_neighbour_is_not_admitted_once_the_epoch_has_ended(stand):
    stand.greet()
    stand.last.leave()
    with pytest.raises(NotAdmitted):
        stand.dial(stand.first.endpoint)


@pytest.mark.parametrize("intruder", ["a prober", "the neighbour again", "the neighbour in another epoch"])
def test_an_admitted_caller_that_is_not_the_link_delivers_nothing_and_breaks_nothing(stand, own, intruder):
    endpoint = own(Endpoint()) if intruder == "a prober" else stand.first.endpoint
    stand.admit_probes(endpoint)
    wait_for(lambda: stand.last.waited_for)
    link = stand.greet() if intruder == "the neighbour again" else None
    call = stand.dial(endpoint)
    for _ in range(3):
        assert ask(call, READY + (b"test/0/0" if "epoch" in intruder else stand.key)) == (EXPECTED if link else HEARD)
    call.send(encode(stand.epoch, 0, step(99), None, "inline"))
    assert_hung_up(call)
    stand.assert_carries(link or stand.greet())


def test_a_prober_that_is_forgotten_is_hung_up_on(stand, own):
    stand.admit_probes(prober := own(Endpoint()))
    call = stand.dial(prober)
    assert ask(call, PROBE) == HEARD
    stand.last.endpoint.admit_probes([], lambda _: None)
    call.send(PROBE)
    assert_hung_up(call)


@pytest.mark.parametrize("multipart", [False, True])
def test_a_prober_whose_message_never_ends_is_hung_up_on(stand, own, multipart):
    link = stand.greet()
    stand.admit_probes(prober := own(Endpoint()))
    call = stand.dial(prober)
    # ZeroMQ sends nothing of a multipart message before its last part. This one is cut off long before that arrives.
    part, count = zmq.Frame(PROBE * PART_BYTES), 200 * MAX_GUEST_BYTES // PART_BYTES
    with suppress(zmq.Again):
        for left in reversed(range(count)):
            call._dealer.send(part, zmq.DONTWAIT | (zmq.SNDMORE if multipart and left else 0), copy=False)
    with pytest.raises(CallEnded, match="lost"):
        call.receive(PATIENCE)
    stand.assert_carries(link)


@pytest.mark.parametrize("size", [0, 1, PART_BYTES - 1, PART_BYTES, PART_BYTES + 1, 3 * PART_BYTES])
def test_a_message_of_any_size_arrives_whole_and_none_is_multipart(size):
    """libzmq 4.3.5 can abort the process while a multipart message is half sent."""
    message, parts, arrived = random.Random(size).randbytes(size), Parts(), []
    with zmq.Context() as context, context.socket(zmq.PAIR) as sender, context.socket(zmq.PAIR) as receiver:
        receiver.bind("inproc://parts")
        sender.connect("inproc://parts")
        for each in (message, b"next"):
            send_parts(sender, each)
        while receiver.poll(0):
            (part,) = receiver.recv_multipart()
            arrived.append(parts.add(part))
    assert [each for each in arrived if each is not None] == [message, b"next"]


def test_strangers_that_come_and_go_break_nothing(own):
    ranks = [own(Rank()), own(Rank())]
    form(ranks, ["inline"])
    for number in range(20):
        with socket.create_connection(("127.0.0.1", ranks[1].port)) as stranger:
            stranger.sendall(b"GET / HTTP/1.1\r\n\r\n" * (number % 2))
        ranks[0].send(step(number))
        assert ranks[1].take() == Arrival(step(number), None)


def test_only_so_many_strangers_can_stay(own):
    ranks = [own(Rank()), own(Rank())]
    form(ranks, ["inline"], silence=ENDLESS)
    strangers = [own(socket.create_connection(("127.0.0.1", ranks[1].port))) for _ in range(2 * MAX_GUESTS)]
    ports = {stranger.getsockname()[1] for stranger in strangers}

    def staying():
        connections = psutil.Process().net_connections()
        return sum(each.status == "ESTABLISHED" and each.laddr.port in ports for each in connections)

    wait_for(lambda: staying() <= MAX_GUESTS, seconds=PATIENCE)
    ranks[0].send(step(0))
    assert ranks[1].take() == Arrival(step(0), None)
    form(ranks, ["inline"], silence=ENDLESS)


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
    call = stand.greet()
    call.send(stand.packet(0))
    assert stand.last.take() == Arrival(step(0), None)
    call._dealer.send(bad(stand))  # as one part
    call.send(stand.packet(1))
    event = stand.last.take()
    assert isinstance(event, RingBroken)
    assert "link from rank 0 (worker-0" in event.cause and complaint in event.cause
    stand.last.leave()
    assert stand.last.inbox.empty()
