from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from towline.pipeline.backends.cpu.attention import AttentionShape, attend
from towline.pipeline.backends.cpu.int8 import Int8LinearMethod
from towline.pipeline.backends.cpu.jit.compiler import ARITY, Call, Program, assembly
from towline.pipeline.backends.cpu.jit.functions import exp
from towline.pipeline.backends.cpu.jit.language import loop
from towline.pipeline.backends.cpu.jit.target import Target
from towline.pipeline.backends.cpu.linear import PackedLinearMethod
from towline.pipeline.backends.cpu.matmul import Matmul, silu_gated


def exponentials(partition, source, out):
    for row in loop(*partition.bounds(partition.rows)):
        out[row] = exp(source[row])


def mirror_and_count(partition, source, out):
    for row in loop(*partition.bounds(partition.rows)):
        out[row] = source[partition.rows - 1 - row] + 1


def test_exp_is_as_good_as_float32_allows_and_keeps_nan(host):
    x = torch.cat([torch.linspace(-60, 60, 100_001), torch.tensor([torch.nan])])
    out = torch.empty_like(x)
    Program([Call(exponentials, x, out)], host).run(len(x))
    torch.testing.assert_close(out, x.exp(), rtol=4e-7, atol=0, equal_nan=True)


@pytest.mark.parametrize("threads", [1, 2, 9])
def test_each_call_sees_all_of_the_one_before_even_with_more_threads_than_cores(host, threads):
    def count_up(_):
        torch.set_num_threads(threads)
        first, second = torch.arange(1000), torch.zeros(1000, dtype=torch.int64)
        Program([Call(mirror_and_count, first, second), Call(mirror_and_count, second, first)] * 500, host).run(1000)
        return first

    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(count_up, range(4)):
            assert torch.equal(result, torch.arange(1000) + 1000)


def test_a_python_branch_on_a_run_time_value_is_an_error(host):
    def kernel(partition):
        if partition.rows > 0:
            pass

    with pytest.raises(TypeError, match="only at run time"):
        Program([Call(kernel)], host)


@pytest.mark.parametrize("method", [PackedLinearMethod, Int8LinearMethod])
def test_the_kernels_build_for_arm(method):
    arm = Target("aarch64-unknown-linux-gnu", "generic", "+neon", "portable")
    matmul, x, table = Matmul(method.format, 1, 16), torch.empty(1, 16), torch.empty(3, dtype=torch.int64)
    cache = x.to(method.format.cache_dtype)
    calls = [
        matmul.pack(x, silu_gated, x),
        matmul.multiply(method(x.device, arm).create(torch.ones(16, 16).bfloat16(), None).matrix, x),
        Call(attend, AttentionShape(2, 1, 16), table, cache, cache, x, 0, x, 1.0, 0),
    ]
    for call in calls:
        assert ".4s" in assembly(call.signature.body(arm), ARITY, arm)
