"""Gumbel-max with exact top-k, top-p and min-p, in one pass over the logits and with no sort.

Many programs add the noise and summarise each group of ids. One program for each row then finds the winner, and reads
again only the groups that could change its answer, which are few unless the distribution is flat.

A token's *gap* is how far its logit is below the row's largest, and every filter keeps the gaps up to some bound. Gaps
are compared by their bits, which are in the same order since none is negative. Top-k's bound is found by bisection.
Top-p's is not needed: a winner stands if the tokens above it have less than the allowed mass. If they have more, the
bound drops to just above the winner, and the next one is tried.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..ops import to_device
from ..sampling import SETTINGS, SamplingTables
from .logit_processors import NO_PLACE, load_64_bits, load_float, process, update_counts, word_of
from .logprobs import GROUP, INT_MAX, LARGEST, aligned, finite, logprobs, tiling

_DRAW_TILE, _CHOOSE_TILE = 16, 32  # groups that a program reads at once
_ALIGNMENT = 16  # bytes, at which each table starts, so that Triton compiles one kernel for every step

_SETTINGS_WORDS = tl.constexpr(SETTINGS.itemsize // 4)
_KEY = word_of(SETTINGS, "key")
_TEMPERATURE = word_of(SETTINGS, "temperature")
_TOP_K = word_of(SETTINGS, "top_k")
_TOP_P = word_of(SETTINGS, "top_p")
_MIN_P = word_of(SETTINGS, "min_p")
_PROCESSORS = word_of(SETTINGS, "processors")

# A group's summary. A token's score is its noise, less its gap over the temperature: here, its gap within the group.
_TOP, _MASS, _BEST_SCORE, _BEST_LOGIT, _NOISY_MASS, _NUM_FIELDS = map(tl.constexpr, range(6))
_NO_BOUND = tl.constexpr(0x7F800000)  # the bits of infinity
_LEAST_WINNER = tl.constexpr(-3.0)  # no filter drops the likeliest token, and no noise is as low as this
_SLACK = tl.constexpr(1e-3)  # between a score from a summary and the same one from its logit


class TritonSampling:
    logprobs = staticmethod(logprobs)

    def sample(
        self, logits: Tensor, tables: SamplingTables, counts: Tensor, with_confidence: bool
    ) -> tuple[Tensor, Tensor]:
        logits, (rows, vocab_size) = aligned(logits), logits.shape
        settings, processors, updates, words = _upload(tables, logits.device)
        groups, tile, num_tiles = tiling(vocab_size, _DRAW_TILE)
        summaries = logits.new_empty(rows, _NUM_FIELDS.value, groups, dtype=torch.float32)
        lists = logits.new_empty(rows, groups, dtype=torch.int32)
        ids, confidences = logits.new_empty(rows, dtype=torch.int64), summaries.new_empty(rows)
        with torch.cuda.device_of(logits):
            update_counts(counts, updates, len(tables.updates), words)
            inputs = logits, process(logits, processors, len(tables.processors), words, counts), settings, summaries
            _draw_kernel[rows, num_tiles](*inputs, VOCAB=vocab_size, GROUPS=groups, TILE=tile)
            _choose_kernel[(rows,)](
                *(*inputs, lists, ids, confidences, int(with_confidence)),
                VOCAB=vocab_size,
                GROUPS=groups,
                TILE=min(_CHOOSE_TILE, groups),
                num_warps=16,
                # A multiply fused into a sum rounds differently in each thread. They could then disagree on
                # whether to leave a loop, and wait at its barrier for ever.
                enable_fp_fusion=False,
            )
        return ids, confidences


def _upload(tables: SamplingTables, device: torch.device) -> list[Tensor]:
    """One copy. Each result starts with its table, and runs on to the end."""
    parts: list[Any] = []  # buffers
    starts = [0]
    for table in (tables.settings, tables.processors, tables.updates):
        parts.append(table.tobytes() + bytes(-table.nbytes % _ALIGNMENT))
        starts.append(starts[-1] + len(parts[-1]) // 4)
    parts += [*tables.words, bytes(_ALIGNMENT)]
    words = to_device(torch.frombuffer(bytearray().join(parts), dtype=torch.int32), device)
    return [words[start:] for start in starts]


@triton.jit
def _noise(key: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """As `_gumbel_noise` in `sampling/sampler.py`."""
    bits = key.to(tl.uint64, bitcast=True) + ids.to(tl.uint64) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    uniform = ((bits << 1) >> 1).to(tl.int64, bitcast=True).to(tl.float32) * 2.0**-63
    uniform = tl.minimum(tl.maximum(uniform, 2.0**-63), 1 - 2.0**-24)
    # Winners come from near 0, where 1 - u has lost the digits of u. There, -log(1 - u) is 2 atanh(u / (2 - u)).
    ratio = uniform / (2 - uniform)
    square = ratio * ratio
    series = ratio * (2 + square * (2 / 3 + square * (2 / 5 + square * (2 / 7 + square * (2 / 9)))))
    return -tl.log(tl.where(uniform < 0.25, series, -tl.log(1 - uniform)))


@triton.jit
def _row(
    logits: tl.tensor, processed: tl.tensor, settings: tl.tensor, VOCAB: tl.constexpr
) -> tuple[tl.tensor, tl.tuple]:
    """The program's settings, and its source: where its logits are, with and without processors, and which to read."""
    row = tl.program_id(0).to(tl.int64)
    own = settings + row * _SETTINGS_WORDS
    place = tl.load(own + _PROCESSORS)
    return own, (logits + row * VOCAB, processed + tl.maximum(place, 0).to(tl.int64) * VOCAB, place != NO_PLACE)


@triton.jit
def _read(source: tl.tuple, groups: tl.tensor, VOCAB: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The groups' ids and logits. An id beyond the vocabulary is as unlikely as can be, and loses any tie."""
    raw, processed, is_processed = source
    ids = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    if is_processed:
        values = tl.load(processed + ids, mask=ids < VOCAB)
    else:
        values = tl.load(raw + ids, mask=ids < VOCAB).to(tl.float32)
    return ids, tl.where(ids < VOCAB, finite(values), -LARGEST)


@triton.jit
def _draw_kernel(
    logits: tl.tensor,
    processed: tl.tensor,
    settings: tl.tensor,
    summaries: tl.tensor,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    own, source = _row(logits, processed, settings, VOCAB)
    groups = tl.program_id(1) * TILE + tl.arange(0, TILE)
    ids, values = _read(source, groups, VOCAB)
    temperature, top = load_float(own + _TEMPERATURE), tl.max(values, 1)
    scores = (values - top[:, None]) * (1 / tl.where(temperature > 0, temperature, 1.0))
    mass = tl.sum(tl.exp(scores), 1)
    if temperature > 0:
        scores += _noise(load_64_bits(own + _KEY), ids)
    best = tl.max(scores, 1)
    summaries += tl.program_id(0).to(tl.int64) * _NUM_FIELDS * GROUPS + groups
    tl.store(summaries + _TOP * GROUPS, top)
    tl.store(summaries + _MASS * GROUPS, mass)
    tl.store(summaries + _BEST_SCORE * GROUPS, best)
    tl.store(summaries + _BEST_LOGIT * GROUPS, tl.max(tl.where(scores == best[:, None], values, -LARGEST), 1))
    tl.store(summaries + _NOISY_MASS * GROUPS, tl.sum(tl.exp(scores), 1))


@triton.jit
def _gap(top: tl.tensor, values: tl.tensor) -> tl.tensor:
    return (top - values).to(tl.int32, bitcast=True) & INT_MAX  # -0 is 0


@triton.jit
def _mass(gaps: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return tl.exp(-gaps.to(tl.float32, bitcast=True) / temperature)


@triton.jit
def _list_groups(listed: tl.tensor, wanted: tl.tensor, GROUPS: tl.constexpr) -> tl.tensor:
    """Writes the wanted groups' numbers in order, and returns how many there are."""
    tl.debug_barrier()  # the threads have all read the list before, and will all see this one
    tl.store(listed + tl.cumsum(wanted.to(tl.int32), 0) - 1, tl.arange(0, GROUPS), mask=wanted)
    tl.debug_barrier()
    return tl.sum(wanted.to(tl.int32), 0)


@triton.jit
def _read_listed(
    row: tl.tuple, start: tl.tensor, end: tl.tensor, VOCAB: tl.constexpr, GROUPS: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile of the listed groups' ids and gaps. Where there is no token, the gap is beyond any bound."""
    source, listed, top, _, _ = row
    places = start + tl.arange(0, TILE)
    ids, values = _read(source, tl.load(listed + places, mask=places < end, other=GROUPS), VOCAB)
    return ids, tl.where(ids < VOCAB, _gap(top, values), INT_MAX)


@triton.jit
def _measure(
    row: tl.tuple, bound: tl.tensor, VOCAB: tl.constexpr, GROUPS: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The number and the mass of the tokens within a bound, the last gap within it, and the first beyond."""
    _, listed, _, temperature, group_gaps = row
    start, end = 0, _list_groups(listed, group_gaps <= bound, GROUPS)
    counts, masses = tl.zeros([TILE], tl.int32), tl.zeros([TILE], tl.float32)
    within, beyond = tl.zeros([TILE], tl.int32), tl.full([TILE], INT_MAX, tl.int32)
    while start < end:
        _ids, gaps = _read_listed(row, start, end, VOCAB, GROUPS, TILE)
        counts += tl.sum((gaps <= bound).to(tl.int32), 1)
        masses += tl.sum(tl.where(gaps <= bound, _mass(gaps, temperature), 0.0), 1)
        within = tl.maximum(within, tl.max(tl.where(gaps <= bound, gaps, 0), 1))
        beyond = tl.minimum(beyond, tl.min(tl.where(gaps > bound, gaps, INT_MAX), 1))
        start += TILE
    unread = tl.min(tl.where(group_gaps > bound, group_gaps, INT_MAX), 0)
    return tl.sum(counts, 0), tl.sum(masses, 0), tl.max(within, 0), tl.minimum(tl.min(beyond, 0), unread)


@triton.jit
def _bisect(
    row: tl.tuple,
    high: tl.tensor,
    limit: tl.tensor,
    BY_MASS: tl.constexpr,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The least bound, up to `high`, within which the tokens' number or mass reaches the limit."""
    _, _, _, temperature, group_gaps = row
    weights = _mass(group_gaps, temperature) if BY_MASS else tl.full([GROUPS], 1, tl.int32)
    low = 0
    while low < high:
        middle = low + (high - low) // 2
        if tl.sum(tl.where(group_gaps <= middle, weights, 0), 0) >= limit:  # the groups' best tokens alone reach it
            high = tl.max(tl.where(group_gaps <= middle, group_gaps, 0), 0)
        else:
            count, mass, within, beyond = _measure(row, middle, VOCAB, GROUPS, TILE)
            is_reached = (mass if BY_MASS else count) >= limit
            low, high = tl.where(is_reached, low, beyond), tl.where(is_reached, within, high)
    return high


@triton.jit
def _find_winner(
    row: tl.tuple,
    wanted: tl.tensor,
    bound: tl.tensor,
    key: tl.tensor,
    is_random: tl.tensor,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Among the wanted groups' tokens within a bound: the best one's id, gap and score, and their noisy mass."""
    _, listed, _, temperature, _ = row
    start, end = 0, _list_groups(listed, wanted, GROUPS)
    winner, winner_gap, winner_score, noisy_mass = 0, 0, float("-inf"), 0.0
    while start < end:
        ids, gaps = _read_listed(row, start, end, VOCAB, GROUPS, TILE)
        scores = tl.div_rn(-gaps.to(tl.float32, bitcast=True), temperature)
        if is_random:
            scores += _noise(key, ids)
        scores = tl.where(gaps <= bound, scores, float("-inf"))
        noisy_mass += tl.sum(tl.exp(scores))  # noise is below 44, so this cannot overflow
        best = tl.max(scores)
        if best > winner_score:
            winner = tl.min(tl.where(scores == best, ids, VOCAB - 1))
            winner_gap, winner_score = tl.max(tl.where(ids == winner, gaps, 0)), best
        start += TILE
    return winner, winner_gap, winner_score, noisy_mass


@triton.jit(do_not_specialize=["with_confidence"])
def _choose_kernel(
    logits: tl.tensor,
    processed: tl.tensor,
    settings: tl.tensor,
    summaries: tl.tensor,
    lists: tl.tensor,
    chosen: tl.tensor,
    confidences: tl.tensor,
    with_confidence: tl.tensor,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    own, source = _row(logits, processed, settings, VOCAB)
    index, groups = tl.program_id(0).to(tl.int64), tl.arange(0, GROUPS)
    summaries += index * _NUM_FIELDS * GROUPS + groups
    exists = groups * GROUP < VOCAB
    tops = tl.load(summaries + _TOP * GROUPS, mask=exists, other=-LARGEST)
    top, temperature = tl.max(tops, 0), load_float(own + _TEMPERATURE)
    is_random = temperature > 0
    temperature = tl.where(is_random, temperature, 1.0)
    group_gaps = tl.where(exists, _gap(top, tops), INT_MAX)
    row = (source, lists + index * GROUPS, top, temperature, group_gaps)
    offsets = (tops - top) / temperature  # from a score within a group to one within the row

    top_k, top_p, min_p = tl.load(own + _TOP_K), load_float(own + _TOP_P), load_float(own + _MIN_P)
    has_top_p = is_random & (top_p < 1)
    bound = _NO_BOUND
    total = tl.sum(tl.load(summaries + _MASS * GROUPS, mask=exists, other=0.0) * tl.exp(offsets), 0)
    if is_random & (top_k > 0) & (top_k < VOCAB):
        bound = _bisect(row, bound, top_k, False, VOCAB, GROUPS, TILE)
        if has_top_p:  # its mass is that of exactly k tokens, however many tie for the last place
            count, mass, _within, _beyond = _measure(row, bound - 1, VOCAB, GROUPS, TILE)
            total = mass + (top_k - count) * _mass(bound, temperature)
    if is_random & (min_p > 0):
        bound = tl.minimum(bound, _gap(0.0, temperature * tl.log(min_p)))
    if has_top_p & (with_confidence != 0):  # that depends on all the kept tokens
        bound = _bisect(row, bound, top_p * total, True, VOCAB, GROUPS, TILE)
        has_top_p = top_p > 1
    needs_all = (with_confidence != 0) & (bound < _NO_BOUND)

    best_scores = tl.load(summaries + _BEST_SCORE * GROUPS, mask=exists, other=float("-inf")) + offsets
    best_gaps = _gap(top, tl.load(summaries + _BEST_LOGIT * GROUPS, mask=exists, other=-LARGEST))
    key = load_64_bits(own + _KEY)
    winner, score, noisy_mass, is_open = 0, 0.0, 0.0, True
    while is_open:
        # A group whose best token is kept sets a score to beat, and only groups with a better one can beat it.
        to_beat = tl.max(tl.where(best_gaps <= bound, best_scores, _LEAST_WINNER), 0) - _SLACK
        wanted = (group_gaps <= bound) & (best_scores >= tl.where(needs_all, float("-inf"), to_beat))
        winner, gap, score, noisy_mass = _find_winner(row, wanted, bound, key, is_random, VOCAB, GROUPS, TILE)
        is_open = has_top_p & (gap > 0)
        if is_open:
            bound = tl.minimum(bound, gap) - 1  # so the loop ends, whatever was found
            is_open = _measure(row, bound, VOCAB, GROUPS, TILE)[1] >= top_p * total
    tl.store(chosen + index, tl.where(top > -LARGEST, winner, 0))  # as on a CPU, if no token is left
    if with_confidence != 0:
        if bound == _NO_BOUND:
            noisy_mass = tl.sum(tl.load(summaries + _NOISY_MASS * GROUPS, mask=exists, other=0.0) * tl.exp(offsets), 0)
        tl.store(confidences + index, tl.where(top > -LARGEST, tl.exp(score) / noisy_mass, 0.0))
