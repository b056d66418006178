"""Graphs that replay what was recorded: the same operators and kernels, with the same arguments, on the same memory."""

import weakref

import torch
from torch import Tensor

from tests.support.stand_in.tensors import map_of, spoil, tensors_in


class CaptureError(RuntimeError):
    """A GPU would refuse this, or would replay it wrong."""


class _Address:
    """Where a tensor was at capture. As on a GPU, the graph does not keep that memory from being freed."""

    def __init__(self, tensor):
        storage = tensor.untyped_storage()
        self._storage, self._pointer = weakref.ref(storage), storage.data_ptr()
        self._layout, self._dtype = (tensor.storage_offset(), tensor.shape, tensor.stride()), tensor.dtype

    def tensor(self):
        if (storage := self._storage()) is None or storage.data_ptr() != self._pointer:
            raise CaptureError(f"A graph uses a {self._dtype} tensor of {self._layout[1]} that was freed after capture")
        return torch.empty(0, dtype=self._dtype).set_(storage, *self._layout)


class Pool:
    """A graph may be given the memory of the temporaries of those captured before it. Their replays then spoil it."""

    def __init__(self):
        self.graphs = []

    def spoil_after(self, graph):
        graphs = [each() for each in self.graphs]
        for later in filter(None, graphs[graphs.index(graph) + 1 :]):
            later.spoil()


class Graph:
    """In place of `torch.cuda.CUDAGraph`."""

    def __init__(self, gpu, keep_graph=False):
        self.launches = []
        self._gpu = gpu
        self._calls = []
        self._owned = []  # what was allocated during the capture
        self._constants = []
        self._pool, self._is_spoiled = None, True

    def capture_begin(self, pool=None, **options):
        self._pool = pool or Pool()
        self._pool.graphs.append(weakref.ref(self))
        self._gpu.begin_capture(self)

    def capture_end(self):
        self._gpu.end_capture()

    def pool(self):
        return self._pool

    def reset(self):
        self.launches, self._calls, self._owned, self._pool = [], [], [], None

    def own(self, tensor):
        """Until the first replay it holds rubbish."""
        self._owned.append(spoil(tensor))
        return tensor

    def constant(self, tensor):
        """A number that a host tensor holds is frozen in the graph, like any other."""
        self._constants.append(tensor.clone())
        return self._constants[-1]

    def record(self, function, args, kwargs, results=()):
        """A replay calls `function`, and puts what it returns in `results`."""
        self._calls.append((function, map_of(Tensor, _Address, (args, kwargs, tensors_in(results)))))

    def replay(self):
        if self._pool is None:
            raise CaptureError("A graph was replayed that holds no capture")
        self._gpu.replay(self)

    def run(self):
        self._pool.spoil_after(self)
        self._is_spoiled = False
        for function, addresses in self._calls:
            args, kwargs, results = map_of(_Address, _Address.tensor, addresses)
            values = function(*args, **kwargs)
            for result, value in zip(results, tensors_in(values) if results else (), strict=True):
                result.copy_(value)

    def spoil(self):
        for tensor in () if self._is_spoiled else self._owned:
            spoil(tensor)
        self._is_spoiled = True
