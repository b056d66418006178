"""The latest things that went wrong, as status and the page list them."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from loguru import logger
from sqlalchemy.exc import DBAPIError

from ..store.cluster import ClusterStore
from ..store.errors import cause_of

KEPT = 20
_LONGEST_MESSAGE = 4000


@dataclass(frozen=True)
class Incident:
    time: float
    message: str


class Incidents:
    """Iterates from the oldest."""

    def __init__(self, store: ClusterStore, clock: Callable[[], float]) -> None:
        self._store = store
        self._clock = clock
        self._latest = deque((Incident(*stored) for stored in store.incidents()), maxlen=KEPT)

    def __iter__(self) -> Iterator[Incident]:
        return iter(self._latest)

    def note(self, message: str) -> None:
        logger.warning("{}", message)
        self._latest.append(incident := Incident(self._clock(), message[:_LONGEST_MESSAGE]))
        try:
            self._store.add_incident(incident.time, incident.message, KEPT)
        except DBAPIError as error:  # what it tells of must still take its course
            logger.error("The incident could not be stored: {}", cause_of(error))

    def note_once(self, message: str) -> None:
        """For what may recur often enough to push out all the others."""
        if all(incident.message != message[:_LONGEST_MESSAGE] for incident in self._latest):
            self.note(message)
