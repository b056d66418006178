"""Notices an engine thread that hangs, which the daemon's polls would otherwise hide."""

_LONGEST_GAP = 2.0  # a longer one between looks means that the whole process was stopped
_OVER_SLOWEST = 10
_LOADING_SECONDS = 600.0  # between two signs of progress, one of which is a GPU's compiling all its kernels


class Watchdog:
    """The engine thread calls `work` and `rest`, and the main thread `look`."""

    def __init__(self, timeout: float | None) -> None:
        self.expected = 0.0  # the least limit, if the user set none
        self._timeout = timeout
        self._beats = 0
        self._working = False
        self._loading = False
        self._seen = 0
        self._looked = 0.0
        self._stalled = 0.0
        self._step = 0.0  # the last stall that was a step's
        self._slowest = 0.0

    @property
    def limit(self) -> float:
        """It grows with the slowest step so far, since steps lengthen with their contexts."""
        if self._loading:
            return _LOADING_SECONDS
        return self._timeout or max(self.expected, _OVER_SLOWEST * self._slowest)

    def work(self, loading: bool = False) -> None:
        self._beats += 1
        self._working, self._loading = True, loading

    def rest(self) -> None:
        self._working = self._loading = False

    def look(self, now: float) -> bool:
        """Whether the engine has been at one thing for longer than the limit."""
        gap, self._looked = min(now - self._looked, _LONGEST_GAP), now
        if self._working and self._seen == self._beats:
            self._stalled += gap
            self._step = 0.0 if self._loading else self._stalled
        else:
            self._seen, self._slowest, self._stalled = self._beats, max(self._slowest, self._step), 0.0
        return self._stalled > self.limit
