"""The two estimates that decide whether a draft pays: its acceptance rate, and its cost."""

from typing import Literal, NamedTuple

from ..scheduler.microbatch import MicrobatchPlanner

_DECAY = 0.98  # of a kind's counts, each time that one more of its proposals is verified
_PRIOR_WEIGHT = 6.0  # in proposals
_MARGIN = 1.2  # a draft must promise this much more than it costs, since both figures are estimates


class ProposalKind(NamedTuple):
    proposer: Literal["ngram", "model", "mtp"]
    prior: float  # the acceptance rate before any is measured. It also tells a proposer's kinds apart.


class AcceptanceStats:
    """The recent acceptance rate of each kind of proposal. A sequence's prior is its `parent`: the whole pipeline's."""

    def __init__(self, parent: "AcceptanceStats | None" = None) -> None:
        self._parent = parent
        self._counts: dict[ProposalKind, tuple[float, float]] = {}  # accepted, and verified

    def rate(self, kind: ProposalKind) -> float:
        prior = self._parent.rate(kind) if self._parent else kind.prior
        counts = self._counts.get(kind)
        return (counts[0] + _PRIOR_WEIGHT * prior) / (counts[1] + _PRIOR_WEIGHT) if counts else prior

    def record(self, kind: ProposalKind, num_accepted: int, num_verified: int = 1, decay: float = _DECAY) -> None:
        accepted, verified = self._counts.get(kind, (0.0, 0.0))
        self._counts[kind] = accepted * decay + num_accepted, verified * decay + num_verified
        if self._parent:
            self._parent.record(kind, num_accepted, num_verified, decay)


class CostModel:
    """Costs in tokens that the pipeline would otherwise have made. An accepted draft gains one token."""

    def __init__(self, planner: MicrobatchPlanner, num_decodes: int) -> None:
        num_steps = min(planner.num_microbatches(num_decodes), num_decodes)
        self._num_decodes = num_decodes
        self._token_latency = planner.token_latency(num_decodes, num_steps)
        self.bottleneck = planner.bottleneck(num_decodes / num_steps, num_decodes / num_steps)
        self.row_seconds = planner.round_trip.per_row + planner.round_trip.per_sample  # one more row's delay to a step
        # Saturated: a step for each sequence would leave the bottleneck no spare time.
        self.saturated = num_decodes * self.bottleneck.seconds(1, 1) >= self._token_latency
        # After a step with drafts the next cannot run ahead, so the device waits for the host.
        self.wait_seconds = planner.hidden_host_time.latency.seconds(num_decodes, 0)
        self.wait_cost = _MARGIN * num_decodes * self.wait_seconds / self._token_latency

    def row_cost(self, batch_size: int) -> float:
        """One more row delays the sequences in its step, and takes the bottleneck's time from all."""
        shared = self._num_decodes * (self.bottleneck.per_row + self.bottleneck.per_sample)
        return _MARGIN * max(batch_size * self.row_seconds, shared) / self._token_latency

    def extra_work_cost(self, seconds: float) -> float:
        """A step of drafts alone, or a pass of the draft model, costs only as often as it blocks an ordinary step."""
        blocking = min(1.0, self._num_decodes * max(seconds, self.bottleneck.seconds(1, 1)) / self._token_latency)
        return _MARGIN * blocking * self._num_decodes * seconds / self._token_latency

    def delay_cost(self, batch_size: int, seconds: float) -> float:
        """A pass of the MTP head holds up its own step's sequences, and any step that waits behind it."""
        return max(_MARGIN * batch_size * seconds / self._token_latency, self.extra_work_cost(seconds))

    def min_acceptance_to_wait(self, seconds: float) -> float:
        """Minimum acceptance probability at which delaying a step by `seconds` for a draft beats sending it now."""
        return _MARGIN * seconds / (seconds + self.bottleneck.fixed)
