import json
import os
import re
import subprocess
import sys
from pathlib import Path

from towline.pipeline.backends import cuda


def test_every_kernel_compiles_once_whatever_the_size_of_the_step_and_fits_its_gpu():
    # In a process of its own, because Triton is an interpreter or a compiler from its import on.
    done = subprocess.run(
        [sys.executable, "-m", "tests.pipeline.cuda.build_kernels"],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
    )
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    assert [kernel for kernel in kernels if kernel["faults"]] == []
    assert done.returncode == 0, done.stderr
    source = "".join(path.read_text() for path in Path(cuda.__file__).parent.rglob("*.py"))
    assert {kernel["name"] for kernel in kernels} == set(re.findall(r"@triton\.jit[^@]*?def (\w+_kernel)\(", source))
    assert {kernel["capability"] for kernel in kernels if kernel["tensor_cores"]} == {80, 86, 89, 90}
