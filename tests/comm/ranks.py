"""Ranks to test with: in this process, or in one of their own that can be killed or frozen."""

import ctypes
import os
import queue
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import psutil
import torch
from msgspec.structs import replace

from tests.support.cluster import free_port
from tests.support.forking import CONTEXT
from towline.comm.frames import Span, Step
from towline.comm.messages import Assignment, Member
from towline.comm.ring import Arrival, Endpoint, Ring

TIMEOUT = 30  # seconds; only a failing test waits this long
SHORT_TIMEOUT = 3  # seconds: a limit that a test lets run out, and that a busy machine still keeps
LONG_TIMEOUT = 10 * TIMEOUT

_epochs = count(1)


def step(number, rows=1):
    return Step(number, [Span(0, 0, rows, [number])])


def activations(seed, rows, width=64, dtype=torch.float32):
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(seed)).to(dtype)


def same(left, right):
    return left.dtype == right.dtype and left.shape == right.shape and torch.equal(left.double(), right.double())


def make_assignments(ranks, channels, address="127.0.0.1", silence=10):
    """A new epoch's assignments, by rank."""
    epoch = next(_epochs)
    members = [Member(f"worker-{rank}", address, each.port, each.public_key) for rank, each in enumerate(ranks)]
    return [
        Assignment(
            pipeline="test",
            epoch=epoch,
            rank=rank,
            prime_ip=address,
            nccl_port=ranks[0].store_port,
            layers=(rank, rank + 1),
            members=members,
            channels=list(channels),
            silence=silence,
        )
        for rank in range(len(ranks))
    ]


def hide(assignments, *ranks):
    """As behind a firewall: others know these ranks by a port on which nothing listens."""
    members = [
        replace(member, port=free_port()) if rank in ranks else member
        for rank, member in enumerate(assignments[0].members)
    ]
    return [replace(assignment, members=members) for assignment in assignments]


def form(ranks, channels, address="127.0.0.1", silence=10, **options):
    assignments = make_assignments(ranks, channels, address, silence)
    connect(ranks, assignments, **options)
    return assignments


def connect(ranks, assignments, **options):
    for rank, assignment in zip(ranks, assignments, strict=True):
        rank.begin(assignment, **options)
    for rank in ranks:
        rank.connected()


def usage():
    process = psutil.Process()
    return process.num_threads(), process.num_fds()


class Rank:
    def __init__(self, device="cpu", address="127.0.0.1"):
        self.endpoint = Endpoint()
        self.endpoint.listen(address)
        self.port, self.store_port = self.endpoint.port, self.endpoint.store_port
        self.public_key = self.endpoint.public_key
        self.device = torch.device(device)
        self.ring = None
        self._connector = ThreadPoolExecutor(1)
        self._connector.submit(int)  # starts its thread now, before any test counts them

    def begin(self, assignment, **options):
        self.assign(assignment, **options)
        self.finish_loading()

    def assign(self, assignment, **options):
        self.leave()
        self.inbox = queue.SimpleQueue()
        self.ring = Ring(self.endpoint, assignment, self.device, self.inbox.put, **options)

    def finish_loading(self):
        self.waited_for = []
        self.connecting = self._connector.submit(self.ring.connect, self.waited_for.append)

    def connected(self):
        self.connecting.result(TIMEOUT)

    def send(self, frame, tensor=None):
        self.ring.send(frame, None if tensor is None else tensor.to(self.device))

    def take(self):
        return self.inbox.get(timeout=TIMEOUT)

    def leave(self):
        if self.ring is not None:
            assert self.ring.close()

    def close(self):
        self.leave()
        self._connector.shutdown()
        self.endpoint.close()


class _ChildRank(Rank):
    def ports_and_key(self):
        return self.port, self.store_port, self.public_key

    def send(self, frame, packed=None):
        super().send(frame, _unpack(packed))

    def take(self):
        event = super().take()
        if not isinstance(event, Arrival):
            return event
        assert event.tensor is None or event.tensor.is_cuda == (self.ring._incoming.channel == "nccl")
        return event.frame, _pack(event.tensor)

    def send_zeros(self, frame, rows, width):
        self.ring.send(frame, torch.zeros(rows, width))

    def discard(self):
        assert isinstance(super().take(), Arrival)

    def hold_the_gil(self, seconds):
        ctypes.PyDLL(None).usleep(int(seconds * 1e6))

    def usage(self):
        return usage()


# multiprocessing would pass a tensor as shared memory, with a thread and descriptors of its own.
def _pack(tensor):
    return None if tensor is None else (tensor.cpu().double().numpy(), str(tensor.dtype).removeprefix("torch."))


def _unpack(packed):
    return None if packed is None else torch.from_numpy(packed[0]).to(getattr(torch, packed[1]))


def _serve_calls(pipe, device, environment):
    os.environ.update(environment)
    torch.set_num_threads(1)
    rank = _ChildRank(device)
    while True:
        name, arguments, options = pipe.recv()
        try:
            pipe.send((getattr(rank, name)(*arguments, **options), None))
        except Exception as error:
            pipe.send((None, error))


class RemoteRank:
    """A `Rank` in a child process. The children are forked from one that has already imported torch."""

    def __init__(self, device="cpu", **environment):
        self._pipe, theirs = CONTEXT.Pipe()
        self.process = CONTEXT.Process(target=_serve_calls, args=(theirs, device, environment), daemon=True)
        self.process.start()
        theirs.close()
        self.port, self.store_port, self.public_key = self.ports_and_key()

    def __getattr__(self, name):
        def call(*arguments, **options):
            self._pipe.send((name, arguments, options))
            assert self._pipe.poll(2 * TIMEOUT), f"{name} did not return"
            result, error = self._pipe.recv()
            if error is not None:
                raise error
            return result

        return call

    def send(self, frame, tensor=None):
        self.__getattr__("send")(frame, _pack(tensor))

    def take(self):
        event = self.__getattr__("take")()
        return Arrival(event[0], _unpack(event[1])) if isinstance(event, tuple) else event

    def kill(self):
        self.process.kill()

    def freeze(self):
        os.kill(self.process.pid, signal.SIGSTOP)

    def close(self):
        self.process.kill()
        self.process.join()
        self._pipe.close()
