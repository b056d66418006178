"""The real scheduler, stages and output processor in one process, with a step in flight for each stage."""

from collections import defaultdict, deque

import torch
from msgspec.structs import replace

from tests.support.symbolic_cache import assert_nothing_is_held
from towline.comm.frames import RingLimits, Timing
from towline.comm.messages import Lease, SamplingParams, SequenceState
from towline.pipeline.sampling.output_processor import OutputProcessor
from towline.pipeline.scheduler.cache_manager import Limits
from towline.pipeline.scheduler.scheduler import Scheduler
from towline.pipeline.spec_decode.mtp import MtpProposer


class LocalPipeline:
    def __init__(self, stages, metadata, speculator=None, num_blocks=None, chunk_size=24, latency=None, lap=0.0):
        """Rank 0 is told that each stage has that `latency`, as a pass of an MTP head has, and a step takes a `lap`."""
        ring = RingLimits(num_blocks or min(stage.num_blocks for stage in stages), 8, chunk_size)
        self.scheduler = Scheduler(Limits.of(ring, stages[0].cache_shape, len(stages)), speculator)
        self.num_rows = 0
        self._stages = stages
        self._processor = OutputProcessor(stages[-1].logits, metadata, ring.num_blocks)
        head = stages[-1].mtp_head
        self._mtp = head and MtpProposer(head, self._processor, self.scheduler.limits, metadata.context_limit)
        self.latency, self.lap = latency, lap
        self.chains = []  # from the MTP head, each with the tokens that it follows
        self._num_jobs = 0

    def run(self, prompts, max_tokens, generated=None, **sampling):
        """One job. Returns the tokens that each of its sequences delivers."""
        states = [
            SequenceState(index=n, choice=n, prompt=prompt, max_tokens=max_tokens, generated=generated or [])
            for n, prompt in enumerate(prompts)
        ]
        self._num_jobs += 1
        self.scheduler.add(Lease(str(self._num_jobs), SamplingParams(**{"seed": 0} | sampling), states))
        outputs, tokens = deque(), defaultdict(list)
        while (scheduled := self.scheduler.schedule()) or outputs:
            if scheduled:
                result = self._go_round(*scheduled)
                assert not result.failures
                outputs.append(result.output)
                for delta in result.deltas:
                    tokens[delta.index] += delta.tokens
            else:
                self.scheduler.complete(outputs.popleft(), self.lap)
        assert_nothing_is_held(self.scheduler.cache)
        return [tokens[index] for index in range(len(prompts))]

    def _go_round(self, step, ids):
        self.num_rows += len(ids)
        tensor = torch.tensor(ids) if ids else None
        for stage in self._stages:
            if stage is self._stages[-1]:
                step, tensor = self._processor.skip_rejected_drafts(step, tensor)
            tensor = None if tensor is None else stage.forward(step.spans, tensor)
        result = self._processor.process(step, tensor)
        if self._mtp:
            result.output = replace(self._mtp.add_chains(step, result.output), mtp_latency=self.latency)
            for chain in result.output.mtp_chains:
                self.chains.append((self._processor.next_request(chain.sequence).tokens.tolist(), chain))
        if self.latency:
            result.output = replace(result.output, timing=Timing([self.latency] * len(self._stages)))
        return result


class ScriptedDrafts:
    """Drafts three tokens at a time from a known text, also behind drafts in flight, and gets every seventh wrong."""

    def __init__(self):
        self.text = []

    def add_drafts(self, spans, scheduler):
        span_of = {span.sequence: span for span in spans}
        for sequence in scheduler.running:
            start = len(sequence.tokens) + len(sequence.drafts)
            positions = range(start, min(start + 3, len(self.text), sequence.max_num_computed))
            if positions and sequence.awaits_sample and scheduler.cache.can_draft:
                drafts = [self.text[position] ^ (position % 7 == 0) for position in positions]
                span_of[sequence.id] = sequence.add_drafts(drafts, span_of.get(sequence.id))
        return list(span_of.values())

    def request_mtp(self, spans, scheduler):
        return []

    def record_sample(self, sequence):
        pass

    def record_mtp(self, output):
        pass

    def forget(self, sequence):
        pass
