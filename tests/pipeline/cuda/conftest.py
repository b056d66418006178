"""Without a GPU, the kernels run on the CPU, in Triton's interpreter. With one, the same tests run on it."""

from importlib.util import find_spec

import pytest
import torch

from tests.support.stand_in.interpreter import use_interpreter

if find_spec("triton") is None:
    collect_ignore_glob = ["test_*.py"]
elif not torch.cuda.is_available():
    use_interpreter()


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture
def stand_in(request):
    """Its tensors are the CPU's, unless a test gives it `cuda:0` as an indirect parameter."""
    if torch.cuda.is_available():
        pytest.skip("beside a real GPU the kernels are compiled, and the stand-in needs them interpreted")
    from tests.support.stand_in.device import StandIn  # it needs Triton

    with StandIn(torch.device(getattr(request, "param", "cpu"))).installed() as stand_in:
        yield stand_in


@pytest.fixture
def gpu(stand_in, monkeypatch):
    from tests.pipeline.cuda.fake_gpu import FakeGpu

    gpu = FakeGpu(stand_in)
    monkeypatch.setattr("towline.pipeline.stage.create_platform", lambda *_: gpu)
    return gpu


@pytest.fixture
def interpreted(gpu, monkeypatch):
    """The interpreter takes milliseconds for each program. The largest step has tests of its own, without it."""
    from tests.pipeline.cuda.fake_gpu import spare_the_interpreter

    spare_the_interpreter(gpu, monkeypatch)
    return gpu
