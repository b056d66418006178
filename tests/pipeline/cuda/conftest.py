"""Without a GPU, the kernels run on the CPU, in Triton's interpreter. With one, the same tests run on it."""

import os
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

if find_spec("triton") is None:
    collect_ignore_glob = ["test_*.py"]
elif not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

    from triton.runtime import interpreter
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder
    from triton.runtime.jit import JITFunction

    # transformers may have imported Triton already, and then its own functions, such as `tl.sum`, missed the setting.
    JITFunction.__call__ = lambda self, *args, **kwargs: InterpretedFunction(self.fn)(*args, **kwargs)
    # These checks are computed for every sum and product, and then ignored outside debug mode.
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)

    @cache
    def _patch_for_good(function, patch=interpreter._patch_lang):
        """The interpreter patches `triton.language` anew for each call in a kernel, in a quarter of its time."""
        patch(function)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = _patch_for_good


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture
def gpu(monkeypatch):
    from tests.pipeline.cuda.fake_gpu import FakeGpu  # it needs Triton

    gpu = FakeGpu(torch.device("cpu"))
    monkeypatch.setattr("towline.pipeline.stage.create_platform", lambda *_: gpu)
    return gpu


@pytest.fixture
def interpreted(gpu, monkeypatch):
    """The interpreter takes milliseconds for each program. The largest step has tests of its own, without it."""
    from towline.pipeline.backends.cuda import attention, matmul, runner

    monkeypatch.setattr(attention, "programs_to_fill", lambda device: 1)
    monkeypatch.setattr(matmul, "programs_to_fill", lambda device: 1)
    monkeypatch.setattr(matmul, "_FLOAT32_TILINGS", (matmul.Tiling(16, 512, 128, 4, 2),))
    monkeypatch.setattr(runner, "_PROBE_POSITIONS", 4)
    gpu.cache_budget = lambda *_: 1 << 30
    return gpu
