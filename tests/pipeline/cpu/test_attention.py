from itertools import pairwise

import pytest
import torch

from towline.comm.frames import BLOCK_SIZE, Span
from towline.pipeline.backends.cpu.attention import Attention, AttentionMetadata, AttentionShape, Heads, attention_calls
from towline.pipeline.backends.cpu.jit.compiler import Program
from towline.pipeline.model.kv_cache import Batch

BLOCKS = 64
LENGTH = 300
SCALE = 0.3
USUAL = AttentionShape(9, 3, 64, 64)


class Sequence:
    """Random queries, keys and values, in scattered blocks of a cache that starts full of NaN."""

    def __init__(self, shape, target, **settings):
        self.attention, self.target = Attention(shape, SCALE, **settings), target
        self.query = torch.randn(LENGTH, shape.num_heads, shape.query_dim)
        self.key, self.value = (
            torch.randn(LENGTH, shape.num_kv_heads, dim) for dim in (shape.key_dim, shape.value_dim)
        )
        self.blocks = torch.randperm(BLOCKS).tolist()

    def computed(self, *steps, dtype=torch.float32):
        """Each step is a list of cuts: [0, 5, 9] has the spans 0 to 5 and 5 to 9."""
        shapes = [(BLOCKS * BLOCK_SIZE, *each.shape[1:]) for each in (self.key, self.value)]
        cache = [torch.full(shape, torch.nan, dtype=dtype) for shape in shapes]
        return torch.cat([self._step(cache, cuts) for cuts in steps])

    def _step(self, cache, cuts):
        spans = [Span(0, start, end, self.blocks[: -(-end // BLOCK_SIZE)]) for start, end in pairwise(cuts)]
        table, rows = AttentionMetadata(Batch(spans, torch.device("cpu")), BLOCKS), slice(cuts[0], cuts[-1])
        out = torch.empty(*self.query[rows].shape[:2], self.value.shape[2])
        heads = [Heads(each, each.stride(0)) for each in (self.query[rows], self.key[rows], self.value[rows], out)]
        Program(attention_calls(self.attention, table.records, cache, heads), self.target).run(len(out))
        return out

    def expected(self):
        attention = self.attention
        shape = attention.shape
        keys = torch.cat([self.value, self.key], dim=-1) if shape.is_latent else self.key
        keys, values = (
            each.double().repeat_interleave(shape.num_heads // shape.num_kv_heads, 1) for each in (keys, self.value)
        )
        scores = torch.einsum("qhd,khd->hqk", self.query.double(), keys) * SCALE
        if attention.softcap:
            scores = (scores / attention.softcap).tanh() * attention.softcap
        age = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
        scores = scores.masked_fill((age < 0) | (age >= (attention.window or LENGTH)), -torch.inf)
        if shape.is_chunked:
            chunks = torch.arange(LENGTH) // attention.window
            scores = scores.masked_fill(chunks[:, None] != chunks, -torch.inf)
        if attention.sinks is not None:
            scores = torch.cat([scores, attention.sinks[:, None, None].expand(-1, LENGTH, 1)], dim=-1)
        return torch.einsum("hqk,khd->qhd", scores.softmax(dim=-1)[..., :LENGTH], values).float()


IN_PIECES = [[0, 1], [1, 3, 16, 17], [17, 127], [127, 128], [128, 129], [129, 130, 131, 299], [299, LENGTH]]


@pytest.mark.parametrize("heads", [USUAL, AttentionShape(2, 2, 80, 48), AttentionShape(14, 1, 6, 6)], ids=str)
def test_matches_torch_however_a_prompt_is_cut_and_whatever_the_window(target, heads):
    for window in [None, 1, 7, 150]:
        sequence = Sequence(heads, target, window=window)
        whole = sequence.computed([0, LENGTH])
        torch.testing.assert_close(whole, sequence.expected(), atol=2e-5, rtol=0)
        assert torch.equal(sequence.computed(*IN_PIECES), whole)


def test_a_latent_that_more_heads_share_than_attend_together_matches_in_chunks(host):
    shape = AttentionShape(10, 1, 64, 512, is_chunked=True, is_latent=True)
    sequence = Sequence(shape, host, window=141)
    sequence.query /= 3
    whole = sequence.computed([0, LENGTH])
    assert shape.group_size == 5
    torch.testing.assert_close(whole, sequence.expected(), atol=2e-5, rtol=0)
    assert torch.equal(sequence.computed(*IN_PIECES), whole)


def test_caps_scores_and_gives_sinks_their_share(host):
    sequence = Sequence(USUAL, host, softcap=3.0, sinks=4 * torch.randn(9), window=150)
    whole = sequence.computed([0, LENGTH])
    torch.testing.assert_close(whole, sequence.expected(), atol=2e-5, rtol=0)
    assert torch.equal(sequence.computed(*IN_PIECES), whole)


def test_a_float16_cache_rounds_a_little_and_clips_what_it_cannot_hold(host):
    sequence = Sequence(USUAL, host)
    torch.testing.assert_close(
        sequence.computed(*IN_PIECES, dtype=torch.float16), sequence.expected(), atol=1e-2, rtol=0
    )
    sequence.key *= 1e6
    sequence.value *= 1e6
    assert sequence.computed([0, LENGTH], dtype=torch.float16).isfinite().all()


def test_scores_far_beyond_the_range_of_exp_are_safe(host):
    sequence = Sequence(USUAL, host)
    sequence.query *= 100
    torch.testing.assert_close(sequence.computed([0, LENGTH]), sequence.expected(), atol=2e-3, rtol=0)


@pytest.mark.parametrize("threads", [2, 5])
def test_threads_change_no_bit(host, threads):
    sequence = Sequence(USUAL, host)
    alone = sequence.computed(*IN_PIECES)
    torch.set_num_threads(threads)
    assert torch.equal(sequence.computed(*IN_PIECES), alone)


@pytest.mark.parametrize("span", [Span(0, 0, 1, [4]), Span(0, 0, 1, [-1]), Span(0, 0, 17, [0]), Span(0, -1, 1, [0])])
def test_a_span_that_would_reach_outside_the_cache_is_refused(span):
    with pytest.raises(ValueError, match="block"):
        AttentionMetadata(Batch([span], torch.device("cpu")), num_blocks=4)
