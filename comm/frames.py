"""What stages say to each other round the ring."""

from typing import NamedTuple

from msgspec import Struct

from .messages import SamplingParams, SequenceState

BLOCK_SIZE = 16  # tokens in one block of the KV cache


class StateSlot(NamedTuple):
    position: int  # it holds the recurrent state of all the tokens before this
    slot: int


class Span(Struct, frozen=True, array_like=True, gc=False):
    """One sequence's share of a step: the positions from `start` up to `end`, as consecutive rows.

    A probe may leave out all after `drafts`. Windows then use `block_table`, and its state is in the slot `sequence`.
    """

    sequence: int
    start: int
    end: int
    block_table: list[int]  # position p lives in `block_table[p // BLOCK_SIZE]`; covers every position below `end`
    drafts: list[int] = []  # the ids of its last rows, if those are draft tokens
    window_table: list[int] = []  # for layers with a window: their blocks for the end of `block_table`
    state: int | None = None  # the slot with its recurrent state at `start`, unless that is 0
    checkpoints: list[StateSlot] = []  # where to write its state, in order. The last is at `end`
    # Only in transit, where the two tables hold just their new ends: how many blocks of the sequence's previous
    # `block_table` come first, and the range of its previous `window_table` that does.
    reused: tuple[int, int, int] | None = None


class NewSequence(Struct, frozen=True):
    """A sequence's settings and ids, which travel once, with its first span."""

    sequence: int
    job: str
    sampling: SamplingParams
    state: SequenceState
    num_cached: int = 0  # of its prompt's tokens, those that the prefix cache had
    owner: str = ""  # as in its `Lease`


class StepLatency(Struct, frozen=True, array_like=True, gc=False):
    """A linear model of the seconds that a step takes on one stage or link, fitted to recent steps."""

    fixed: float = 0.0
    per_row: float = 0.0
    per_sample: float = 0.0  # more, for a row that is sampled

    def seconds(self, num_rows: float, num_samples: float) -> float:
        return self.fixed + self.per_row * num_rows + self.per_sample * num_samples


class Timing(Struct, frozen=True, array_like=True):
    """What each stage writes into a step as it passes."""

    latencies: list[StepLatency] = []  # by rank
    stage_seconds: float = 0.0  # spent at the stages after rank 0. The rest of its round trip was network time.


class MtpRequest(Struct, frozen=True, array_like=True, gc=False):
    """Asks the last stage's MTP head for the tokens that follow those which this step samples for a sequence."""

    sequence: int
    length: int  # at most
    next_draft: int | None = None  # that follows the span in a later step. If it is accepted too, none are wanted


class Step(Struct, frozen=True, tag=True):
    """One micro-batch on its way from rank 0 to the last stage. Activations go with it unless it has no spans."""

    number: int
    spans: list[Span]
    new_sequences: list[NewSequence] = []
    cancelled_jobs: list[str] = []
    timing: Timing = Timing()
    mtp_requests: list[MtpRequest] = []


class Sample(Struct, frozen=True, array_like=True, gc=False):
    sequence: int
    token: int | None  # None once the sequence has ended


class MtpChain(Struct, frozen=True, array_like=True):
    """What the MTP head proposes after a sequence's last sample in this step."""

    sequence: int
    tokens: list[int]
    confidences: list[float]


class StepOutput(Struct, frozen=True, tag=True):
    """The last stage's answer to a step, for rank 0."""

    number: int
    samples: list[Sample]  # in order; a sequence whose drafts were accepted has several
    timing: Timing = Timing()
    mtp_chains: list[MtpChain] = []
    mtp_latency: StepLatency | None = None  # of one pass, with a row for each sequence. None if there is no head


class RingLimits(Struct, frozen=True, tag=True):
    """Goes round once before the first step: it shows that every edge works, and finds the smallest limits."""

    num_blocks: int
    max_num_sequences: int
    chunk_size: int


Frame = Step | StepOutput | RingLimits
