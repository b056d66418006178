"""The scheduler's state for one prompt and choice: its tokens, how many are computed, and its share of the caches."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile

from msgspec.structs import replace

from ...comm.frames import BLOCK_SIZE, NewSequence, Span, StateSlot
from ...comm.messages import SequenceState
from .block_pool import UNSCORED, hash_block, num_blocks_for
from .cache_manager import CacheManager
from .states import Checkpoints, Snapshot
from .windows import WindowTable

# The end of a chat's prompt, such as an opening `<think>`, is often not in the next turn's.
_TEMPLATE_TOKENS = 8


@dataclass
class _CacheHit:
    """Shared by a prompt's choices, since what one computes for the others was not in the cache."""

    num_tokens: int | None = None  # until the first of them starts


@dataclass(eq=False)
class Sequence:
    new_sequence: NewSequence
    tokens: list[int]  # the known tokens: the prompt, then what has been sampled
    cache: CacheManager
    started: bool = False  # `new_sequence` has been sent
    num_computed: int = 0  # of `tokens`. It counts steps still in flight, because the ring keeps order.
    drafts: list[int] = field(default_factory=list)  # in flight after the known tokens, and not yet verified
    awaits_sample: bool = False  # a step in flight will bring its next token
    is_ahead: bool = False  # that token's own row is in flight too, and counts in `num_computed`
    last_step: int = 0  # that it had a span in
    block_table: list[int] = field(default_factory=list)  # replaced and never changed, so that spans can share it
    window: WindowTable | None = None  # these two while it runs, if the model has such layers
    _checkpoints: Checkpoints | None = None
    _block_hashes: list[bytes] = field(default_factory=list)
    _hit: _CacheHit = field(default_factory=_CacheHit)
    _num_wanted: int = 0  # of its blocks that are in `cache.wanted`
    _kept: set[int] = field(default_factory=set)  # the blocks from whose start another sequence may want to resume

    @cached_property
    def id(self) -> int:
        return self.new_sequence.sequence

    @property
    def job(self) -> str:
        return self.new_sequence.job

    @property
    def owner(self) -> str:
        return self.new_sequence.owner

    @property
    def num_uncomputed(self) -> int:
        return len(self.tokens) - self.num_computed

    @property
    def num_replayed(self) -> int:
        """Accepted drafts that its next span computes again, because its state is from before them."""
        return self.num_computed - self._checkpoints.position if self._checkpoints else 0

    @property
    def needs_prefill(self) -> bool:
        return len(self.tokens) - self.num_computed > 1 or not self.started

    @property
    def can_run_ahead(self) -> bool:
        """Whether the row of the token that it awaits could be computed next, and might be needed."""
        return self.num_computed == len(self.tokens) < self.max_num_computed and not self.drafts

    @cached_property
    def max_num_computed(self) -> int:
        """The last token is sampled, but never computed."""
        return len(self.new_sequence.state.prompt) + self.new_sequence.state.max_tokens - 1

    def num_missing_blocks(self, num_tokens: int) -> int:
        return num_blocks_for(num_tokens) - len(self.block_table)

    def num_uncached(self) -> int:
        """How many tokens it would have to compute if it started now."""
        return len(self.tokens) - BLOCK_SIZE * self._find_resumable(0, self._match_prefix(0))

    def announce(self, before: "Sequence | None") -> None:
        """Tells the sequences that run first where its prompt leaves theirs. `before` may have hashed the same one."""
        if before and _are_choices_of_one_prompt(before.new_sequence.state, self.new_sequence.state):
            self._hit = before._hit
        if self.cache.resumes_anywhere:
            return
        if before and before.tokens == self.tokens:
            self._block_hashes = list(before._block_hashes)
        self._num_wanted = (len(self.tokens) - 1) // BLOCK_SIZE
        self._kept.add((len(self.new_sequence.state.prompt) - _TEMPLATE_TOKENS) // BLOCK_SIZE)
        self.cache.want([self._hash(index) for index in range(self._num_wanted)])

    def withdraw(self) -> None:
        """Undoes `announce`, once its prompt is read or it is dropped."""
        self.cache.unwant(self._block_hashes[: self._num_wanted])
        self._num_wanted = 0

    def acquire(self) -> None:
        """Takes what it needs to run, and its cached prefix. If there proves to be no room for it, call `release`."""
        self.window = WindowTable(self.cache.windows) if self.cache.windows else None
        self._checkpoints = Checkpoints(self.cache.states) if self.cache.states else None
        self._resume()

    def reuse_cached_prefix(self) -> None:
        """Skips the blocks that have entered the prefix cache since its last chunk."""
        if self.cache.states is None or self.cache.states.num_spare > 0:
            self._resume()

    def start(self) -> NewSequence:
        """What travels with its first span. What it finds in the cache after a preemption is its own work."""
        if self._hit.num_tokens is None:
            self._hit.num_tokens = min(self.num_computed, len(self.new_sequence.state.prompt))
        self.started = True
        return replace(self.new_sequence, num_cached=self._hit.num_tokens)

    def allocate_blocks(self, num_tokens: int) -> None:
        """Builds the block table, as far as it must hold the first `num_tokens` positions."""
        if (num_missing := self.num_missing_blocks(num_tokens)) > 0:
            self.block_table = self.block_table + [self.cache.blocks.allocate() for _ in range(num_missing)]
            if self.window:
                self.window.resize(len(self.block_table))

    def advance(self, num_tokens: int) -> Span:
        """The span that computes its next tokens. Blocks that it fills enter the prefix cache at once."""
        start, end = self.num_computed - self.num_replayed, self.num_computed + num_tokens
        self._mark_computed(end)
        if not self._checkpoints:
            return self._span(start, end)
        state = self._checkpoints.slot
        return self._span(start, end, state, self._checkpoints.advance(end, self._snapshots(start, end)))

    def run_ahead(self) -> Span:
        """The span of the token that it awaits. Hashes need the id, so `add_sample` caches what this completes."""
        start, end = self.num_computed, self.num_computed + 1
        self.num_computed, self.is_ahead = end, True
        if not self._checkpoints:
            return self._span(start, end)
        state = self._checkpoints.slot
        return self._span(start, end, state, self._checkpoints.advance(end, ()))

    def add_drafts(self, drafts: list[int], span: Span | None) -> Span:
        """Extends its span in this step, or starts one. The drafts' blocks are cached only as they are accepted."""
        self.drafts += drafts
        end = len(self.tokens) + len(self.drafts)
        start = span.start if span else end - len(drafts)
        self.allocate_blocks(end)
        if not self._checkpoints:
            return self._span(start, end, drafts=drafts)
        state, earlier = (span.state, span.checkpoints) if span else (self._checkpoints.slot, [])
        return self._span(start, end, state, [*earlier, *self._checkpoints.add_drafts(end - len(drafts), end)], drafts)

    def end_step(self) -> None:
        """Called once all the spans of its step are made, because any of them could write to a released block."""
        if self.window:
            self.window.slide(self.num_computed - self.num_replayed - self.is_ahead, self._kept)

    def add_sample(self, token: int) -> bool:
        """Whether the token accepts a draft. If so its row is already in the ring, and another sample will follow."""
        self.tokens.append(token)
        if self.is_ahead:
            self.is_ahead = False
            if self.block_table and (end := self.num_computed) % BLOCK_SIZE == 0:
                self._cache_blocks(end - 1, end)
                if self._checkpoints:
                    self._checkpoints.take(self._snapshots(end - 1, end))
                self.end_step()
            return False
        if self.drafts[:1] == [token]:
            del self.drafts[0]
            if self.block_table:  # unless it has been preempted meanwhile
                self._mark_computed(end := self.num_computed + 1)
                if self._checkpoints:
                    self._checkpoints.accept(end, self._snapshots(end - 1, end))
            return True
        self.drafts, self.awaits_sample = [], False
        if self._checkpoints:
            self._checkpoints.reject_drafts()
        if (num_needed := num_blocks_for(len(self.tokens))) < len(self.block_table):
            self.cache.blocks.release(self.block_table[num_needed:])
            self.block_table = self.block_table[:num_needed]
            if self.window:
                self.window.resize(num_needed)
        return False

    def release(self) -> None:
        self.cache.blocks.release(self.block_table)
        if self.window:
            self.window.release()
        if self._checkpoints:
            self._checkpoints.release()
        self.block_table, self.num_computed, self.window, self._checkpoints = [], 0, None, None

    def _span(
        self,
        start: int,
        end: int,
        state: int | None = None,
        checkpoints: list[StateSlot] | None = None,
        drafts: list[int] | None = None,
    ) -> Span:
        num_blocks = num_blocks_for(end)
        window_table = self.window.up_to(num_blocks) if self.window else []
        table = self.block_table if num_blocks == len(self.block_table) else self.block_table[:num_blocks]
        return Span(self.id, start, end, table, drafts or [], window_table, state, checkpoints or [])

    def _mark_computed(self, end: int) -> None:
        self._cache_blocks(self.num_computed, end)
        self.num_computed = end
        self.awaits_sample = self.num_uncomputed == 0
        if self._num_wanted and self.awaits_sample:
            self.withdraw()

    def _cache_blocks(self, start: int, end: int) -> None:
        """Those that these positions complete."""
        for index in range(start // BLOCK_SIZE, end // BLOCK_SIZE):
            self.cache.blocks.cache(self.block_table[index], self._hash(index), self._score_depth(index))
            if self.window:
                self.window.cache(index, self._hash(index))
            if self._forks_after(index):
                self._kept.add(index + 1)

    def _forks_after(self, index: int) -> bool:
        """Whether an unread prompt shares its blocks up to this one, and no further."""
        if index >= self._num_wanted:
            return False
        onward = self.cache.wanted[self._hash(index + 1)] if index + 1 < self._num_wanted else 1
        return self.cache.wanted[self._hash(index)] > onward

    def _snapshots(self, start: int, end: int) -> Iterator[Snapshot]:
        """Those that are kept, and one at the last block's end. A prompt's last chunk has its own just before that."""
        last, ends_prompt = end // BLOCK_SIZE, end == len(self.new_sequence.state.prompt)
        for index in range(start // BLOCK_SIZE + 1, last + 1):
            if (is_kept := index in self._kept) or (index == last and not ends_prompt):
                yield Snapshot(index * BLOCK_SIZE, self._hash(index - 1), is_kept)

    def _resume(self) -> None:
        num_full = self.num_computed // BLOCK_SIZE
        num_matched = self._match_prefix(num_full)
        index = self._find_resumable(num_full, num_matched)
        if num_matched > index + 1:  # it leaves an earlier prompt there, and so may the next
            self._kept.add(num_matched)
        if index == num_full:
            return
        cached = [self.cache.blocks.reuse(self._hash(each)) for each in range(num_full, index)]
        self.cache.blocks.release(self.block_table[num_full:])
        self.block_table = self.block_table[:num_full] + cached
        self.num_computed = index * BLOCK_SIZE
        if self.window:
            self.window.resume(index, self._hash)
            if not self.started:
                self._kept.add(index)
        if self._checkpoints:
            self._checkpoints.resume(self.num_computed, self._hash(index - 1))

    def _match_prefix(self, first: int) -> int:
        """Where its run of cached blocks from `first` on ends. The last token is always computed, to be sampled from.

        A block without the prompt logprobs that it wants is a miss. Otherwise the last stage would have to score
        a whole long prefix in one step, while every stream waited.
        """
        full, pool = range(first, (len(self.tokens) - 1) // BLOCK_SIZE), self.cache.blocks
        hits = takewhile(lambda index: pool.is_cached(self._hash(index), self._score_depth(index)), full)
        return first + sum(1 for _ in hits)

    def _find_resumable(self, first: int, last: int) -> int:
        """The latest block at whose start its windows and its state are cached too, or else `first`."""
        windows, states, index = self.cache.windows, self.cache.states, last
        while index > first:
            if states and not states.is_cached(self._hash(index - 1)):
                index -= 1
            elif windows and (missing := windows.last_missing(index, self._hash)) is not None:
                index = missing  # all the blocks in between need it too
            else:
                return index
        return first

    def _score_depth(self, index: int) -> int:
        sampling, prompt = self.new_sequence.sampling, self.new_sequence.state.prompt
        return sampling.score_depth if sampling.score_prompt and (index + 1) * BLOCK_SIZE <= len(prompt) else UNSCORED

    def _hash(self, index: int) -> bytes:
        """Every cache is keyed by these hashes. Their chain starts from the owner, so no two owners share anything."""
        hashes = self._block_hashes
        for start in range(len(hashes) * BLOCK_SIZE, (index + 1) * BLOCK_SIZE, BLOCK_SIZE):
            parent = hashes[-1] if hashes else self.owner.encode()
            hashes.append(hash_block(parent, self.tokens[start : start + BLOCK_SIZE]))
        return hashes[index]


def _are_choices_of_one_prompt(one: SequenceState, other: SequenceState) -> bool:
    return one.prompt_index == other.prompt_index and one.prompt == other.prompt
