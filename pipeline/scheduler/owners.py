"""What `fair_share.py` needs if there are several owners: their shares, their use of a cache, and turns at prefill."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

from .block_pool import BlockPool
from .sequence import Sequence


def max_min_share(capacity: int, demands: Collection[int]) -> int:
    """The most that one owner may have, once those who want less have all that they want. At least 1."""
    left = capacity
    for index, demand in enumerate(sorted(demands)):
        if demand > (share := left // (len(demands) - index)):
            return max(1, share)
        left -= demand
    return max(1, capacity)


@dataclass(frozen=True)
class BlockClaims:
    """What sequences hold of one pool, and what more they need for their known tokens."""

    pool: BlockPool
    held: Callable[[Sequence], list[int]]
    max_blocks: int  # that one sequence needs at once

    def num_missing(self, sequence: Sequence) -> int:
        num_tokens = len(sequence.tokens) + len(sequence.drafts)
        return min(sequence.num_missing_blocks(num_tokens), self.max_blocks - len(self.held(sequence)))

    def num_reserved(self, sequences: Iterable[Sequence]) -> int:
        """What running sequences still need, and a spare block for each, or a newcomer would be preempted at once."""
        return sum(max(0, self.num_missing(sequence)) + 1 for sequence in sequences)

    def running_totals(self, sequences: Iterable[Sequence]) -> list[int]:
        """The blocks that the first one claims, the first two, and so on. A shared block counts once."""
        held, num_missing, totals = set[int](), 0, []
        for sequence in sequences:
            held.update(self.held(sequence))
            num_missing += max(0, self.num_missing(sequence))
            totals.append(len(held) + num_missing)
        return totals


@dataclass
class _Account:
    credit: float = 0.0  # the tokens that an equal share would have given it, less those that it got
    num_turns: int = 0


class PrefillTurns:
    """Weighted fair queueing of prefill chunks: the next is the one that would end first if all owners ran at once.

    So owners get equal numbers of tokens, and a short prompt does not wait for a chunk of every long one.
    """

    def __init__(self, chunk_size: int) -> None:
        self._chunk_size = chunk_size
        self._accounts: dict[str, _Account] = {}

    def num_turns(self, owner: str) -> int:
        return self._account(owner).num_turns

    def choose(self, num_wanted: Mapping[str, int]) -> str:
        return min(num_wanted, key=lambda owner: min(num_wanted[owner], self._chunk_size) - self._account(owner).credit)

    def charge(self, served: str, num_tokens: int, waiting: Collection[str]) -> None:
        """`waiting` are all that wanted the turn. Any other owner is forgotten, so none saves up while idle."""
        self._accounts = {owner: self._account(owner) for owner in waiting}
        for account in self._accounts.values():
            account.credit += num_tokens / len(waiting)
        account = self._accounts[served]
        # Owners leave in debt, and the credit that this gives the rest would pile up against newcomers.
        account.credit = min(0.0, account.credit - num_tokens)
        account.num_turns += 1

    def _account(self, owner: str) -> _Account:
        return self._accounts.get(owner) or _Account()
