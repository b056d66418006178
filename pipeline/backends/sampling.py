"""What a backend's sampling kernels are given: a step's settings, as tables that reach the device in one copy.

A field that ends in `_start` or `_end` is a place in `SamplingTables.words`. The fields' types are spelled
as both numpy and `struct` read them.
"""

from array import array
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

NONE = -1  # in a field that names a row or a place

# For each row of logits.
SETTINGS = np.dtype(
    [
        ("key", "q"),  # of its noise
        ("temperature", "f"),  # 0 if it is greedy
        ("top_k", "i"),  # 0 keeps all
        ("top_p", "f"),
        ("min_p", "f"),
        ("processors", "i"),  # its row in that table, or NONE
    ]
)
# For each row whose logits are changed before it is sampled.
PROCESSORS = np.dtype(
    [
        ("row", "i"),  # of the logits
        ("slot", "i"),  # its row of the token counts, or NONE if it has no penalty
        ("repetition_penalty", "f"),
        ("frequency_penalty", "d"),
        ("presence_penalty", "d"),
        ("drafts_start", "i"),  # ids that count as generated, for this row alone
        ("drafts_end", "i"),
        ("bias_start", "i"),  # pairs of a distinct id and the float32 to add to its logit
        ("bias_end", "i"),
        ("mask_start", "i"),  # a bit for each id, set if it is allowed; or NONE
    ]
)
# For each row of the token counts that lacks some ids.
UPDATES = np.dtype(
    [
        ("slot", "i"),
        ("is_new", "i"),  # it held another sequence's counts
        ("prompt_start", "i"),
        ("generated_start", "i"),
        ("generated_end", "i"),
    ]
)

Words: TypeAlias = "NDArray[np.int32] | array[int]"  # contiguous, of 32 bits each


class SamplingTables(NamedTuple):
    settings: NDArray[np.void]
    processors: NDArray[np.void]
    updates: NDArray[np.void]
    words: list[Words]  # to be joined


class SamplingKernels(Protocol):
    """They take logits of any float dtype and leave them unchanged. Nothing waits for the device."""

    def sample(
        self, logits: Tensor, tables: SamplingTables, counts: Tensor, with_confidence: bool
    ) -> tuple[Tensor, Tensor]:
        """Each row's id, and if asked its share of the softmax of the noisy logits.

        `counts` is int32 [slots, vocabulary]. The kernels alone write and read it. Ids beyond it are ignored.
        """

    def logprobs(self, logits: Tensor, ids: Tensor, num_alternatives: int, floor: float, with_ranks: bool) -> Tensor:
        """Float32 rows of: the id, its logprob, the likeliest ids, their logprobs, and if asked the id's rank."""
