"""The topics under which the core notifies waiting requests of changes. A job's or a batch's topic is its id."""

from collections.abc import Callable

Notify = Callable[[str], None]

UNCHECKED = "unchecked"  # a job that waits for its model's metadata may now be checked
RELAYED = "relayed"  # an epoch with a relayed edge has begun or ended
NEW_BATCH = "batches"


def worker_topic(id: str) -> str:
    """There may be news for this worker."""
    return f"worker/{id}"


def epoch_topic(epoch: int) -> str:
    """There may be a job to take or to drop for this epoch's rank 0."""
    return f"epoch/{epoch}"
