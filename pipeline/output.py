"""The last stage's record of one sequence: what it has said, and when it ends."""

from array import array
from collections.abc import Callable

from torch import Tensor

from ..comm.frames import Opening, Span
from ..comm.messages import Delta, Ending, FinishReason, ModelCard, Token
from .grammar import Grammar
from .sampling import Draw
from .stops import StopFilter, Stops

# With nobody reading along, a delivery serves only to show progress and to save work after a failure.
_UNWATCHED_TOKENS = 32


class Output:
    def __init__(self, opening: Opening, card: ModelCard, grammar: Grammar | None, stops: Stops | None = None) -> None:
        """`stops` is the job's automaton, if it has one to share."""
        resume = opening.resume
        self.job = opening.job
        self.sampling = opening.sampling
        self.tokens = array("i", [*resume.prompt, *resume.generated])  # a tenth of a list's size, and numpy reads it
        self.ending: Ending | None = None
        self.grammar = grammar
        self._index, self._choice = resume.index, resume.choice
        self._prompt_length, self._max_tokens = len(resume.prompt), resume.max_tokens
        self._card = card
        self._stops = StopFilter(stops or Stops(self.sampling.stop))
        self._number = resume.delivered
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

    def next_draws(self, drafts: list[int], has_time: Callable[[], bool] = lambda: True) -> list[Draw]:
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
            Draw(self.sampling, self._choice, self.tokens, self._prompt_length, mask, drafts[:count])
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
