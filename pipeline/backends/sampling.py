"""What a backend's sampling kernels are given: a step's settings, as tables that reach the device in one copy.

A field that ends in `_start` or `_end` is a place in `SamplingTables.words`.
"""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

NONE = -1  # in a field that names a row or a place

# For each row of logits.
SETTINGS = np.dtype(
    [
        ("key", "i8"),  # of its noise
        ("temperature", "f4"),  # 0 if it is greedy
        ("top_k", "i4"),  # 0 keeps all
        ("top_p", "f4"),
        ("min_p", "f4"),
        ("processors", "i4"),  # its row in that table, or NONE
    ]
)
# For each row whose logits are changed before it is sampled.
PROCESSORS = np.dtype(
    [
        ("row", "i4"),  # of the logits
        ("slot", "i4"),  # its row of the token counts, or NONE if it has no penalty
        ("repetition_penalty", "f4"),
        ("frequency_penalty", "f8"),
        ("presence_penalty", "f8"),
        ("drafts_start", "i4"),  # ids that count as generated, for this row alone
        ("drafts_end", "i4"),
        ("bias_start", "i4"),  # pairs of a distinct id and the float32 to add to its logit
        ("bias_end", "i4"),
        ("mask_start", "i4"),  # a bit for each id, set if it is allowed; or NONE
    ]
)
# For each row of the token counts that lacks some ids.
UPDATES = np.dtype(
    [
        ("slot", "i4"),
        ("is_new", "i4"),  # it held another sequence's counts
        ("prompt_start", "i4"),
        ("generated_start", "i4"),
        ("generated_end", "i4"),
    ]
)


class SamplingTables(NamedTuple):
    settings: NDArray[np.void]
    processors: NDArray[np.void]
    updates: NDArray[np.void]
    words: list[NDArray[np.int32]]  # to be joined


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
