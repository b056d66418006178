import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

SHARED_MEMORY = 99 << 10  # that a program may have, on the cards since Ampere that have least


def test_every_kernel_compiles_for_hopper_once_whatever_the_size_of_the_step():
    # In a process of its own, because Triton is an interpreter or a compiler from its import on.
    done = subprocess.run(
        [sys.executable, "-m", "tests.pipeline.cuda.build_kernels", "90"],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    kernels = [(name, *map(int, facts)) for name, *facts in map(str.split, done.stdout.splitlines())]
    assert Counter(name for name, *_ in kernels) == {
        "_store_kernel": 2,
        "_attend_kernel": 3,
        "_merge_kernel": 2,
        "_norm_kernel": 1,
        "_silu_and_mul_kernel": 1,
        "_rotate_kernel": 2,
        "_int8_matmul_kernel": 4,
    }
    for name, size, shared, _, rounds_float32 in kernels:
        assert size > 0 and shared <= SHARED_MEMORY and not rounds_float32, name
    on_tensor_cores = Counter(name for name, _, _, tensor_cores, _ in kernels if tensor_cores)
    assert on_tensor_cores == {"_attend_kernel": 2, "_int8_matmul_kernel": 3}  # all that are not float32
