"""A job in memory: its state, its output tokens and its lane in the queue. No store, no sockets, no clock."""

import hmac
import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, pairwise, repeat
from typing import Literal

from msgspec import Struct, msgpack
from msgspec.structs import replace

from ...comm.messages import Delta, Ending, Lease, SequenceState, Token
from ..access import OPERATORS
from ..errors import Problem
from .job_spec import JobSpec
from .model import RegisteredModel

Status = Literal["submitted", "running", "finished", "failed", "cancelled"]
ENDED: tuple[Status, ...] = ("finished", "failed", "cancelled")

# A lane of the queue holds jobs of one size class and one kind: OpenAI calls, watched jobs, or other jobs.
Lane = int | None  # stored with each job. None stands for every lane but `BATCH_LANE`
BATCH_LANE = 0
_NUM_SIZE_CLASSES = 8  # each four times the one before
BACKGROUND_LANES, WATCHED_LANES, ATTACHED_LANES = (range(first, first + _NUM_SIZE_CLASSES) for first in (10, 20, 30))
_PROMPT_TOKENS_PER_NEW = 16  # prefilling so many takes about as long as decoding one
_LIKELY_TOKENS = 256  # the assumed length of a reply whose length is open


class Tokens:
    """An append-only list of tokens. One thread may extend it while others read what was already there.

    It is packed in arrays: as objects, a token would take 190 bytes and each alternative 130 more.
    """

    __slots__ = ("ends", "ids", "ranks", "scores", "with_logprobs", "with_ranks")

    def __init__(self, with_logprobs: bool, with_ranks: bool = False) -> None:
        self.with_logprobs = with_logprobs or with_ranks
        self.with_ranks = with_ranks
        self.ranks = array("I")
        self.ids = array("I")
        # For each token: its logprob, then each alternative's id and logprob. Workers compute these in float32 too.
        self.scores = array("f")
        self.ends = array("I", [0])  # of each token's scores

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, part: slice) -> list[Token]:
        start, end, _ = part.indices(len(self))
        if not self.with_logprobs:
            return [Token(id, None, []) for id in self.ids[start:end]]
        rows = (self.scores[first:last].tolist() for first, last in pairwise(self.ends[start : end + 1]))
        return list(map(_token, self.ids[start:end], rows, self.ranks[start:end] if self.with_ranks else repeat(0)))

    def extend(self, tokens: list[Token]) -> None:
        for token in tokens if self.with_logprobs else ():
            self.scores.append(math.nan if token.logprob is None else token.logprob)
            self.scores.extend(chain.from_iterable(token.top))
            self.ends.append(len(self.scores))
        if self.with_ranks:
            self.ranks.extend([token.rank for token in tokens])
        self.ids.extend([token.id for token in tokens])


def _token(id: int, row: list[float], rank: int) -> Token:
    top = list(zip(map(int, row[1::2]), row[2::2], strict=True))
    return Token(id, None if math.isnan(row[0]) else row[0], top, rank)


class _Packed(Struct, array_like=True):
    """A `SequenceOutput` as it is stored."""

    ids: bytes
    scores: bytes
    ends: bytes
    ending: Ending | None
    logprob: float
    ranks: bytes = b""


class _Transcript(Struct):
    outputs: dict[int, _Packed]


@dataclass(slots=True)
class SequenceOutput:
    tokens: Tokens
    ending: Ending | None = None
    logprob: float = 0.0  # the sum over its generated tokens, by which `best_of` chooses

    def packed(self) -> _Packed:
        tokens = self.tokens
        ids, scores, ends = bytes(tokens.ids), bytes(tokens.scores), bytes(tokens.ends[1:])
        return _Packed(ids, scores, ends, self.ending, self.logprob, bytes(tokens.ranks))


def _new_output(spec: JobSpec) -> SequenceOutput:
    return SequenceOutput(Tokens(spec.logprobs, with_ranks=spec.prompt_logprobs is not None))


class Log:
    """The order in which a job's output came, read as an append-only list of deltas without repeats."""

    def __init__(self, job: str = "", outputs: list[SequenceOutput] | None = None) -> None:
        self._job = job
        self._outputs = outputs or []
        self._indices, self._starts = array("H"), array("I")
        self._ends = array("I")  # an ending counts as one more token

    def __len__(self) -> int:
        return len(self._ends)

    @property
    def last_index(self) -> int:
        return self._indices[-1]

    def note(self, index: int, start: int) -> None:
        """Records that a sequence's output has grown from `start` tokens, or has ended."""
        output = self._outputs[index]
        self._indices.append(index)
        self._starts.append(start)
        self._ends.append(len(output.tokens) + (output.ending is not None))  # last, for readers on other threads

    def read(self, first: int, end: int, most_tokens: int = 2**32) -> Iterator[Delta]:
        """Those entries, with any that has over `most_tokens` cut into several."""
        for entry in range(first, end):
            index, start, stop = self._indices[entry], self._starts[entry], self._ends[entry]
            output = self._outputs[index]
            ending = output.ending if stop > len(output.tokens) else None
            stop -= ending is not None
            while stop - start > most_tokens:
                yield Delta(self._job, index, start, output.tokens[start : start + most_tokens])
                start += most_tokens
            yield Delta(self._job, index, start, output.tokens[start:stop], ending)


@dataclass(eq=False, kw_only=True)
class Job:
    """Only the core's thread changes it. Other threads read `status` first, and read output only from `log`."""

    id: str
    model: str | None  # None until there is a model to default to
    created: float
    owner: str = OPERATORS
    status: Status = "submitted"
    epoch: int | None = None  # that holds its lease
    batch: str | None = None
    attached: bool = False  # an OpenAI call: it is cancelled if its caller disconnects
    watched: bool = False  # someone has waited for its end, or read its events
    promoted: bool = False  # it was watched only after it had been leased
    result: bytes | None = None  # the reply, as JSON or as a blob's id
    problem: Problem | None = None
    log: Log = field(default_factory=Log)
    outputs: list[SequenceOutput] = field(default_factory=list)
    open: set[int] = field(default_factory=set)  # sequences that have not ended
    first_output: tuple[float, int] | None = None  # when it came, and the tokens generated by then
    made_by: RegisteredModel | None = None  # reads its output, even once the name has other weights
    _spec: JobSpec | None = None

    @property
    def ended(self) -> bool:
        return self.status in ENDED

    @property
    def interactive(self) -> bool:
        return self.attached or self.watched

    @property
    def has_events(self) -> bool:
        """Whether readers may come, or come back, for its events. Only a job from POST /jobs has them."""
        return self.batch is None and not self.attached

    @property
    def checked(self) -> bool:
        return self._spec is not None

    @property
    def spec(self) -> JobSpec:
        assert self._spec is not None, f"job {self.id} has not been checked yet"
        return self._spec

    @property
    def lane(self) -> int:
        return lane_of(self, self._spec)

    @property
    def num_generated(self) -> int:
        return sum(map(self.num_generated_by, range(len(self.outputs))))

    def num_generated_by(self, sequence: int) -> int:
        output = self.outputs[sequence]
        return output.ending.generated if output.ending else max(0, len(output.tokens) - self.spec.num_scored(sequence))

    def set_spec(self, spec: JobSpec | None) -> None:
        self._spec, self.made_by = spec, None
        self.outputs = [_new_output(spec) for _ in range(spec.num_sequences)] if spec else []
        self.log = Log(self.id, self.outputs)
        self.open = set(range(len(self.outputs)))

    def record(self, delta: Delta) -> bool:
        """Appends what is new in a delta, if anything. One that would leave a gap is ignored and asked for again."""
        if delta.index not in self.open:
            return False
        output = self.outputs[delta.index]
        have = len(output.tokens)
        fresh = delta.tokens[have - delta.number :]
        if delta.number > have or not (fresh or delta.ending):
            return False
        output.tokens.extend(fresh)
        output.logprob += sum(
            token.logprob or 0.0 for token in fresh[max(0, self.spec.num_scored(delta.index) - have) :]
        )
        output.ending = delta.ending
        if delta.ending is not None:
            self.open.remove(delta.index)
        self.log.note(delta.index, have)
        return True

    def transcript(self) -> bytes:
        """Its output, serialised for the store."""
        outputs = enumerate(self.outputs)
        return msgpack.encode(_Transcript({index: it.packed() for index, it in outputs if it.tokens or it.ending}))

    def restore(self, transcript: bytes) -> None:
        found: _Transcript | list[Delta] = msgpack.decode(transcript, type=_Transcript | list[Delta])
        if isinstance(found, list):  # as release 0.1.0 stored it
            for delta in found:
                self.record(delta)
            return
        for index, stored in found.outputs.items():
            output = self.outputs[index]
            output.tokens.ids.frombytes(stored.ids)
            output.tokens.scores.frombytes(stored.scores)
            output.tokens.ends.frombytes(stored.ends)
            output.tokens.ranks.frombytes(stored.ranks)
            output.ending, output.logprob = stored.ending, stored.logprob
            self.log.note(index, 0)
        self.open = {index for index in self.open if self.outputs[index].ending is None}

    def wanted(self) -> list[tuple[str, int, int]]:
        """Each sequence's next token number. A complete job names one, so the last stage asks until it ends."""
        return [(self.id, index, len(self.outputs[index].tokens)) for index in self.open or [self.log.last_index]]

    def lease(self, max_length: int, stream: bool = False, owner_key: bytes = b"") -> Lease:
        """Its unfinished sequences, for a pipeline in which a sequence can have `max_length` tokens.

        Workers see only a digest of its owner, from which they cannot guess the name without `owner_key`.
        """
        spec = self.spec
        sequences = [
            SequenceState(
                index=index,
                choice=index % spec.num_choices if spec.seeded else index,
                prompt=spec.prompt_of(index).ids,
                max_tokens=min(spec.max_tokens, max_length - len(spec.prompt_of(index).ids)),
                generated=self.outputs[index].tokens.ids[spec.num_scored(index) :].tolist(),
                delivered=len(self.outputs[index].tokens),
                prompt_index=index // spec.num_choices,
            )
            for index in sorted(self.open)
        ]
        sampling = replace(spec.sampling, stream=spec.sampling.stream or self.has_events or stream)
        owner = "" if self.owner == OPERATORS else hmac.digest(owner_key, self.owner.encode(), "sha256")[:16].hex()
        return Lease(self.id, sampling, sequences, self.batch is not None, self.interactive, owner)

    def min_cache_tokens(self) -> int:
        """The KV cache that its longest sequence needs, including what earlier epochs have generated."""
        spec = self.spec
        held = (len(spec.prompt_of(i).ids) + len(self.outputs[i].tokens) - spec.num_scored(i) for i in self.open)
        return max(spec.min_cache_tokens, max(held, default=0) + spec.open_ended)


def lane_of(job: Job, spec: JobSpec | None) -> int:
    if job.batch is not None or spec is None:
        return BATCH_LANE  # an unchecked job is in no queue yet
    # A running job stays in its lane, or watching one after another would get them all leased.
    lanes = ATTACHED_LANES if job.attached else WATCHED_LANES if job.watched and not job.promoted else BACKGROUND_LANES
    # A caller waits for the first token, and clients send a large `max_tokens` as a matter of course.
    new = spec.max_tokens
    if lanes is not BACKGROUND_LANES or spec.open_ended:
        new = min(new, _LIKELY_TOKENS)
    # A few jobs of several sequences fill a lane. Counted double, they are a class above one sequence of their length.
    num_sequences = spec.num_sequences * min(2, spec.num_sequences)
    size = spec.num_prompt_tokens * spec.num_choices // _PROMPT_TOKENS_PER_NEW + num_sequences * max(1, new)
    return lanes[min((size.bit_length() - 1) // 2, _NUM_SIZE_CLASSES - 1)]
