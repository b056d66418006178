from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.schemes import SCHEMES, random_weight
from towline.pipeline.backends.cpu.attention import Attention, AttentionShape, Heads, attention_calls
from towline.pipeline.backends.cpu.jit.compiler import ARITY, Call, Program, assembly
from towline.pipeline.backends.cpu.jit.functions import exp
from towline.pipeline.backends.cpu.jit.language import loop
from towline.pipeline.backends.cpu.jit.target import Target
from towline.pipeline.backends.cpu.linear import PackedLinearMethod
from towline.pipeline.backends.cpu.matmul import Routing, Rows, dense_table, multiply_call, pack_call
from towline.pipeline.backends.cpu.row_ops import row_ops_call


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


ARM = Target("aarch64-unknown-linux-gnu", "generic", "+neon", "portable")
AVX512 = Target("x86_64-unknown-linux-gnu", "skylake-avx512", "", "avx512")


def assert_builds(calls, target):
    for call in calls:
        assert (".4s" if target is ARM else "%zmm") in assembly(call.signature.body(target), ARITY, target)


@pytest.mark.parametrize(
    ("target", "scheme", "dtype", "quantize"),
    [
        (ARM, None, torch.float32, None),
        (ARM, "int8", torch.float32, "int8"),
        (ARM, "MXFP4", torch.float32, None),
        (AVX512, "Q6_K", torch.float32, None),
        (AVX512, "IQ4_XS", torch.int8, None),
    ],
)
def test_the_matmul_builds_for_other_processors(target, scheme, dtype, quantize):
    x, routing = torch.empty(1, 256), Routing(dense_table(1), 1, 1)
    weight = random_weight(SCHEMES[scheme], (32, 256)) if scheme else torch.ones(32, 256).bfloat16()
    weights, tiles = PackedLinearMethod(x.device, dtype, quantize, target).create(weight).weights, x.view(torch.uint8)
    assert_builds([multiply_call(weights, routing, tiles, Rows(x, 0))], target)
    assert assembly(pack_call(weights, routing, Rows(x, 0), tiles).signature.body(target), ARITY, target)


def test_attention_and_the_row_kernel_build_for_arm():
    x, table = torch.empty(1, 16), torch.empty(3, dtype=torch.int64)
    attention = Attention(AttentionShape(2, 1, 16, 16), 1.0, softcap=1.0, sinks=x)
    assert_builds([*attention_calls(attention, table, [x.half()] * 2, [Heads(x, 0)] * 4), row_ops_call([], x, x)], ARM)
