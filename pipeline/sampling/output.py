"""The last stage's state for one sequence: its tokens, its stop strings, and when it finishes."""

from array import array
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec import msgpack
from torch import Tensor

from ...comm.frames import NewSequence, Span
from ...comm.messages import Delta, Ending, FinishReason, ModelMetadata, Token
from .grammar import Grammar
from .sampler import SampleRequest

_START = 0
_UNSTREAMED_TOKENS = 32  # in a delta that nobody is streaming, which only shows progress and saves work after a failure


class _State(NamedTuple):
    """A prefix of some stop string. A text is in the state of the longest one that it ends with."""

    length: int
    matched: bytes  # the longest whole stop that it ends with, if any
    suffix: int  # the state of its longest proper suffix
    fallback: int  # the first state along `suffix` that has a transition which this one lacks
    transitions: dict[int, int | list[bytes]]  # by next byte: its state, or the stops to build that from


class StopAutomaton:
    """An Aho-Corasick automaton that a job's sequences share. A state is built when a text first reaches it.

    The libraries search whole texts. A stream also needs to know how much of its end may yet become a stop.
    """

    def __init__(self, stops: list[str]) -> None:
        self.states = [_State(0, b"", _START, _START, _by_byte([stop.encode() for stop in stops], 0))]

    def next_state(self, state: int, byte: int) -> int:
        while byte not in (current := self.states[state]).transitions:
            if state == _START:
                return _START
            state = current.fallback
        if isinstance(target := current.transitions[byte], list):
            suffix = _START if state == _START else self.next_state(current.suffix, byte)
            target = current.transitions[byte] = self._add_state(target, current.length + 1, suffix)
        return target

    def _add_state(self, stops: list[bytes], length: int, suffix: int) -> int:
        shorter, transitions = self.states[suffix], _by_byte(stops, length)
        matched = next((stop for stop in stops if len(stop) == length), shorter.matched)
        fallback = shorter.fallback if shorter.transitions.keys() <= transitions.keys() else suffix
        self.states.append(_State(length, matched, suffix, fallback, transitions))
        return len(self.states) - 1


def _by_byte(stops: list[bytes], at: int) -> dict[int, int | list[bytes]]:
    groups: defaultdict[int, list[bytes]] = defaultdict(list)
    for stop in stops:
        if len(stop) > at:
            groups[stop[at]].append(stop)
    return {**groups}


class _Search:
    """One text's run through the automaton. Positions count bytes from the text's start."""

    def __init__(self, automaton: StopAutomaton) -> None:
        self._automaton, self._state = automaton, _START
        self.end = 0
        self.found: int | None = None  # the start of the earliest stop that ends in the newest token
        self.stop = b""  # that stop
        self.settled = 0  # no stop can start before this any more

    def read(self, text: bytes) -> None:
        states, self.found = self._automaton.states, None
        if states[_START].transitions:
            for end, byte in enumerate(text, self.end + 1):
                self._state = self._automaton.next_state(self._state, byte)
                if (stop := states[self._state].matched) and (self.found is None or end - len(stop) < self.found):
                    self.found, self.stop = end - len(stop), stop
        self.end += len(text)
        self.settled = self.end - states[self._state].length


class _Held(NamedTuple):
    token: Token
    shown: range  # its bytes in each of the two texts
    spelled: range


class _Cut(NamedTuple):
    tokens: list[Token]  # that start before the stop
    trim: int  # bytes to take off the last
    stop: str
    withheld: list[Token]  # the rest


class _StopChecker:
    """Holds back whole tokens while they may be part of a stop string. What it releases is final.

    It searches the text as the reply shows it, and also with its special tokens spelled out. There a stop must contain
    a whole special token, or a stop such as "|" would end a reply at something that its reader never sees.
    """

    def __init__(self, automaton: StopAutomaton) -> None:
        self._shown, self._spelled = _Search(automaton), _Search(automaton)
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

    def cut(self) -> _Cut | None:
        """None unless the newest token completes a stop."""
        shown, spelled = self._shown.found, self._spelled.found
        if spelled is not None and spelled > self._last_special:
            spelled = None
        if shown is None and spelled is None:
            return None
        for count, held in enumerate(self._held):
            texts = ((held.shown, shown, self._shown.stop), (held.spelled, spelled, self._spelled.stop))
            if starts := [(at - extent.start, stop) for extent, at, stop in texts if at is not None and at in extent]:
                tokens = [each.token for each in self._held]
                kept, stop = min(starts)
                if not kept:
                    return _Cut(tokens[:count], 0, stop.decode(), tokens[count:])
                return _Cut(tokens[: count + 1], max(0, len(held.shown) - kept), stop.decode(), tokens[count + 1 :])
        raise AssertionError("a stop starts in a token that was released")

    def release(self) -> list[Token]:
        """The tokens that no stop can reach any more."""
        held, shown, spelled = self._held, self._shown.settled, self._spelled.settled
        tokens: list[Token] = []
        while held and held[0].shown.stop <= shown and held[0].spelled.stop <= spelled:
            tokens.append(held.popleft().token)
        return tokens

    def flush(self) -> list[Token]:
        return [self._held.popleft().token for _ in range(len(self._held))]


class SequenceOutput:
    def __init__(
        self, new: NewSequence, metadata: ModelMetadata, grammar: Grammar | None, stops: StopAutomaton | None = None
    ) -> None:
        """`stops` is the job's automaton, if it has one to share."""
        self.job, self.sampling, self.grammar = new.job, new.sampling, grammar
        self.tokens = array("i", [*new.state.prompt, *new.state.generated])  # a tenth of a list's size; numpy reads it
        self.ending: Ending | None = None
        self._index, self._choice = new.state.index, new.state.choice
        self._prompt_length = len(new.state.prompt)
        self._max_length = self._prompt_length + new.state.max_tokens
        # For its next token, whichever that is, with no grammar's mask. A proposer goes without one.
        self.unmasked_request = SampleRequest(self.sampling, self._choice, self.tokens, self._prompt_length)
        self._num_cached = new.num_cached
        self._metadata = metadata
        self._stops = _StopChecker(stops or StopAutomaton(self.sampling.stop))
        self._is_plain = not self.sampling.stop and grammar is None  # only a stop id or its length can end it
        self._num_delivered = new.state.delivered
        self._ready: list[Token] = []  # for the next delta
        if self.sampling.score_prompt and self._num_delivered == 0:
            self._ready.append(Token(self.tokens[0], None, []))

    def will_sample(self, num_computed: int) -> bool:
        return len(self.tokens) <= min(num_computed, self._max_length - 1)

    def unscored(self, num_computed: int) -> range:
        """The prompt's positions that still need a logprob, among those that `num_computed` tokens predict."""
        if not self.sampling.score_prompt:
            return range(0)
        return range(self._num_delivered + len(self._ready), min(num_computed + 1, self._prompt_length))

    def add_prompt_logprobs(self, tokens: list[Token]) -> None:
        self._ready += tokens

    def is_rejected(self, span: Span) -> bool:
        """Whether the span was built on a draft that has since been rejected.

        Rank 0's correction comes after all the spans that it built on the draft, and until then nothing is sampled.
        Such a span therefore starts past the known tokens, or on another token than the last of them.
        """
        return len(span.drafts) == span.end - span.start and self.tokens[span.start :].tolist() != span.drafts[:1]

    def sample_requests(self, drafts: list[int], has_time: Callable[[], bool] = lambda: True) -> list[SampleRequest]:
        """A request for the next token, and one for the token after each draft, should that be accepted.

        A sequence that generates nothing has none, and ends. A grammar looks ahead only while it `has_time`.
        """
        if len(self.tokens) >= self._max_length:
            self._end("length", [])
            return []
        grammar = self.grammar
        if not grammar and not drafts:
            return [self.unmasked_request]
        masks: list[Tensor | None] = [grammar.token_mask()] if grammar else [None] * (1 + len(drafts))
        if grammar and drafts:
            ahead = grammar.masks_after(drafts)
            while has_time() and (mask := next(ahead, None)) is not None:
                masks.append(mask)
        return [
            SampleRequest(self.sampling, self._choice, self.tokens, self._prompt_length, mask, drafts[:count])
            for count, mask in enumerate(masks)
        ]

    def add_sample(self, token: Token) -> None:
        self.tokens.append(token.id)
        if self._is_plain and token.id not in self.sampling.stop_ids and len(self.tokens) < self._max_length:
            self._ready.append(token)
            return
        spelled = self._metadata.token_bytes[token.id]
        text = self._metadata.generated_bytes(token.id) if self.sampling.skip_special_tokens else spelled
        self._stops.push(token, text, spelled)
        cut = self._stops.cut() if self._num_generated > self.sampling.min_tokens else None
        if token.id in self.sampling.stop_ids:
            held = self._stops.flush()
            # A stop string that ends in this token may also take text from those before it.
            if cut and len(cut.tokens) - (cut.trim > 0) < len(held) - 1:
                self._end("stop", *cut)
            else:
                self._end("stop", held, len(text), None if token.id in self._metadata.eos_ids else token.id)
        elif cut:
            self._end("stop", *cut)
        elif self.grammar and self.grammar.advance(token.id):
            self._end("stop", self._stops.flush())
        elif len(self.tokens) >= self._max_length:
            self._end("length", self._stops.flush())
        else:
            self._ready += self._stops.release()

    def take_delta(self) -> Delta | None:
        if self.ending is None and len(self._ready) < (1 if self.sampling.stream else _UNSTREAMED_TOKENS):
            return None
        delta = Delta(self.job, self._index, self._num_delivered, self._ready, self.ending)
        self._num_delivered += len(self._ready)
        self._ready = []
        return delta

    @property
    def _num_generated(self) -> int:
        return len(self.tokens) - self._prompt_length

    def _end(
        self,
        reason: FinishReason,
        tokens: list[Token],
        trim: int = 0,
        stop: str | int | None = None,
        withheld: Sequence[Token] = (),
    ) -> None:
        self._ready += tokens
        packed = msgpack.encode(withheld) if withheld else b""
        self.ending = Ending(reason, self._num_generated, trim, self._num_cached, stop, packed)
