"""Penalties, logit bias and masks for all of a step's rows in one launch, and the token counts that penalties read."""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ..sampling import NONE, PROCESSORS, UPDATES

_COLUMNS = 1024  # ids in a program


def word_of(table: np.dtype[np.void], field: str) -> Any:
    """Where a field starts in its row, in 32-bit words."""
    assert table.fields is not None
    return tl.constexpr(table.fields[field][1] // 4)


NO_PLACE = tl.constexpr(NONE)
_UPDATE_WORDS = tl.constexpr(UPDATES.itemsize // 4)
_UPDATED_SLOT = word_of(UPDATES, "slot")
_IS_NEW = word_of(UPDATES, "is_new")
_PROMPT_START = word_of(UPDATES, "prompt_start")
_GENERATED_START = word_of(UPDATES, "generated_start")
_GENERATED_END = word_of(UPDATES, "generated_end")
_PROCESSOR_WORDS = tl.constexpr(PROCESSORS.itemsize // 4)
_ROW = word_of(PROCESSORS, "row")
_SLOT = word_of(PROCESSORS, "slot")
_REPETITION = word_of(PROCESSORS, "repetition_penalty")
_FREQUENCY = word_of(PROCESSORS, "frequency_penalty")
_PRESENCE = word_of(PROCESSORS, "presence_penalty")
_DRAFTS_START = word_of(PROCESSORS, "drafts_start")
_DRAFTS_END = word_of(PROCESSORS, "drafts_end")
_BIAS_START = word_of(PROCESSORS, "bias_start")
_BIAS_END = word_of(PROCESSORS, "bias_end")
_MASK_START = word_of(PROCESSORS, "mask_start")


def update_counts(counts: Tensor, updates: Tensor, num_updates: int, words: Tensor) -> None:
    """An id's entry is twice the times that it was generated, plus one if it is in the prompt."""
    if num_updates:
        _count_kernel[(num_updates,)](counts, updates, words, COUNTED=counts.shape[1], COLUMNS=_COLUMNS)


def process(logits: Tensor, processors: Tensor, num_rows: int, words: Tensor, counts: Tensor) -> Tensor:
    """Float32 copies of the rows that have processors. The logits stay as they are, for the logprobs."""
    vocab_size = logits.shape[1]
    output = logits.new_empty(max(1, num_rows), vocab_size, dtype=torch.float32)
    if num_rows:
        _process_kernel[num_rows, triton.cdiv(vocab_size, _COLUMNS)](
            *(logits, processors, words, counts, output),
            VOCAB=vocab_size,
            COUNTED=counts.shape[1],
            COLUMNS=min(_COLUMNS, triton.next_power_of_2(vocab_size)),
            num_warps=8,
            enable_fp_fusion=False,  # each step rounds as on a CPU, or exact ties would fall differently
        )
    return output


@triton.jit
def load_float(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def load_64_bits(words: tl.tensor) -> tl.tensor:
    return (tl.load(words + 1).to(tl.int64) << 32) | tl.load(words).to(tl.uint32, bitcast=True).to(tl.int64)


@triton.jit
def _count_kernel(
    counts: tl.tensor, updates: tl.tensor, words: tl.tensor, COUNTED: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    update, lanes = updates + tl.program_id(0) * _UPDATE_WORDS, tl.arange(0, COLUMNS)
    counts += tl.load(update + _UPDATED_SLOT).to(tl.int64) * COUNTED
    if tl.load(update + _IS_NEW) != 0:
        for first in range(0, COUNTED, COLUMNS):
            tl.store(counts + first + lanes, 0, mask=first + lanes < COUNTED)
    tl.debug_barrier()
    start, end = tl.load(update + _PROMPT_START), tl.load(update + _GENERATED_END)
    generated_start = tl.load(update + _GENERATED_START)
    while start < end:
        ids = tl.load(words + start + lanes, mask=start + lanes < end, other=COUNTED)
        tl.atomic_or(counts + ids, 1, mask=(ids < COUNTED) & (start + lanes < generated_start), sem="relaxed")
        tl.atomic_add(counts + ids, 2, mask=(ids < COUNTED) & (start + lanes >= generated_start), sem="relaxed")
        start += COLUMNS


@triton.jit
def _process_kernel(
    logits: tl.tensor,
    processors: tl.tensor,
    words: tl.tensor,
    counts: tl.tensor,
    output: tl.tensor,
    VOCAB: tl.constexpr,
    COUNTED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    own, lanes = processors + tl.program_id(0) * _PROCESSOR_WORDS, tl.arange(0, COLUMNS)
    output += tl.program_id(0).to(tl.int64) * VOCAB
    first = tl.program_id(1) * COLUMNS
    ids = first + lanes
    values = tl.load(logits + tl.load(own + _ROW).to(tl.int64) * VOCAB + ids, mask=ids < VOCAB).to(tl.float32)

    slot = tl.load(own + _SLOT)
    entries = tl.zeros([COLUMNS], tl.int32)
    if slot != NO_PLACE:
        entries = tl.load(counts + slot.to(tl.int64) * COUNTED + ids, mask=ids < COUNTED, other=0)
        draft, drafts_end = tl.load(own + _DRAFTS_START), tl.load(own + _DRAFTS_END)
        while draft < drafts_end:
            entries += tl.where(ids == tl.load(words + draft), 2, 0)
            draft += 1
        repetition = load_float(own + _REPETITION)
        values = tl.where(entries > 0, tl.where(values > 0, tl.div_rn(values, repetition), values * repetition), values)

    pair, bias_end = tl.load(own + _BIAS_START), tl.load(own + _BIAS_END)
    if pair < bias_end:
        # The program's own part of the output is where it spreads the bias out.
        tl.store(output + ids, 0.0, mask=ids < VOCAB)
        tl.debug_barrier()
        while pair < bias_end:
            places = pair + 2 * lanes
            biased = tl.load(words + places, mask=places < bias_end, other=VOCAB)
            is_own = (biased >= first) & (biased < tl.minimum(first + COLUMNS, VOCAB))
            tl.store(
                output + biased, tl.load(words + places + 1, mask=is_own).to(tl.float32, bitcast=True), mask=is_own
            )
            pair += 2 * COLUMNS
        tl.debug_barrier()
        values += tl.load(output + ids, mask=ids < VOCAB)
        tl.debug_barrier()

    frequency = load_64_bits(own + _FREQUENCY).to(tl.float64, bitcast=True)
    presence = load_64_bits(own + _PRESENCE).to(tl.float64, bitcast=True)
    if (frequency != 0) | (presence != 0):
        penalties = ((entries >> 1).to(tl.float64) * frequency + presence).to(tl.float32)
        values = tl.where(entries > 1, values - penalties, values)

    mask = tl.load(own + _MASK_START)
    if mask != NO_PLACE:
        bits = tl.load(words + mask + (ids >> 5), mask=ids < VOCAB, other=0)
        values = tl.where(((bits >> (ids & 31)) & 1) != 0, values, float("-inf"))
    tl.store(output + ids, values, mask=ids < VOCAB)
