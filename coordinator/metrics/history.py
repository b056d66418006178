"""The cluster's recent load, for plots. Plain data, and not stored."""

from collections import deque
from dataclasses import dataclass

INTERVAL_SECONDS = 2.0
KEPT_SAMPLES = 450


@dataclass(frozen=True)
class Sample:
    time: float  # at the end of its interval
    tokens_per_second: float
    queue_length: int
    first_token_seconds: float | None  # the mean


class History:
    def __init__(self, now: float) -> None:
        self.samples: deque[Sample] = deque(maxlen=KEPT_SAMPLES)
        self._begin(now)

    def note_tokens(self, count: int) -> None:
        self._tokens += count

    def note_first_token(self, seconds: float) -> None:
        self._firsts += 1
        self._waited += seconds

    def close_interval(self, now: float, queue_length: int) -> None:
        rate = self._tokens / max(now - self._since, INTERVAL_SECONDS)  # the clock may have been set back
        wait = round(self._waited / self._firsts, 4) if self._firsts else None
        self.samples.append(Sample(round(now, 3), round(rate, 2), queue_length, wait))
        self._begin(now)

    def _begin(self, now: float) -> None:
        self._since = now
        self._tokens = self._firsts = 0
        self._waited = 0.0
