"""What the log says of jobs: ids, counts and codes. Even an error's message is left out, as it may quote a prompt."""

from collections.abc import Sequence

from loguru import logger

from ..jobs.job import Job

_MOST_NAMED = 20


def log_end(job: Job, epoch: int | None) -> None:
    # A batch may have a million jobs, and its own files say what became of each.
    if job.batch is not None and (job.problem is None or epoch is None):
        return
    where = "in the queue" if epoch is None else f"in epoch {epoch}"
    if job.problem is not None:
        logger.warning("{} failed {} ({})", job.id, where, job.problem.code or job.problem.status)
    else:
        tokens = f"{job.generated} token{'s' * (job.generated != 1)}"
        logger.info("{} {} {}, with {} generated", job.id, job.status, where, tokens)


def log_return(epoch: int, jobs: Sequence[Job]) -> None:
    if jobs:
        more = f" and {len(jobs) - _MOST_NAMED} more" if len(jobs) > _MOST_NAMED else ""
        logger.info("Epoch {} gave back {}{}", epoch, ", ".join(job.id for job in jobs[:_MOST_NAMED]), more)
