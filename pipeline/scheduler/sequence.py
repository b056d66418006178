"""Rank 0's record of one prompt and choice."""

from dataclasses import dataclass, field
from itertools import takewhile

from ...comm.frames import BLOCK_SIZE, NewSequence, Span
from .block_pool import UNSCORED, BlockPool, num_blocks_for, prefix_key


@dataclass(eq=False)
class Sequence:
    new_sequence: NewSequence
    tokens: list[int]  # known: the prompt, then what has been sampled
    opened: bool = False  # its opening has been sent
    computed: int = 0  # of the known tokens. Counts steps still in flight, because the ring keeps order.
    drafts: list[int] = field(default_factory=list)  # in flight behind the known tokens
    sampling: bool = False  # a step in flight will bring its next token
    last_step: int = 0  # that it had a span in
    blocks: list[int] = field(default_factory=list)
    _keys: list[bytes] = field(default_factory=list)

    @property
    def id(self) -> int:
        return self.new_sequence.sequence

    @property
    def job(self) -> str:
        return self.new_sequence.job

    @property
    def gap(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def needs_prefill(self) -> bool:
        return self.gap > 1 or not self.opened

    @property
    def most_rows(self) -> int:
        """Its last token is sampled, but never computed."""
        return len(self.new_sequence.state.prompt) + self.new_sequence.state.max_tokens - 1

    @property
    def missing_blocks(self) -> int:
        return num_blocks_for(len(self.tokens) + len(self.drafts)) - len(self.blocks)

    def uncached(self, pool: BlockPool) -> int:
        """How many tokens it would have to compute if it started now."""
        return len(self.tokens) - BLOCK_SIZE * len(self._cached_keys(pool, 0))

    def share_prefix(self, pool: BlockPool) -> None:
        """Skips the blocks that others have computed, also since its last chunk."""
        full = self.computed // BLOCK_SIZE
        if shared := [pool.share(key) for key in self._cached_keys(pool, full)]:
            pool.release(self.blocks[full:])
            self.blocks[full:] = shared
            self.computed = len(self.blocks) * BLOCK_SIZE

    def grow(self, end: int, pool: BlockPool) -> None:
        self.blocks += [pool.take() for _ in range(num_blocks_for(end) - len(self.blocks))]

    def advance(self, count: int, pool: BlockPool) -> Span:
        start, end = self.computed, self.computed + count
        for index in range(start // BLOCK_SIZE, end // BLOCK_SIZE):
            pool.publish(self.blocks[index], self._key(index), self._scored(index))
        self.computed = end
        self.sampling = self.gap == 0
        return Span(self.id, start, end, self.blocks[: num_blocks_for(end)])

    def draft(self, drafts: list[int], span: Span | None, pool: BlockPool) -> Span:
        """Adds rows to its span in this step, or starts one. Their blocks are published only as they are verified."""
        start = span.start if span else len(self.tokens) + len(self.drafts)
        self.drafts += drafts
        self.grow(len(self.tokens) + len(self.drafts), pool)
        return Span(self.id, start, len(self.tokens) + len(self.drafts), list(self.blocks), drafts)

    def add_sample(self, token: int, pool: BlockPool) -> bool:
        """Whether it was drafted. If so its row is already in the ring, and the next sample is on its way."""
        self.tokens.append(token)
        if self.drafts[:1] == [token]:
            del self.drafts[0]
            if self.blocks:  # unless it has been preempted meanwhile
                self.advance(1, pool)
            return True
        self.drafts, self.sampling = [], False
        needed = num_blocks_for(len(self.tokens))
        pool.release(self.blocks[needed:])
        del self.blocks[needed:]
        return False

    def release(self, pool: BlockPool) -> None:
        pool.release(self.blocks)
        self.blocks = []
        self.computed = 0

    def _cached_keys(self, pool: BlockPool, first: int) -> list[bytes]:
        """The last token is always computed, since it is sampled from.

        A block that lacks the scores that it wants is computed again too. Otherwise the last stage would have to score
        a whole long prefix in one step, while every stream waited.
        """
        full = range(first, (len(self.tokens) - 1) // BLOCK_SIZE)
        return [self._key(index) for index in takewhile(lambda n: pool.holds(self._key(n), self._scored(n)), full)]

    def _scored(self, index: int) -> int:
        sampling, prompt = self.new_sequence.sampling, self.new_sequence.state.prompt
        return sampling.logprobs if sampling.score_prompt and (index + 1) * BLOCK_SIZE <= len(prompt) else UNSCORED

    def _key(self, index: int) -> bytes:
        while len(self._keys) <= index:
            start = len(self._keys) * BLOCK_SIZE
            self._keys.append(
                prefix_key(self._keys[-1] if self._keys else b"", self.tokens[start : start + BLOCK_SIZE])
            )
        return self._keys[index]
