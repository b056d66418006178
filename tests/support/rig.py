"""A cluster to do harm to, and work whose outcome is held against a calm run's."""

import itertools
import random
import signal
import threading
from collections import Counter
from concurrent.futures import Future

from tests.support.cluster import Cluster, wait_for
from tests.support.replies import counts, said, stream
from tests.support.traps import Trap
from towline.client.routes import Routes, follow

PROMPT_TOKENS, NEW_TOKENS = 48, 24
PREFILL, DECODE = 24, PROMPT_TOKENS + 12  # positions: a chunk in the middle of a prompt, and a token of the answer
LAST = PROMPT_TOKENS + NEW_TOKENS - 2  # the last position that is computed

_seeds = itertools.count(1)


def request(prompt_tokens=PROMPT_TOKENS, **changes):
    """Each has a prompt of its own, because a cached one would skip its prefill."""
    seed = next(_seeds)
    prompt = random.Random(seed).choices(range(3, 500), k=prompt_tokens)
    body = {"model": "tiny", "prompt": prompt, "max_tokens": NEW_TOKENS, "seed": seed, "ignore_eos": True}
    return body | {"logprobs": 0} | changes


class Rig(Cluster):
    """Its workers have traps. `calm` is another cluster of the same model, which nothing disturbs."""

    def __init__(self, folder, model, calm, stages):
        super().__init__(folder / "state")
        self.calm = calm
        self._folder = folder
        self._model = model
        self._stages = stages

    def add_worker(self, *flags):
        name = f"worker-{len(self.workers)}"
        trap = Trap(self._folder / name)
        flags = ["--id", name, "--served-name", "tiny", "--chunk-size", 16, *flags]
        worker = self.start_worker(self._model, self._stages, *flags, before=trap.install)
        worker.id, worker.trap = name, trap
        return worker

    def living(self):
        return [worker for worker in self.workers if worker.process.poll() is None]

    def muster(self, spares=0):
        """A whole pipeline by rank, then its spares, whatever the last test left."""
        for worker in self.living():
            thaw(worker)
        for _ in range(self._stages + spares - len(self.living())):
            self.add_worker()
        return self.ready(self.living(), len(self.living()) - self._stages)

    def shown(self, worker):
        return next((each for each in self.view()["workers"] if each["id"] == worker.id), None)

    def incidents(self):
        return "\n".join(incident["message"] for incident in self.view()["incidents"])


class Reader:
    """Takes in a stream on a thread of its own, as a waiting user does."""

    def __init__(self, items):
        self.items = []
        self._outcome = Future()
        threading.Thread(target=self._read, args=[items], daemon=True).start()

    def to_the_end(self):
        self._outcome.result(120)
        return self.items

    def _read(self, items):
        try:
            for item in items:
                self.items.append(item)
        except Exception as error:
            self._outcome.set_exception(error)
        else:
            self._outcome.set_result(None)


class Work:
    """A job whose events are being read, and an OpenAI stream beside it."""

    def __init__(self, rig):
        self._rig = rig
        self._before = rig.view()["jobs"]
        self._job_request, self._stream_request = request(n=2, echo=True), request()
        self.job = rig.submit(**self._job_request)
        self.stream = Reader(stream(rig, **self._stream_request))
        self.events = Reader(follow(Routes(rig.url), self.job))

    @classmethod
    def caught(cls, rig, worker, position):
        """Work that is stuck in `worker`, in the step that computes `position`, with both its jobs running."""
        worker.trap.hold(position)
        work = cls(rig)
        worker.trap.wait_until_sprung()
        wait_for(lambda: work.counts()["running"] == 2, "both jobs to run")
        if position >= PROMPT_TOKENS:
            wait_for(lambda: work.generated() > 0, "tokens to reach the reader")
        return work

    def generated(self):
        """The most tokens that the reader of the events has of any one answer."""
        return max((len(choice.tokens) - PROMPT_TOKENS for choice in self._said().values()), default=0)

    def counts(self):
        """Jobs by status, since this work began."""
        return Counter(self._rig.view()["jobs"]) - Counter(self._before)

    def check_job(self):
        calm = self._rig.calm.complete(**self._job_request)
        (end,) = [event.data for event in self.events.to_the_end() if event.name == "end"]
        assert end["status"] == "finished", end["error"]
        assert self._said() == said(end["result"]) == said(calm)
        assert counts(end["result"]["usage"]) == counts(calm["usage"])

    def check(self, **others):
        """Both jobs end once, and their readers get just what they would have got in a calm run."""
        self.check_job()
        assert said(*self.stream.to_the_end()) == said(self._rig.calm.complete(**self._stream_request))
        assert self.counts() == {"finished": 2} | others

    def _said(self):
        return said(*(event.data for event in list(self.events.items) if event.name == "tokens"))


def freeze(worker):
    worker.process.send_signal(signal.SIGSTOP)


def thaw(worker):
    worker.trap.release()
    worker.process.send_signal(signal.SIGCONT)
