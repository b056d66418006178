"""Holding a sequence's text to a JSON schema, through llguidance."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from ..comm.messages import ModelCard
from .errors import SequenceError


class Grammar:
    """One sequence's place in its schema."""

    def __init__(self, matcher: LLMatcher, vocab_size: int) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size

    def allowed(self) -> Tensor:
        mask = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        self._check()
        # A model's vocabulary is often padded beyond its tokenizer's. A negative amount cuts.
        return torch.nn.functional.pad(mask, (0, self._vocab_size - len(mask))) > 0

    def advance(self, token: int) -> bool:
        """Whether the value is now complete."""
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def ahead(self, drafts: list[int]) -> Iterator[Tensor]:
        """What would be allowed after each draft, for as long as they fit the schema and leave it unfinished."""
        trial = Grammar(self._matcher.deep_copy(), self._vocab_size)
        with suppress(SequenceError):
            for token in drafts:
                if trial.advance(token):
                    return
                yield trial.allowed()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise SequenceError(f"The JSON schema could not be followed: {self._matcher.get_error().splitlines()[0]}")


class Grammars:
    def __init__(self, card: ModelCard) -> None:
        self._card = card

    def start(self, schema: str | None, generated: list[int]) -> Grammar | None:
        if schema is None:
            return None
        # With free white space, a weak model can spend all its tokens on it.
        grammar = LLMatcher.grammar_from_json_schema(
            schema, overrides={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        )
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        matcher.consume_tokens(generated)
        return Grammar(matcher, self._card.vocab_size)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        card = self._card
        try:
            return LLTokenizer(card.tokenizer_json, eos_token=card.eos_ids or None)
        except ValueError as error:
            raise SequenceError(f"This model's tokenizer cannot be used for JSON output: {error}") from error
