"""The LM head as replays of CUDA graphs: the final norm, the matmul and any scaling or soft cap are one launch."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ...slow_paths import NoFastPath
from ..verify import KERNEL_LIMITS, noise, row_errors, verify
from .platform import Work
from .sizes import head_sizes


class GraphHead:
    """More rows than the largest graph's run eagerly, in a step that is long enough to hide the launches."""

    def __init__(self, eager: Callable[[Tensor], Tensor], hidden: Tensor, capture: Callable[[Work], Work]) -> None:
        """`hidden` has a row for each sequence. `capture` has its own pool, or it would spoil the layers' output."""
        self.num_replays = 0
        self._eager = eager
        self._sizes = head_sizes(len(hidden))
        self._hidden = hidden.new_zeros(self._sizes[-1], hidden.shape[1])
        # The largest first, so that the others fit in the memory of its intermediate results.
        self._graphs = {size: capture(partial(eager, self._hidden[:size])) for size in reversed(self._sizes)}

    @torch.inference_mode()
    def __call__(self, hidden: Tensor) -> Tensor:
        """The result of a replay is good only until the next one."""
        rows = len(hidden)
        if rows > self._sizes[-1] or hidden.shape[1] != self._hidden.shape[1]:
            return self._eager(hidden)
        self._hidden[:rows].copy_(hidden)  # what earlier steps left after these affects no other row
        self.num_replays += 1
        return self._graphs[next(size for size in self._sizes if size >= rows)]()[:rows]

    def verify(self) -> None:
        """Replays each graph on rows that it was not recorded with."""
        for size in self._sizes:
            hidden = noise((size, self._hidden.shape[1]), size).to(self._hidden)
            actual, expected = self(hidden), self._eager(hidden)
            if not expected.isfinite().all():
                raise NoFastPath("the head's output is not finite")
            verify(row_errors(actual, expected).max(), KERNEL_LIMITS[self._hidden.dtype])
