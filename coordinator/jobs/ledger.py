"""Every change to a job. The store is written first, so a failed write changes nothing."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from weakref import WeakValueDictionary

from ...comm.messages import Results, ResultsAck
from ..errors import ApiError, Problem, not_found
from ..metrics.job_log import log_end, log_return
from ..metrics.metrics import Metrics
from ..protocol.model import Model
from ..protocol.plan import Plan
from ..protocol.replies import write_replies
from ..store.jobs import End, JobStore, Record, Submission
from ..topics import UNCHECKED, Notify, epoch_topic
from .job import Job
from .lanes import BATCH_LANE, Lane, lane_of
from .suspicion import Suspicion


class Ledger:
    def __init__(
        self,
        store: JobStore,
        models: Mapping[str, Model],
        notify: Notify,
        offer: Callable[[str | None], None],
        clock: Callable[[], float],
    ) -> None:
        """`offer` is told when a model's queue gains a job."""
        self.store = store
        self.suspicion = Suspicion()
        self.passed_over: dict[str, int] = {}  # queued jobs that were too long for a cache, with the room they need
        self.metrics = Metrics(models, clock)
        self._offer = offer
        self._models = models
        self._empty: set[tuple[str | None, Lane]] = set()  # by model: lanes that need no looking at
        self._notify = notify
        self._clock = clock
        # One object for a job for as long as anyone holds it, so a stream follows it through every state.
        self._live: WeakValueDictionary[str, Job] = WeakValueDictionary()
        self._leased: dict[int, dict[str, Job]] = {}  # by epoch
        self._promoted: dict[int, list[str]] = {}  # by epoch: jobs that were not interactive when they were leased
        self.end([End(job, "cancelled") for job in store.attached()])  # their callers were cut off
        for job in store.running():
            assert job.epoch is not None
            self._leased.setdefault(job.epoch, {})[job.id] = self._one(job)

    def submit(self, submission: Submission) -> Job:
        """Stores a job, or finds the one that an earlier try stored."""
        key = submission.idempotency_key
        if key is not None and (earlier := self.earlier(key)):
            return earlier
        self.store.add([submission])
        self._wake_for(submission.job)
        return self._one(submission.job)

    def earlier(self, idempotency_key: str) -> Job | None:
        record = self.store.record_by_key(idempotency_key)
        return None if record is None else self.find(record.id)

    def announce(self, jobs: Sequence[Job]) -> None:
        """Takes note of jobs that are now in the store's queue."""
        for job in {(job.model, lane_of(job, job.plan) if job.planned else None): job for job in jobs}.values():
            self._wake_for(job)

    def find(self, id: str) -> Job:
        job = self._live.get(id) or self.store.load(id)
        if job is None:
            raise _no_such_job(id)
        return self._one(job)

    def record(self, id: str) -> Record:
        record = self.store.record(id)
        if record is None:
            raise _no_such_job(id)
        return self.with_progress(record)

    def with_progress(self, record: Record) -> Record:
        job = self._live.get(record.id)
        return replace(record, generated_tokens=job.generated) if job and job.status == "running" else record

    def cancel(self, ids: Sequence[str]) -> None:
        self.end([End(job, "cancelled") for job in map(self.find, ids) if not job.ended])

    def cancel_batch(self, batch: str, limit: int) -> None:
        """Cancels some of a batch's jobs. The queued go first, or they would take the places of the running."""
        some = self.store.of_batch(batch, "submitted", limit) or self.store.of_batch(batch, "running", limit)
        self.end([End(self._one(job), "cancelled") for job in some])

    def unchecked(self, limit: int) -> list[tuple[Job, bytes]]:
        found = self.store.unchecked([*self._models, None] if self._models else [], limit)
        return [(self._one(job), request) for job, request in found]

    def check(self, checks: Sequence[tuple[Job, tuple[str, Plan] | ApiError]]) -> None:
        """Takes the verdicts on jobs that came before their model's card: its name and a plan, or a refusal."""
        checks = [(job, verdict) for job, verdict in checks if not job.ended]
        self.end([End(job, "failed", problem=no.problem) for job, no in checks if isinstance(no, ApiError)])
        self.set_plans([(job, *verdict) for job, verdict in checks if not isinstance(verdict, ApiError)])

    def leased(self, epoch: int) -> Mapping[str, Job]:
        return self._leased.get(epoch, {})

    def queued(self, model: str, lane: Lane, limit: int) -> dict[str, int]:
        """The ids of a lane's oldest jobs, each with its prompt tokens."""
        if (model, lane) in self._empty:
            return {}
        found = self.store.queued(model, lane, limit)
        if not found:
            self._empty.add((model, lane))
        return found

    def has_queued(self, model: str) -> bool:
        return any(self.queued(model, lane, 1) for lane in (None, BATCH_LANE))

    def find_all(self, ids: Sequence[str]) -> list[Job]:
        found = {id: job for id in ids if (job := self._live.get(id))}
        if missing := [id for id in ids if id not in found]:
            found |= {job.id: self._one(job) for job in self.store.load_many(missing)}
        return [found[id] for id in ids]

    def make_interactive(self, job: Job) -> None:
        """Someone is waiting for a job from POST /jobs, so it goes ahead of those for which nobody is."""
        if job.interactive or job.ended or job.batch is not None:
            return
        job.watched = True
        if job.epoch is not None:
            job.promoted = True
            self._promoted.setdefault(job.epoch, []).append(job.id)
            self._notify(epoch_topic(job.epoch))
        elif job.planned:
            self.store.set_lane(job)
            self._wake_for(job)

    def take_promoted(self, epoch: int) -> list[str]:
        return self._promoted.pop(epoch, [])

    def lease(self, jobs: Sequence[Job], epoch: int) -> None:
        self.store.lease(jobs, epoch, self._clock())
        for job in jobs:
            job.status, job.epoch = "running", epoch
            self._leased.setdefault(epoch, {})[job.id] = job
            self.passed_over.pop(job.id, None)
            self._notify(job.id)

    def ends_nothing(self, results: Results) -> bool:
        """If so, `receive` and `settle` leave the store alone."""
        return not results.failures and not any(delta.ending for delta in results.deltas)

    def receive(self, results: Results) -> list[tuple[Job, Model]]:
        """Takes the last stage's output, and returns the jobs that now need only their replies written.

        Whatever its epoch no longer holds changes nothing.
        """
        held = self.leased(results.epoch)
        for delta in results.deltas:
            if (job := held.get(delta.job)) is None or delta.index not in job.open:
                continue
            before = job.generated_by(delta.index)
            if job.record(delta):
                self.metrics.note_output(job, job.generated_by(delta.index) - before)
                if delta.ending or job.id in self.suspicion.suspects:  # either leaves room
                    self._notify(epoch_topic(results.epoch))
                self.suspicion.note_delivery(job)
        touched = (held[id] for id in {delta.job for delta in results.deltas} if id in held)
        return [(job, self._model_of(job)) for job in touched if not job.open]

    def settle(self, results: Results, replies: Mapping[str, bytes]) -> ResultsAck:
        """Follows `receive`, with the replies, which may have taken too long to write on this thread."""
        held = self.leased(results.epoch)
        named = {delta.job for delta in results.deltas} | {failure.job for failure in results.failures}
        touched = [held[id] for id in named if id in held]
        problems = {failure.job: Problem(500, failure.message, "generation_failed") for failure in results.failures}
        for job in touched:  # first, so that streams flow on while the disk is full
            self._notify(job.id)
        self.end([End(job, "finished", result=replies[job.id]) for job in touched if job.id in replies])
        self.end([End(job, "failed", problem=problems[job.id]) for job in touched if job.id in problems and job.open])
        going = [job for job in touched if not job.ended]
        return ResultsAck([wanted for job in going for wanted in job.wanted()], list(named - {job.id for job in going}))

    def requeue(self, epoch: int, fault: str | None = None) -> None:
        """Returns an epoch's jobs to the queue, with the tokens that it delivered. `fault` says why, if it broke."""
        held = list(self.leased(epoch).values())
        replies = write_replies([(job, self._model_of(job)) for job in held if not job.open])
        self.end([End(job, "finished", result=replies[job.id]) for job in held if job.id in replies])
        if fault and (culprit := self.suspicion.culprit(held)) and not culprit.ended:
            self.end([_poisoned(culprit, fault)])
        returned = [job for job in held if not job.ended]
        for job in returned:
            job.promoted = False
        self.store.requeue(returned)
        self._leased.pop(epoch, None)
        self._promoted.pop(epoch, None)
        log_return(epoch, returned)
        for job in returned:
            job.status, job.epoch = "submitted", None
            self.suspicion.note_return(job, broken=fault is not None)
            self._notify(job.id)
        self.announce(returned)

    def requeue_all_but(self, epochs: Collection[int]) -> None:
        for epoch in self._leased.keys() - epochs:
            self.requeue(epoch)

    def _model_of(self, job: Job) -> Model:
        assert job.model is not None
        return self._models[job.model]

    def end(self, ends: Sequence[End]) -> None:
        self.store.end(ends, self._clock())
        topics = {epoch_topic(end.job.epoch) for end in ends if end.job.epoch is not None}
        for end in ends:
            job, epoch = end.job, end.job.epoch
            self.suspicion.forget(job)
            self.passed_over.pop(job.id, None)
            if epoch is not None:
                self._leased.get(epoch, {}).pop(job.id, None)
            job.result, job.problem, job.epoch = end.result, end.problem, None
            job.status = end.status  # last, for readers on other threads
            self._notify(job.id)
            self.metrics.note_end(job)
            log_end(job, epoch)
        for topic in topics | {end.job.batch for end in ends if end.job.batch}:
            self._notify(topic)

    def set_plans(self, plans: Sequence[tuple[Job, str | None, Plan | None]]) -> None:
        self.store.set_plans(plans)
        for job, model, plan in plans:
            job.model = model
            job.set_plan(plan)
            self.passed_over.pop(job.id, None)
            self._notify(job.id)
        self.announce([job for job, _, _ in plans])

    def _wake_for(self, job: Job) -> None:
        if job.planned:
            self._empty -= {(job.model, None), (job.model, lane_of(job, job.plan))}
            self._offer(job.model)
        else:
            self._notify(UNCHECKED)

    def _one(self, job: Job) -> Job:
        return self._live.setdefault(job.id, job)


def _poisoned(job: Job, fault: str) -> End:
    message = f"This job broke the pipeline again and again, even when it ran alone. The last time, {fault}"
    # Not 5xx, which OpenAI's clients would answer by submitting it again.
    return End(job, "failed", problem=Problem(400, message, "poisoned"))


def _no_such_job(id: str) -> ApiError:
    return not_found(f"There is no job {id!r}.", "job_not_found")
