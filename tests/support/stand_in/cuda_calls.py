"""torch's CUDA calls, as a stand-in answers them."""

from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial, wraps
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch._dynamo  # meta kernels import it, and it must find torch's own functions
from torch import Tensor
from torch.utils._device import _device_constructors

from tests.support.stand_in.graphs import Graph, Pool
from tests.support.stand_in.tensors import CUDA, is_pinned, pin
from tests.support.stand_in.timeline import FLOPS, Event, Launch

_NAME, _MEMORY = "Stand-in GPU", 80 << 30  # all of which stays free
_WITHOUT_EFFECT = ("_lazy_init", "empty_cache", "reset_peak_memory_stats", "set_device")
_MEMORY_IN_USE = ("max_memory_allocated", "max_memory_reserved", "memory_allocated", "memory_reserved")
_FACTORIES = ("arange", "empty", "empty_like", "full", "ones", "tensor", "zeros", "zeros_like")


@contextmanager
def replacing_cuda_calls(gpu):
    in_cuda = {
        "CUDAGraph": partial(Graph, gpu),
        "Event": partial(Event, gpu),
        "Stream": gpu.new_stream,
        "_sleep": partial(_sleep, gpu),
        "current_device": lambda: CUDA.index,
        "current_stream": gpu.current_stream,
        "default_stream": lambda device=None: gpu.default_stream,
        "device": nullcontext,
        "device_of": nullcontext,
        "get_device_capability": lambda device=None: gpu.capability,
        "get_device_name": lambda device=None: _NAME,
        "get_device_properties": partial(_properties, gpu),
        "get_sync_debug_mode": lambda: gpu.sync_debug_mode,
        "graph": partial(_capture, gpu),
        "graph_pool_handle": Pool,
        "is_current_stream_capturing": lambda: gpu.graph is not None,
        "mem_get_info": lambda device=None: (_MEMORY, _MEMORY),
        "set_stream": gpu.set_stream,
        "set_sync_debug_mode": gpu.set_sync_debug_mode,
        "stream": gpu.on_stream,
        "synchronize": gpu.synchronize,
    }
    in_cuda |= dict.fromkeys(_WITHOUT_EFFECT, lambda *_: None) | dict.fromkeys(_MEMORY_IN_USE, lambda *_: 0)
    in_tensor = {
        "is_pinned": is_pinned,
        "pin_memory": lambda tensor: _pin_memory(gpu, tensor),
        "record_stream": lambda tensor, stream: None,
    }
    in_torch = {name: _pinning(getattr(torch, name)) for name in _FACTORIES}
    _device_constructors()  # `with torch.device(...)` keeps a list of the factories, which must be torch's own
    with ExitStack() as stack:
        for owner, replacements in ((torch.cuda, in_cuda), (Tensor, in_tensor), (torch, in_torch)):
            stack.enter_context(patch.multiple(owner, **replacements))
        stack.enter_context(patch.object(torch._C, "_cuda_clearCublasWorkspaces", lambda: None, create=True))
        yield


@contextmanager
def _capture(gpu, graph, pool=None, stream=None, **options):
    gpu.synchronize()
    with gpu.on_stream(stream or gpu.new_stream()):
        graph.capture_begin(pool)
        try:
            yield
        finally:
            graph.capture_end()


def _sleep(gpu, cycles):
    """A cycle takes a nanosecond, so a test can give the GPU work of a known length."""
    with gpu.call():
        gpu.launch(Launch("operator", "sleep", [], flops=cycles * 1e-9 * FLOPS))


def _properties(gpu, device=None):
    major, minor = gpu.capability
    sizes = {"total_memory": _MEMORY, "multi_processor_count": 132, "L2_cache_size": 50 << 20}
    return SimpleNamespace(name=_NAME, uuid="stand-in", major=major, minor=minor, **sizes)


def _pin_memory(gpu, tensor):
    gpu.refuse_in_capture("Pinning host memory")
    return tensor if is_pinned(tensor) else pin(tensor.clone())


def _pinning(factory):
    @wraps(factory)
    def make(*args, **kwargs):
        return pin(factory(*args, **kwargs)) if kwargs.pop("pin_memory", False) else factory(*args, **kwargs)

    return make
