"""How many micro-batches (steps) keep the pipeline full, from the measured latencies of its stages and links."""

from collections import deque
from dataclasses import dataclass, field
from math import ceil

from msgspec.structs import astuple

from ...comm.frames import StepLatency, Timing

_MAX_IN_FLIGHT = 64  # steps, unless there are more stages than that
_MIN_GAIN = 0.01  # a step also has costs that no stage times, so one more must cut the token latency by this share
_WINDOW = 11  # timings kept in each bucket
_DECAY = 0.98  # of a bucket's weight, for each step that falls in another
_STALE_WEIGHT = 0.25


class MicrobatchPlanner:
    """Tracks the steps in flight. Until there are measurements it allows one for each stage."""

    def __init__(self, num_stages: int) -> None:
        self.round_trip = StepLatency()  # of a step that queues nowhere
        self.in_flight: deque[tuple[int, int]] = deque()  # each step's rows and samples
        self.hidden_host_time = LatencyModel()  # what running ahead saves a step, by its number of sequences
        self._num_stages = num_stages
        self._resources = [StepLatency()]  # where steps can queue: the stages, and a link
        self._network = LatencyModel()

    @property
    def measured(self) -> bool:
        return self.round_trip.seconds(1, 1) > 0

    @property
    def max_in_flight(self) -> int:
        """How many steps like those in flight keep the bottleneck busy for a whole round trip."""
        if self._num_stages == 1 or not self.measured:
            return self._num_stages
        sizes = self.in_flight or [(1, 1)]
        mean_size = [sum(column) / len(sizes) for column in zip(*sizes, strict=True)]
        slowest = self.bottleneck(*mean_size).seconds(*mean_size)
        num_steps = ceil(self.round_trip.seconds(*mean_size) / slowest) if slowest else 0
        return max(self._num_stages, min(num_steps, _MAX_IN_FLIGHT))

    def finish_step(self, timing: Timing, round_trip_seconds: float) -> None:
        num_rows, _ = self.in_flight.popleft()
        if not timing.latencies:
            return
        parts = self._resources = timing.latencies
        if self._num_stages > 1:
            self._network.add(num_rows, round_trip_seconds - timing.stage_seconds)
            # Steps overlap in a link's delay, but they queue for its bandwidth.
            self._resources = [*parts, StepLatency(0.0, self._network.latency.per_row / (self._num_stages - 1))]
            parts = [*parts, self._network.latency]
        self.round_trip = StepLatency(*map(sum, zip(*map(astuple, parts), strict=True)))

    def bottleneck(self, num_rows: float, num_samples: float) -> StepLatency:
        return max(self._resources, key=lambda latency: latency.seconds(num_rows, num_samples))

    def num_microbatches(self, num_decodes: int) -> int:
        """How many steps to split the decodes between. Too few leave stages idle, but each reads the weights again."""
        num_steps = self._num_stages
        latency = self.token_latency(num_decodes, num_steps)
        while num_steps < min(num_decodes, _MAX_IN_FLIGHT):
            if (shorter := self.token_latency(num_decodes, num_steps + 1)) >= (1 - _MIN_GAIN) * latency:
                break
            num_steps, latency = num_steps + 1, shorter
        return num_steps

    def token_latency(self, num_decodes: int, num_steps: int) -> float:
        """The seconds from one token of a sequence to its next."""
        num_steps = max(1, min(num_steps, num_decodes))
        size = num_decodes / num_steps
        return max(self.round_trip.seconds(size, size), num_steps * self.bottleneck(size, size).seconds(size, size))


@dataclass
class _Bucket:
    timings: deque[tuple[float, int]] = field(default_factory=lambda: deque(maxlen=_WINDOW))
    weight: float = 1.0
    seconds: float = 0.0  # with `num_rows`, the median timing
    num_rows: int = 0


class LatencyModel:
    """Seconds as a linear function of rows, fitted to the median timing in each power-of-two bucket of rows.

    So a long run of equal steps does not wipe out the slope, and a stall or a first compilation does not bend it.
    """

    def __init__(self) -> None:
        self.latency = StepLatency()
        self._buckets: dict[int, _Bucket] = {}

    def add(self, num_rows: int, seconds: float) -> None:
        if num_rows == 0:
            return
        bucket = self._buckets.setdefault(num_rows.bit_length(), _Bucket())
        if bucket.weight < _STALE_WEIGHT:
            bucket.timings.clear()
        bucket.timings.append((max(seconds, 1e-6), num_rows))
        bucket.seconds, bucket.num_rows = sorted(bucket.timings)[(len(bucket.timings) - 1) // 2]
        for other in self._buckets.values():
            other.weight = 1.0 if other is bucket else other.weight * _DECAY
        self.latency = self._fit()

    def _fit(self) -> StepLatency:
        """Least squares of the relative error. The old slope is a prior, which holds while the sizes barely differ."""
        points = [
            (
                b.num_rows,
                b.seconds,
                b.weight * len(b.timings) / max(b.seconds, self.latency.seconds(b.num_rows, 0)) ** 2,
            )
            for b in self._buckets.values()
        ]
        total = sum(weight for _, _, weight in points)
        mean_x = sum(weight * x for x, _, weight in points) / total
        mean_y = sum(weight * y for _, y, weight in points) / total
        covariance = sum(weight * (x - mean_x) * (y - mean_y) for x, y, weight in points)
        variance = sum(weight * (x - mean_x) ** 2 for x, _, weight in points)
        prior = total * (mean_x / 10) ** 2
        slope = min(max((covariance + prior * self.latency.per_row) / (variance + prior), 0.0), mean_y / mean_x)
        return StepLatency(mean_y - slope * mean_x, slope)
