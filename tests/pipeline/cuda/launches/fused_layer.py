import torch

from tests.pipeline.cuda.launches import Launch
from towline.pipeline.backends.cuda.experts import combine
from towline.pipeline.backends.cuda.fused_layer import rms_norm, rotate, silu_and_mul


def llama(dtype):
    rows = torch.empty(128, 4096, dtype=dtype)
    rms_norm(rows, rows[0], 1e-5)
    silu_and_mul(rows)
    for norms in ((), (rows[0, :128], rows[1, :128])):
        rotate(rows.view(128, 32, 128), rows[:, :128], rows[:, :128], 24, norms, 1e-5)


def mixture(dtype):
    for rows in (1, 16, 17):
        combine(torch.empty(rows, 8, 2048, dtype=dtype), torch.empty(rows, 8, dtype=dtype))


LAUNCHES = [Launch(llama, sample=[90], num_kernels=4), Launch(mixture, sample=[89], num_kernels=1)]
