"""Measures the delay and bandwidth from this worker to its peers, and its delay to relays, for placement."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from queue import SimpleQueue

from ..comm.endpoint import Endpoint
from ..comm.messages import Link, Member, RelayAddress
from ..comm.transport import PROBE, ConnectionEnded, Keys, NotAdmitted, OutboundConnection, Waker, dial
from ..comm.tunnel import RelayClient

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
        self._inbox: SimpleQueue[list[Member] | _Monitor | Exception | None] = SimpleQueue()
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


class RelayProber:
    """For one thread. Others call `notify`, with None when `links` has changed, or with what has gone wrong."""

    def __init__(self, client: RelayClient, notify: Callable[[Exception | None], None]) -> None:
        self._client = client
        self._notify = notify
        self._monitors: dict[RelayAddress, _RelayMonitor] = {}

    @property
    def links(self) -> list[Link]:
        return [link for monitor in self._monitors.values() if (link := monitor.link)]

    def set_relays(self, relays: list[RelayAddress]) -> None:
        for relay in self._monitors.keys() - relays:
            self._monitors[relay].stop()
        self._monitors = {relay: self._monitors.get(relay) or self._start(relay) for relay in relays}

    def refresh(self, failed: str | None = None) -> None:
        """Checks each relay now. One that was out of reach, or has `failed`, is out of `links` until it is measured."""
        for relay, monitor in self._monitors.items():
            if relay.id == failed or not monitor.is_measured:
                monitor.stop()
                self._monitors[relay] = self._start(relay)
            else:
                monitor.retry_now.set()

    def _start(self, relay: RelayAddress) -> "_RelayMonitor":
        return _RelayMonitor(
            self._client, relay, lambda news: self._notify(news if isinstance(news, Exception) else None)
        )


class _Monitor(ABC):
    """A thread that measures one peer or relay once, and then checks periodically that it is still reachable."""

    def __init__(self, id: str, notify: "Callable[[_Monitor | Exception], None]") -> None:
        self.link: Link | None = None
        self._id = id
        self._notify = notify
        self._stopped = False
        self._down_since: float | None = None
        self.retry_now = threading.Event()
        self._waker, self._waker_lock = Waker(), threading.Lock()
        self._thread = threading.Thread(target=self._run, name="probe", daemon=True)
        self._thread.start()

    @property
    def is_measured(self) -> bool:
        return self.link is not None and self.link.delay is not None

    def stop(self) -> None:
        """It does not wait, since nothing interrupts a relay's DNS query or connect."""
        self._stopped = True
        self.retry_now.set()
        with self._waker_lock:
            self._waker.wake()

    @abstractmethod
    def _check(self) -> bool:
        """Measures, unless that is done. False to try again soon. Raises `ConnectionEnded` if it is out of reach."""

    def _unreachable(self, cause: str) -> Link:
        return Link(self._id, None)

    def _run(self) -> None:
        try:
            failing_since = None
            while not self._stopped:
                self.retry_now.clear()
                failing_since = failing_since or time.monotonic()
                if self._try():
                    failing_since, pause = None, RECHECK_SECONDS
                else:
                    min_pause = RETRY_SECONDS if self.link and not self.is_measured else _MIN_PAUSE
                    pause = min(max((time.monotonic() - failing_since) / 4, min_pause), RECHECK_SECONDS)
                if not self._stopped:
                    self.retry_now.wait(pause)
        except Exception as error:
            self._notify(error)
        finally:
            with self._waker_lock:
                self._waker.close()

    def _try(self) -> bool:
        down_since, self._down_since = self._down_since or time.monotonic(), None
        try:
            return self._check()
        except ConnectionEnded as error:
            self._down_since = down_since
            if time.monotonic() - down_since > _UNREACHABLE_SECONDS and not self._stopped:
                self._report(self._unreachable(str(error)))
            return False

    def _report(self, link: Link | None) -> None:
        self.link = link
        self._notify(self)


class _RelayMonitor(_Monitor):
    def __init__(
        self, client: RelayClient, relay: RelayAddress, notify: Callable[[_Monitor | Exception], None]
    ) -> None:
        self._client = client
        self._relay = relay
        super().__init__(relay.id, notify)

    def _check(self) -> bool:
        with self._client.connect(self._relay, None, self._waker) as connection:
            if not self.is_measured:
                self._report(Link(self._id, min(connection.round_trip() for _ in range(_NUM_ROUND_TRIPS)) / 2))
        return True

    def _unreachable(self, cause: str) -> Link:
        return Link(self._id, None, cause=cause)


class _PeerMonitor(_Monitor):
    def __init__(
        self, keys: Keys, peer: Member, uplink: threading.Lock, notify: Callable[[_Monitor | Exception], None]
    ) -> None:
        self.peer = peer
        self._keys = keys
        self._uplink = uplink
        self._refused = False
        super().__init__(peer.id, notify)

    def on_probe(self) -> None:
        """The peer probes this worker, so by now it admits this worker's key."""
        if self._refused:
            self.retry_now.set()

    def stop(self) -> None:
        super().stop()
        self._thread.join()

    def _check(self) -> bool:
        try:
            with dial(self._keys, self.peer, _ANSWER_SECONDS, self._waker) as connection:
                self._refused = False
                if not self.is_measured:
                    self._report(self._measure(connection))
                return True
        except NotAdmitted:
            self._refused = True
            if not self.is_measured and self.link is not None:
                self._report(None)  # reachable after all
            return self.is_measured
        except ConnectionEnded:
            self._refused = False
            raise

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
