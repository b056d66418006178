"""The last stage's record of one sequence: what it has said, and when it ends."""

from itertools import repeat

from ..comm.frames import Opening, Span
from ..comm.messages import Delta, Ending, FinishReason, ModelCard, Token
from .grammar import Grammar
from .sampling import Draw
from .stops import StopFilter

# With nobody reading along, a delivery serves only to show progress and to save work after a failure.
_UNWATCHED_TOKENS = 32


class Output:
    def __init__(self, opening: Opening, card: ModelCard, grammar: Grammar | None) -> None:
        self.job = opening.job
        self.sampling = opening.sampling
        self.tokens = opening.resume.prompt + opening.resume.generated
        self.ending: Ending | None = None
        self._resume = opening.resume
        self._card = card
        self._grammar = grammar
        self._stops = StopFilter(self.sampling.stop)
        self._number = opening.resume.delivered
        self._ready: list[Token] = []
        if self.sampling.score_prompt and self._number == 0:
            self._ready.append(Token(self.tokens[0], None, []))

    def will_sample(self, computed: int) -> bool:
        return computed >= len(self.tokens) and self._generated < self._resume.max_tokens

    def unscored(self, computed: int) -> range:
        """The prompt's positions that still need a score, among those that `computed` tokens predict."""
        if not self.sampling.score_prompt:
            return range(0)
        return range(self._number + len(self._ready), min(computed + 1, len(self._resume.prompt)))

    def add_scores(self, tokens: list[Token]) -> None:
        self._ready += tokens

    def refutes(self, span: Span) -> bool:
        """Whether the span was built on a draft that has since proved wrong.

        Rank 0 corrects a draft only behind all that it built on it, so until then nothing is sampled. The span that
        follows a wrong draft therefore starts past the known tokens, or on another token than the last of them.
        """
        if len(span.drafts) < span.end - span.start:
            return False
        return self.tokens[span.start :] != span.drafts[:1]

    def next_draws(self, drafts: list[int]) -> list[Draw]:
        """How to sample now that every known token is computed, and then after each draft, should it hold.

        A sequence that generates nothing has no draws, and ends.
        """
        resume, grammar = self._resume, self._grammar
        if self._generated >= resume.max_tokens:
            self._end("length", [])
            return []
        allowed = grammar.allowed() if grammar else None
        draws = [Draw(self.sampling, resume.choice, self.tokens, len(resume.prompt), allowed)]
        for token, allowed in zip(drafts, grammar.ahead(drafts) if grammar else repeat(None), strict=False):
            draws.append(Draw(self.sampling, resume.choice, [*draws[-1].tokens, token], len(resume.prompt), allowed))
        return draws

    def add_sample(self, token: Token) -> None:
        self.tokens.append(token.id)
        text = self._card.generated_bytes(token.id)
        if token.id in self.sampling.stop_ids:
            self._end("stop", [*self._stops.flush(), token], trim=len(text))
            return
        self._stops.push(token, text)
        if self._generated > self.sampling.min_tokens and (cut := self._stops.cut()):
            self._end("stop", *cut)
        elif self._grammar and self._grammar.advance(token.id):
            self._end("stop", self._stops.flush())
        elif self._generated >= self._resume.max_tokens:
            self._end("length", self._stops.flush())
        else:
            self._ready += self._stops.release()

    def take_delta(self) -> Delta | None:
        if self.ending is None and len(self._ready) < (1 if self.sampling.stream else _UNWATCHED_TOKENS):
            return None
        delta = Delta(self.job, self._resume.index, self._number, self._ready, self.ending)
        self._number += len(self._ready)
        self._ready = []
        return delta

    @property
    def _generated(self) -> int:
        return len(self.tokens) - len(self._resume.prompt)

    def _end(self, reason: FinishReason, tokens: list[Token], trim: int = 0) -> None:
        self._ready += tokens
        self.ending = Ending(reason, self._generated, trim)
