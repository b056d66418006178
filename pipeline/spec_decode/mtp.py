"""The MTP proposer, on the last stage: it runs the checkpoint's own head for the sequences that rank 0 names.

The head's KV cache uses rank 0's blocks, and is filled only when it is needed, from the hidden states that the last
stage keeps anyway. So nothing is lost while the head is off, and a cached prefix or a preemption is no special case.
"""

import time
from dataclasses import dataclass, field, replace
from math import prod

import numpy as np
import torch
from msgspec import structs
from numpy.typing import NDArray
from torch import Tensor

from ...comm.frames import BLOCK_SIZE, MtpChain, Span, Step, StepOutput
from ..backends.ops import indices
from ..mtp_head import NUM_SPARE_BLOCKS, MtpHead
from ..sampling.output_processor import OutputProcessor
from ..sampling.prompt_logprobs import step_slots
from ..sampling.sampler import SampleRequest
from ..scheduler.block_pool import num_blocks_for
from ..scheduler.cache_manager import Limits
from .trials import initial_latency, time_trials

_UNFILLED = -1
_MIN_CONFIDENCE = 0.05  # in a whole chain, below which another pass would be wasted
_TRIAL_ROWS = (1, 4)
_STALE_STEPS = 256  # without a pass. A head that once seemed too slow to use would otherwise never be timed again


@dataclass(eq=False)
class _Chain:
    sequence: int
    request: SampleRequest  # for the token after the sequence's known ones
    length: int  # at most
    block_table: list[int]
    tokens: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)

    @property
    def goes_on(self) -> bool:
        is_wanted = len(self.tokens) < self.length and self.tokens[-1] not in self.request.sampling.stop_ids
        return is_wanted and prod(self.confidences) >= _MIN_CONFIDENCE

    def span(self, start: int, end: int) -> Span:
        return Span(self.sequence, start, end, self.block_table[: num_blocks_for(end)])


class MtpProposer:
    """It knows what is in the head's KV cache, so make a new one for each epoch."""

    def __init__(self, head: MtpHead, processor: OutputProcessor, limits: Limits, context_limit: int) -> None:
        self._head, self._processor, self._limits, self._context_limit = head, processor, limits, context_limit
        # For each slot, the next token with which its row was computed. Sequences that share a block may differ in it.
        self._next_ids = np.full((limits.num_blocks + NUM_SPARE_BLOCKS) * BLOCK_SIZE, _UNFILLED, dtype=np.int32)
        self._trials = time_trials(head.trial, _TRIAL_ROWS)
        self._reset_latency()

    def add_chains(self, step: Step, output: StepOutput) -> StepOutput:
        """Call it for every step that the processor has taken, with that step's output."""
        self._next_ids[step_slots(step.spans)] = _UNFILLED
        self._num_idle_steps += 1
        if self._num_idle_steps == _STALE_STEPS:
            self._reset_latency()
        chains = self._propose(self._start_chains(step, output)) if step.mtp_requests else []
        found = [MtpChain(chain.sequence, chain.tokens, chain.confidences) for chain in chains]
        return structs.replace(output, mtp_chains=found, mtp_latency=self._latency.latency)

    def _start_chains(self, step: Step, output: StepOutput) -> list[_Chain]:
        spans = {span.sequence: span for span in step.spans}
        sampled = {sample.sequence for sample in output.samples}
        chains: list[_Chain] = []
        for asked in step.mtp_requests[:NUM_SPARE_BLOCKS]:
            span, request = spans.get(asked.sequence), self._processor.next_request(asked.sequence)
            if span is None or request is None or asked.sequence not in sampled:
                continue
            num_rows = len(request.tokens) - 1
            is_covered = num_rows == span.end and request.tokens[-1] == asked.next_draft
            length = min(asked.length, BLOCK_SIZE, self._context_limit - len(request.tokens))
            if length > 0 and num_rows <= span.end and not is_covered:
                table = [*span.block_table[: num_blocks_for(num_rows)], self._limits.num_blocks + len(chains)]
                chains.append(_Chain(asked.sequence, request, length, table))
        return chains

    @torch.inference_mode()
    def _propose(self, chains: list[_Chain]) -> list[_Chain]:
        """One pass for each token, of all the chains that go on."""
        started = time.perf_counter()
        chains, hidden = self._fill(chains)
        growing = chains
        while growing:
            assert hidden is not None
            requests = [replace(chain.request, drafts=chain.tokens) for chain in growing]
            logits = self._head.logits(hidden)
            found = self._head.sampler.propose(logits, requests, logits.shape[1])
            for chain, (token, confidence) in zip(growing, found, strict=True):
                chain.tokens.append(token)
                chain.confidences.append(confidence)
            self._latency.add(len(growing), time.perf_counter() - started)
            started, self._num_idle_steps = time.perf_counter(), 0
            rows = [row for row, chain in enumerate(growing) if chain.goes_on]
            if growing := [growing[row] for row in rows]:
                hidden = self._extend(growing, hidden.index_select(0, indices(rows, hidden.device)))
        return chains

    def _fill(self, chains: list[_Chain]) -> tuple[list[_Chain], Tensor | None]:
        """Computes the rows of known tokens that the cache lacks, up to a chunk of them beyond each chain's newest.

        Returns the chains that then lack none, and the output of their newest rows.
        """
        spans: list[Span] = []
        slots: list[int] = []
        ids: list[int] = []
        complete: dict[_Chain, int] = {}  # with its newest row
        budget = self._limits.chunk_size
        for chain in chains:
            next_ids = np.asarray(chain.request.tokens[1:])
            own = (np.array(chain.block_table)[:, None] * BLOCK_SIZE + np.arange(BLOCK_SIZE)).ravel()[: len(next_ids)]
            self._next_ids[own[-1]] = _UNFILLED  # its output is needed
            missing = np.flatnonzero(self._next_ids[own] != next_ids)
            if not len(taken := missing if len(missing) <= budget + 1 else missing[:budget]):
                continue
            budget = max(0, budget - len(taken))
            self._next_ids[own[taken]] = next_ids[taken]
            spans += [chain.span(start, end) for start, end in _runs(taken)]
            slots += own[taken].tolist()
            ids += next_ids[taken].tolist()
            if len(taken) == len(missing):
                complete[chain] = len(ids) - 1
        if not spans:
            return [], None
        hidden = self._head.forward(
            spans, torch.tensor(ids), self._head.normalize(self._processor.hidden_states(slots))
        )
        return list(complete), hidden.index_select(0, indices(list(complete.values()), hidden.device))

    def _extend(self, chains: list[_Chain], hidden: Tensor) -> Tensor:
        """A row for each chain's newest token. The head's last output stands for the model's hidden state."""
        ends = [len(chain.request.tokens) - 1 + len(chain.tokens) for chain in chains]
        spans = [chain.span(end - 1, end) for chain, end in zip(chains, ends, strict=True)]
        self._next_ids[step_slots(spans)] = _UNFILLED
        return self._head.forward(spans, torch.tensor([chain.tokens[-1] for chain in chains]), hidden)

    def _reset_latency(self) -> None:
        self._latency, self._num_idle_steps = initial_latency(self._trials), 0


def _runs(positions: NDArray[np.intp]) -> list[tuple[int, int]]:
    """The start and end of each run of consecutive positions."""
    return [(int(run[0]), int(run[-1]) + 1) for run in np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1)]
