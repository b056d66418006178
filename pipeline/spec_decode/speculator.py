"""Speculative decoding on rank 0: which tokens to propose, and which proposals to send round the ring as drafts.

A draft is sent only if its acceptance probability exceeds its cost. Under load it displaces a real token, so
speculation turns itself off. The last stage verifies drafts, in `sampling/output_processor.py`.
"""

from itertools import accumulate, takewhile
from math import fsum, prod
from operator import mul
from statistics import fmean
from typing import NamedTuple, Protocol

from ...comm.frames import BLOCK_SIZE, MtpChain, MtpRequest, NewSequence, Span, StepLatency, StepOutput
from ..scheduler.scheduler import Scheduler
from ..scheduler.sequence import Sequence
from .cost_model import AcceptanceStats, CostModel, ProposalKind
from .ngram import NgramProposer

MAX_SPAN_ROWS = 8  # the most for which a GPU replays a CUDA graph
_MAX_BATCH_SIZE = 32  # in a larger step, just looking for drafts would show in a GPU's step time
_MIN_ACCEPTANCE = 0.04  # even in an idle pipeline
_PAYBACK_TOKENS = 128  # over which the draft model's prefill must pay for itself
_DRAFT_MODEL = ProposalKind("model", 0.7)  # all of its proposals together
_MTP_FIRST, _MTP_LATER = ProposalKind("mtp", 0.8), ProposalKind("mtp", 0.7)  # the same, by their place in its chain
_MTP_LATER_SHARE = 0.9  # of its confidence: a head is less often right once it reads its own output
_CONFIDENCE_LEVELS = (0.3, 0.45, 0.6, 0.75, 0.9, 0.97)  # a proposer's own, each with an acceptance rate
_UNUSED_DECAY = 0.995  # of a proposer's counts, for each token that it did not propose, so that it is tried again


class Drafter(Protocol):
    """A draft model, with a KV cache of its own. `draft_model.py` implements it, with torch."""

    @property
    def latency(self) -> StepLatency: ...
    def num_uncomputed(self, sequence: int, length: int) -> int | None: ...
    def propose(self, contexts: list[tuple[NewSequence, list[int], list[int]]]) -> dict[int, tuple[int, float]]: ...
    def truncate(self, sequence: int, length: int) -> None: ...


class _Proposal(NamedTuple):
    token: int
    kind: ProposalKind
    acceptance: float  # its probability, given that the proposals before it are accepted
    runner_up: "_Proposal | None" = None  # another proposer's, which is verified too


class _MtpToken(NamedTuple):
    token: int
    kind: ProposalKind
    place: ProposalKind  # `_MTP_FIRST` or `_MTP_LATER`


class _DraftChain:
    """The tokens proposed to follow a sequence. The first `len(sequence.drafts)` of them are in flight.

    A proposal that is not worth sending is still verified when its token comes, which updates the rates for free.
    """

    def __init__(self, sequence: Sequence, pipeline_stats: AcceptanceStats) -> None:
        self.sequence = sequence
        self.proposals: list[_Proposal] = []
        self.stats = AcceptanceStats(pipeline_stats)
        self.stop_ids = sequence.new_sequence.sampling.stop_ids
        self._ngram = NgramProposer()
        self._mtp: list[_MtpToken] = []  # the MTP head's latest chain, from the first unknown token on

    @property
    def length(self) -> int:
        return len(self.sequence.tokens) + len(self.proposals)

    @property
    def unsent(self) -> list[_Proposal]:
        return self.proposals[len(self.sequence.drafts) :]

    @property
    def can_grow(self) -> bool:
        """Whether the sequence could go on to need a row for one more proposal."""
        stops = self.proposals and self.proposals[-1].token in self.stop_ids
        return self.length < self.sequence.max_num_computed and not stops

    @property
    def is_copying(self) -> bool:
        """Whether all its proposals are n-grams."""
        return all(proposal.kind.proposer == "ngram" for proposal in self.proposals)

    @property
    def num_expected_drafts(self) -> float:
        """How many of those in flight will be accepted, up to the first that is the MTP head's."""
        sent = takewhile(lambda each: each.kind.proposer != "mtp", self.proposals[: len(self.sequence.drafts)])
        return fsum(accumulate((each.acceptance for each in sent), mul))

    def proposed(self) -> list[int]:
        return [proposal.token for proposal in self.proposals]

    def model_acceptance(self, start: int = 0) -> float:
        """The probability that the chain from `start` on is accepted, and then one more token from the draft model."""
        return prod(proposal.acceptance for proposal in self.proposals[start:]) * self.stats.rate(_DRAFT_MODEL)

    def propose(self, min_acceptance: float) -> bool:
        """Adds the likelier of the MTP head's next token and the n-gram's, if that is likely enough. Both are free."""
        found = sorted(filter(None, (self._next_mtp(), self.next_ngram())), key=lambda each: -each.acceptance)
        if not found or found[0].acceptance < min_acceptance:
            return False
        self.proposals.append(found[0]._replace(runner_up=found[1]) if found[1:] else found[0])
        return True

    def next_ngram(self) -> _Proposal | None:
        if (match := self._ngram.propose(self.sequence.tokens, self.proposed())) is None:
            return None
        token, length = match
        kind = ProposalKind("ngram", length / (length + 2.5))
        return _Proposal(token, kind, self.stats.rate(kind))

    def _next_mtp(self) -> _Proposal | None:
        ahead = self._mtp[: len(self.proposals) + 1]
        if not ahead or [each.token for each in ahead[:-1]] != self.proposed():
            return None
        return _Proposal(ahead[-1].token, ahead[-1].kind, self.stats.rate(ahead[-1].kind))

    def add_model_proposal(self, token: int, confidence: float) -> None:
        kind = ProposalKind("model", _level(confidence))
        self.proposals.append(_Proposal(token, kind, self.stats.rate(kind)))

    def set_mtp_chain(self, chain: MtpChain) -> None:
        self._mtp = []
        for token, confidence in zip(chain.tokens, chain.confidences, strict=True):
            place, share = (_MTP_LATER, _MTP_LATER_SHARE) if self._mtp else (_MTP_FIRST, 1.0)
            self._mtp.append(_MtpToken(token, ProposalKind("mtp", share * _level(confidence)), place))

    def mtp_gains(self) -> list[float]:
        """For each token of the MTP head's next chain: the probability that it is accepted where no n-gram would be."""
        copying = ngram.acceptance if (ngram := self.next_ngram()) else 0.0
        first, later = self.stats.rate(_MTP_FIRST), self.stats.rate(_MTP_LATER)
        num_drafts = min(MAX_SPAN_ROWS, self.sequence.max_num_computed - len(self.sequence.tokens)) - 1
        ahead = min(len(self.sequence.drafts), MAX_SPAN_ROWS) + 1
        return [first * later**index * (1 - copying ** (ahead + index)) for index in range(num_drafts)]

    def verify_mtp(self) -> None:
        """Compares the head's chain with the sequence's newest token, whether or not it was proposed."""
        first = self._mtp.pop(0) if self._mtp else None
        accepted = first is not None and first.token == self.sequence.tokens[-1]
        for place in (_MTP_FIRST, _MTP_LATER):
            if first and first.place == place:
                self.stats.record(place, accepted)
            else:
                self.stats.record(place, 0, num_verified=0, decay=_UNUSED_DECAY)
        if not accepted:
            self._mtp.clear()

    def accept_newest(self) -> bool:
        """Whether the sequence's newest token was the first proposal. If not, the whole chain is rejected."""
        first = self.proposals.pop(0) if self.proposals else None
        accepted = first is not None and first.token == self.sequence.tokens[-1]
        if first:
            self.stats.record(first.kind, accepted)
        if first and (other := first.runner_up):
            self.stats.record(other.kind, other.token == self.sequence.tokens[-1])
        if first and first.kind.proposer == "model":
            self.stats.record(_DRAFT_MODEL, accepted)
        else:
            self.stats.record(_DRAFT_MODEL, 0, num_verified=0, decay=_UNUSED_DECAY)
        if not accepted:
            self.proposals.clear()
        return accepted


class Speculator:
    def __init__(self, drafter: Drafter | None = None) -> None:
        self._drafter = drafter
        self._stats = AcceptanceStats()
        self._chains: dict[int, _DraftChain] = {}
        self._may_delay_step = True
        self._mtp_latency: StepLatency | None = None  # once the last stage has said that it has a head

    def run_draft_model(self, scheduler: Scheduler) -> bool:
        """Runs one pass if that is worth more than starting a step now, and says whether it did.

        The pass serves the sequences that the next step is waiting for, or else those in flight.
        """
        drafter, running, planner = self._drafter, scheduler.running, scheduler.planner
        if drafter is None or not running or not planner.measured or any(s.num_uncomputed > 1 for s in running):
            return False
        costs = CostModel(planner, len(running))
        ready = [sequence for sequence in running if sequence.num_uncomputed == 1]
        if len(ready) > _MAX_BATCH_SIZE or (costs.saturated and not ready):
            return False
        chains = [self._chain(sequence) for sequence in ready or running]
        delayed = [chain for chain in chains if ready or chain.unsent]
        if delayed and not self._may_delay_step:
            return False
        batch = [chain for chain in delayed or chains if _needs_model(chain, drafter)]
        if not batch or not _pass_pays(batch, len(delayed), costs, drafter):
            return False
        found = drafter.propose([(c.sequence.new_sequence, c.sequence.tokens, c.proposed()) for c in batch])
        for sequence, (token, confidence) in found.items():
            self._chains[sequence].add_model_proposal(token, confidence)
        self._may_delay_step = bool(found) or not delayed  # a long context is prefilled between steps, not before one
        return True

    def add_drafts(self, spans: list[Span], scheduler: Scheduler) -> list[Span]:
        """Extends a step's spans with drafts. Given no spans, it may make a step of drafts alone."""
        self._may_delay_step = True
        if not (chosen := self._plan_drafts(spans, scheduler)):
            return spans
        span_of = {span.sequence: span for span in spans}
        for sequence, drafts in chosen.items():
            if scheduler.cache.can_draft:
                span_of[sequence.id] = sequence.add_drafts(drafts, span_of.get(sequence.id))
        return list(span_of.values())

    def needs_samples(self, spans: list[Span], scheduler: Scheduler) -> bool:
        """Whether the next step should wait for the samples of these spans, which a step with drafts must.

        Its drafts cannot be known yet. But they are likely to be what these spans' own would have been, less the first,
        which is the token that is being sampled.
        """
        if len(spans) > _MAX_BATCH_SIZE or not scheduler.planner.measured or not scheduler.cache.can_draft:
            return False
        return self._draft_model_pays(scheduler) or bool(self._plan_drafts(spans, scheduler, skip_first=True))

    def request_mtp(self, spans: list[Span], scheduler: Scheduler) -> list[MtpRequest]:
        """The chains that the MTP head is to send back with this step's samples. Under load there are none."""
        if self._mtp_latency is None or len(spans) > _MAX_BATCH_SIZE or not scheduler.planner.measured:
            return []
        decodes = {sequence.id: sequence for sequence in scheduler.running if sequence.num_uncomputed <= 1}
        sampled = [span for span in spans if span.sequence in decodes and decodes[span.sequence].awaits_sample]
        if not sampled or not scheduler.cache.can_draft:
            return []
        costs = CostModel(scheduler.planner, len(decodes))
        if (row_cost := costs.row_cost(len(sampled))) >= 1:
            return []
        chains = [self._chain(decodes[span.sequence]) for span in sampled]
        lengths = _mtp_lengths(chains, row_cost, costs, self._mtp_latency)
        return [
            MtpRequest(span.sequence, lengths[chain], self._next_draft(chain, span, costs))
            for span, chain in zip(sampled, chains, strict=True)
            if chain in lengths
        ]

    def record_sample(self, sequence: Sequence) -> None:
        if (chain := self._chains.get(sequence.id)) is None:
            return
        if self._mtp_latency:
            chain.verify_mtp()
        if not chain.accept_newest() and self._drafter:
            self._drafter.truncate(sequence.id, len(sequence.tokens) - 1)

    def record_mtp(self, output: StepOutput) -> None:
        """After the output's samples."""
        self._mtp_latency = output.mtp_latency
        for found in output.mtp_chains:
            if chain := self._chains.get(found.sequence):
                chain.set_mtp_chain(found)

    def forget(self, sequence: Sequence) -> None:
        self._chains.pop(sequence.id, None)
        if self._drafter:
            self._drafter.truncate(sequence.id, 0)

    def _chain(self, sequence: Sequence) -> _DraftChain:
        if sequence.id not in self._chains:
            self._chains[sequence.id] = _DraftChain(sequence, self._stats)
        return self._chains[sequence.id]

    def _plan_drafts(
        self, spans: list[Span], scheduler: Scheduler, skip_first: bool = False
    ) -> dict[Sequence, list[int]]:
        """Those that are worth adding to a step of these spans."""
        if not scheduler.planner.measured or len(spans) > _MAX_BATCH_SIZE:
            return {}
        if not (decodes := [sequence for sequence in scheduler.running if sequence.num_uncomputed <= 1]):
            return {}
        costs = CostModel(scheduler.planner, len(decodes))
        min_acceptance = max(costs.row_cost(len(spans)), _MIN_ACCEPTANCE) if spans else _MIN_ACCEPTANCE
        if min_acceptance >= 1 or (costs.saturated and not spans):
            return {}
        span_of = {span.sequence: span for span in spans}
        budget = scheduler.limits.chunk_size + scheduler.limits.max_num_sequences - sum(s.end - s.start for s in spans)
        spare_blocks = scheduler.cache.num_free - len(scheduler.running)  # drafts never take a sequence's next block
        chosen: dict[Sequence, list[int]] = {}
        total_gain = 0.0
        for sequence in decodes:
            span = span_of.get(sequence.id)
            if not sequence.awaits_sample or sequence.is_ahead or (span is None and costs.saturated):
                continue
            free_slots = len(sequence.block_table) * BLOCK_SIZE - len(sequence.tokens) - len(sequence.drafts)
            free_rows = min(budget, MAX_SPAN_ROWS - (span.end - span.start if span else 0))
            max_drafts = free_rows if spare_blocks > 0 else min(free_rows, free_slots)
            drafts, gain = self._choose_drafts(self._chain(sequence), max_drafts, min_acceptance, costs)
            if drafts and skip_first:
                drafts, gain = drafts[1:], gain - self._chain(sequence).unsent[0].acceptance
            if drafts:
                chosen[sequence], total_gain = drafts, total_gain + gain
                budget, spare_blocks = budget - len(drafts), spare_blocks - (len(drafts) > free_slots)
        num_drafts = sum(map(len, chosen.values()))
        if not spans:
            cost = costs.extra_work_cost(costs.bottleneck.seconds(num_drafts, num_drafts))
        elif costs.wait_cost and all(self._chain(each).is_copying for each in chosen):
            cost = costs.wait_cost + num_drafts * costs.row_cost(len(spans))
        else:
            cost = 0.0  # the other proposers' passes have paid for the wait
        return chosen if total_gain >= cost else {}

    def _draft_model_pays(self, scheduler: Scheduler) -> bool:
        """Whether `run_draft_model` is likely to run once the samples are back, and to be worth the wait for them."""
        drafter, running = self._drafter, scheduler.running
        if drafter is None or not 0 < len(running) <= _MAX_BATCH_SIZE or any(s.num_uncomputed > 1 for s in running):
            return False
        chains = [chain for chain in map(self._chain, running) if chain.can_grow]
        batch = [chain for chain in chains if drafter.num_uncomputed(chain.sequence.id, chain.length) is not None]
        costs, gain = CostModel(scheduler.planner, len(running)), sum(each.stats.rate(_DRAFT_MODEL) for each in batch)
        seconds = _pass_seconds(batch, drafter) + len(batch) * costs.row_seconds + costs.wait_seconds
        return gain > max(costs.extra_work_cost(seconds), len(running) * costs.min_acceptance_to_wait(seconds))

    def _choose_drafts(
        self, chain: _DraftChain, max_drafts: int, min_acceptance: float, costs: CostModel
    ) -> tuple[list[int], float]:
        """The chain's next proposals that are each likely enough, and the expected number that will be accepted."""
        num_sent = len(chain.sequence.drafts)
        acceptance, gain = prod(proposal.acceptance for proposal in chain.proposals[:num_sent]), 0.0
        drafts: list[int] = []
        while len(drafts) < max_drafts and acceptance >= min_acceptance:
            exhausted = num_sent + len(drafts) == len(chain.proposals)
            if exhausted and not (chain.can_grow and chain.propose(self._free_threshold(chain, costs))):
                break
            proposal = chain.proposals[num_sent + len(drafts)]
            acceptance *= proposal.acceptance
            if acceptance < min_acceptance or proposal.token in chain.stop_ids:
                break
            drafts.append(proposal.token)
            gain += acceptance
        return drafts, gain

    def _next_draft(self, chain: _DraftChain, span: Span, costs: CostModel) -> int | None:
        """The one that a step of drafts alone is likely to bring after this span, because the span is full."""
        if costs.saturated or span.end - span.start < MAX_SPAN_ROWS:
            return None
        return next(iter(self._choose_drafts(chain, 1, _MIN_ACCEPTANCE, costs)[0]), None)

    def _free_threshold(self, chain: _DraftChain, costs: CostModel) -> float:
        """The rate that a free proposal must beat: the draft model's, if that would run once the step has left."""
        drafter = self._drafter
        if drafter is None or costs.saturated or drafter.num_uncomputed(chain.sequence.id, chain.length) is None:
            return 0.0
        rate = chain.stats.rate(_DRAFT_MODEL)
        seconds = _pass_seconds([chain], drafter) + costs.bottleneck.seconds(1, 1)
        return rate if rate >= costs.extra_work_cost(seconds) else 0.0


def _level(confidence: float) -> float:
    return min(_CONFIDENCE_LEVELS, key=lambda level: abs(level - confidence))


def _mtp_lengths(
    chains: list[_DraftChain], row_cost: float, costs: CostModel, latency: StepLatency
) -> dict[_DraftChain, int]:
    """Adds passes of the head while the drafts that each gives are worth more than their rows and the delay."""
    gains = {chain: chain.mtp_gains() for chain in chains}
    least = max(row_cost, _MIN_ACCEPTANCE)
    lengths: dict[_DraftChain, int] = {}
    # A delay holds up all the tokens that a sequence gains in a round trip.
    from_drafts = fmean(chain.num_expected_drafts for chain in chains)
    from_head = 0.0
    for index in range(MAX_SPAN_ROWS - 1):
        paying = {chain: own[index] for chain, own in gains.items() if index < len(own) and own[index] >= least}
        cost = len(paying) * row_cost + costs.delay_cost(len(chains), latency.seconds(len(paying), 0))
        cost += 0.0 if index else costs.wait_cost
        if not paying or sum(paying.values()) < (1 + max(from_drafts, from_head)) * cost:
            break
        lengths |= dict.fromkeys(paying, index + 1)
        from_head += sum(paying.values()) / len(chains)
    return lengths


def _needs_model(chain: _DraftChain, drafter: Drafter) -> bool:
    """The chain first takes the free proposals that are as likely as the draft model's."""
    while chain.can_grow and len(chain.unsent) + chain.sequence.num_uncomputed < MAX_SPAN_ROWS:
        if not chain.propose(chain.stats.rate(_DRAFT_MODEL)):
            fits = drafter.num_uncomputed(chain.sequence.id, chain.length) is not None
            return fits and chain.model_acceptance() >= _MIN_ACCEPTANCE
    return False


def _pass_pays(batch: list[_DraftChain], num_delayed: int, costs: CostModel, drafter: Drafter) -> bool:
    """`num_delayed` counts the sequences whose next step would wait for the pass."""
    seconds, gain = _pass_seconds(batch, drafter), sum(chain.model_acceptance() for chain in batch)
    if not num_delayed:
        return gain >= costs.extra_work_cost(seconds + costs.bottleneck.seconds(len(batch), len(batch)))
    seconds += len(batch) * costs.row_seconds
    # The delay matters only if the step's first row, a known token or a draft, is accepted. So count from after it.
    onward = sum(c.model_acceptance(len(c.sequence.drafts) + (c.sequence.num_uncomputed == 0)) for c in batch)
    return gain >= costs.extra_work_cost(seconds) and onward / num_delayed >= costs.min_acceptance_to_wait(seconds)


def _pass_seconds(batch: list[_DraftChain], drafter: Drafter) -> float:
    """The draft model's outstanding prefill is amortised over the proposals that may follow."""
    num_rows = float(len(batch))
    for chain in batch:
        num_uncomputed = drafter.num_uncomputed(chain.sequence.id, chain.length) or 0
        num_rows += num_uncomputed / max(1, min(_PAYBACK_TOKENS, chain.sequence.max_num_computed - chain.length))
    return drafter.latency.seconds(num_rows, len(batch))
