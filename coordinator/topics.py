"""Names under which the core announces changes to those who wait. A job's or a batch's topic is its id."""

from collections.abc import Callable

Notify = Callable[[str], None]

WORKERS = "workers"  # membership has changed
UNCHECKED = "unchecked"  # a job without a plan may now get one


def queue_topic(model: str | None) -> str:
    """There is a new job, or new room, for the model's pipelines."""
    return f"queue/{model}"
