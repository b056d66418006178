"""The stand-in itself: its queue of launches, its waits, and the host's clock."""

import threading
import warnings
import weakref
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from triton.runtime.interpreter import InterpretedFunction

from tests.support.stand_in import operators
from tests.support.stand_in.cuda_calls import replacing_cuda_calls
from tests.support.stand_in.dispatch import HostCalls, OwnMemory, SharedMemory
from tests.support.stand_in.graphs import CaptureError
from tests.support.stand_in.tensors import CPU, DeviceTensor, map_of, tensors_in, unwrap
from tests.support.stand_in.timeline import HOST_SECONDS, Launch, Stream, Timeline

_run_kernel = InterpretedFunction.run


class Wait(NamedTuple):
    name: str
    behind: list[Launch]  # queued after the point that was waited for, so that the GPU has work meanwhile


class _Thread(threading.local):
    def __init__(self):
        self.stream = self.graph = None
        self.is_watched = self.is_inside = False
        self.capturing, self.debugging = ExitStack(), ExitStack()


class StandIn:
    """On `cpu`, any CPU tensor counts as the GPU's, and operators are watched only in a capture or in sync debug mode.

    On `cuda:0` it has its own memory: it refuses to mix the host's tensors with its own, and its copies to the host
    arrive only when they are waited for. Without `holds_values`, floating-point tensors take no memory and read as
    zeros, and neither kernels nor graphs compute.
    """

    def __init__(self, device=CPU, *, holds_values=True, capability=(9, 0)):
        self.device, self.holds_values, self.capability = device, holds_values, capability
        self.has_own_memory = device.type == "cuda"
        self.timeline = Timeline()
        self.launches = []  # outside graphs, a replay being one
        self.waits = []
        self.make_up = lambda shape, dtype: torch.zeros(shape, dtype=dtype)  # what the host reads in place of values
        self.sync_debug_mode = 0
        self.run_kernel = _run_kernel
        self._clock, self._started_at, self._num_stops = None, 0.0, 0
        self._streams = weakref.WeakSet()
        self._thread = _Thread()
        self.default_stream = self.new_stream()

    @contextmanager
    def installed(self):
        with ExitStack() as stack:
            stack.enter_context(replacing_cuda_calls(self))
            stack.enter_context(patch.object(InterpretedFunction, "run", lambda *a, **k: self._kernel(*a, **k)))
            if self.has_own_memory:
                stack.enter_context(self.watching())
            yield self

    @contextmanager
    def watching(self):
        """Sees the calling thread's operators. With its own memory, any other thread that uses it must enter this."""
        if self._thread.is_watched:
            yield
            return
        with ExitStack() as stack:
            stack.enter_context(patch.object(self._thread, "is_watched", True))
            if self.has_own_memory:
                stack.enter_context(OwnMemory(self))
                stack.callback(torch._C._set_only_lift_cpu_tensors, torch._C._only_lift_cpu_tensors())
                torch._C._set_only_lift_cpu_tensors(True)  # so that `torch.tensor(..., device=...)` shows its copy
            else:
                stack.enter_context(SharedMemory(self))
                stack.enter_context(HostCalls(self))
            yield

    def use_clock(self, clock):
        """From now on the host's time between calls counts too. Until then its clock moves only by calls and waits."""
        self._clock, self._started_at = clock, clock()

    def stop_clock(self):
        if self._clock and not self._num_stops:
            self.timeline.now += self._clock() - self._started_at
        self._num_stops += 1

    def start_clock(self):
        self._num_stops -= 1
        if self._clock and not self._num_stops:
            self._started_at = self._clock()

    @contextmanager
    def call(self):
        """Surrounds the stand-in's own work, which it neither watches nor counts as the host's time."""
        if self._thread.is_inside:
            yield
            return
        self.stop_clock()
        self.timeline.now += HOST_SECONDS["call"]
        self._thread.is_inside = True
        try:
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                yield
        finally:
            self._thread.is_inside = False
            self.start_clock()

    def new_stream(self, device=None, priority=0):
        self._streams.add(stream := Stream(self))
        return stream

    def current_stream(self, device=None):
        return self._thread.stream or self.default_stream

    def set_stream(self, stream):
        self._thread.stream = stream

    def on_stream(self, stream):
        return patch.object(self._thread, "stream", stream or self._thread.stream)

    def wait(self, stream, time, num_queued, name, num_launches=None):
        with self.call():
            self.refuse_in_capture(f"Waiting for the GPU ({name})")
            if self.sync_debug_mode and name not in ("event", "device"):  # as in torch, the mode misses those
                message = f"called a synchronizing CUDA operation ({name})"
                if self.sync_debug_mode == 2:
                    raise RuntimeError(message)
                warnings.warn(message, stacklevel=2)
            self.waits.append(Wait(name, [] if num_launches is None else self.launches[num_launches:]))
            self.timeline.wait_until(time, len(self.waits[-1].behind))
            stream.complete(num_queued)

    def drain(self, name):
        stream = self.current_stream()
        self.wait(stream, stream.end, stream.num_queued, name)

    def synchronize(self, device=None):
        for stream in list(self._streams):
            if stream is not self.current_stream():
                self.current_stream().wait_stream(stream)
        self.drain("device")

    def set_sync_debug_mode(self, mode):
        self.sync_debug_mode = ["default", "warn", "error"].index(mode) if isinstance(mode, str) else mode
        self._thread.debugging.close()
        if self.sync_debug_mode:
            self._thread.debugging.enter_context(self.watching())

    @property
    def graph(self):
        """The one that this thread is capturing, if any."""
        return self._thread.graph

    def refuse_in_capture(self, what):
        if self.graph:
            raise CaptureError(f"{what} is not permitted when a stream is capturing")

    def begin_capture(self, graph):
        self.refuse_in_capture("Another capture")
        if self.current_stream() is self.default_stream:
            raise CaptureError("CUDA graphs must be captured on a non-default stream")
        self._thread.graph = graph
        self._thread.capturing.enter_context(self.watching())

    def end_capture(self):
        self._thread.graph = None
        self._thread.capturing.close()

    def replay(self, graph):
        with self.call(), torch.inference_mode():
            self.refuse_in_capture("A replay")
            self.launch(Launch("graph", "replay", [], parts=tuple(graph.launches)))
            if self.holds_values:
                graph.run()

    def launch(self, launch):
        if self.graph:
            self.graph.launches.append(launch)
        else:
            self.launches.append(launch)
            self.timeline.queue(launch, self.current_stream())

    def collective(self, name, run, args):
        """`run` takes `args`, and ends when the exchange has."""
        with self.call():
            self._run_or_record("collective", name, run, args, {})

    def _kernel(self, kernel, *args, grid, warmup, **kwargs):
        with self.call():
            if self.has_own_memory and not all(isinstance(each, DeviceTensor) for each in tensors_in((args, kwargs))):
                raise ValueError(f"Pointer argument of {kernel.__name__} cannot be accessed from Triton (cpu tensor?)")
            if callable(grid):  # now, because a graph keeps the result
                grid = grid(dict(zip(kernel.arg_names, args, strict=False)) | kwargs)
            run = partial(self.run_kernel, kernel, grid=grid, warmup=warmup)
            self._run_or_record("kernel", kernel.__name__, run, args, kwargs)

    def _run_or_record(self, kind, name, run, args, kwargs):
        args, kwargs = map_of(Tensor, unwrap, (args, kwargs))
        self.launch(Launch.of(kind, name, map(operators.whole, tensors_in((args, kwargs)))))
        if self.holds_values and self.graph:
            self.graph.record(run, args, kwargs)
        elif self.holds_values:
            run(*args, **kwargs)
