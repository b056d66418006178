"""Attention libraries with the real ones' signatures and limits, which compute in plain PyTorch.

The limits are those of FlashAttention 2 and 3, vLLM 0.36 and FlashInfer 0.7. The arithmetic is one operator, so that
the stand-in's graphs record it with the host's arguments frozen, as they would a kernel.
"""

import sys
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch
from torch import Tensor

TILE = 64


@torch.library.custom_op("towline_tests::paged_attention", mutates_args=())
def _kernel(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    tables: Tensor,
    starts: Tensor,
    ends: Tensor,
    max_rows: int,
    scale: float,
    window_left: int,
    chunk: int,
    softcap: float,
    sinks: Tensor | None,
    latent_query: Tensor | None,
) -> Tensor:
    """Loads keys from the start of the window's first tile, and leaves rows that no span has as NaN."""
    output = query.new_full((*query.shape[:2], values.shape[3]), torch.nan)
    page, group = keys.shape[1], query.shape[1] // keys.shape[2]
    for table, first, last, end in zip(tables, starts[:-1].tolist(), starts[1:].tolist(), ends.tolist(), strict=True):
        assert last - first <= max_rows and end <= len(table) * page
        positions = torch.arange(end - (last - first), end)[:, None]
        oldest = (
            positions - window_left if window_left >= 0 else positions - positions % chunk if chunk else 0 * positions
        )
        at = torch.arange(max(0, min(oldest.flatten().tolist(), default=0)) // TILE * TILE, end)
        key, value = (each[table[at // page], at % page].float().repeat_interleave(group, 1) for each in (keys, values))
        scores = torch.einsum("rhd,khd->hrk", query[first:last].float(), key)
        if latent_query is not None:
            scores += torch.einsum("rhd,khd->hrk", latent_query[first:last].float(), value)
        scores = softcap * torch.tanh(scores * scale / softcap) if softcap else scores * scale
        scores = scores.masked_fill((at > positions) | (at < oldest), -torch.inf)
        sink = torch.full(query.shape[1:2], -torch.inf) if sinks is None else sinks.float()
        weights = torch.cat([scores, sink[:, None, None].expand(-1, last - first, 1)], 2).softmax(2)[..., :-1]
        output[first:last] = torch.einsum("hrk,khd->rhd", weights, value)
    return output


@_kernel.register_fake
def _(query, keys, values, *others):
    return query.new_empty(*query.shape[:2], values.shape[3])


def _check(query, keys, values, tables, starts, ends):
    assert query.dtype == keys.dtype == values.dtype and query.dtype in (torch.float16, torch.bfloat16)
    assert tables.dtype == starts.dtype == ends.dtype == torch.int32
    assert (query.ndim, keys.ndim, values.ndim, tables.ndim) == (3, 4, 4, 2)
    assert len(tables) == len(ends) == len(starts) - 1 > 0
    assert all(each.stride(-1) == 1 for each in (query, keys, values, tables, starts, ends))
    assert query.shape[2] == keys.shape[3] and query.shape[2] % 8 == 0 and query.shape[2] <= 256


def _check_hopper(keys, values, latent_query):
    key_dim, value_dim = keys.shape[3], values.shape[3]
    is_latent = key_dim <= 64 and 256 <= value_dim <= 512
    assert is_latent or key_dim == value_dim or (128 < key_dim <= 192 and 96 < value_dim <= 128)
    assert latent_query is None or (is_latent and latent_query.shape[2] == value_dim)


def flash_attn_with_kvcache(
    q, k_cache, v_cache, *, qv=None, cache_seqlens=None, page_table=None, cu_seqlens_q=None, max_seqlen_q=None,
    softmax_scale=None, causal=False, window_size=(-1, -1), attention_chunk=0, softcap=0.0, num_splits=0,
):  # fmt: skip
    step = q, k_cache, v_cache, page_table, cu_seqlens_q, cache_seqlens
    _check(*step)
    _check_hopper(k_cache, v_cache, qv)
    assert causal and window_size[1] <= 0
    return _kernel(*step, max_seqlen_q, softmax_scale, window_size[0], attention_chunk, softcap, None, qv)


def flash_attn_varlen_func(
    q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, *, seqused_k=None, q_v=None, softmax_scale=None, causal=False,
    window_size=None, softcap=0.0, block_table=None, num_splits=0, fa_version=2, s_aux=None,
):  # fmt: skip
    step = q, k, v, block_table, cu_seqlens_q, seqused_k
    _check(*step)
    if fa_version == 2:
        assert s_aux is None and q_v is None and num_splits <= 1 and k.shape[1] % 16 == 0 and k.shape == v.shape
    else:
        _check_hopper(k, v, q_v)
    assert causal and window_size[1] <= 0
    window_left = -1 if window_size[0] >= max_seqlen_k else window_size[0]
    return _kernel(*step, max_seqlen_q, softmax_scale, window_left, 0, softcap, s_aux, q_v)


def xqa_batch_decode_with_kv_cache(
    query, kv_cache, workspace_buffer, block_tables, seq_lens, max_seq_len, *, bmm1_scale=1.0, window_left=-1,
    sinks=None, kv_layout="NHD",
):  # fmt: skip
    starts = torch.arange(len(query) + 1, dtype=torch.int32, device=query.device)
    step = query, *kv_cache, block_tables, starts, seq_lens
    _check(*step)
    assert isinstance(kv_cache, tuple) and kv_layout == "NHD" and kv_cache[0].shape[1] in (16, 32, 64, 128)
    assert query.is_contiguous() and block_tables.is_contiguous() and workspace_buffer.nbytes > 8 << 20
    assert query.shape[2] % 16 == 0 and (sinks is None or sinks.dtype == torch.float32)
    return _kernel(*step, 1, bmm1_scale, window_left, 0, 0.0, sinks, None)


def unpaged_flash_attention(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *, softmax_scale=None, causal=False,
    window_size=(-1, -1), softcap=0.0,
):  # fmt: skip
    tables = cu_seqlens_k[:-1, None] + torch.arange(max_seqlen_k, dtype=torch.int32)  # of pages of one token
    step = q, k[:, None], v[:, None], tables, cu_seqlens_q, cu_seqlens_k.diff()
    _check(*step)
    assert causal and window_size[1] <= 0 and k.shape == v.shape
    return _kernel(*step, max_seqlen_q, softmax_scale, window_size[0], 0, softcap, None, None)


def _torch_flash_attention(*arguments, scale=None, window_size_left=-1, window_size_right=-1):
    *step, dropout, is_causal, _ = arguments
    assert dropout == 0
    window = window_size_left, window_size_right
    output = unpaged_flash_attention(*step, softmax_scale=scale, causal=is_causal, window_size=window)
    return output, *(torch.empty(0) for _ in range(4))


@contextmanager
def torch_flash_attention():
    """Gives the real operator, which checks the arguments, a kernel for the CPU."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", _torch_flash_attention, "CPU")
        yield


# By the module that an adapter names: its function, and what shows that it is installed.
FUNCTIONS = {
    "flash_attn_interface": ("flash_attn_with_kvcache", flash_attn_with_kvcache, "flash_attn_interface"),
    "vllm.vllm_flash_attn.flash_attn_interface": ("flash_attn_varlen_func", flash_attn_varlen_func, "vllm"),
    "flashinfer.decode": ("xqa_batch_decode_with_kv_cache", xqa_batch_decode_with_kv_cache, "flashinfer"),
    "flash_attn": ("flash_attn_varlen_func", unpaged_flash_attention, "flash_attn_2_cuda"),
}


def install(monkeypatch, name, wrap=lambda function: function):
    attribute, function, marker = FUNCTIONS[name]
    for each in (marker, name.replace("vllm.vllm_flash_attn", "_vllm_kernels")):
        module = ModuleType(each)
        module.__spec__ = ModuleSpec(each, None)
        monkeypatch.setitem(sys.modules, each, module)
    setattr(module, attribute, wrap(function))
