"""What is thought to follow one sequence's known tokens."""

from dataclasses import dataclass
from math import prod

from .lookup import as_text, look_up
from .odds import Kind, Odds
from .sequence import Sequence

BY_MODEL = Kind("model", 0.7)  # all of a draft model's guesses together
_GRADES = (0.3, 0.45, 0.6, 0.75, 0.9, 0.97)  # of a draft model's own confidence
_FADING = 0.995  # for each token that a draft model did not guess


@dataclass(frozen=True, slots=True)
class Guess:
    token: int
    kind: Kind
    chance: float  # that it holds, if those before it do


class Guesses:
    """A chain, of which the first are in the ring as the sequence's drafts.

    A guess that is not worth sending is still judged when its token comes, so the odds stay fresh at no cost.
    """

    def __init__(self, sequence: Sequence, odds: Odds) -> None:
        self.sequence = sequence
        self.chain: list[Guess] = []
        self.odds = Odds(odds)
        self._text = ""  # the known tokens, as far as they have been needed

    @property
    def length(self) -> int:
        return len(self.sequence.tokens) + len(self.chain)

    @property
    def unsent(self) -> list[Guess]:
        return self.chain[len(self.sequence.drafts) :]

    @property
    def open(self) -> bool:
        """Whether the sequence could go on to need a row for one more guess."""
        return self.length < self.sequence.most_rows and not (self.chain and self.ends(self.chain[-1]))

    def ends(self, guess: Guess) -> bool:
        return guess.token in self.sequence.opening.sampling.stop_ids

    def chance(self, count: int | None = None) -> float:
        """That the first so many hold, or all."""
        return prod(guess.chance for guess in self.chain[:count])

    def chance_beyond_next_row(self) -> float:
        """That the whole chain holds, if the next row to be sent does. That may be a known token's."""
        return prod(guess.chance for guess in self.unsent[0 if self.sequence.gap else 1 :])

    def tokens(self) -> list[int]:
        return self.sequence.tokens + [guess.token for guess in self.chain]

    def look_up(self, least: float = 0.0) -> bool:
        """Adds a guess from the context, if there is one with at least this chance."""
        if (match := self._match()) is None:
            return False
        token, length = match
        kind = Kind("lookup", length / (length + 2.5))
        if (chance := self.odds.chance(kind)) < least:
            return False
        self.chain.append(Guess(token, kind, chance))
        return True

    def add(self, token: int, confidence: float) -> None:
        """Adds a draft model's guess."""
        kind = Kind("model", min(_GRADES, key=lambda grade: abs(grade - confidence)))
        self.chain.append(Guess(token, kind, self.odds.chance(kind)))

    def judge(self) -> bool:
        """Whether the sequence's newest token was the first of the chain. If not, the whole chain is void."""
        guess = self.chain.pop(0) if self.chain else None
        hit = guess is not None and guess.token == self.sequence.tokens[-1]
        if guess is not None:
            self.odds.record(guess.kind, hit)
        if guess is not None and guess.kind.source == "model":
            self.odds.record(BY_MODEL, hit)
        else:
            self.odds.fade(BY_MODEL, _FADING)
        if not hit:
            self.chain.clear()
        return hit

    def _match(self) -> tuple[int, int] | None:
        self._text += as_text(self.sequence.tokens[len(self._text) :])
        return look_up(self._text + as_text(guess.token for guess in self.chain))
