"""Which guesses to make, and which to send round the ring as drafts. Plain data, like the scheduler."""

from dataclasses import dataclass
from math import prod
from typing import Protocol

from ...comm.frames import BLOCK_SIZE, NewSequence, Span, StepLatency
from ..scheduler.block_pool import BlockPool
from ..scheduler.microbatch import Pace
from ..scheduler.sequence import Sequence
from .cost_model import Kind, Odds, Prices
from .ngram import as_text, look_up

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
        return guess.token in self.sequence.new_sequence.sampling.stop_ids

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


SPAN_ROWS = 8  # the most for which a GPU replays a graph
_MOST_RIDERS = 32  # in a larger step, just looking for drafts would show in a GPU's time
_LEAST_CHANCE = 0.04  # even an idle pipeline is not worked for less
_HORIZON = 128  # tokens over which a draft model's reading of the context must pay


class Drafter(Protocol):
    """A small model with the same tokenizer, which keeps what it has read of each sequence."""

    @property
    def cost(self) -> StepLatency:
        """Of a pass."""

    def unread(self, sequence: int, length: int) -> int | None:
        """How many of a sequence's first `length` tokens it has yet to read. None if it cannot hold them."""

    def guess(self, contexts: list[tuple[NewSequence, list[int]]]) -> dict[int, tuple[int, float]]:
        """One pass. Gives the next token and its probability, for each sequence that it read to the end."""

    def rewind(self, sequence: int, length: int) -> None:
        """Forgets all but a sequence's first tokens."""


class Speculation:
    def __init__(self, drafter: Drafter | None = None) -> None:
        self._drafter = drafter
        self._odds = Odds()
        self._guesses: dict[int, Guesses] = {}
        self._may_hold = True

    def think(self, running: list[Sequence], pace: Pace) -> bool:
        """One pass of the draft model, for the sequences that the next step waits on, or else for those in flight."""
        if self._drafter is None or not running or not pace.measured or any(s.gap > 1 for s in running):
            return False
        prices = Prices(pace, len(running))
        ready = [sequence for sequence in running if sequence.gap == 1]
        if len(ready) > _MOST_RIDERS or (prices.busy and not ready):
            return False
        chains = [self._of(sequence) for sequence in ready or running]
        waiting = [guesses for guesses in chains if ready or guesses.unsent]
        if waiting and not self._may_hold:
            return False
        wanted = [guesses for guesses in waiting or chains if self._wants_model(guesses, self._drafter)]
        if not wanted or not self._pass_pays(wanted, len(waiting), prices, self._drafter):
            return False
        found = self._drafter.guess([(guesses.sequence.new_sequence, guesses.tokens()) for guesses in wanted])
        for sequence, (token, confidence) in found.items():
            self._guesses[sequence].add(token, confidence)
        self._may_hold = bool(found) or not waiting  # a long context is read between steps, not ahead of one
        return True

    def extend(self, spans: list[Span], running: list[Sequence], pool: BlockPool, pace: Pace, rows: int) -> list[Span]:
        """The spans of a step, with drafts up to `rows` in all. Where there were none, it may make a step of drafts."""
        self._may_hold = True
        decodes = [sequence for sequence in running if sequence.gap <= 1]
        if not decodes or not pace.measured or len(spans) > _MOST_RIDERS:
            return spans
        prices = Prices(pace, len(decodes))
        least = max(prices.row(len(spans)), _LEAST_CHANCE) if spans else _LEAST_CHANCE
        if least >= 1 or (prices.busy and not spans):
            return spans
        by_sequence = {span.sequence: span for span in spans}
        rows -= sum(span.end - span.start for span in spans)
        spare = pool.available - len(running)  # drafts never take the block that a sequence needs next
        offers: list[tuple[Sequence, list[int]]] = []
        gain = 0.0
        for sequence in decodes:
            span = by_sequence.get(sequence.id)
            if not sequence.sampling or (span is None and prices.busy):
                continue
            slots = len(sequence.blocks) * BLOCK_SIZE - len(sequence.tokens) - len(sequence.drafts)
            room = min(rows, SPAN_ROWS - (span.end - span.start if span else 0), SPAN_ROWS if spare > 0 else slots)
            drafts, worth = self._offer(self._of(sequence), room, least, prices)
            if drafts:
                offers.append((sequence, drafts))
                gain, rows, spare = gain + worth, rows - len(drafts), spare - (len(drafts) > slots)
        count = sum(len(drafts) for _, drafts in offers)
        if not spans and gain < prices.aside(prices.stage.seconds(count, count)):
            return spans
        for sequence, drafts in offers:
            by_sequence[sequence.id] = sequence.draft(drafts, by_sequence.get(sequence.id), pool)
        return list(by_sequence.values())

    def learn(self, sequence: Sequence) -> None:
        """Call it for each token that is sampled."""
        guesses = self._guesses.get(sequence.id)
        if guesses is not None and not guesses.judge() and self._drafter is not None:
            self._drafter.rewind(sequence.id, len(sequence.tokens) - 1)

    def forget(self, sequence: Sequence) -> None:
        self._guesses.pop(sequence.id, None)
        if self._drafter is not None:
            self._drafter.rewind(sequence.id, 0)

    def _of(self, sequence: Sequence) -> Guesses:
        if sequence.id not in self._guesses:
            self._guesses[sequence.id] = Guesses(sequence, self._odds)
        return self._guesses[sequence.id]

    def _offer(self, guesses: Guesses, room: int, least: float, prices: Prices) -> tuple[list[int], float]:
        """The next drafts that each have the least chance, and the tokens that they can be expected to gain."""
        sent = len(guesses.sequence.drafts)
        chance, gain = guesses.chance(sent), 0.0
        drafts: list[int] = []
        while len(drafts) < room and chance >= least:
            if sent + len(drafts) == len(guesses.chain) and not (
                guesses.open and guesses.look_up(self._rival(guesses, prices))
            ):
                break
            guess = guesses.chain[sent + len(drafts)]
            chance *= guess.chance
            if chance < least or guesses.ends(guess):
                break
            drafts.append(guess.token)
            gain += chance
        return drafts, gain

    def _rival(self, guesses: Guesses, prices: Prices) -> float:
        """The chance that a lookup must beat: the draft model's, if that would guess once the step has gone."""
        drafter = self._drafter
        if drafter is None or prices.busy or drafter.unread(guesses.sequence.id, guesses.length) is None:
            return 0.0
        chance = guesses.odds.chance(BY_MODEL)
        seconds = self._pass_seconds([guesses], drafter) + prices.stage.seconds(1, 1)
        return chance if chance >= prices.aside(seconds) else 0.0

    def _wants_model(self, guesses: Guesses, drafter: Drafter) -> bool:
        """A lookup is free, so it comes first wherever it is as good."""
        while guesses.open and len(guesses.unsent) + guesses.sequence.gap < SPAN_ROWS:
            chance = guesses.odds.chance(BY_MODEL)
            if not guesses.look_up(chance):
                held = drafter.unread(guesses.sequence.id, guesses.length) is not None
                return held and guesses.chance() * chance >= _LEAST_CHANCE
        return False

    def _pass_pays(self, wanted: list[Guesses], waiting: int, prices: Prices, drafter: Drafter) -> bool:
        seconds = self._pass_seconds(wanted, drafter)
        gain = sum(guesses.chance() * guesses.odds.chance(BY_MODEL) for guesses in wanted)
        if not waiting:
            return gain >= prices.aside(seconds + prices.stage.seconds(len(wanted), len(wanted)))
        seconds += len(wanted) * prices.row_seconds
        # Holding a step matters only if its first row does, so the chances count from there.
        onward = sum(guesses.chance_beyond_next_row() * guesses.odds.chance(BY_MODEL) for guesses in wanted)
        return gain >= prices.aside(seconds) and onward / waiting >= prices.holding(seconds)

    def _pass_seconds(self, wanted: list[Guesses], drafter: Drafter) -> float:
        """What it has yet to read is shared out over the guesses that may follow."""
        rows = float(len(wanted))
        for guesses in wanted:
            unread = drafter.unread(guesses.sequence.id, guesses.length) or 0
            rows += unread / max(1, min(_HORIZON, guesses.sequence.most_rows - guesses.length))
        return drafter.cost.seconds(rows, len(wanted))
