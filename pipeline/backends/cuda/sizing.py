"""How large a KV cache a card has room for, beside the largest step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ....comm.frames import Span
from ....comm.messages import MAX_ALTERNATIVES, SamplingParams
from ...model.batch import Batch
from ...model.cache import CacheShape
from ...model.runner import Runner
from ...model.selfcheck import filled_cache
from ...sampling.prompt_logprobs import LOGIT_ROWS
from ...sampling.sampler import SampleRequest, describe, sample
from ...scheduler.block_pool import num_blocks_for
from .card import Card

# The kernel's memory does not depend on the context. Plain attention's does, and is tried only this far.
_TRIAL_CONTEXT = 8192
_PEAK_FACTOR = 1.5  # steps of many sizes cut the allocator's memory into pieces that fit worse
_RESERVE = 1 << 30  # for graphs, NCCL and activations on their way
_SHARDS_RESERVE = 2 << 30  # for the shards' own NCCL group, which takes its buffers only after the cache is sized
_SHARE = 0.95


def reserve(shards: int) -> int:
    """The bytes on each card that neither weights, cache nor steps may take."""
    return _RESERVE + (_SHARDS_RESERVE if shards > 1 else 0)


@dataclass(frozen=True, kw_only=True)
class Trial:
    """The largest step that a stage will be given."""

    runner: Runner
    shapes: Sequence[CacheShape]
    blank: Tensor  # a valid input, with a row for each prompt token and each decode
    context_limit: int
    head: Callable[[Tensor], Tensor] | None  # on the last stage

    def tokens_that_fit(self, card: Card, shards: int) -> int:
        kept: list[int] = []
        memory = card.measure(lambda: kept.append(self._run()))
        token_bytes = sum(shape.token_bytes for shape in self.shapes) + kept[0]
        return max(0, int((memory.free - _PEAK_FACTOR * memory.peak - reserve(shards)) * _SHARE)) // token_bytes

    @torch.inference_mode()
    def _run(self) -> int:
        """Returns the bytes that the stage keeps for each token, besides keys and values."""
        device = self.blank.device
        cache = filled_cache(self.shapes, 1, device, 0)
        hidden = self.runner.run(self.blank, Batch(self._spans(), device), cache)
        if self.head is None:
            return 0
        logits = self.head(hidden[:1].repeat(LOGIT_ROWS, 1)).float()
        logprobs = logits.log_softmax(dim=-1)
        costliest = SampleRequest(SamplingParams(seed=0, top_p=0.5), 0, [0], 1)
        describe(logprobs, sample(logits, [costliest] * LOGIT_ROWS), min(MAX_ALTERNATIVES, logits.shape[1]))
        return hidden[0].nbytes  # `PromptScores` keeps each slot's output

    def _spans(self) -> list[Span]:
        """Only memory matters, so one block stands for all."""
        rows, end = len(self.blank), min(self.context_limit, _TRIAL_CONTEXT)
        blocks = [0] * num_blocks_for(end)
        return [Span(0, end - min(end, rows - done), end, blocks) for done in range(0, rows, end)]
