"""One rank's place in one epoch's ring: frames and tensors in from the previous rank, and out to the next."""

import threading
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from queue import SimpleQueue

import torch

from . import packet
from .activation_quant import Bits
from .control_link import ControlLink
from .edge import Edge, RingError, summary
from .endpoint import Endpoint
from .frames import Frame
from .messages import Assignment, GroupFailure
from .rendezvous import ADVICE, FORMING_LIMIT, host_store
from .ring_state import Arrival, Milestone, RingBroken, RingState
from .tensor_channel import TensorChannel, TensorReceiver, TensorSender

__all__ = ["Arrival", "Endpoint", "Ring", "RingBroken", "RingError"]

_CLOSING_LIMIT = 2.0  # seconds after which a thread that is stuck inside torch is left behind
_ABORT_LIMIT = 5.0  # seconds after which NCCL's abort is taken to hang
_BLAME_DELAY = 1.0  # seconds in which the control link would report a neighbour's leaving, which also breaks a group


class Ring:
    """Make it as soon as the assignment is known: until then the neighbours may have no sign of this worker.

    `deliver` is called from other threads, one call at a time, and must not block. `bits` narrows the tensors that this
    rank sends inline.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        assignment: Assignment,
        device: torch.device,
        deliver: Callable[[Arrival | RingBroken], None],
        *,
        bits: Bits | None = None,
    ) -> None:
        if device.type == "cuda" and device.index is None:  # the current device is not the same on every thread
            device = torch.device("cuda", torch.cuda.current_device())
        self._endpoint = endpoint
        self._assignment = assignment
        self._device = device
        self._bits = bits
        self._incoming = Edge(assignment, (assignment.rank - 1) % assignment.world_size)
        self._outgoing = Edge(assignment, assignment.rank)
        self._receiver = TensorReceiver(self._incoming, device) if self._incoming.has_group else None
        self._sender = TensorSender(self._outgoing, device) if self._outgoing.has_group else None

        self._sending = threading.Lock()
        self._sent = 0
        self._numbers = count()  # of the packets that come in
        # A packet is unpacked by the thread that hears it, unless that would wait for a group or a GPU.
        waits = self._receiver is not None or (device.type != "cpu" and self._incoming.channel is not None)
        self._backlog: SimpleQueue[bytes | None] | None = SimpleQueue() if waits else None

        self.group_failure: GroupFailure | None = None  # if that is what ended the ring
        self._state = RingState(deliver)
        self._closed = False
        self._store: object = None  # rank 0's, kept only so that it goes on serving
        self._waiting: Callable[[str], None] = lambda link: None

        self._inlet = self._open_link(self._incoming, Milestone.CALLED)
        self._outlet = self._open_link(self._outgoing, Milestone.ANSWERED)
        for link in self._inlet, self._outlet:
            link.start()

    def connect(self, waiting: Callable[[str], None] = lambda link: None) -> None:
        """Forms this rank's edges. A failure until it returns is a `RingError`, and one afterwards a `RingBroken`.

        Edges form in turn from rank 0: a rank is ready for the next only once its own link is up. So whoever forms a
        group knows that the other end and rank 0's store are there, and no timeout runs while someone loads weights.
        `waiting` is told of each link that it waits for, in words.
        """
        self._waiting = waiting
        try:
            with self._state.lock:  # let go only while waiting, so `close` sees all that has been started
                self._state.check()
                self._form_incoming()
                self._form_outgoing()
                self._state.reached.add(Milestone.CONNECTED)
        except BaseException:
            self.close()
            raise

    def send(self, frame: Frame, tensor: torch.Tensor | None = None) -> None:
        """Queues a frame for the next rank. A ring that is broken or closed drops it."""
        with self._sending:
            if self._state.ending is not None:
                return
            if Milestone.CONNECTED not in self._state.reached:
                raise RingError(f"The {self._outgoing} is not up yet. Send only after `connect` has returned.")
            message = packet.encode(
                self._assignment.epoch, self._sent, frame, tensor, self._outgoing.channel, self._bits
            )
            if tensor is not None and self._sender is not None:
                try:
                    self._sender.send(tensor)
                except (RuntimeError, RingError) as error:
                    self._state.fail(self._outgoing, summary(error))
                    return
            self._outlet.send(message)
            self._sent += 1

    def close(self) -> bool:
        """Drops whatever has not been sent, and the neighbours see a broken ring.

        False if NCCL's abort hangs, which only a new process mends.
        """
        with self._state.lock:
            self._state.end("The ring was closed before it had formed.")
            if not self._closed:
                self._closed = True
                self._store = None
                if self._backlog is not None:
                    self._backlog.put(None)
                for edge, channel in (self._incoming, self._receiver), (self._outgoing, self._sender):
                    if channel is not None:
                        self._state.start("abort", edge, channel.abort)  # NCCL's can hang
        for link in self._inlet, self._outlet:
            link.close()
        self._state.join(_CLOSING_LIMIT)
        if self._is_aborting():
            self._state.join(_ABORT_LIMIT - _CLOSING_LIMIT)
        return not self._is_aborting()

    def _is_aborting(self) -> bool:
        return any(channel and channel.inside_nccl_abort for channel in (self._receiver, self._sender))

    def _open_link(self, edge: Edge, milestone: Milestone) -> ControlLink:
        on_up, on_lost = partial(self._state.reach, milestone), partial(self._state.fail, edge)
        return ControlLink(self._endpoint, edge, on_up, self._hear, on_lost)

    def _form_incoming(self) -> None:
        edge = self._incoming
        self._inlet.set_ready()
        if self._backlog is not None:
            self._state.start("receiver", edge, partial(self._receive, self._backlog), self._receiver)
        if self._assignment.rank > 0:
            self._await_link(Milestone.CALLED, edge)
            if self._receiver is not None:
                self._await_group(Milestone.RECEIVING, edge)
        elif groups := [each for each in self._edges() if each.has_group]:
            try:
                self._store = host_store(self._assignment)
            except (OSError, RuntimeError) as error:
                port = self._assignment.nccl_port
                self._give_up(groups, f"Rank 0 cannot open its store on port {port} ({summary(error)}).")
                self._state.check()

    def _edges(self) -> list[Edge]:
        return [Edge(self._assignment, rank) for rank in range(self._assignment.world_size)]

    def _form_outgoing(self) -> None:
        edge = self._outgoing
        self._outlet.set_ready()
        self._await_link(Milestone.ANSWERED, edge)
        if self._sender is not None:
            self._state.start("sender", edge, partial(self._see_through, self._sender), self._sender)
            self._await_group(Milestone.SENDING, edge)

    def _hear(self, message: bytes) -> None:
        if self._state.ending is not None:
            return
        if self._backlog is not None:
            self._backlog.put(message)
            return
        try:
            self._unpack(message)
        except Exception as error:  # it must not end the listener's thread
            self._state.fail(self._incoming, summary(error))

    def _receive(self, backlog: SimpleQueue[bytes | None]) -> None:
        self._state.wait_for(Milestone.CALLED)
        if self._receiver is not None:
            self._form_group(self._receiver, self._incoming)
            self._state.reach(Milestone.RECEIVING)
        while (message := backlog.get()) is not None and self._state.ending is None:
            self._unpack(message)

    def _unpack(self, message: bytes) -> None:
        received = packet.decode(message, self._assignment.epoch, next(self._numbers), self._incoming.channel)
        tensor = received.tensor
        if received.layout is not None and self._receiver is not None:
            tensor = self._receiver.receive(received.layout)
        arrived = time.monotonic()  # the copy waits behind the device's work, which is no time on the wire
        if tensor is not None and tensor.device != self._device:
            tensor = tensor.to(self._device)
        self._state.deliver(Arrival(received.frame, tensor, arrived))

    def _see_through(self, sender: TensorSender) -> None:
        self._form_group(sender, self._outgoing)
        self._state.reach(Milestone.SENDING)
        sender.see_through()

    def _form_group(self, channel: TensorChannel, edge: Edge) -> None:
        try:
            channel.form()
        except Exception as error:
            with self._state.lock:
                self._state.lock.wait_for(lambda: self._state.ending, _BLAME_DELAY)
                self._give_up([edge], f"The {edge.channel} group of the {edge} could not form ({summary(error)}).")
            raise

    def _give_up(self, edges: list[Edge], cause: str) -> None:
        """Ends the ring for want of these edges' groups, unless something else has ended it."""
        with self._state.lock:
            if self._state.end(cause):
                self.group_failure = GroupFailure([(edge.source.id, edge.target.id) for edge in edges], cause)

    def _await_link(self, milestone: Milestone, edge: Edge) -> None:
        if milestone not in self._state.reached:
            self._waiting(f"the {edge}")
        self._state.wait_for(milestone)

    def _await_group(self, milestone: Milestone, edge: Edge) -> None:
        # The limit is kept here because torch's store ignores its own when its host is frozen.
        limit = FORMING_LIMIT.total_seconds()
        if not self._state.wait_for(milestone, limit):
            self._give_up([edge], f"The {edge.channel} group of the {edge} did not form in {limit:g} s. {ADVICE}.")
            self._state.check()
