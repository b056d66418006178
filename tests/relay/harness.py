"""A relay on a thread of this process, bare ends to send through one, and invented workers that need one."""

import asyncio
import socket
import threading
from contextlib import ExitStack, closing
from itertools import permutations

import uvloop
from websockets.sync.client import connect

from tests.support.world import World
from towline.comm.http import Connection
from towline.comm.messages import BUILT_IN_RELAY, RelayAddress
from towline.comm.relay_protocol import PAIRED, TICKET_HEADER, CarriedEdge, EdgeTable, make_ticket
from towline.comm.secrets import digest_of
from towline.comm.transport import ConnectionEnded, Waker
from towline.comm.tunnel import RelayClient
from towline.coordinator.relay.accepting import Acceptor
from towline.coordinator.relay.pipes import Relay

TIMEOUT = 30  # seconds; only a failing test waits this long
BUILT_IN = RelayAddress(BUILT_IN_RELAY)


class LocalRelay:
    def __init__(self, tls=None):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = RelayClient(Connection(self.url))
        self.relay = Relay()
        self._ends = ExitStack()
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._acceptor = self.call(Acceptor, self._listener, lambda connection: self.relay.adopt(connection, tls))

    def call(self, function, *arguments):
        async def call():
            return function(*arguments)

        return asyncio.run_coroutine_threadsafe(call(), self._loop).result(TIMEOUT)

    def allow(self, epoch, *pairs, silence=10):
        edges = [CarriedEdge(tuple(map(digest_of, pair)), silence) for pair in pairs]
        self.call(self.relay.set_table, EdgeTable(epoch, edges))

    def connect(self, ticket=None, **options):
        """With the library's own client."""
        headers = {TICKET_HEADER: ticket} if ticket else {}
        options = {"additional_headers": headers, "proxy": None, "close_timeout": 0, "max_queue": 1} | options
        return self._ends.enter_context(connect(f"ws://127.0.0.1:{self.port}/relay", **options))

    def pair(self, epoch=1, **options):
        self.allow(epoch, pair := tickets(epoch), **options)
        ends = [self.connect(ticket) for ticket in pair]
        assert [end.recv(TIMEOUT) for end in ends] == [PAIRED, PAIRED]
        return ends

    def close(self):
        self.call(self._acceptor.close)
        self.call(self.relay.close)
        self._ends.close()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._listener.close()


def tickets(epoch):
    return make_ticket(epoch), make_ticket(epoch)


class Pipe:
    """Both ends of an edge as a worker opens them, each with a plain socket in ZeroMQ's place."""

    def __init__(self, client, address, pair):
        self.causes, self.ends = [], []
        with ExitStack() as stack:
            waker = stack.enter_context(closing(Waker()))
            for each in [stack.enter_context(client.connect(address, ticket, waker)) for ticket in pair]:
                each.await_pairing(TIMEOUT)
                near, far = map(stack.enter_context, socket.socketpair())
                near.settimeout(TIMEOUT)
                self.ends.append(near)
                (thread := threading.Thread(target=self._carry, args=(each, far))).start()
                stack.callback(thread.join)
                stack.callback(waker.wake)
            self.close = stack.pop_all().close

    def assert_carries(self, data=bytes(range(256)) * 200):
        for source, target in permutations(self.ends):
            source.sendall(data)
            with target.makefile("rb") as stream:
                assert stream.read(len(data)) == data

    def _carry(self, relay_socket, local):
        try:
            relay_socket.carry(local)
        except ConnectionEnded as error:
            self.causes.append(str(error))


def probe(client, address=BUILT_IN, ticket=None):
    with closing(Waker()) as waker, client.connect(address, ticket, waker) as relay_socket:
        return relay_socket.round_trip()


def cut_off_world(engine, relay=True):
    """Two workers of which neither can dial the other, in a pipeline if there is a relay."""
    world = World(engine)
    world.restart(relay=relay)
    world.cut = set(permutations("ab"))
    world.pipeline()
    return world


def tickets_of(world, rank=0):
    (pipeline,) = world.core.members.pipelines.values()
    return [assignment.relayed[rank].ticket for assignment in pipeline.assignments]
