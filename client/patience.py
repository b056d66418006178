"""How long to keep trying a coordinator that does not answer, or has no room."""

import time
from collections.abc import Callable

from ..comm.http import Busy, Unavailable

_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 1.0


class Patience:
    """Counts from the first failure of an outage. `on_outage` hears of that one only."""

    def __init__(self, seconds: float, on_outage: Callable[[Unavailable], None] | None = None) -> None:
        self._seconds = seconds
        self._on_outage = on_outage
        self._since: float | None = None

    def pause(self, error: Unavailable) -> None:
        """Returns when it is time to try again, or raises the error if it is time to give up."""
        now = time.monotonic()
        if self._since is None:
            self._since = now
            if self._on_outage is not None and self._seconds > 0:
                self._on_outage(error)
        waited = now - self._since
        if waited >= self._seconds:
            raise error
        pause = min(max(waited, _FIRST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
        time.sleep(min(error.retry_after if isinstance(error, Busy) else pause, self._seconds - waited))

    def renew(self) -> None:
        self._since = None
