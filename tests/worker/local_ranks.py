"""The real step loop on threads of this process, with a platform that says that it is asynchronous."""

import threading
from collections import defaultdict
from contextlib import ExitStack
from queue import SimpleQueue
from unittest import mock

import torch

from tests.support.messages import make_worker
from towline.comm.frames import RingLimits
from towline.comm.messages import Lease, SamplingParams, SequenceState
from towline.comm.ring import Arrival
from towline.coordinator.cluster.assignments import assign
from towline.pipeline.backends.base import HostCopy, Mark
from towline.pipeline.backends.cpu.platform import CpuPlatform
from towline.pipeline.scheduler.cache_manager import Limits
from towline.pipeline.scheduler.scheduler import Scheduler
from towline.worker.epoch import Epoch, EpochEnded, JobChanges
from towline.worker.last_stage import LastStage
from towline.worker.stats import BusyClock
from towline.worker.step_loop import Rank
from towline.worker.watchdog import Watchdog

CPU = torch.device("cpu")
PATIENCE = 60  # seconds


class AsyncPlatform(CpuPlatform):
    is_async = True

    def to_host(self, tensor):
        return HostCopy(tensor, self.mark())


class HeldMark(Mark):
    """The device passes it when a test says so."""

    def __init__(self):
        self.passed, self.error = threading.Event(), None

    def wait(self):
        assert self.passed.wait(PATIENCE)
        if self.error:
            raise self.error


class HeldPlatform(AsyncPlatform):
    def __init__(self):
        super().__init__(CPU)
        self.marks = SimpleQueue()

    def mark(self):
        self.marks.put(mark := HeldMark())
        return mark


class Link:
    """Stands in for an epoch's ring. What is sent goes to `onward`, or else waits in `sent`."""

    def __init__(self, endpoint, assignment, device, deliver, **_):
        self.deliver, self.sent = deliver, SimpleQueue()
        self.onward = self.sent.put

    def send(self, frame, tensor):
        self.onward(Arrival(frame, None if tensor is None else tensor.cpu()))

    def close(self):
        return True


def make_epoch(rank, num_stages, watchdog=None):
    workers = [make_worker(str(each)) for each in range(num_stages)]
    assignment = assign("p0", 1, workers, [(0, 1)] * num_stages, ["inline"] * (num_stages - 1), {}, 10)[rank]
    with mock.patch("towline.worker.epoch.Ring", Link):
        return Epoch("m", assignment, None, CPU, watchdog or Watchdog(PATIENCE), None, None)


class Said:
    """What the last stage delivers: by job and index, the tokens and then the ending."""

    def __init__(self):
        self.by_sequence, self.failures, self.endings = defaultdict(list), [], SimpleQueue()

    def __call__(self, deltas, failures, cancelled):
        self.failures += failures
        for delta in deltas:
            self.by_sequence[delta.job, delta.index] += [*delta.tokens, *filter(None, [delta.ending])]
            if delta.ending:
                self.endings.put(delta.ending)


class RunningRank:
    """A context. `outcome` gets the error that ends its loop."""

    def __init__(self, stage, rank, limits, metadata, speculator=None):
        self.watchdog, self.busy, self.said, self.outcome = Watchdog(PATIENCE), BusyClock(), Said(), SimpleQueue()
        self.epoch = make_epoch(rank, limits.num_stages, self.watchdog)
        self.scheduler = Scheduler(limits, speculator)
        last = LastStage(stage, metadata, limits, self.said) if rank == limits.num_stages - 1 else None
        self._platform = stage.platform
        loop = Rank(self.epoch, stage, last, self.busy)
        run = loop.relay_steps if rank else lambda: loop.schedule_steps(self.scheduler, speculator)
        self._thread = threading.Thread(target=self._run, args=[run], daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.epoch.end()
        self._thread.join(PATIENCE)
        assert not self._thread.is_alive()
        if not self.outcome.empty() and not isinstance(error := self.outcome.get(), EpochEnded):
            raise error

    def add(self, *leases):
        self.epoch.add_jobs(JobChanges(list(leases), [], []))

    def _run(self, run):
        try:
            self._platform.activate()
            run()
        except Exception as error:
            self.outcome.put(error)


def generate(stages, metadata, prompts, max_tokens, speculator=None):
    """Each prompt's greedy tokens, and rank 0's scheduler."""
    ring = RingLimits(min(stage.num_blocks for stage in stages), 8, 24)
    limits = Limits.of(ring, stages[0].cache_shape, len(stages))
    ranks = [RunningRank(stage, rank, limits, metadata, speculator) for rank, stage in enumerate(stages)]
    for rank, following in zip(ranks, [*ranks[1:], ranks[0]], strict=True):
        if rank.epoch.ring:
            rank.epoch.ring.onward = following.epoch.ring.deliver
    states = [SequenceState(index=n, choice=0, prompt=each, max_tokens=max_tokens) for n, each in enumerate(prompts)]
    with ExitStack() as stack:
        for rank in ranks:
            stack.enter_context(rank)
        ranks[0].add(Lease("a", SamplingParams(seed=0, temperature=0.0), states))
        for _ in prompts:
            ranks[-1].said.endings.get(timeout=PATIENCE)
    return [ranks[-1].said.by_sequence["a", index][:-1] for index in range(len(prompts))], ranks[0].scheduler
