"""A ring of invented stages and links in invented time, round the real scheduler."""

import heapq
import itertools
import random
from collections import defaultdict
from dataclasses import dataclass

from towline.comm.frames import MtpChain, Sample, StepLatency, StepOutput, Timing
from towline.comm.messages import Lease, SamplingParams, SequenceState
from towline.pipeline.scheduler.cache_manager import Limits
from towline.pipeline.scheduler.scheduler import Scheduler


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    answer: list[int]


class TimedRing:
    """`costs` are by rank, and `delay` is each link's. A stage's times vary by up to `jitter` of themselves."""

    def __init__(self, costs, delay=0.0, speculator=None, sequences=64, jitter=0.0, head=None):
        self.scheduler = Scheduler(Limits(100_000, sequences, 64, len(costs)), speculator)
        self._speculator, self._head = speculator, head
        self.now = 0.0
        self.steps = 0
        self.arrivals = defaultdict(list)  # by sequence, when each token came
        self.texts = {}  # by job, each prompt with its whole answer
        self._costs, self.delay, self._jitter = costs, delay, jitter
        self._free = [0.0] * len(costs)
        self._known = {}
        self._in_flight = []
        self._order = itertools.count()
        self._random = random.Random(0)

    def rate(self, requests, at_once):
        """New tokens a second, with so many requests open at a time."""
        start, pending, unfinished = self.now, list(reversed(requests)), len(requests)
        for _ in range(min(at_once, len(requests))):
            self._add(pending.pop())
        while unfinished:
            if not self._in_flight or self._in_flight[0][0] > self.now:
                if self._speculator and self._speculator.run_draft_model(self.scheduler):
                    continue
                if scheduled := self.scheduler.schedule():
                    self._go_round(*scheduled)
                    continue
            arrival, _, output, round_trip = heapq.heappop(self._in_flight)
            self.now = max(self.now, arrival)
            self.scheduler.complete(output, round_trip)
            for sample in output.samples:
                self.arrivals[sample.sequence].append(self.now)
                unfinished -= sample.token is None
                if sample.token is None and pending:
                    self._add(pending.pop())
        return sum(len(request.answer) for request in requests) / (self.now - start)

    def _add(self, request):
        job = str(len(self.texts))
        self.texts[job] = request.prompt + request.answer
        state = SequenceState(index=0, choice=0, prompt=request.prompt, max_tokens=len(request.answer))
        self.scheduler.add(Lease(job, SamplingParams(seed=0), [state]))

    def _go_round(self, step, tokens):
        self.steps += 1
        self._known |= {each.sequence: (self.texts[each.job], len(each.state.prompt)) for each in step.new_sequences}
        samples, num_samples = self._answer(step, tokens)
        head = self._head
        chains, head_seconds = head.propose(step, samples, self._known) if head else ([], 0.0)
        time, held = self.now, 0.0
        for rank, cost in enumerate(self._costs):
            seconds = cost.seconds(len(tokens), num_samples) * (1 + self._jitter * self._random.uniform(-1, 1))
            seconds += head_seconds * (rank == len(self._costs) - 1)
            self._free[rank] = max(time, self._free[rank]) + seconds
            held += self._free[rank] - time if rank else 0
            time = self._free[rank] + (self.delay if len(self._costs) > 1 else 0)
        self.now = self._free[0]
        output = StepOutput(step.number, samples, Timing(self._costs, held), chains, head and head.latency)
        heapq.heappush(self._in_flight, (time, next(self._order), output, time - self.now))

    def _answer(self, step, tokens):
        samples, num_samples, ids = [], 0, iter(tokens)
        for span in step.spans:
            text, known = self._known[span.sequence]
            for position, token in zip(range(span.start, span.end), ids, strict=False):
                num_samples += span.start < known <= position + 1
                if position + 1 == known < len(text) and token == text[position]:
                    known += 1
                    samples.append(Sample(span.sequence, text[position + 1] if known < len(text) else None))
            self._known[span.sequence] = text, known
        return samples, num_samples


class TimedHead:
    """An MTP head that takes invented time, and is right for a share of the tokens."""

    def __init__(self, latency: StepLatency, accuracy: float):
        self.latency = latency
        self.seconds = 0.0
        self._accuracy = accuracy
        self._random = random.Random(0)

    def propose(self, step, samples, known):
        chains, ends = [], {span.sequence: span.end for span in step.spans}
        for asked in step.mtp_requests:
            text, length = known[asked.sequence]
            is_covered = length - 1 == ends[asked.sequence] and text[length - 1] == asked.next_draft
            if not is_covered and any(sample.sequence == asked.sequence for sample in samples):
                tokens = [token + (self._random.random() > self._accuracy) for token in text[length:][: asked.length]]
                chains.append(MtpChain(asked.sequence, tokens, [0.75] * len(tokens)))
        seconds = self.latency.seconds(len(chains), 0) * max((len(chain.tokens) for chain in chains), default=0)
        self.seconds += seconds
        return chains, seconds


class TimedDrafter:
    """A draft model that takes invented time, and is right for a share of the tokens."""

    def __init__(self, latency: StepLatency, accuracy: float):
        self.latency = latency
        self.ring = None
        self._accuracy = accuracy
        self._num_computed = {}

    def num_uncomputed(self, sequence, length):
        return length - self._num_computed.get(sequence, 0)

    def propose(self, contexts):
        found, rows = {}, 0
        for new, known, proposed in contexts:
            tokens = known + proposed
            count = min(self.num_uncomputed(new.sequence, len(tokens)), 32 - rows)
            self._num_computed[new.sequence] = self._num_computed.get(new.sequence, 0) + count
            rows += count
            if self._num_computed[new.sequence] == len(tokens):
                right = random.Random(f"{new.job} {len(tokens)}").random() < self._accuracy
                found[new.sequence] = self.ring.texts[new.job][len(tokens)] + (not right), 0.75
        self.ring.now += self.latency.seconds(rows, len(found))
        return found

    def truncate(self, sequence, length):
        self._num_computed[sequence] = min(self._num_computed.get(sequence, 0), length)
