import pytest
import torch
from torch import nn

from tests.support.schemes import FLOAT_TABLE, SCHEMES, random_weight
from towline.pipeline.backends.cuda.linear import CudaLinearMethod, merge
from towline.pipeline.backends.verify import noise
from towline.pipeline.model.linear import Linear
from towline.pipeline.slow_paths import SlowPaths


def make_linear(name, seed, device):
    """A name that ends in + has a bias."""
    outputs, has_bias, name = 3 + seed, name.endswith("+"), name.rstrip("+")
    if name == "plain":
        return nn.Linear(64, outputs, bias=has_bias, device=device)
    matrix = CudaLinearMethod(device, torch.float32).create(random_weight(SCHEMES[name], (outputs, 64), seed))
    return Linear(matrix, noise([outputs]).to(device) if has_bias else None)


def storages(*roots):
    linears = [module for root in roots for module in root.modules() if isinstance(module, Linear | nn.Linear)]
    stored = (each.matrix.weight.parts["codes"] if isinstance(each, Linear) else each.weight for each in linears)
    return {tensor.untyped_storage().data_ptr() for tensor in stored}


@pytest.mark.parametrize(
    ("names", "num_matmuls"),
    [
        ("plain+ plain+ plain+", 1),
        ("NVFP4+ NVFP4+", 1),
        ("Q4_K Q4_K Q6_K", 2),
        ("Q4_K+ Q4_K plain plain", 3),
        ("GPTQ_act_order GPTQ_act_order", 2),  # in different orders
    ],
)
@torch.no_grad()
def test_merged_layers_give_their_parts_outputs_from_the_same_memory(device, names, num_matmuls):
    parts = [make_linear(name, seed, device) for seed, name in enumerate(names.split())]
    rows = noise((2, 64)).to(device)
    before = torch.cat([part(rows) for part in parts], 1)
    CudaLinearMethod(device, torch.float32).enable_kernels(parts, SlowPaths(strict=True))
    whole = merge(parts)
    torch.testing.assert_close(whole(rows), before)
    torch.testing.assert_close(torch.cat([part(rows) for part in parts], 1), before)
    assert len(storages(whole, *parts)) == num_matmuls
    assert all(each.matrix.uses_matmul_kernel for each in whole.modules() if isinstance(each, Linear))


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
def test_the_probes_pass_in_16_bits_and_do_not_blame_a_kernel_for_damaged_weights(device, dtype):
    method, slow_paths = CudaLinearMethod(device, dtype), SlowPaths(strict=True)
    stack, damaged = random_weight(SCHEMES["MXFP4"], (3, 8, 32)), random_weight(SCHEMES["Q4_0"], (8, 32))
    damaged.parts["scales"][0] = torch.nan
    stack, linear = method.create(stack), make_linear("Q6_K", 0, device)
    linear.matrix = method.create(linear.matrix.weight)
    method.enable_kernels([stack, linear, Linear(method.create(damaged), None)], slow_paths)
    assert stack.uses_matmul_kernel and linear.matrix.uses_matmul_kernel
    (note,) = slow_paths
    assert "for Q4_0 weights, because they give numbers that are not finite" in note


def test_a_table_that_the_kernels_would_misread_runs_in_pytorch(device):
    method, slow_paths = CudaLinearMethod(device, torch.float32), SlowPaths(strict=True)
    weight, rows = random_weight(FLOAT_TABLE, (8, 64)), noise((2, 64))
    method.enable_kernels([linear := Linear(method.create(weight), None)], slow_paths)
    assert ["8-bit integers" in note for note in slow_paths] == [True]
    torch.testing.assert_close(linear(rows.to(device)).cpu(), rows @ weight.dequantize().T)
