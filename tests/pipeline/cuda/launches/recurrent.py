from types import SimpleNamespace

import torch

from tests.pipeline.cuda.launches import Launch
from towline.pipeline.backends.cuda.recurrent_kernels import TritonRecurrences
from towline.pipeline.model.kv_cache import StateCache

STATE = ("recurrent", 0)
ROWS = (1, 2, 16, 100)  # no step's size may call for a kernel of its own


def kernels(*shape, dtype=torch.float32):
    return TritonRecurrences(
        torch.empty(1, dtype=torch.int64), StateCache({STATE: torch.empty(1, *shape, dtype=dtype)})
    )


def convolve(dtype, channels, size, bias):
    conv1d = torch.nn.Conv1d(channels, channels, size, groups=channels, bias=bias, dtype=dtype)
    for rows in ROWS:
        kernels(channels, size, dtype=dtype).convolve(
            STATE, conv1d, torch.empty(1, rows, channels, dtype=dtype), "silu"
        )


def delta_rule(dtype, key_heads, heads, key_dim, value_dim, decays_by_channel):
    for rows in ROWS:
        key, value = (
            torch.empty(1, rows, key_heads, key_dim, dtype=dtype),
            torch.empty(1, rows, heads, value_dim, dtype=dtype),
        )
        g, beta = torch.empty(1, rows, heads, *[key_dim] * decays_by_channel), torch.empty(1, rows, heads, dtype=dtype)
        kernels(heads, key_dim, value_dim).delta_rule(STATE, key, key, value, g, beta, True)


def scan(dtype, groups, heads, head_dim, size):
    mixer = SimpleNamespace(
        **dict.fromkeys(("dt_bias", "A_log", "D"), torch.empty(heads, dtype=dtype)),
        n_groups=groups,
        num_heads=heads,
        head_dim=head_dim,
        ssm_state_size=size,
        time_step_limit=(0.0, torch.inf),
    )
    for rows in ROWS:
        inputs, b, dt = (torch.empty(1, rows, width, dtype=dtype) for width in (heads * head_dim, groups * size, heads))
        kernels(heads, head_dim, size).scan(STATE, mixer, inputs, b, b, dt)


LAUNCHES = [
    Launch(convolve, 8192, 4, False, sample=[80], num_kernels=1, stack=0),  # Qwen3-Next
    Launch(convolve, 2048, 3, True, num_kernels=1, stack=0),  # LFM2
    Launch(delta_rule, 16, 32, 128, 128, False, sample=[90], num_kernels=1, stack=0),  # Qwen3-Next
    Launch(delta_rule, 32, 32, 128, 128, True, num_kernels=1, stack=0),  # Kimi Linear
    Launch(delta_rule, 32, 32, 96, 192, False, num_kernels=1, stack=0),  # OLMo Hybrid's heads
    Launch(scan, 1, 128, 64, 128, sample=[86], num_kernels=1, stack=0),  # Granite 4.0-H
    Launch(scan, 2, 32, 128, 256, num_kernels=1, stack=0),  # Falcon-H1
]
