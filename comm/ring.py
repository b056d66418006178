"""One rank of one epoch's ring: it receives frames and tensors from the previous rank, and sends them to the next."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from itertools import count
from queue import SimpleQueue

import torch
from msgspec.structs import replace

from . import packet
from .activation_quant import Bits
from .control_link import ControlLink
from .edge import Edge, RingError, summary
from .endpoint import Endpoint
from .frames import Frame, Step
from .messages import Assignment, GroupFailure, RelayFailure
from .process_group import FORMING_LIMIT, TensorChannel, TensorReceiver, TensorSender
from .relayed_link import RelayedLink
from .rendezvous import OPEN_PORTS_HINT
from .table_deltas import TableDeltas
from .tunnel import RelayClient

__all__ = ["Arrival", "Endpoint", "Ring", "RingBroken", "RingError"]

_CLOSE_SECONDS = 2.0  # after which a thread that is stuck inside torch is abandoned
_ABORT_SECONDS = 5.0  # after which NCCL's abort is taken to hang
_PEER_LOSS_SECONDS = 1.0  # in which the control link would report a lost neighbour, which also breaks a group


@dataclass(frozen=True)
class Arrival:
    frame: Frame
    tensor: torch.Tensor | None  # on the host unless NCCL carried it, since a copy here would wait for the stage's work
    at: float = field(default_factory=time.monotonic, compare=False)  # when its last byte was received


@dataclass(frozen=True)
class RingBroken:
    """The last thing that a ring delivers."""

    cause: str


class _Phase(Enum):
    IN_LINK_UP = auto()
    IN_GROUP_UP = auto()
    OUT_LINK_UP = auto()
    OUT_GROUP_UP = auto()
    CONNECTED = auto()


class Ring:
    """Create it as soon as the assignment is known: until then the neighbours cannot tell that this worker is alive.

    `deliver` is called from other threads, one call at a time, and must not block. `bits` quantises the tensors that
    this rank sends inline.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        assignment: Assignment,
        device: torch.device,
        deliver: Callable[[Arrival | RingBroken], None],
        *,
        bits: Bits | None = None,
        relays: RelayClient | None = None,
    ) -> None:
        self._assignment = assignment
        self._deliver = deliver
        self._bits = bits
        self._store_port = endpoint.store_port
        self._incoming = Edge(assignment, (assignment.rank - 1) % assignment.world_size)
        self._outgoing = Edge(assignment, assignment.rank)
        self._receiver = TensorReceiver(self._incoming, device) if self._incoming.has_group else None
        self._sender = TensorSender(self._outgoing, device) if self._outgoing.has_group else None

        self._send_lock = threading.Lock()
        self._num_sent = 0
        self._received_numbers = count()
        self._sent_tables, self._received_tables = TableDeltas(), TableDeltas()
        # The thread that receives a packet also decodes it, unless that would wait for a group.
        self._backlog: SimpleQueue[bytes | None] | None = SimpleQueue() if self._receiver else None

        self._lock = threading.Condition()  # guards what follows, and every call of `deliver`
        self._reached: set[_Phase] = set()
        self._end_cause: str | None = None  # once set, nothing more is sent or delivered
        self.group_failure: GroupFailure | None = None  # if that is what ended the ring
        self.relay_failure: RelayFailure | None = None  # or that
        self._closed = False
        self._threads: list[threading.Thread] = []

        self._in_link = self._make_link(endpoint, relays, self._incoming, _Phase.IN_LINK_UP)
        self._out_link = self._make_link(endpoint, relays, self._outgoing, _Phase.OUT_LINK_UP)
        self._in_link.start()
        self._out_link.start()

    def connect(self, on_wait: Callable[[str], None] = lambda link: None) -> None:
        """Forms this rank's edges. A failure until it returns is a `RingError`, and one afterwards a `RingBroken`.

        Edges form in turn from rank 0: a rank is ready for the next only once its incoming link is up. So a group forms
        only when its other end is there, and no timeout runs while a worker loads weights.
        `on_wait` is given a description of each link that it waits for.
        """
        try:
            with self._lock:  # released only while waiting, so `close` sees everything that has been started
                self._raise_if_ended()
                self._form_incoming(on_wait)
                self._form_outgoing(on_wait)
                self._reached.add(_Phase.CONNECTED)
        except BaseException:
            self.close()
            raise

    def send(self, frame: Frame, tensor: torch.Tensor | None = None) -> None:
        """Queues a frame for the next rank. A ring that is broken or closed drops it."""
        edge = self._outgoing
        with self._send_lock:
            if self._end_cause is not None:
                return
            if _Phase.CONNECTED not in self._reached:
                raise RingError(f"The {edge} is not up yet. Send only after `connect` has returned.")
            if tensor is not None:  # first, since the tables of a refused step must not count as sent
                packet.describe(tensor, edge.channel, self._bits)
            if isinstance(frame, Step):
                frame = replace(frame, spans=self._sent_tables.encode(frame.spans))
            message = packet.encode(self._assignment.epoch, self._num_sent, frame, tensor, edge.channel, self._bits)
            # The header goes first. NCCL's send spins on the GPU until the peer has it, and if another thread then
            # loads a kernel, that waits for the GPU while it holds a lock which every CUDA call needs.
            self._out_link.send(message)
            self._num_sent += 1
            if tensor is not None and self._sender is not None:
                try:
                    self._sender.send(tensor)
                except (RuntimeError, RingError) as error:
                    self._fail(edge, summary(error))

    def close(self) -> bool:
        """Drops whatever has not been sent, and the neighbours see a broken ring.

        False if NCCL's abort hangs, in which case the process must be restarted.
        """
        with self._lock:
            self._end("The ring was closed before it had formed.")
            if not self._closed:
                self._closed = True
                if self._backlog is not None:
                    self._backlog.put(None)
                for edge, channel in (self._incoming, self._receiver), (self._outgoing, self._sender):
                    if channel is not None:
                        self._start_thread("abort", edge, channel.abort)  # NCCL's can hang
        self._in_link.close()
        self._out_link.close()
        self._join_threads(_CLOSE_SECONDS)
        if self._is_aborting():
            self._join_threads(_ABORT_SECONDS - _CLOSE_SECONDS)
        return not self._is_aborting()

    def _make_link(
        self, endpoint: Endpoint, relays: RelayClient | None, edge: Edge, phase: _Phase
    ) -> ControlLink | RelayedLink:
        on_up = partial(self._reach, phase)
        if edge.source_rank not in self._assignment.relayed:
            return ControlLink(endpoint, edge, on_up, self._on_message, partial(self._fail, edge))
        assert relays is not None
        return RelayedLink(endpoint.keys, relays, edge, on_up, self._on_message, partial(self._fail_relayed, edge))

    def _is_aborting(self) -> bool:
        return any(channel and channel.inside_nccl_abort for channel in (self._receiver, self._sender))

    def _form_incoming(self, on_wait: Callable[[str], None]) -> None:
        edge, assignment = self._incoming, self._assignment
        self._in_link.set_ready()
        if self._receiver is not None and self._backlog is not None:
            receive = partial(self._run_receiver, self._receiver, self._backlog)
            self._start_thread("receiver", edge, receive, self._receiver)
        if assignment.rank > 0:
            self._await_link(_Phase.IN_LINK_UP, edge, on_wait)
            if self._receiver is not None:
                self._await_group(_Phase.IN_GROUP_UP, edge)

    def _form_outgoing(self, on_wait: Callable[[str], None]) -> None:
        edge = self._outgoing
        self._out_link.set_ready()
        self._await_link(_Phase.OUT_LINK_UP, edge, on_wait)
        if self._sender is not None:
            self._start_thread("sender", edge, partial(self._run_sender, self._sender), self._sender)
            self._await_group(_Phase.OUT_GROUP_UP, edge)

    def _await_link(self, phase: _Phase, edge: Edge, on_wait: Callable[[str], None]) -> None:
        if phase not in self._reached:
            on_wait(f"the {edge}")
        self._wait_for(phase)

    def _await_group(self, phase: _Phase, edge: Edge) -> None:
        # The timeout is enforced here because torch's store ignores its own when its host is frozen.
        seconds = FORMING_LIMIT.total_seconds()
        if not self._wait_for(phase, seconds):
            cause = f"The {edge.channel} group of the {edge} did not form in {seconds:g} s. {OPEN_PORTS_HINT}."
            self._fail_group(edge, cause)
            self._raise_if_ended()

    def _form_group(self, form: Callable[[], None], edge: Edge, phase: _Phase) -> None:
        try:
            form()
        except Exception as error:
            with self._lock:
                self._lock.wait_for(lambda: self._end_cause, _PEER_LOSS_SECONDS)
                self._fail_group(edge, f"The {edge.channel} group of the {edge} could not form ({summary(error)}).")
            raise
        self._reach(phase)

    def _run_sender(self, sender: TensorSender) -> None:
        form = partial(sender.form, self._store_port, self._out_link.send)
        self._form_group(form, self._outgoing, _Phase.OUT_GROUP_UP)
        sender.wait_for_sends()

    def _run_receiver(self, receiver: TensorReceiver, backlog: SimpleQueue[bytes | None]) -> None:
        self._wait_for(_Phase.IN_LINK_UP)
        if (first := backlog.get()) is None:
            return
        self._form_group(partial(receiver.form, first), self._incoming, _Phase.IN_GROUP_UP)
        while (message := backlog.get()) is not None and self._end_cause is None:
            self._receive(message)

    def _on_message(self, message: bytes) -> None:
        if self._end_cause is not None:
            return
        if self._backlog is not None:
            self._backlog.put(message)
            return
        try:
            self._receive(message)
        except Exception as error:  # it must not end the listener's thread
            self._fail(self._incoming, summary(error))

    def _receive(self, message: bytes) -> None:
        received = packet.decode(message, self._assignment.epoch, next(self._received_numbers), self._incoming.channel)
        frame, tensor = received.frame, received.tensor
        if isinstance(frame, Step):
            frame = replace(frame, spans=self._received_tables.decode(frame.spans))
        if received.meta is not None and self._receiver is not None:
            tensor = self._receiver.receive(received.meta)
        with self._lock:
            if self._end_cause is None:
                self._deliver(Arrival(frame, tensor))

    def _reach(self, phase: _Phase) -> None:
        with self._lock:
            self._reached.add(phase)
            self._lock.notify_all()

    def _wait_for(self, phase: _Phase, seconds: float | None = None) -> bool:
        """False if the time runs out. Raises `RingError` if the ring ends."""
        with self._lock:
            self._lock.wait_for(lambda: phase in self._reached or self._end_cause, seconds)
            self._raise_if_ended()
            return phase in self._reached

    def _raise_if_ended(self) -> None:
        if self._end_cause is not None:
            raise RingError(self._end_cause)

    def _end(self, cause: str) -> bool:
        """False if it had ended already. The caller holds the lock."""
        if self._end_cause is not None:
            return False
        self._end_cause = cause
        self._lock.notify_all()
        return True

    def _fail(self, edge: Edge, what: str) -> None:
        cause = f"The {edge} failed: {what.rstrip('.')}."
        with self._lock:
            if self._end(cause) and _Phase.CONNECTED in self._reached:
                self._deliver(RingBroken(cause))

    def _fail_relayed(self, edge: Edge, what: str) -> None:
        with self._lock:
            if self._end_cause is None:
                relay = edge.assignment.relayed[edge.source_rank].relay
                self.relay_failure = RelayFailure(relay.id, edge.peer.id, _Phase.CONNECTED in self._reached)
                self._fail(edge, what)

    def _fail_group(self, edge: Edge, cause: str) -> None:
        """Ends the ring because the edge's group did not form, unless something else has ended it."""
        with self._lock:
            if self._end(cause):
                self.group_failure = GroupFailure((edge.source.id, edge.target.id), cause)

    def _start_thread(
        self, name: str, edge: Edge, work: Callable[[], None], channel: TensorChannel | None = None
    ) -> None:
        def run() -> None:
            try:
                work()
            except Exception as error:  # the ring must learn of it, or it would hang
                self._fail(edge, summary(error))
            if channel is not None:
                channel.abort()  # its group may have formed after `close`

        thread = threading.Thread(target=run, name=f"ring-{name}", daemon=True)
        thread.start()
        self._threads.append(thread)

    def _join_threads(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))
