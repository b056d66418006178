import pytest
import torch

from towline.pipeline.backends.cpu.jit.target import Target, host_target


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    if host_target() is None:
        pytest.skip("the CPU kernels do not run on this processor")
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def host():
    return host_target()


@pytest.fixture(params=["avx512", "avx2", "portable"])
def target(request, host):
    """Each kind of code that this machine can run, so that one machine checks what others would compile."""
    if request.param == host.vectors:
        return host
    if host.vectors == "portable" or request.param == "avx512":
        pytest.skip(f"this processor has no {request.param}")
    return Target(host.triple, "haswell", "", request.param)
