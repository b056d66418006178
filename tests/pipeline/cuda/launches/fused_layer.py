import torch

from tests.pipeline.cuda.launches import Launch
from towline.pipeline.backends.cuda.fused_layer import rms_norm, rotate, silu_and_mul


def llama(dtype):
    rows = torch.empty(128, 4096, dtype=dtype)
    rms_norm(rows, rows[0], 1e-5)
    silu_and_mul(rows)
    for norms in ((), (rows[0, :128], rows[1, :128])):
        rotate(rows.view(128, 32, 128), rows[:, :128], rows[:, :128], 24, norms, 1e-5)


LAUNCHES = [Launch(llama, sample=[90], num_kernels=4)]
