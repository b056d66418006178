"""Constrained decoding to a JSON schema or to a grammar of tool calls, with llguidance's token masks."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from torch import Tensor

from ...comm.messages import ModelMetadata
from ..errors import SequenceError

_NUM_COMPILE_THREADS = 2  # llguidance compiles without the GIL.
_REPLAY_TOKENS = 16
_SPECIAL_PREFIX = b"\xff"  # with which llguidance tells a special token from its text
# The default fuel bounds the work of one mask. A job's sequences share one lexer, whose states take about 1 KB each.
# An optional property takes four items in a row, and a schema may have a thousand.
_LIMITS = LLParserLimits(max_lexer_states=250_000, max_items_in_row=5000, verbose_errors=False)


class CompiledGrammar(NamedTuple):
    matcher: LLMatcher
    tokenizer: LLTokenizer


class Grammar:
    """One sequence's parser. It gives masks once its job's schema is compiled and nothing is left to replay."""

    def __init__(self, compiled: Future[CompiledGrammar], generated: list[int], vocab_size: int) -> None:
        self._compiled = compiled
        self._to_replay = generated[::-1]
        self._vocab_size = vocab_size

    @property
    def needs_replay(self) -> bool:
        """Whether it has yet to parse some of the tokens that were generated before the sequence was resumed."""
        return bool(self._to_replay)

    def replay_some(self) -> None:
        self._matcher.consume_tokens([self._to_replay.pop() for _ in range(min(_REPLAY_TOKENS, len(self._to_replay)))])
        self._check()

    def token_mask(self) -> Tensor:
        """Int32 words with a bit for each id, the lowest first, which is set if the id is allowed."""
        bits, tokenizer = bytearray(self._matcher.compute_bitmask()), self._compiled.result().tokenizer
        self._check()
        # Where a schema leaves no choice of text, and that spells a control token, llguidance allows only that token.
        first = _first_set(bits)
        if first is not None and tokenizer.is_special_token(first) and not self._matcher.is_accepting():
            forced = self._matcher.compute_ff_bytes().partition(_SPECIAL_PREFIX)[0]  # none if a mark is due
            for plain in tokenizer.greedy_tokenize(forced.decode(errors="ignore"))[:1]:
                bits[plain // 8] |= 1 << plain % 8
                bits[first // 8] &= ~(1 << first % 8)
        # A model's vocabulary is often padded beyond its tokenizer's.
        size = -(-self._vocab_size // 32) * 4
        return torch.frombuffer(bits[:size].ljust(size, b"\0"), dtype=torch.int32)

    def advance(self, token: int) -> bool:
        """Whether the reply is now complete."""
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def masks_after(self, drafts: list[int]) -> Iterator[Tensor]:
        """The mask after each draft, for as long as the drafts fit the schema and leave it unfinished."""
        trial = Grammar(self._compiled, [], self._vocab_size)
        trial._matcher = self._matcher.deep_copy()
        with suppress(SequenceError):
            for token in drafts:
                if trial.advance(token):
                    return
                yield trial.token_mask()

    @cached_property
    def _matcher(self) -> LLMatcher:
        """The copy has its own parser state, and shares the grammar and the lexer."""
        return self._compiled.result().matcher.deep_copy()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().splitlines()[0]
            raise SequenceError(f"The JSON schema could not be followed: {cause}. Simplify its patterns and bounds.")


class GrammarCompiler:
    def __init__(self, metadata: ModelMetadata) -> None:
        # Built up front, because that holds the GIL, which would later pause every stream.
        self._tokenizer = _tokenizer(metadata.tokenizer_json, tuple(metadata.eos_ids))
        self._threads = ThreadPoolExecutor(_NUM_COMPILE_THREADS, "grammar")

    def compile(self, schema: str) -> Future[CompiledGrammar]:
        """`schema` is JSON or a Lark grammar, which the coordinator writes for calls, reasoning and exact numbers."""
        return self._threads.submit(self._compile, schema)

    def _compile(self, schema: str) -> CompiledGrammar:
        if isinstance(self._tokenizer, str):
            raise SequenceError(f"This model's tokenizer cannot be used for JSON output: {self._tokenizer}")
        if schema.startswith("{"):
            # With free white space, a weak model can spend all its tokens on it.
            schema = LLMatcher.grammar_from_json_schema(
                schema, overrides={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
            )
        matcher = LLMatcher(self._tokenizer, schema, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # the first mask is the costliest, and the copies keep its work
        return CompiledGrammar(matcher, self._tokenizer)


def _first_set(bits: bytearray) -> int | None:
    rest = bits.lstrip(b"\0")
    return 8 * (len(bits) - len(rest)) + (rest[0] & -rest[0]).bit_length() - 1 if rest else None


def forget_tokenizers() -> None:
    """For when a model is closed. A pipeline that is running keeps its own."""
    _tokenizer.cache_clear()


@lru_cache(maxsize=4)  # outlives an epoch, so that neither a failover nor a model's next turn builds it again
def _tokenizer(description: str, eos_ids: tuple[int, ...]) -> LLTokenizer | str:
    """The tokenizer, or the reason why there is none. The model still serves the jobs that have no schema."""
    try:
        return LLTokenizer(description, eos_token=list(eos_ids) or None)
    except ValueError as error:
        return str(error)
