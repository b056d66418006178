"""What a row of activations holds besides hidden states, in models whose layers are given more of each token.

    | hidden states | inputs of the last layer | … | inputs of the first layer | shared keys and values |

So every layer maps rows to rows, and can be checked or compiled alone. Only the first stage holds the weights that make
per-layer inputs, and a stage sends on only the columns that later layers need.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

Place = int | str  # of an argument in a layer's call: its index or its keyword


@dataclass(frozen=True, slots=True)
class Columns:
    """Where one tensor lies in the rows."""

    start: int
    shape: tuple[int, ...]  # without its axis of rows
    axis: int

    @classmethod
    def like(cls, tensor: Tensor, axis: int, start: int) -> "Columns":
        return cls(start, (*tensor.shape[:axis], *tensor.shape[axis + 1 :]), axis)

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape)

    def of(self, rows: Tensor) -> Tensor:
        """A view of [1, rows, width], in the shape that the model gives this tensor."""
        return rows[0, :, self.start : self.end].view(-1, *self.shape).movedim(0, self.axis)


SharedStates = dict[str, tuple[Columns, ...]]  # entries of the model's `KVSharingDict`


@dataclass(frozen=True)
class RowLayout:
    """Each mapping is by layer."""

    hidden_size: int
    inputs: Sequence[Mapping[Place, Columns]]
    reads: Mapping[int, SharedStates]
    writes: Mapping[int, SharedStates]

    @cached_property
    def width(self) -> int:
        shared = (each.end for states in self.writes.values() for entry in states.values() for each in entry)
        return max(shared, default=self.input_width(0))

    def input_width(self, first: int) -> int:
        """Of the rows that are sent to a stage which starts at this layer. After the last, only hidden states."""
        return max((each.end for inputs in self.inputs[first:] for each in inputs.values()), default=self.hidden_size)
