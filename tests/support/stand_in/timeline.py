"""Streams and events on a modelled clock: when the host queues each launch, and when an H100 would finish it."""

from collections import deque
from typing import NamedTuple

BYTES_PER_SECOND = 3.35e12  # both are the data sheet's peaks, which no kernel reaches
FLOPS = 989e12
# What the host is charged for a call, in place of the time that the stand-in took.
HOST_SECONDS = {"call": 2e-6, "operator": 10e-6, "copy": 10e-6, "collective": 30e-6, "kernel": 30e-6, "graph": 30e-6}


class Launch(NamedTuple):
    kind: str  # a key of `HOST_SECONDS`
    name: str
    traffic: list[tuple[int, int]]  # the `key_of` each tensor, and its bytes
    flops: int = 0
    parts: tuple["Launch", ...] = ()  # of a graph

    @classmethod
    def of(cls, kind, name, moved, flops=0):
        """`moved` has tensors, which a launch must not keep alive."""
        return cls(kind, name, [(key_of(tensor), count) for tensor, count in moved], flops)

    @property
    def nbytes(self):
        return sum(count for _, count in self.traffic) + sum(part.nbytes for part in self.parts)


class Call(NamedTuple):
    """A launch or a wait, as `gpu_waits` needs it."""

    host_seconds: float  # that the host has worked since the call before
    gpu_seconds: float | None  # None for a wait
    num_behind: int = 0  # launches that are queued after the point that a wait is for


def gpu_waits(steps, slowdown=1.0):
    """How long the GPU would wait in each step's calls, on one stream, if the host took `slowdown` times as long."""
    now, ends, waits = 0.0, [0.0], []
    for calls in steps:
        waits.append(0.0)
        for call in calls:
            now += slowdown * call.host_seconds
            if call.gpu_seconds is None:
                now = max(now, ends[max(0, len(ends) - 1 - call.num_behind)])
            else:
                waits[-1] += max(0.0, now - ends[-1])
                ends.append(max(now, ends[-1]) + call.gpu_seconds)
    return waits


def key_of(tensor):
    return tensor.untyped_storage()._cdata


class Timeline:
    def __init__(self):
        self.now = 0.0  # the host's clock
        self.calls = []
        # Of a KV cache a step reads only what its sequences hold: these bytes, by `key_of`.
        self.cached_bytes = {}
        self._last_call_at = 0.0
        self._last_caches = set()

    def queue(self, launch, stream):
        self.now += HOST_SECONDS[launch.kind]
        self.calls.append(Call(self.now - self._last_call_at, seconds := self._seconds(launch)))
        self._last_call_at = self.now
        stream.end = max(self.now, stream.end) + seconds

    def wait_until(self, time, num_behind):
        self.calls.append(Call(self.now - self._last_call_at, None, num_behind))
        self._last_call_at = self.now = max(self.now, time)

    def _seconds(self, launch):
        if launch.parts:
            return sum(map(self._seconds, launch.parts))
        nbytes = sum(count for key, count in launch.traffic if key not in self.cached_bytes)
        # A layer's kernels for storing and for attending all take its cache, which is read once.
        caches = {key for key, _ in launch.traffic if key in self.cached_bytes}
        if caches - self._last_caches:
            nbytes += sum(self.cached_bytes[key] for key in caches)
            self._last_caches = caches
        return max(nbytes / BYTES_PER_SECOND, launch.flops / FLOPS)


class Stream:
    """In place of `torch.cuda.Stream`. Work takes effect as it is queued, but the host sees none until it waits."""

    def __init__(self, gpu):
        self.device = gpu.device
        self.end = 0.0  # of the work queued so far
        self.num_queued = 0
        self._gpu = gpu
        self._effects = deque()

    def on_completion(self, effect):
        """Calls `effect` once the host knows that the work queued so far is done."""
        self.num_queued += 1
        self._effects.append((self.num_queued, effect))

    def complete(self, num_queued):
        while self._effects and self._effects[0][0] <= num_queued:
            self._effects.popleft()[1]()

    def synchronize(self):
        self._gpu.wait(self, self.end, self.num_queued, "stream")

    def query(self):
        return self.record_event().query()

    def record_event(self, event=None):
        event = event or Event(self._gpu)
        event.record(self)
        return event

    def wait_event(self, event):
        if event.stream is not None:
            other, num_queued = event.stream, event.num_queued
            self.end = max(self.end, event.time)
            self.on_completion(lambda: other.complete(num_queued))

    def wait_stream(self, other):
        self.wait_event(other.record_event())


class Event:
    """In place of `torch.cuda.Event`."""

    def __init__(self, gpu, enable_timing=False, blocking=False, **options):
        self.stream = None
        self._gpu, self._is_timed = gpu, enable_timing

    def record(self, stream=None):
        with self._gpu.call():
            self.stream = stream = stream or self._gpu.current_stream()
            self.time, self.num_queued = max(stream.end, self._gpu.timeline.now), stream.num_queued
            self.num_launches, self._was_waited_for = len(self._gpu.launches), False

    def wait(self, stream=None):
        (stream or self._gpu.current_stream()).wait_event(self)

    def query(self):
        with self._gpu.call():
            self._gpu.refuse_in_capture("Asking about an event")
            if self.stream is not None:
                if self.time > self._gpu.timeline.now:
                    return False
                self.stream.complete(self.num_queued)
            return True

    def synchronize(self):
        if self.stream is not None and not self._was_waited_for:  # a second wait returns at once
            self._gpu.wait(self.stream, self.time, self.num_queued, "event", self.num_launches)
            self._was_waited_for = True

    def elapsed_time(self, end):
        if not (self._is_timed and end._is_timed and self.query() and end.query()):
            raise RuntimeError("Both events must be timed, and completed, before their elapsed time is asked for")
        return 1000 * (end.time - self.time)
