import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

SHARED_MEMORY = 99 << 10  # that a program may have, on the cards since Ampere that have least
STACK = 64  # bytes that a thread of a matmul may spill


def test_the_kernels_compile_once_whatever_the_size_of_the_step_and_fit_every_card():
    # In a process of its own, because Triton is an interpreter or a compiler from its import on.
    done = subprocess.run(
        [sys.executable, "-m", "tests.pipeline.cuda.build_kernels"],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    on_hopper = [kernel for kernel in kernels if kernel["capability"] == 90]
    assert Counter(kernel["name"] for kernel in on_hopper) == {
        "_store_kernel": 2,
        "_attend_kernel": 3,
        "_merge_kernel": 2,
        "_norm_kernel": 1,
        "_silu_and_mul_kernel": 1,
        "_rotate_kernel": 2,
        "_matmul_kernel": 5,  # three tilings, float32, and experts
        "_sum_kernel": 2,  # bfloat16 and float32
        "_sort_kernel": 1,
        "_lookup_kernel": 1,
    }
    assert sum(kernel["tensor_cores"] for kernel in on_hopper if kernel["name"] == "_attend_kernel") == 2
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_MEMORY and not kernel["rounds_float32"], kernel
    matmuls = [kernel for kernel in kernels if kernel["name"] == "_matmul_kernel"]
    assert {kernel["capability"] for kernel in matmuls} == {80, 86, 89, 90}
    for kernel in matmuls:
        assert kernel["stack"] <= STACK and not kernel["flushes_subnormals"], kernel
        assert "float32" in kernel["launch"] or (kernel["tensor_cores"] and kernel["wide_loads"]), kernel
