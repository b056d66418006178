"""The real scheduler, with stages that only count tokens. Its clock counts round trips: one step for each stage."""

from collections import Counter, deque

from towline.comm.frames import Sample, StepOutput
from towline.comm.messages import Delta, Ending, Token
from towline.pipeline.scheduler.scheduler import Scheduler


class CountingRing:
    def __init__(self, limits):
        self.scheduler = Scheduler(limits)
        self.now = 0
        self.tokens = Counter()  # by job
        self.rows = 0
        self._stages = limits.num_stages
        self._in_flight = deque([None] * limits.num_stages)
        self._open = {}

    def run(self):
        """One round trip. Returns what the last stage has to deliver."""
        deltas = []
        for _ in range(self._stages):
            if step := self._in_flight.popleft():
                self._finish(step, deltas)
            step, tokens = self.scheduler.schedule() or (None, [])
            self._in_flight.append(step)
            self.rows += len(tokens)
        self.now += 1
        return deltas

    def _finish(self, step, deltas):
        self._open = {id: entry for id, entry in self._open.items() if entry[0].job not in step.cancelled_jobs}
        self._open |= {
            new_sequence.sequence: (new_sequence, len(new_sequence.state.generated))
            for new_sequence in step.new_sequences
        }
        samples = []
        for span in step.spans:
            new_sequence, generated = self._open[span.sequence]
            if span.end < len(new_sequence.state.prompt) + generated:
                continue
            ending = Ending("length", generated + 1) if generated + 1 == new_sequence.state.max_tokens else None
            self._open[span.sequence] = new_sequence, generated + 1
            self.tokens[new_sequence.job] += 1
            deltas.append(Delta(new_sequence.job, new_sequence.state.index, generated, [Token(5, -1.0, [])], ending))
            samples.append(Sample(span.sequence, None if ending else 5))
        self.scheduler.complete(StepOutput(step.number, samples))
