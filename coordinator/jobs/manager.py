"""Every change to a job's state. The store is written first, so a failed write changes nothing."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from weakref import WeakValueDictionary

from loguru import logger

from ...comm.messages import Results, ResultsAck
from ..access import OPERATORS
from ..cluster.catalog import Catalog
from ..errors import ApiError, Problem, not_found
from ..metrics import Metrics
from ..protocol.job import Job
from ..protocol.job_spec import JobSpec
from ..protocol.model import RegisteredModel
from ..store.jobs import End, JobStore, Record, Submission
from ..topics import UNCHECKED, Notify, epoch_topic
from .queue import JobQueue

_SUSPECT_STRIKES, _ALONE_STRIKES, _POISON_STRIKES = 2, 3, 4
_MAX_LOGGED_IDS = 20


class PoisonDetector:
    """Finds the job that crashes pipelines. Nothing is stored, as a restart costs only a few more tries.

    A job gets a strike for each broken epoch in which it delivered nothing, and loses them all with one token.
    """

    def __init__(self) -> None:
        self.suspects: dict[str, Job] = {}  # each runs as its epoch's only suspect, until it delivers
        self._strikes: dict[str, int] = {}
        self._delivered: set[str] = set()  # in their current epoch

    def has_strikes(self, job: Job) -> bool:
        return job.id in self._strikes

    def must_run_alone(self, job: Job) -> bool:
        return self._strikes.get(job.id, 0) >= _ALONE_STRIKES

    def note_delivery(self, job: Job) -> None:
        self.forget(job)
        self._delivered.add(job.id)

    def forget(self, job: Job) -> None:
        self._delivered.discard(job.id)
        self._strikes.pop(job.id, None)
        self.suspects.pop(job.id, None)

    def find_poison(self, held: Sequence[Job]) -> Job | None:
        """The poison job among those of an epoch that has just broken, if that is now certain."""
        return held[0] if len(held) == 1 and self._strikes.get(held[0].id, 0) + 1 >= _POISON_STRIKES else None

    def note_return(self, job: Job, broken: bool) -> None:
        if job.id in self._delivered:
            self._delivered.remove(job.id)
        elif broken:
            self._strikes[job.id] = self._strikes.get(job.id, 0) + 1
            if self._strikes[job.id] >= _SUSPECT_STRIKES:
                self.suspects[job.id] = job


class JobManager:
    def __init__(
        self,
        store: JobStore,
        catalog: Catalog,
        metrics: Metrics,
        notify: Notify,
        offer: Callable[[str | None], None],
        clock: Callable[[], float],
    ) -> None:
        """`offer` is called with a model's name when its queue gains a job."""
        self.store = store
        self.queue = JobQueue(store.queue)
        self.poison = PoisonDetector()
        self.too_long_for_cache: dict[str, int] = {}  # queued jobs that some KV cache cannot hold, and their needs
        self._metrics = metrics
        self._offer = offer
        self._catalog = catalog
        self.unswept: set[str | None] = {None, *catalog.names()}  # models whose queues `Retirement` must look at
        # Queued jobs that have output, each with its model's name and fingerprint. Only requests need to know them.
        begun = (job for name in catalog.requested_names() for job in store.interrupted(name))
        self._interrupted = {job.id: (job.model, job.spec.fingerprint) for job in begun}
        self._notify = notify
        self._clock = clock
        # One object per job for as long as anyone holds it, so that a stream follows it through every state.
        self._live: WeakValueDictionary[str, Job] = WeakValueDictionary()
        self._leased: dict[int, dict[str, Job]] = {}  # by epoch
        self._promoted: dict[int, list[str]] = {}  # by epoch: jobs that were not interactive when they were leased
        self.end([End(job, "cancelled") for job in store.attached()])  # their callers were disconnected
        store.delete_transient()
        for job in store.running():
            assert job.epoch is not None
            self._leased.setdefault(job.epoch, {})[job.id] = self._intern(job)

    def submit(self, submission: Submission) -> Job:
        """Stores a job, or returns the one that has its idempotency key."""
        key = submission.idempotency_key
        if key is not None and (earlier := self.earlier(key, submission.job.owner)):
            return earlier
        self.store.add([submission])
        self._wake_for(submission.job)
        return self._intern(submission.job)

    def earlier(self, idempotency_key: str, owner: str) -> Job | None:
        record = self.store.record_by_key(idempotency_key, owner)
        return None if record is None else self.find(record.id)

    def announce(self, jobs: Sequence[Job]) -> None:
        """Wakes whoever waits for these jobs, which the store has just queued."""
        for job in {(job.model, job.owner, job.lane if job.checked else None): job for job in jobs}.values():
            self._wake_for(job)

    def find(self, id: str) -> Job:
        if (job := self._live.get(id) or self.store.load(id)) is None:
            raise _no_such_job(id)
        return self._intern(job)

    def require_owner(self, id: str, owner: str) -> None:
        """Another's job is refused just as one that does not exist."""
        if self.store.owner(id) != owner:
            raise _no_such_job(id)

    def record(self, id: str) -> Record:
        if (record := self.store.record(id)) is None:
            raise _no_such_job(id)
        return self.with_progress(record)

    def with_progress(self, record: Record) -> Record:
        job = self._live.get(record.id)
        return replace(record, generated_tokens=job.num_generated) if job and job.status == "running" else record

    def cancel(self, ids: Sequence[str]) -> None:
        self.end([End(job, "cancelled") for job in map(self.find, ids) if not job.ended])

    def delete(self, id: str) -> None:
        """Cancels it first, if it has not ended."""
        self.cancel([id])
        self.store.delete(id)

    def cancel_batch(self, batch: str, limit: int) -> None:
        """Cancels up to `limit` of a batch's jobs. Queued ones go first, or they would replace the running ones."""
        some = self.store.of_batch(batch, "submitted", limit) or self.store.of_batch(batch, "running", limit)
        self.end([End(self._intern(job), "cancelled") for job in some])

    def unchecked(self, limit: int) -> list[tuple[Job, bytes]]:
        models = self._catalog.models
        found = self.store.unchecked([*models, None] if models else [], limit)
        return [(self._intern(job), request) for job, request in found]

    def check(self, checks: Sequence[tuple[Job, tuple[str, JobSpec] | ApiError]]) -> None:
        """Applies the checks of jobs that came before their model's metadata: its name and a spec, or an error."""
        checks = [(job, result) for job, result in checks if not job.ended]
        self.end([End(job, "failed", problem=no.problem) for job, no in checks if isinstance(no, ApiError)])
        for model in {job.model for job, result in checks if isinstance(result, ApiError)}:
            self._offer(model)  # a scan of its queue may have stopped at those
        self.set_specs([(job, *result) for job, result in checks if not isinstance(result, ApiError)])

    def epochs(self) -> set[int]:
        return set(self._leased)

    def leased(self, epoch: int) -> Mapping[str, Job]:
        return self._leased.get(epoch, {})

    def has_queued(self, model: str) -> bool:
        return self.queue.has_jobs(model)

    def interrupted(self, model: str | None) -> dict[str, str]:
        """The ids of its queued jobs that have output, each with the fingerprint of the weights that made it."""
        return {id: fingerprint for id, (name, fingerprint) in self._interrupted.items() if name == model}

    def waiting(self, model: str | None, calls_only: bool, but: Collection[str], limit: int) -> list[Job]:
        return [self._intern(job) for job in self.store.waiting(model, calls_only, but, limit)]

    def made_by(self, job: Job) -> RegisteredModel | None:
        """The model that reads a checked job's tokens. None if its weights were gone before the job was loaded."""
        job.made_by = job.made_by or self._catalog.find(job.model, job.spec.fingerprint)
        return job.made_by

    def find_all(self, ids: Sequence[str]) -> list[Job]:
        found = {id: job for id in ids if (job := self._live.get(id))}
        if missing := [id for id in ids if id not in found]:
            found |= {job.id: self._intern(job) for job in self.store.load_many(missing)}
        return [found[id] for id in ids]

    def make_interactive(self, job: Job) -> None:
        """Someone is waiting for a job from POST /jobs, so it goes ahead of jobs that nobody waits for."""
        if job.interactive or job.ended or job.batch is not None:
            return
        job.watched = True
        if job.epoch is not None:
            job.promoted = True
            self._promoted.setdefault(job.epoch, []).append(job.id)
            self._notify(epoch_topic(job.epoch))
        elif job.checked:
            self.store.set_lane(job)
            self._wake_for(job)

    def take_promoted(self, epoch: int) -> list[str]:
        return self._promoted.pop(epoch, [])

    def lease(self, jobs: Sequence[Job], epoch: int) -> None:
        self.store.lease(jobs, epoch, self._clock())
        for job in jobs:
            job.status, job.epoch = "running", epoch
            self._leased.setdefault(epoch, {})[job.id] = job
            self.queue.note_leased(job)
            self._leave_queue(job)
            self._notify(job.id)

    def ends_nothing(self, results: Results) -> bool:
        """If so, `receive` and `settle` leave the store alone."""
        return not results.failures and not any(delta.ending for delta in results.deltas)

    def receive(self, results: Results) -> list[tuple[Job, RegisteredModel]]:
        """Records the last stage's output, and returns the jobs that now need only their replies written.

        Output for a job that is no longer leased to its epoch is ignored.
        """
        held = self.leased(results.epoch)
        for delta in results.deltas:
            if (job := held.get(delta.job)) is None or delta.index not in job.open:
                continue
            before = job.num_generated_by(delta.index)
            self.made_by(job)  # while its weights are certain to be known
            if job.record(delta):
                self._metrics.note_output(job, job.num_generated_by(delta.index) - before)
                if delta.ending or job.id in self.poison.suspects:  # either frees capacity
                    self._notify(epoch_topic(results.epoch))
                self.poison.note_delivery(job)
        return self.complete(held[id] for id in {delta.job for delta in results.deltas} if id in held)

    def complete(self, jobs: Iterable[Job]) -> list[tuple[Job, RegisteredModel]]:
        """Those whose sequences have all ended, each with its model."""
        return [(job, self.made_by(job) or self._catalog.models[job.model or ""]) for job in jobs if not job.open]

    def settle(self, results: Results, replies: Mapping[str, bytes]) -> ResultsAck:
        """Follows `receive`: ends the jobs that have replies, which the caller writes as that can take long."""
        held = self.leased(results.epoch)
        named = {delta.job for delta in results.deltas} | {failure.job for failure in results.failures}
        touched = [held[id] for id in named if id in held]
        problems = {failure.job: Problem(500, failure.message, "generation_failed") for failure in results.failures}
        for job in touched:  # first, so that streams go on while the disk is full
            self._notify(job.id)
        self.end([End(job, "finished", result=replies[job.id]) for job in touched if job.id in replies])
        self.end([End(job, "failed", problem=problems[job.id]) for job in touched if job.id in problems and job.open])
        going = [job for job in touched if not job.ended]
        return ResultsAck([wanted for job in going for wanted in job.wanted()], list(named - {job.id for job in going}))

    def requeue(self, epoch: int, replies: Mapping[str, bytes], fault: str | None) -> None:
        """Requeues an epoch's jobs with their tokens, except those with `replies`. `fault` says why, if it broke."""
        held = list(self.leased(epoch).values())
        self.end([End(job, "finished", result=replies[job.id]) for job in held if job.id in replies])
        if fault and (find_poison := self.poison.find_poison(held)) and not find_poison.ended:
            self.end([_poisoned(find_poison, fault)])
        returned = [job for job in held if not job.ended]
        for job in returned:
            job.promoted = False
        self.store.requeue(returned)
        self._leased.pop(epoch, None)
        self._promoted.pop(epoch, None)
        if returned:
            more = f" and {len(returned) - _MAX_LOGGED_IDS} more" if len(returned) > _MAX_LOGGED_IDS else ""
            logger.info("Epoch {} gave back {}{}", epoch, ", ".join(job.id for job in returned[:_MAX_LOGGED_IDS]), more)
        for job in returned:
            job.status, job.epoch = "submitted", None
            if job.log:
                self._interrupted[job.id] = job.model, job.spec.fingerprint
            self.poison.note_return(job, broken=fault is not None)
            self._notify(job.id)
        self.announce(returned)

    def end(self, ends: Sequence[End]) -> None:
        self.store.end(ends, self._clock())
        topics = {epoch_topic(end.job.epoch) for end in ends if end.job.epoch is not None}
        for end in ends:
            job, epoch = end.job, end.job.epoch
            self.poison.forget(job)
            self._leave_queue(job)
            if epoch is not None:
                self._leased.get(epoch, {}).pop(job.id, None)
            job.result, job.problem, job.epoch = end.result, end.problem, None
            job.status = end.status  # last, for readers on other threads
            self._notify(job.id)
            self._metrics.note_end(job)
            _log_end(job, epoch)
        for topic in topics | {end.job.batch for end in ends if end.job.batch}:
            self._notify(topic)

    def set_specs(self, specs: Sequence[tuple[Job, str | None, JobSpec | None]]) -> None:
        self.store.set_specs(specs)
        for job, model, spec in specs:
            job.model = model
            job.set_spec(spec)
            self._leave_queue(job)
            self._notify(job.id)
        self.announce([job for job, _, _ in specs])

    def _leave_queue(self, job: Job) -> None:
        self.too_long_for_cache.pop(job.id, None)
        self._interrupted.pop(job.id, None)

    def _wake_for(self, job: Job) -> None:
        self.unswept.add(job.model)  # its model may have been removed while it was being checked
        if job.checked:
            self.queue.note_queued(job)
            self._offer(job.model)
        else:
            self._notify(UNCHECKED)

    def _intern(self, job: Job) -> Job:
        return self._live.setdefault(job.id, job)


def _log_end(job: Job, epoch: int | None) -> None:
    """Logs ids, counts and codes, but never an error's message, which may quote a prompt."""
    # A batch may have a million jobs, and its own files say what became of each.
    if job.batch is not None and (job.problem is None or epoch is None):
        return
    where = "in the queue" if epoch is None else f"in epoch {epoch}"
    if job.problem is not None:
        logger.warning("{} failed {} ({})", job.id, where, job.problem.code or job.problem.status)
    else:
        tokens = f"{job.num_generated} token{'s' * (job.num_generated != 1)}"
        logger.info("{} {} {}, with {} generated", job.id, job.status, where, tokens)


def _poisoned(job: Job, fault: str) -> End:
    # The fault names workers, and maybe their addresses and paths, which are the operators' business.
    cause = f"The last time, {fault}" if job.owner == OPERATORS else "The coordinator's log has the cause."
    message = f"This job broke the pipeline again and again, even when it ran alone. {cause}"
    # Not 5xx, which OpenAI's clients would answer by submitting it again.
    return End(job, "failed", problem=Problem(400, message, "poisoned"))


def _no_such_job(id: str) -> ApiError:
    return not_found(f"There is no job {id!r}.", "job_not_found")
