from itertools import pairwise

import pytest
import torch

from towline.comm.frames import BLOCK_SIZE, Span
from towline.pipeline.backends.cpu.attention import (
    NO_WINDOW,
    AttentionMetadata,
    AttentionShape,
    attend,
    rotate_and_store,
)
from towline.pipeline.backends.cpu.jit.compiler import Call, Program

BLOCKS = 64
LENGTH = 300
SCALE = 0.3


class Sequence:
    """Random queries, keys and values, in scattered blocks of a cache that starts full of NaN."""

    def __init__(self, heads, target, window=NO_WINDOW, normed=False):
        self.heads, self.target, self.window = heads, target, window
        self.qkv = torch.randn(LENGTH, (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim)
        self.angles = (torch.rand(LENGTH, heads.head_dim // 2) * 7).repeat(1, 2)
        self.norms = [torch.rand(heads.head_dim) + 0.5 if normed else None for _ in range(2)]
        self.blocks = torch.randperm(BLOCKS).tolist()

    def computed(self, *steps, dtype=torch.float32):
        """Each step is a list of cuts: [0, 5, 9] has the spans 0 to 5 and 5 to 9."""
        cache = torch.full(
            (2, BLOCKS * BLOCK_SIZE, self.heads.num_kv_heads, self.heads.head_dim), torch.nan, dtype=dtype
        )
        return torch.cat([self._step(cache, cuts) for cuts in steps])

    def _step(self, cache, cuts):
        spans = [Span(0, start, end, self.blocks[: -(-end // BLOCK_SIZE)]) for start, end in pairwise(cuts)]
        table, rows = AttentionMetadata(spans, BLOCKS), slice(cuts[0], cuts[-1])
        qkv, angles = self.qkv[rows].clone(), self.angles[rows]
        out = torch.empty(len(qkv), self.heads.num_heads * self.heads.head_dim)
        paged = (self.heads, table.records, *cache, qkv, qkv.stride(0))
        columns = [(self.heads.num_heads + before) * self.heads.head_dim for before in (0, self.heads.num_kv_heads)]
        calls = [
            Call(rotate_and_store, *paged, *columns, angles.cos(), angles.sin(), *self.norms, 1e-6),
            Call(attend, *paged, out, SCALE, self.window),
        ]
        Program(calls, self.target).run(len(qkv))
        return out

    def expected(self):
        heads = self.heads
        parts = self.qkv.double().view(LENGTH, -1, heads.head_dim).transpose(0, 1)
        queries, keys, values = parts.split([heads.num_heads, heads.num_kv_heads, heads.num_kv_heads])
        queries, keys = self._rotated(queries, self.norms[0]), self._rotated(keys, self.norms[1])
        age = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
        out = torch.nn.functional.scaled_dot_product_attention(
            queries, keys, values, (age >= 0) & (age < self.window), scale=SCALE, enable_gqa=True
        )
        return out.transpose(0, 1).flatten(1).float()

    def _rotated(self, x, norm):
        if norm is not None:
            x = torch.nn.functional.rms_norm(x, norm.shape, norm.double(), 1e-6)
        first, second = x.chunk(2, dim=-1)
        return x * self.angles.cos() + torch.cat([-second, first], dim=-1) * self.angles.sin()


IN_PIECES = [[0, 1], [1, 3, 16, 17], [17, 127], [127, 128], [128, 129], [129, 130, 131, 299], [299, LENGTH]]


@pytest.mark.parametrize(
    "heads", [AttentionShape(9, 3, 64), AttentionShape(2, 2, 80), AttentionShape(14, 1, 6)], ids=str
)
def test_matches_torch_however_a_prompt_is_cut_and_whatever_the_window(target, heads):
    for window in [NO_WINDOW, 1, 7, 150]:
        sequence = Sequence(heads, target, window)
        whole = sequence.computed([0, LENGTH])
        torch.testing.assert_close(whole, sequence.expected(), atol=2e-5, rtol=0)
        assert torch.equal(sequence.computed(*IN_PIECES), whole)


def test_norms_queries_and_keys(host):
    sequence = Sequence(AttentionShape(2, 2, 80), host, normed=True)
    torch.testing.assert_close(sequence.computed([0, LENGTH]), sequence.expected(), atol=2e-5, rtol=0)


def test_a_float16_cache_rounds_a_little_and_clips_what_it_cannot_hold(host):
    sequence = Sequence(AttentionShape(9, 3, 64), host)
    torch.testing.assert_close(
        sequence.computed(*IN_PIECES, dtype=torch.float16), sequence.expected(), atol=1e-2, rtol=0
    )
    sequence.qkv *= 1e6
    assert sequence.computed([0, LENGTH], dtype=torch.float16).isfinite().all()


def test_scores_far_beyond_the_range_of_exp_are_safe(host):
    sequence = Sequence(AttentionShape(9, 3, 64), host)
    sequence.qkv[:, : 9 * 64] *= 100
    torch.testing.assert_close(sequence.computed([0, LENGTH]), sequence.expected(), atol=2e-3, rtol=0)


@pytest.mark.parametrize("threads", [2, 5])
def test_threads_change_no_bit(host, threads):
    sequence = Sequence(AttentionShape(9, 3, 64), host)
    alone = sequence.computed(*IN_PIECES)
    torch.set_num_threads(threads)
    assert torch.equal(sequence.computed(*IN_PIECES), alone)


@pytest.mark.parametrize("span", [Span(0, 0, 1, [4]), Span(0, 0, 1, [-1]), Span(0, 0, 17, [0]), Span(0, -1, 1, [0])])
def test_a_span_that_would_reach_outside_the_cache_is_refused(span):
    with pytest.raises(ValueError, match="block"):
        AttentionMetadata([span], num_blocks=4)
