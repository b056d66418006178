"""Slots of recurrent state: the checkpoints that a sequence computes from, and the snapshots in the prefix cache.

A state cannot be cut short, so a sequence can resume only where one was saved. A snapshot is never written again. Its
sequence reads it once more and writes to another slot, so taking one copies nothing.
"""

from collections.abc import Container, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from ...comm.frames import BLOCK_SIZE, StateSlot
from .block_pool import BlockPool

_ADMISSION_SLOTS = 2  # that drafts leave, for a new sequence and the snapshot that it starts from


class Snapshot(NamedTuple):
    """One that a sequence would like taken."""

    position: int  # at the end of a block, whose hash names it
    block_hash: bytes
    is_kept: bool  # otherwise it lasts only until the sequence takes its next


class StatePool(BlockPool):
    def __init__(self, num_slots: int, wanted: Container[bytes]) -> None:
        """`wanted` are the prefixes of the prompts that are still to be read, whose snapshots are evicted last."""
        super().__init__(num_slots)
        self.num_owed = 0  # to running sequences that have no slot to write to
        self.rolling: set[bytes] = set()  # the snapshots that are not kept
        self._wanted = wanted
        self._read_in_step: list[int] = []

    @property
    def num_spare(self) -> int:
        return self.num_free - self.num_owed

    @property
    def can_snapshot(self) -> bool:
        return self._can_spare(1)

    @property
    def can_draft(self) -> bool:
        return self._can_spare(1 + _ADMISSION_SLOTS)

    def allocate(self) -> int:
        if not self.num_empty and (slot := next(self._unwanted(), None)) is not None:
            self._evictable.move_to_end(slot, last=False)
        return super().allocate()

    def release_after_step(self, slot: int) -> None:
        """A stage may compute a step's spans in any order, so none may write to a slot that another has left."""
        self._read_in_step.append(slot)

    def end_step(self) -> None:
        self.release(self._read_in_step[::-1])
        self._read_in_step.clear()

    def _can_spare(self, count: int) -> bool:
        """Beyond those that are owed, and without evicting a snapshot that is wanted."""
        num_evicted = max(0, count + self.num_owed - self.num_empty)
        return len(list(islice(self._unwanted(), num_evicted))) == num_evicted

    def _unwanted(self) -> Iterator[int]:
        return (slot for slot in self._evictable if self._hash_of[slot] not in self._wanted)


class Checkpoints:
    """One running sequence's: the latest that its known tokens have reached, and then those of its drafts in flight."""

    def __init__(self, pool: StatePool) -> None:
        self._pool = pool
        self._confirmed: StateSlot | None = None
        self._drafted: list[StateSlot] = []
        self._rolling: bytes | None = None
        self._is_owed = False
        self._owe(True)

    @property
    def position(self) -> int:
        """Where its next span of known tokens starts. After a rejected draft, that is before `num_computed`."""
        return self._confirmed.position if self._confirmed else 0

    @property
    def slot(self) -> int | None:
        """That its next span reads."""
        newest = self._drafted[-1] if self._drafted else self._confirmed
        return newest.slot if newest else None

    def resume(self, position: int, block_hash: bytes) -> None:
        self._replace(StateSlot(position, self._pool.reuse(block_hash)))
        self._owe(True)

    def advance(self, end: int, snapshots: Iterable[Snapshot]) -> list[StateSlot]:
        """What a span of known tokens writes. Snapshots are taken while there are slots for them."""
        written = []
        for snapshot in snapshots:
            if self._needs(snapshot):
                written.append(self._write(snapshot.position))
                self._take(snapshot)
        return written if self.position == end else [*written, self._write(end)]

    def add_drafts(self, start: int, end: int) -> list[StateSlot]:
        """The caller has checked `can_draft`. A checkpoint at the end of a block can become a snapshot."""
        added, boundary = [StateSlot(end, self._pool.allocate())], end // BLOCK_SIZE * BLOCK_SIZE
        if start < boundary < end and self._pool.can_draft:
            added.insert(0, StateSlot(boundary, self._pool.allocate()))
        self._drafted += added
        return added

    def accept(self, position: int, snapshots: Iterable[Snapshot]) -> None:
        """One more draft is accepted, up to `position`. `snapshots` has one for there, if a block ends there."""
        if self._drafted and self._drafted[0].position == position:
            self._replace(self._drafted.pop(0))
            self._owe(False)
            self.take(snapshots)

    def take(self, snapshots: Iterable[Snapshot]) -> None:
        """Of the confirmed checkpoint, which was written before its last token was known."""
        for snapshot in filter(self._needs, snapshots):
            self._take(snapshot)

    def reject_drafts(self) -> None:
        self._pool.release([checkpoint.slot for checkpoint in self._drafted])
        self._drafted = []

    def release(self) -> None:
        """Its latest snapshot stays in the prefix cache, for a chat's next turn or for after a preemption."""
        self.reject_drafts()
        self._replace(None)
        self._owe(False)
        self._pool.rolling.discard(self._rolling)

    def _write(self, position: int) -> StateSlot:
        if self._confirmed and not self._is_owed:
            slot = self._confirmed.slot
        else:
            if self._confirmed:
                self._pool.release_after_step(self._confirmed.slot)
            slot = self._pool.allocate()
            self._owe(False)
        self._confirmed = StateSlot(position, slot)
        return self._confirmed

    def _needs(self, snapshot: Snapshot) -> bool:
        if snapshot.is_kept:
            self._pool.rolling.discard(snapshot.block_hash)
        return not self._pool.is_cached(snapshot.block_hash) and self._pool.can_snapshot

    def _take(self, snapshot: Snapshot) -> None:
        assert self._confirmed is not None
        if self._rolling is not None and self._rolling in self._pool.rolling:
            self._pool.rolling.remove(self._rolling)
            self._pool.evict(self._rolling)
        self._pool.cache(self._confirmed.slot, snapshot.block_hash)
        self._owe(True)
        self._rolling = None if snapshot.is_kept else snapshot.block_hash
        if self._rolling:
            self._pool.rolling.add(self._rolling)

    def _replace(self, confirmed: StateSlot | None) -> None:
        if self._confirmed:
            self._pool.release([self._confirmed.slot])
        self._confirmed = confirmed

    def _owe(self, is_owed: bool) -> None:
        self._pool.num_owed += is_owed - self._is_owed
        self._is_owed = is_owed
