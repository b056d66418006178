"""What stages say to each other round the ring."""

from msgspec import Struct

from .messages import Resume, Sampling

BLOCK_SIZE = 16  # tokens in one block of the KV cache


class Span(Struct, frozen=True, array_like=True, gc=False):
    """One sequence's share of a step: the positions from `start` up to `end`, as consecutive rows."""

    sequence: int
    start: int
    end: int
    blocks: list[int]  # position p lives in `blocks[p // BLOCK_SIZE]`; covers every position below `end`


class Opening(Struct, frozen=True):
    """A sequence's settings and ids, which travel once, with its first span."""

    sequence: int
    job: str
    sampling: Sampling
    resume: Resume


class Step(Struct, frozen=True, tag=True):
    """One batch on its way from rank 0 to the last stage. Activations go with it unless it has no spans."""

    number: int
    spans: list[Span]
    openings: list[Opening] = []
    closings: list[str] = []  # cancelled jobs


class Sample(Struct, frozen=True, array_like=True, gc=False):
    sequence: int
    token: int | None  # None once the sequence has ended


class Outcome(Struct, frozen=True, tag=True):
    """The last stage's answer to a step, for rank 0."""

    number: int
    samples: list[Sample]


class Survey(Struct, frozen=True, tag=True):
    """Goes round once before the first step: it proves the ring whole and finds the smallest limits."""

    blocks: int
    sequences: int
    chunk: int


Frame = Step | Outcome | Survey
