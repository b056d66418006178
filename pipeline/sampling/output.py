"""The last stage's record of one sequence: what it has said, and when it ends."""

from array import array
from collections import defaultdict, deque
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

from torch import Tensor

from ...comm.frames import NewSequence, Span
from ...comm.messages import Delta, Ending, FinishReason, ModelMetadata, Token
from .grammar import Grammar
from .sampler import SampleRequest

_START = 0


class _State(NamedTuple):
    """A prefix of some stop. The text is in the state of the longest one that it ends with."""

    length: int
    matched: int  # the length of the longest whole stop that it ends with, or 0
    suffix: int  # the state of its longest proper suffix
    fallback: int  # the first state along `suffix` that goes on with a byte with which this one does not
    following: dict[int, int | list[bytes]]  # by next byte: its state, or the stops to build that from


class Stops:
    """An Aho-Corasick automaton that a job's sequences share. A state is built when a text first reaches it.

    The libraries search whole texts. A stream also needs to know how much of its end may yet become a stop.
    """

    def __init__(self, stops: list[str]) -> None:
        self._states = [_State(0, 0, _START, _START, _by_byte([stop.encode() for stop in stops], 0))]

    def length(self, state: int) -> int:
        return self._states[state].length

    def read(self, state: int, text: bytes) -> tuple[int, int]:
        """The state after `text`, and how far from its end the earliest stop that ends in it starts, or 0."""
        reach = 0
        if self._states[_START].following:
            for count, byte in enumerate(text, 1):
                state = self._next(state, byte)
                if matched := self._states[state].matched:
                    reach = max(reach, matched + len(text) - count)
        return state, reach

    def _next(self, state: int, byte: int) -> int:
        while byte not in (current := self._states[state]).following:
            if state == _START:
                return _START
            state = current.fallback
        if isinstance(target := current.following[byte], list):
            suffix = _START if state == _START else self._next(current.suffix, byte)
            target = current.following[byte] = self._add(target, current.length + 1, suffix)
        return target

    def _add(self, stops: list[bytes], length: int, suffix: int) -> int:
        shorter, following = self._states[suffix], _by_byte(stops, length)
        matched = length if length in map(len, stops) else shorter.matched
        fallback = shorter.fallback if shorter.following.keys() <= following.keys() else suffix
        self._states.append(_State(length, matched, suffix, fallback, following))
        return len(self._states) - 1


def _by_byte(stops: list[bytes], at: int) -> dict[int, int | list[bytes]]:
    groups: defaultdict[int, list[bytes]] = defaultdict(list)
    for stop in stops:
        if len(stop) > at:
            groups[stop[at]].append(stop)
    return {**groups}


class _Search:
    """One text's way through the automaton. Positions count bytes from its start."""

    def __init__(self, stops: Stops) -> None:
        self._stops = stops
        self._state = _START
        self.end = 0
        self.found: int | None = None  # where a stop starts that ends in the newest token
        self.settled = 0  # no stop can start before this any more

    def read(self, text: bytes) -> None:
        self._state, reach = self._stops.read(self._state, text)
        self.end += len(text)
        self.found = self.end - reach if reach else None
        self.settled = self.end - self._stops.length(self._state)


class _Held(NamedTuple):
    token: Token
    shown: range
    spelled: range


class StopFilter:
    """Holds back whole tokens while they may be part of a stop. What it lets through needs no further look.

    It searches the text as the reply shows it, and also with its special tokens spelled out. There a stop must hold
    a whole one, or a stop such as "|" would end a reply at something that its reader never sees.
    """

    def __init__(self, stops: Stops) -> None:
        self._shown = _Search(stops)
        self._spelled = _Search(stops)
        self._last_special = -1  # where it starts in the spelled text
        self._held: deque[_Held] = deque()

    def push(self, token: Token, shown: bytes, spelled: bytes) -> None:
        shown_at, spelled_at = self._shown.end, self._spelled.end
        self._shown.read(shown)
        if shown != spelled:
            self._last_special = spelled_at
            self._spelled.read(spelled[:-1])  # a stop that ends inside it does not count
            spelled = spelled[-1:]
        self._spelled.read(spelled)
        self._held.append(_Held(token, range(shown_at, self._shown.end), range(spelled_at, self._spelled.end)))

    def cut(self) -> tuple[list[Token], int] | None:
        """If the newest token completes a stop: the tokens that start before it, and the bytes to trim off the last."""
        shown, spelled = self._shown.found, self._spelled.found
        if spelled is not None and spelled > self._last_special:
            spelled = None
        if shown is None and spelled is None:
            return None
        for count, held in enumerate(self._held):
            places = ((held.shown, shown), (held.spelled, spelled))
            if before := [found - place.start for place, found in places if found is not None and found in place]:
                tokens = [earlier.token for earlier in islice(self._held, count)]
                kept = min(before)
                return ([*tokens, held.token], max(0, len(held.shown) - kept)) if kept else (tokens, 0)
        raise AssertionError("a stop starts in a token that was released")

    def release(self) -> list[Token]:
        """The tokens that no stop can reach any more."""
        held, shown, spelled = self._held, self._shown.settled, self._spelled.settled
        tokens: list[Token] = []
        while held and held[0].shown.stop <= shown and held[0].spelled.stop <= spelled:
            tokens.append(held.popleft().token)
        return tokens

    def flush(self) -> list[Token]:
        tokens = [held.token for held in self._held]
        self._held.clear()
        return tokens


# With nobody reading along, a delivery serves only to show progress and to save work after a failure.
_UNWATCHED_TOKENS = 32


class Output:
    def __init__(
        self, new_sequence: NewSequence, metadata: ModelMetadata, grammar: Grammar | None, stops: Stops | None = None
    ) -> None:
        """`stops` is the job's automaton, if it has one to share."""
        state = new_sequence.state
        self.job = new_sequence.job
        self.sampling = new_sequence.sampling
        self.tokens = array("i", [*state.prompt, *state.generated])  # a tenth of a list's size, and numpy reads it
        self.ending: Ending | None = None
        self.grammar = grammar
        self._index, self._choice = state.index, state.choice
        self._prompt_length, self._max_tokens = len(state.prompt), state.max_tokens
        self._card = metadata
        self._stops = StopFilter(stops or Stops(self.sampling.stop))
        self._number = state.delivered
        self._ready: list[Token] = []
        if self.sampling.score_prompt and self._number == 0:
            self._ready.append(Token(self.tokens[0], None, []))

    def will_sample(self, computed: int) -> bool:
        return computed >= len(self.tokens) and self._generated < self._max_tokens

    def unscored(self, computed: int) -> range:
        """The prompt's positions that still need a score, among those that `computed` tokens predict."""
        if not self.sampling.score_prompt:
            return range(0)
        return range(self._number + len(self._ready), min(computed + 1, self._prompt_length))

    def add_scores(self, tokens: list[Token]) -> None:
        self._ready += tokens

    def refutes(self, span: Span) -> bool:
        """Whether the span was built on a draft that has since proved wrong.

        Rank 0 corrects a draft only behind all that it built on it, so until then nothing is sampled. The span that
        follows a wrong draft therefore starts past the known tokens, or on another token than the last of them.
        """
        if len(span.drafts) < span.end - span.start:
            return False
        return self.tokens[span.start :].tolist() != span.drafts[:1]

    def next_draws(self, drafts: list[int], has_time: Callable[[], bool] = lambda: True) -> list[SampleRequest]:
        """How to sample now that every known token is computed, and then after each draft, should it hold.

        A sequence that generates nothing has no draws, and ends. A grammar looks ahead only while it `has_time`.
        """
        grammar = self.grammar
        if self._generated >= self._max_tokens:
            self._end("length", [])
            return []
        masks: list[Tensor | None] = [grammar.allowed()] if grammar else [None] * (1 + len(drafts))
        if grammar and drafts:
            ahead = grammar.ahead(drafts)
            while has_time() and (mask := next(ahead, None)) is not None:
                masks.append(mask)
        return [
            SampleRequest(self.sampling, self._choice, self.tokens, self._prompt_length, mask, drafts[:count])
            for count, mask in enumerate(masks)
        ]

    def add_sample(self, token: Token) -> None:
        self.tokens.append(token.id)
        text = self._card.generated_bytes(token.id)
        self._stops.push(token, text, self._card.token_bytes[token.id])
        cut = self._stops.cut() if self._generated > self.sampling.min_tokens else None
        if token.id in self.sampling.stop_ids:
            held = self._stops.flush()
            # A stop string that ends in this token may also take text from those before it.
            starts_earlier = cut is not None and len(cut[0]) - (cut[1] > 0) < len(held) - 1
            self._end("stop", *(cut if cut and starts_earlier else (held, len(text))))
        elif cut:
            self._end("stop", *cut)
        elif self.grammar and self.grammar.advance(token.id):
            self._end("stop", self._stops.flush())
        elif self._generated >= self._max_tokens:
            self._end("length", self._stops.flush())
        else:
            self._ready += self._stops.release()

    def take_delta(self) -> Delta | None:
        if self.ending is None and len(self._ready) < (1 if self.sampling.stream else _UNWATCHED_TOKENS):
            return None
        delta = Delta(self.job, self._index, self._number, self._ready, self.ending)
        self._number += len(self._ready)
        self._ready = []
        return delta

    @property
    def _generated(self) -> int:
        return len(self.tokens) - self._prompt_length

    def _end(self, reason: FinishReason, tokens: list[Token], trim: int = 0) -> None:
        self._ready += tokens
        self.ending = Ending(reason, self._generated, trim)
