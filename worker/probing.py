"""Measures the delay and bandwidth from this worker to its peers, for placement."""

import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

from ..comm.dialling import Call, CallEnded, NotAdmitted, dial
from ..comm.endpoint import Endpoint
from ..comm.messages import Link, Member
from ..comm.wire import PROBE, Alarm

MAX_PEERS = 16
RETRY_SECONDS = 4.0  # the least between tries of a peer that is out of reach
RECHECK_SECONDS = 30.0  # the most between tries of any peer

_ANSWER_SECONDS = 5.0  # for a peer whose port is open
_UNREACHABLE_SECONDS = 1.5  # of failing; a listener that restarts refuses calls for a moment
_LEAST_PAUSE = 0.01
_ROUND_TRIPS = 4
_FIRST_BYTES, _MOST_BYTES = 1 << 14, 1 << 19
_QUICK_SECONDS = 0.025  # a transfer that fills the line for longer is not followed by a larger one


class Prober:
    """`run` takes a thread, from which `tell` is given all results so far whenever they change."""

    def __init__(self, endpoint: Endpoint, tell: Callable[[list[Link]], None]) -> None:
        self._endpoint = endpoint
        self._tell = tell
        self._news: SimpleQueue[list[Member] | _Watch | Exception | None] = SimpleQueue()
        self._watches: dict[str, _Watch] = {}  # by public key
        self._uplink = threading.Lock()

    def set_peers(self, peers: list[Member]) -> None:
        """Admits the probes of all these and no others, and measures the first `MAX_PEERS`."""
        self._endpoint.admit_probes(peers, self._on_probe)
        self._news.put(peers[:MAX_PEERS])

    def refresh(self) -> None:
        """Looks now whether each peer is still within reach. Results stand until they are found wrong."""
        for watch in self._watches.values():
            watch.nudge()

    def close(self) -> None:
        self._news.put(None)

    def run(self) -> None:
        told: list[Link] = []
        try:
            while (news := self._news.get()) is not None:
                if isinstance(news, Exception):
                    raise news
                if isinstance(news, list):
                    self._watch(news)
                links = [link for watch in self._watches.values() if (link := watch.link)]
                if links != told:
                    self._tell(told := links)
        finally:
            self._watch([])

    def _watch(self, peers: list[Member]) -> None:
        wanted = {peer.public_key: peer for peer in peers}
        kept = {key: watch for key, watch in self._watches.items() if wanted.get(key) == watch.peer}
        for key in self._watches.keys() - kept.keys():
            self._watches[key].stop()
        self._watches = {
            key: kept.get(key) or _Watch(self._endpoint, peer, self._uplink, self._news.put)
            for key, peer in wanted.items()
        }

    def _on_probe(self, key: str) -> None:
        if watch := self._watches.get(key):
            watch.on_probe()


class _Watch:
    """A thread that measures one peer once, and after that looks now and then whether it is still within reach."""

    def __init__(
        self, endpoint: Endpoint, peer: Member, uplink: threading.Lock, tell: "Callable[[_Watch | Exception], None]"
    ) -> None:
        self.peer = peer
        self.link: Link | None = None
        self._keys = endpoint.keys
        self._uplink = uplink
        self._tell = tell
        self._refused = self._stopped = False
        self._down_since: float | None = None
        self._nudged = threading.Event()
        self._alarm = Alarm()
        self._thread = threading.Thread(target=self._run, name="probe", daemon=True)
        self._thread.start()

    def nudge(self) -> None:
        self._nudged.set()

    def on_probe(self) -> None:
        """The peer has evidently been told of this worker by now."""
        if self._refused:
            self._nudged.set()

    def stop(self) -> None:
        self._stopped = True
        self._nudged.set()
        self._alarm.ring()
        self._thread.join()
        self._alarm.close()

    def _run(self) -> None:
        try:
            failing_since = None
            while not self._stopped:
                self._nudged.clear()
                failing_since = failing_since or time.monotonic()
                if self._try():
                    failing_since, pause = None, RECHECK_SECONDS
                else:
                    least = RETRY_SECONDS if self.link == Link(self.peer.id, None) else _LEAST_PAUSE
                    pause = min(max((time.monotonic() - failing_since) / 4, least), RECHECK_SECONDS)
                if not self._stopped:
                    self._nudged.wait(pause)
        except Exception as error:
            self._tell(error)

    def _try(self) -> bool:
        down_since, self._down_since = self._down_since or time.monotonic(), None
        measured = self.link is not None and self.link.delay is not None
        try:
            with dial(self._keys, self.peer, _ANSWER_SECONDS, self._alarm) as call:
                self._refused = False
                if not measured:
                    self._report(self._measure(call))
                return True
        except NotAdmitted:
            self._refused = True
            if not measured and self.link is not None:
                self._report(None)  # within reach after all
            return measured
        except CallEnded:
            self._refused = False
            self._down_since = down_since
            if time.monotonic() - down_since > _UNREACHABLE_SECONDS:
                self._report(Link(self.peer.id, None))
            return False

    def _report(self, link: Link | None) -> None:
        self.link = link
        self._tell(self)

    def _measure(self, call: Call) -> Link:
        round_trip = min(self._time(call, 0) for _ in range(_ROUND_TRIPS))
        size = _FIRST_BYTES
        while True:  # doubling keeps pace with TCP's slow start
            seconds = self._time(call, size) - round_trip
            if seconds > _QUICK_SECONDS:  # it may have waited for TCP's window to open, or for a core
                seconds = min(seconds, self._time(call, size) - round_trip)
            if seconds > _QUICK_SECONDS or size >= _MOST_BYTES:
                return Link(self.peer.id, round_trip / 2, size / max(seconds, 1e-4))
            size *= 2

    def _time(self, call: Call, size: int) -> float:
        message = PROBE + bytes(size)
        with self._uplink:  # transfers take turns, but only for as long as they fill the line
            started = time.perf_counter()
            call.send(message)
            if size:
                call.has_message(_QUICK_SECONDS)
        call.receive(_ANSWER_SECONDS)
        return time.perf_counter() - started
