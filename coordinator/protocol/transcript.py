"""A job's output in packed arrays. As objects, a token would take 190 bytes and each alternative 130 more."""

import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, pairwise

from msgspec import Struct, msgpack

from ...comm.messages import Delta, Ending, Token


class Tokens:
    """A list of tokens that only grows. One thread may extend it while others read what was already there."""

    __slots__ = ("ends", "ids", "scores", "with_logprobs")

    def __init__(self, with_logprobs: bool) -> None:
        self.with_logprobs = with_logprobs
        self.ids = array("I")
        # For each token: its logprob, then each alternative's id and logprob. Workers compute these in float32 too.
        self.scores = array("f")
        self.ends = array("I", [0])  # of each token's scores

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[Token]:
        return iter(self[:])

    def __getitem__(self, part: slice) -> list[Token]:
        start, end, _ = part.indices(len(self))
        if not self.with_logprobs:
            return [Token(id, None, []) for id in self.ids[start:end]]
        rows = (self.scores[first:last].tolist() for first, last in pairwise(self.ends[start : end + 1]))
        return [_token(id, row) for id, row in zip(self.ids[start:end], rows, strict=True)]

    def extend(self, tokens: list[Token]) -> None:
        for token in tokens if self.with_logprobs else ():
            self.scores.append(math.nan if token.logprob is None else token.logprob)
            self.scores.extend(chain.from_iterable(token.top))
            self.ends.append(len(self.scores))
        self.ids.extend([token.id for token in tokens])


def _token(id: int, row: list[float]) -> Token:
    return Token(id, None if math.isnan(row[0]) else row[0], list(zip(map(int, row[1::2]), row[2::2], strict=True)))


@dataclass(slots=True)
class SequenceOutput:
    tokens: Tokens
    ending: Ending | None = None
    logprob: float = 0.0  # the sum over its generated tokens, by which `best_of` chooses


class Log:
    """The order in which a job's output came, read as a list of deltas that only grows and repeats nothing."""

    def __init__(self, job: str = "", outputs: list[SequenceOutput] | None = None) -> None:
        self._job = job
        self._outputs = outputs or []
        self._indices, self._starts = array("H"), array("I")
        self._ends = array("I")  # an ending counts as one more token

    def __len__(self) -> int:
        return len(self._ends)

    def __iter__(self) -> Iterator[Delta]:
        return self.read(0, len(self))

    def __getitem__(self, part: slice) -> list[Delta]:
        return list(self.read(*part.indices(len(self))[:2]))

    @property
    def last_index(self) -> int:
        return self._indices[-1]

    def note(self, index: int, start: int) -> None:
        """That sequence's output has grown from `start` tokens, or has ended."""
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


class _Stored(Struct, array_like=True):
    ids: bytes
    scores: bytes
    ends: bytes
    ending: Ending | None
    logprob: float


class _Transcript(Struct):
    outputs: dict[int, _Stored]


def write_transcript(outputs: list[SequenceOutput]) -> bytes:
    def stored(output: SequenceOutput) -> _Stored:
        tokens = output.tokens
        return _Stored(bytes(tokens.ids), bytes(tokens.scores), bytes(tokens.ends[1:]), output.ending, output.logprob)

    return msgpack.encode(_Transcript({n: stored(it) for n, it in enumerate(outputs) if it.tokens or it.ending}))


def read_transcript(transcript: bytes, outputs: list[SequenceOutput], log: Log) -> list[Delta]:
    """Fills empty outputs and their log. Version 0.1.0 stored deltas, which are returned for the job to record."""
    found: _Transcript | list[Delta] = msgpack.decode(transcript, type=_Transcript | list[Delta])
    if isinstance(found, list):
        return found
    for index, stored in found.outputs.items():
        output = outputs[index]
        output.tokens.ids.frombytes(stored.ids)
        output.tokens.scores.frombytes(stored.scores)
        output.tokens.ends.frombytes(stored.ends)
        output.ending, output.logprob = stored.ending, stored.logprob
        log.note(index, 0)
    return []
