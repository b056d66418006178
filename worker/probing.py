"""Measures the delay and bandwidth from this worker to its peers, for placement."""

import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

from ..comm.endpoint import Endpoint
from ..comm.messages import Link, Member
from ..comm.transport import PROBE, ConnectionEnded, Keys, NotAdmitted, OutboundConnection, Waker, dial

MAX_PEERS = 16
RETRY_SECONDS = 4.0  # the shortest interval between attempts on an unreachable peer
RECHECK_SECONDS = 30.0  # the longest interval between attempts on any peer

_ANSWER_SECONDS = 5.0  # for a peer whose port is open
_UNREACHABLE_SECONDS = 1.5  # of failures in a row; a listener that restarts refuses connections for a moment
_MIN_PAUSE = 0.01
_NUM_ROUND_TRIPS = 4
_FIRST_BYTES, _MAX_BYTES = 1 << 14, 1 << 19
_QUICK_SECONDS = 0.025  # a transfer that takes longer than this is not followed by a larger one


class Prober:
    """`run` needs its own thread, from which it calls `notify` with all results so far whenever they change."""

    def __init__(self, endpoint: Endpoint, notify: Callable[[list[Link]], None]) -> None:
        self._endpoint = endpoint
        self._notify = notify
        self._inbox: SimpleQueue[list[Member] | _PeerMonitor | Exception | None] = SimpleQueue()
        self._monitors: dict[str, _PeerMonitor] = {}  # by public key
        self._uplink = threading.Lock()

    def set_peers(self, peers: list[Member]) -> None:
        """Admits the probes of all these and no others, and measures the first `MAX_PEERS`."""
        self._endpoint.admit_probes(peers, self._on_probe)
        self._inbox.put(peers[:MAX_PEERS])

    def refresh(self) -> None:
        """Checks now that each peer is still reachable. Earlier results stand until a check contradicts them."""
        for monitor in self._monitors.values():
            monitor.retry_now.set()

    def close(self) -> None:
        self._inbox.put(None)

    def run(self) -> None:
        reported: list[Link] = []
        try:
            while (message := self._inbox.get()) is not None:
                if isinstance(message, Exception):
                    raise message
                if isinstance(message, list):
                    self._set_monitors(message)
                links = [link for monitor in self._monitors.values() if (link := monitor.link)]
                if links != reported:
                    self._notify(reported := links)
        finally:
            self._set_monitors([])

    def _set_monitors(self, peers: list[Member]) -> None:
        wanted = {peer.public_key: peer for peer in peers}
        kept = {key: monitor for key, monitor in self._monitors.items() if wanted.get(key) == monitor.peer}
        for key in self._monitors.keys() - kept.keys():
            self._monitors[key].stop()
        self._monitors = {
            key: kept.get(key) or _PeerMonitor(self._endpoint.keys, peer, self._uplink, self._inbox.put)
            for key, peer in wanted.items()
        }

    def _on_probe(self, key: str) -> None:
        if monitor := self._monitors.get(key):
            monitor.on_probe()


class _PeerMonitor:
    """A thread that measures one peer once, and then checks periodically that it is still reachable."""

    def __init__(
        self, keys: Keys, peer: Member, uplink: threading.Lock, notify: "Callable[[_PeerMonitor | Exception], None]"
    ) -> None:
        self.peer = peer
        self.link: Link | None = None
        self._keys = keys
        self._uplink = uplink
        self._notify = notify
        self._refused = self._stopped = False
        self._down_since: float | None = None
        self.retry_now = threading.Event()
        self._waker = Waker()
        self._thread = threading.Thread(target=self._run, name="probe", daemon=True)
        self._thread.start()

    def on_probe(self) -> None:
        """The peer probes this worker, so by now it admits this worker's key."""
        if self._refused:
            self.retry_now.set()

    def stop(self) -> None:
        self._stopped = True
        self.retry_now.set()
        self._waker.wake()
        self._thread.join()
        self._waker.close()

    def _run(self) -> None:
        try:
            failing_since = None
            while not self._stopped:
                self.retry_now.clear()
                failing_since = failing_since or time.monotonic()
                if self._try():
                    failing_since, pause = None, RECHECK_SECONDS
                else:
                    min_pause = RETRY_SECONDS if self.link == Link(self.peer.id, None) else _MIN_PAUSE
                    pause = min(max((time.monotonic() - failing_since) / 4, min_pause), RECHECK_SECONDS)
                if not self._stopped:
                    self.retry_now.wait(pause)
        except Exception as error:
            self._notify(error)

    def _try(self) -> bool:
        down_since, self._down_since = self._down_since or time.monotonic(), None
        measured = self.link is not None and self.link.delay is not None
        try:
            with dial(self._keys, self.peer, _ANSWER_SECONDS, self._waker) as connection:
                self._refused = False
                if not measured:
                    self._report(self._measure(connection))
                return True
        except NotAdmitted:
            self._refused = True
            if not measured and self.link is not None:
                self._report(None)  # reachable after all
            return measured
        except ConnectionEnded:
            self._refused = False
            self._down_since = down_since
            if time.monotonic() - down_since > _UNREACHABLE_SECONDS:
                self._report(Link(self.peer.id, None))
            return False

    def _report(self, link: Link | None) -> None:
        self.link = link
        self._notify(self)

    def _measure(self, connection: OutboundConnection) -> Link:
        round_trip = min(self._time(connection, 0) for _ in range(_NUM_ROUND_TRIPS))
        size = _FIRST_BYTES
        while True:  # doubling keeps pace with TCP's slow start
            seconds = self._time(connection, size) - round_trip
            if seconds > _QUICK_SECONDS:  # it may have waited for TCP's window to open, or for a core
                seconds = min(seconds, self._time(connection, size) - round_trip)
            if seconds > _QUICK_SECONDS or size >= _MAX_BYTES:
                return Link(self.peer.id, round_trip / 2, size / max(seconds, 1e-4))
            size *= 2

    def _time(self, connection: OutboundConnection, size: int) -> float:
        message = PROBE + bytes(size)
        with self._uplink:  # transfers take turns, but only for as long as they saturate the uplink
            started = time.perf_counter()
            connection.send(message)
            if size:
                connection.has_message(_QUICK_SECONDS)
        connection.receive(_ANSWER_SECONDS)
        return time.perf_counter() - started
