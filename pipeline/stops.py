"""Stop strings, matched on bytes so that it does not matter where tokens or characters end."""

from collections import defaultdict, deque
from itertools import islice
from typing import NamedTuple

from ..comm.messages import Token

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
