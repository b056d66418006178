"""Detects a hung engine thread. The coordinator cannot, because the poll thread keeps sending heartbeats."""

_MAX_CHECK_GAP = 2.0  # seconds; a longer gap between checks means that the whole process was stopped
_SLOWEST_STEP_FACTOR = 10
_LOADING_SECONDS = 600.0  # between two beats of a load; compiling all of a GPU's kernels gives no beat


class Watchdog:
    """The engine thread calls `work` and `idle`, and the main thread `is_stalled`."""

    def __init__(self, timeout: float | None) -> None:
        self.min_limit = 0.0  # the lowest limit, if the user set no timeout
        self._timeout = timeout
        self._num_beats = 0
        self._working = False
        self._loading = False
        self._num_beats_seen = 0
        self._last_check = 0.0
        self._stall_seconds = 0.0
        self._step_seconds = 0.0  # the latest stall outside loading
        self._slowest_step = 0.0

    @property
    def limit(self) -> float:
        """It grows with the slowest step so far, since steps lengthen with their contexts."""
        if self._loading:
            return _LOADING_SECONDS
        return self._timeout or max(self.min_limit, _SLOWEST_STEP_FACTOR * self._slowest_step)

    def work(self, loading: bool = False) -> None:
        self._num_beats += 1
        self._working, self._loading = True, loading

    def idle(self) -> None:
        self._working = self._loading = False

    def is_stalled(self, now: float) -> bool:
        """Whether the engine has been working for longer than the limit since its last beat."""
        gap, self._last_check = min(now - self._last_check, _MAX_CHECK_GAP), now
        if self._working and self._num_beats_seen == self._num_beats:
            self._stall_seconds += gap
            self._step_seconds = 0.0 if self._loading else self._stall_seconds
        else:
            self._num_beats_seen, self._stall_seconds = self._num_beats, 0.0
            self._slowest_step = max(self._slowest_step, self._step_seconds)
        return self._stall_seconds > self.limit
