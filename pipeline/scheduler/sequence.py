"""The scheduler's state for one prompt and choice: its tokens, how many are computed, and its block table."""

from dataclasses import dataclass, field
from itertools import takewhile

from ...comm.frames import BLOCK_SIZE, NewSequence, Span
from .block_pool import UNSCORED, BlockPool, hash_block, num_blocks_for


@dataclass(eq=False)
class Sequence:
    new_sequence: NewSequence
    tokens: list[int]  # the known tokens: the prompt, then what has been sampled
    started: bool = False  # `new_sequence` has been sent
    num_computed: int = 0  # of `tokens`. It counts steps still in flight, because the ring keeps order.
    drafts: list[int] = field(default_factory=list)  # in flight after the known tokens, and not yet verified
    awaits_sample: bool = False  # a step in flight will bring its next token
    last_step: int = 0  # that it had a span in
    block_table: list[int] = field(default_factory=list)
    _block_hashes: list[bytes] = field(default_factory=list)

    @property
    def id(self) -> int:
        return self.new_sequence.sequence

    @property
    def job(self) -> str:
        return self.new_sequence.job

    @property
    def num_uncomputed(self) -> int:
        return len(self.tokens) - self.num_computed

    @property
    def needs_prefill(self) -> bool:
        return self.num_uncomputed > 1 or not self.started

    @property
    def max_num_computed(self) -> int:
        """The last token is sampled, but never computed."""
        return len(self.new_sequence.state.prompt) + self.new_sequence.state.max_tokens - 1

    def num_missing_blocks(self, num_tokens: int) -> int:
        return num_blocks_for(num_tokens) - len(self.block_table)

    def num_uncached(self, pool: BlockPool) -> int:
        """How many tokens it would have to compute if it started now."""
        return len(self.tokens) - BLOCK_SIZE * len(self._match_prefix(pool, 0))

    def reuse_cached_prefix(self, pool: BlockPool) -> None:
        """Skips the blocks that are in the prefix cache, including those that were added since its last chunk."""
        num_full = self.num_computed // BLOCK_SIZE
        if cached := [pool.reuse(block_hash) for block_hash in self._match_prefix(pool, num_full)]:
            pool.release(self.block_table[num_full:])
            self.block_table[num_full:] = cached
            self.num_computed = len(self.block_table) * BLOCK_SIZE

    def allocate_blocks(self, num_tokens: int, pool: BlockPool) -> None:
        """Builds the block table, as far as it must hold the first `num_tokens` positions."""
        self.block_table += [pool.allocate() for _ in range(self.num_missing_blocks(num_tokens))]

    def advance(self, num_tokens: int, pool: BlockPool) -> Span:
        """The span that computes its next tokens. Blocks that it fills enter the prefix cache at once."""
        start, end = self.num_computed, self.num_computed + num_tokens
        for index in range(start // BLOCK_SIZE, end // BLOCK_SIZE):
            pool.cache(self.block_table[index], self._hash(index), self._num_alternatives(index))
        self.num_computed = end
        self.awaits_sample = self.num_uncomputed == 0
        return Span(self.id, start, end, self.block_table[: num_blocks_for(end)])

    def add_drafts(self, drafts: list[int], span: Span | None, pool: BlockPool) -> Span:
        """Extends its span in this step, or starts one. The drafts' blocks are cached only as they are accepted."""
        self.drafts += drafts
        end = len(self.tokens) + len(self.drafts)
        self.allocate_blocks(end, pool)
        return Span(self.id, span.start if span else end - len(drafts), end, list(self.block_table), drafts)

    def add_sample(self, token: int, pool: BlockPool) -> bool:
        """Whether the token accepts a draft. If so its row is already in the ring, and another sample will follow."""
        self.tokens.append(token)
        if self.drafts[:1] == [token]:
            del self.drafts[0]
            if self.block_table:  # unless it has been preempted meanwhile
                self.advance(1, pool)
            return True
        self.drafts, self.awaits_sample = [], False
        num_needed = num_blocks_for(len(self.tokens))
        pool.release(self.block_table[num_needed:])
        del self.block_table[num_needed:]
        return False

    def release_blocks(self, pool: BlockPool) -> None:
        pool.release(self.block_table)
        self.block_table, self.num_computed = [], 0

    def _match_prefix(self, pool: BlockPool, first: int) -> list[bytes]:
        """The hashes of its cached blocks from `first` on. The last token is always computed, to be sampled from.

        A block without the prompt logprobs that it wants is a miss. Otherwise the last stage would have to score
        a whole long prefix in one step, while every stream waited.
        """
        full = range(first, (len(self.tokens) - 1) // BLOCK_SIZE)
        hits = takewhile(lambda index: pool.is_cached(self._hash(index), self._num_alternatives(index)), full)
        return [self._hash(index) for index in hits]

    def _num_alternatives(self, index: int) -> int:
        sampling, prompt = self.new_sequence.sampling, self.new_sequence.state.prompt
        return sampling.logprobs if sampling.score_prompt and (index + 1) * BLOCK_SIZE <= len(prompt) else UNSCORED

    def _hash(self, index: int) -> bytes:
        hashes = self._block_hashes
        for start in range(len(hashes) * BLOCK_SIZE, (index + 1) * BLOCK_SIZE, BLOCK_SIZE):
            hashes.append(hash_block(hashes[-1] if hashes else b"", self.tokens[start : start + BLOCK_SIZE]))
        return hashes[index]
