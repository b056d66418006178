"""The stand-in itself: it takes the place of torch's CUDA calls, and sees every operator and Triton launch."""

import threading
import warnings
import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial, wraps
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import torch
import torch._dynamo  # meta kernels import it, and it must find torch's own functions
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import InterpretedFunction

from tests.support.stand_in import operators
from tests.support.stand_in.graphs import CaptureError, Graph, Pool
from tests.support.stand_in.tensors import (
    CUDA,
    DISGUISE,
    DeviceTensor,
    is_gpu,
    is_pinned,
    map_of,
    pin,
    spoil,
    tensors_in,
    unwrap,
)
from tests.support.stand_in.timeline import FLOPS, HOST_SECONDS, Event, Launch, Stream, Timeline, key_of

CPU = torch.device("cpu")
_MEMORY = 80 << 30
_MOST_INTEGERS = 1 << 21  # in a tensor that keeps its values when floating-point ones do not


class Wait(NamedTuple):
    name: str
    behind: list[Launch]  # queued after the point that was waited for, so that the GPU has work meanwhile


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
        self._clock, self._left_at, self._num_stops = None, 0.0, 0
        self._streams = weakref.WeakSet()
        self._default_stream = self._new_stream()
        self._thread = _Thread()
        self._sync_debug_mode = 0
        self._run_kernel = InterpretedFunction.run

    @contextmanager
    def installed(self):
        _device_constructors()  # `with torch.device(...)` keeps a list of the factories, which must be torch's own
        with ExitStack() as stack:
            for owner, replacements in self._replacements():
                stack.enter_context(patch.multiple(owner, create=True, **replacements))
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
            stack.enter_context(_Operators(self))
            if self.has_own_memory:  # so that `torch.tensor(..., device=...)` shows its copy
                stack.callback(torch._C._set_only_lift_cpu_tensors, torch._C._only_lift_cpu_tensors())
                torch._C._set_only_lift_cpu_tensors(True)
            else:
                stack.enter_context(_HostCalls(self))
            yield

    def use_clock(self, clock):
        """From now on the host's time between calls counts too. Until then its clock moves only by calls and waits."""
        self._clock, self._left_at = clock, clock()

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

    def stop_clock(self):
        if self._clock and not self._num_stops:
            self.timeline.now += self._clock() - self._left_at
        self._num_stops += 1

    def start_clock(self):
        self._num_stops -= 1
        if self._clock and not self._num_stops:
            self._left_at = self._clock()

    def current_stream(self, device=None):
        return self._thread.stream or self._default_stream

    def wait(self, stream, time, num_queued, name, num_launches=None):
        with self.call():
            self.refuse_in_capture(f"Waiting for the GPU ({name})")
            if name not in ("event", "device"):  # as in torch, sync debug mode misses these
                if self._sync_debug_mode == 2:
                    raise RuntimeError(f"called a synchronizing CUDA operation ({name})")
                if self._sync_debug_mode == 1:
                    warnings.warn(f"called a synchronizing CUDA operation ({name})", stacklevel=2)
            self.waits.append(Wait(name, [] if num_launches is None else self.launches[num_launches:]))
            self.timeline.wait_until(time)
            stream.complete(num_queued)

    def drain(self, name):
        stream = self.current_stream()
        self.wait(stream, stream.end, stream.num_queued, name)

    def refuse_in_capture(self, what):
        if self._thread.graph:
            raise CaptureError(f"{what} is not permitted when a stream is capturing")

    def begin_capture(self, graph):
        self.refuse_in_capture("Another capture")
        if self.current_stream() is self._default_stream:
            raise CaptureError("CUDA graphs must be captured on a non-default stream")
        self._thread.graph = graph
        self._thread.capturing.enter_context(self.watching())

    def end_capture(self):
        self._thread.graph = None
        self._thread.capturing.close()

    def replay(self, graph):
        with self.call(), torch.inference_mode():
            self.refuse_in_capture("A replay")
            self._launch(Launch("graph", "replay", [], parts=tuple(graph.launches)))
            if self.holds_values:
                graph.run()

    def collective(self, name, run, args):
        """`run` takes `args`, and ends when the exchange has."""
        self._queue("collective", name, run, args, {})

    def operator(self, func, args, kwargs):
        with self.call():
            traits, tensors = operators.traits_of(func), tensors_in((args, kwargs))
            if not self.has_own_memory:
                if traits.name == "lift_fresh" and args[0].dim():
                    self.refuse_in_capture("A tensor made from the host's data")
                if traits.name == "lift_fresh" and self._thread.graph:
                    return self._thread.graph.constant(args[0])
                return self._run(func, args, kwargs)
            target, on_host = kwargs.get("device"), [each for each in tensors if not isinstance(each, DeviceTensor)]
            if traits.name == "scalar_tensor" and target == DISGUISE:  # for a GPU, `x[...] = 1` makes it on the host
                return func(*args, **kwargs | {"device": CPU})
            if traits.name == "copy_" and on_host and on_host[0].dim() + (on_host[0] is args[0]):
                return self._copy(*args)
            if traits.name == "_to_copy" and (on_host or (target and not is_gpu(target))):
                return self._copy_anew(args[0], **kwargs)
            if traits.name in ("index", "index_put_") and isinstance(args[0], DeviceTensor):  # they copy their indices
                args = (args[0], map_of(Tensor, self._uploaded, args[1]), *args[2:])
                if traits.name == "index_put_" and not args[2].dim() and not operators.is_masked(args[1]):
                    args = (*args[:2], self._uploaded(args[2]), *args[3:])
                on_host = [each for each in tensors_in(args) if not isinstance(each, DeviceTensor)]
            if not target and any(each.dim() for each in on_host):  # with a target, they give only a shape
                raise RuntimeError(f"Expected all tensors to be on the same device, but {func} got cuda:0 and cpu")
            inner = map_of(Tensor, self._operand, (args, kwargs | ({"device": CPU} if target else {})))
            results = self._run(func, *inner)
            if traits.written:
                written = operators.written_by(func, args, kwargs)
                if traits.is_view:  # `unsqueeze_` and the like
                    self._follow_layout(args[0])
                return (written[0] if len(written) == 1 else tuple(written)) if func._schema.returns else None
            if target and not is_gpu(target):  # such as `new_zeros(..., device="cpu")`
                return map_of(Tensor, self._with_values, results)
            with torch.inference_mode(tensors[0].is_inference()) if traits.is_view else nullcontext():
                return map_of(Tensor, DeviceTensor, results)

    def _run(self, func, args, kwargs):
        """On the tensors that hold the values."""
        traits, graph = operators.traits_of(func), self._thread.graph
        if traits.is_view:
            return None if traits.name == "record_stream" else func(*args, **kwargs)
        if operators.waits(func, args, kwargs, self.capability):
            self.drain(traits.name)
        if self.holds_values and not graph:
            results = func(*args, **kwargs)
        elif traits.written:
            results = operators.written_by(func, args, kwargs)
            results = results[0] if len(results) == 1 else tuple(results)
            if self.holds_values:
                graph.record(func, args, kwargs)
            elif not graph and not any(each.is_meta for each in tensors_in((args, kwargs))):
                func(*args, **kwargs)
        elif self.holds_values:
            results = operators.blank_results(func, args, kwargs, lambda *layout: graph.own(_empty(*layout)))
            if not traits.is_allocation:
                graph.record(func, args, kwargs, results)
        else:
            results = self._without_values(func, args, kwargs)
        if not traits.is_allocation and traits.name not in ("scalar_tensor", "_local_scalar_dense"):
            moved = operators.traffic(func, args, kwargs, results)
            self._launch(_launch_of("operator", traits.name, moved, operators.arithmetic(func, args, results)))
        return results

    def _without_values(self, func, args, kwargs):
        """Integers are computed if they can be. All else reads as zero, so a probe finds no error."""
        traits, is_blind = operators.traits_of(func), any(each.is_meta for each in tensors_in((args, kwargs)))
        if traits.reads_values and (traits.name != "index" or operators.waits(func, args, kwargs, self.capability)):
            results = func(*map_of(Tensor, self._with_values, args), **kwargs)
            return map_of(Tensor, lambda each: each.to("meta") if each.is_floating_point() else each, results)
        results = operators.blank_results(func, args, kwargs, _integers_or_nothing)
        found = tensors_in(results)
        if self._thread.graph or traits.is_allocation or any(each.is_meta for each in found):
            return results
        if not is_blind:
            return func(*args, **kwargs)
        if found[0].dtype == torch.bool and torch.Tag.pointwise in func.tags:
            results.fill_(func(*map_of(Tensor, lambda each: torch.zeros((), dtype=each.dtype), args), **kwargs))
        return results.fill_(True) if traits.name == "all" else results

    @staticmethod
    def _with_values(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype) if tensor.is_meta else tensor

    @staticmethod
    def _follow_layout(tensor):
        with torch.inference_mode(tensor.is_inference()):
            tensor.data = DeviceTensor(tensor.inner)

    def _operand(self, tensor):
        is_number = self._thread.graph and not isinstance(tensor, DeviceTensor)
        return self._thread.graph.constant(tensor) if is_number else unwrap(tensor)

    def _uploaded(self, tensor):
        return tensor if isinstance(tensor, DeviceTensor) else self._copy_anew(tensor)

    def _copy_anew(self, source, dtype=None, non_blocking=False, **options):
        shape, dtype = source.shape, dtype or source.dtype
        if isinstance(source, DeviceTensor):
            target = torch.empty(shape, dtype=dtype, device="meta" if str(options["device"]) == "meta" else CPU)
            return (
                target if target.is_meta else self._copy(pin(target) if non_blocking else target, source, non_blocking)
            )
        strides = torch.empty_like(source, device="meta", memory_format=options.get("memory_format")).stride()
        inner = (_empty if self.holds_values else _integers_or_nothing)(shape, strides, dtype)
        return self._copy(
            DeviceTensor(self._thread.graph.own(inner) if self._thread.graph else inner), source, non_blocking
        )

    def _copy(self, target, source, non_blocking=False):
        """Between the host and the GPU."""
        is_upload = isinstance(target, DeviceTensor)
        into, values, stream = unwrap(target), unwrap(source), self.current_stream()
        is_async = non_blocking and is_pinned(source if is_upload else target)
        if not is_async:
            self.refuse_in_capture("A copy that blocks, or is of pageable host memory,")
        self._launch(_launch_of("copy", "to the GPU" if is_upload else "to the host", [operators.whole(into)]))
        if graph := self._thread.graph:
            if self.holds_values:
                graph.record(Tensor.copy_, (into, values), {})
            return target
        if is_upload:
            if not into.is_meta:
                into.copy_(self._with_values(values))
            if is_async:
                stream.on_completion(partial(_check_unchanged, values, values.clone()))
        else:
            values = self.make_up(values.shape, values.dtype) if values.is_meta else values.clone()
            stream.on_completion(torch.inference_mode()(partial(into.copy_, values)))
            spoil(into)
        if not (is_async or (non_blocking and is_upload)):  # the driver copies pageable memory aside at once
            self.drain("copy")
        return target

    def _kernel(self, kernel, *args, grid, warmup, **kwargs):
        with self.call():
            if self.has_own_memory and not all(isinstance(each, DeviceTensor) for each in tensors_in((args, kwargs))):
                raise ValueError(f"Pointer argument of {kernel.__name__} cannot be accessed from Triton (cpu tensor?)")
            if callable(grid):  # now, because a graph keeps the result
                grid = grid(dict(zip(kernel.arg_names, args, strict=False)) | kwargs)
            self._queue(
                "kernel", kernel.__name__, partial(self._run_kernel, kernel, grid=grid, warmup=warmup), args, kwargs
            )

    def _queue(self, kind, name, run, args, kwargs):
        with self.call():
            args, kwargs = map_of(Tensor, unwrap, (args, kwargs))
            self._launch(_launch_of(kind, name, map(operators.whole, tensors_in((args, kwargs)))))
            if self.holds_values and self._thread.graph:
                self._thread.graph.record(run, args, kwargs)
            elif self.holds_values:
                run(*args, **kwargs)

    def _launch(self, launch):
        if self._thread.graph:
            self._thread.graph.launches.append(launch)
            return
        self.launches.append(launch)
        self.timeline.queue(launch, self.current_stream())

    def _sleep(self, cycles):
        """A test's way to give the GPU work of a known length: a cycle takes a nanosecond."""
        with self.call():
            self._launch(Launch("operator", "sleep", [], flops=cycles * 1e-9 * FLOPS))

    def _new_stream(self, *args, **kwargs):
        self._streams.add(stream := Stream(self, *args, **kwargs))
        return stream

    @contextmanager
    def _on_stream(self, stream):
        with patch.object(self._thread, "stream", stream or self._thread.stream):
            yield

    @contextmanager
    def _capture(self, graph, pool=None, stream=None, **options):
        self._synchronize()
        with self._on_stream(stream or self._new_stream()):
            graph.capture_begin(pool)
            try:
                yield
            finally:
                graph.capture_end()

    def _synchronize(self, device=None):
        for stream in list(self._streams):
            if stream is not self.current_stream():
                self.current_stream().wait_stream(stream)
        self.drain("device")

    def _set_sync_debug_mode(self, mode):
        self._sync_debug_mode = ["default", "warn", "error"].index(mode) if isinstance(mode, str) else mode
        self._thread.debugging.close()
        if self._sync_debug_mode:
            self._thread.debugging.enter_context(self.watching())

    def _properties(self, device=None):
        major, minor = self.capability
        return SimpleNamespace(
            name="Stand-in GPU",
            uuid="stand-in",
            major=major,
            minor=minor,
            total_memory=_MEMORY,
            multi_processor_count=132,
            L2_cache_size=50 << 20,
            shared_memory_per_block_optin=(227 if major >= 9 else 163 if minor == 0 else 99) << 10,
        )

    def _pin_memory(self, tensor):
        self.refuse_in_capture("Pinning host memory")
        return tensor if is_pinned(tensor) else pin(tensor.clone())

    def _replacements(self):
        def nothing(*args, **kwargs):
            pass

        yield (
            torch.cuda,
            {
                "CUDAGraph": partial(Graph, self),
                "Event": partial(Event, self),
                "Stream": self._new_stream,
                "_sleep": self._sleep,
                "current_device": lambda: CUDA.index,
                "current_stream": self.current_stream,
                "default_stream": lambda device=None: self._default_stream,
                "device": lambda device: nullcontext(),
                "device_of": lambda tensor: nullcontext(),
                "get_device_capability": lambda device=None: self.capability,
                "get_device_name": lambda device=None: self._properties().name,
                "get_device_properties": self._properties,
                "get_sync_debug_mode": lambda: self._sync_debug_mode,
                "graph": self._capture,
                "graph_pool_handle": Pool,
                "is_current_stream_capturing": lambda: self._thread.graph is not None,
                "mem_get_info": lambda device=None: (_MEMORY, _MEMORY),
                "set_stream": lambda stream: setattr(self._thread, "stream", stream),
                "set_sync_debug_mode": self._set_sync_debug_mode,
                "stream": self._on_stream,
                "synchronize": self._synchronize,
            }
            | dict.fromkeys(["_lazy_init", "empty_cache", "reset_peak_memory_stats", "set_device"], nothing)
            | dict.fromkeys(
                ["max_memory_allocated", "max_memory_reserved", "memory_allocated", "memory_reserved"], lambda *_: 0
            ),
        )
        factories = ("arange", "empty", "empty_like", "full", "ones", "tensor", "zeros", "zeros_like")
        yield torch, {name: _pinning(getattr(torch, name)) for name in factories}
        yield (
            Tensor,
            {"pin_memory": lambda tensor: self._pin_memory(tensor), "is_pinned": is_pinned, "record_stream": nothing},
        )
        yield InterpretedFunction, {"run": lambda *args, **kwargs: self._kernel(*args, **kwargs)}


class _Thread(threading.local):
    def __init__(self):
        self.stream = self.graph = None
        self.is_watched = self.is_inside = False
        self.capturing, self.debugging = ExitStack(), ExitStack()


class _Operators(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled, and the wrapper would add to the host's time

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(each not in (Tensor, DeviceTensor) for each in types):  # another subclass goes first
            return NotImplemented
        if self._gpu.has_own_memory and DeviceTensor not in types and not _names_gpu(args, kwargs or {}):
            return func(*args, **kwargs or {})  # the host's own work
        self._gpu.stop_clock()
        try:
            return self._dispatch(func, args, kwargs or {})
        finally:
            self._gpu.start_clock()

    def _dispatch(self, func, args, kwargs):
        if operators.traits_of(func).is_composite:  # inference mode leaves these whole
            torch._C._push_on_torch_dispatch_stack(self)
            try:
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            finally:
                torch._C._pop_torch_dispatch_stack(None)
        return self._gpu.operator(func, args, kwargs)


class _HostCalls(TorchFunctionMode):
    """For CPU tensors that play the GPU's: the calls that would wait, and that reach no operator on a CPU."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("tolist", "numpy", "cpu", "new_tensor") or (name == "tensor" and kwargs.get("device")):
            self._gpu.drain(name)
        return func(*args, **kwargs)


def _names_gpu(args, kwargs):
    return any(type(each) is torch.device and is_gpu(each) for each in (*args, kwargs.get("device")))


def _launch_of(kind, name, moved, flops=0):
    return Launch(kind, name, [(key_of(tensor), count) for tensor, count in moved], flops)


def _empty(shape, strides, dtype):
    return torch.empty_strided(shape, strides, dtype=dtype)


def _integers_or_nothing(shape, strides, dtype):
    if dtype.is_floating_point or dtype.is_complex or shape.numel() > _MOST_INTEGERS:
        return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    return _empty(shape, strides, dtype).zero_()


def _check_unchanged(buffer, queued):
    if not torch.allclose(buffer, queued, rtol=0, atol=0, equal_nan=True):
        raise RuntimeError("A pinned buffer was rewritten before the GPU was known to have read it")


def _pinning(factory):
    @wraps(factory)
    def make(*args, **kwargs):
        return pin(factory(*args, **kwargs)) if kwargs.pop("pin_memory", False) else factory(*args, **kwargs)

    return make
