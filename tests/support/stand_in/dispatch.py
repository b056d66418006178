"""The modes in which a stand-in sees each operator, and runs it, records it or refuses it."""

from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.stand_in import operators
from tests.support.stand_in.tensors import (
    CPU,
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
from tests.support.stand_in.timeline import Launch

_MOST_INTEGERS = 1 << 21  # in a tensor that keeps its values when floating-point ones do not


class _Mode(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled, and the wrapper would add to the host's time

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        gpu, kwargs = self._gpu, kwargs or {}
        if any(each not in (Tensor, DeviceTensor) for each in types):  # another subclass goes first
            return NotImplemented
        if gpu.has_own_memory and DeviceTensor not in types and not _names_gpu(args, kwargs):
            return func(*args, **kwargs)  # the host's own work
        gpu.stop_clock()
        try:
            if (traits := operators.traits_of(func)).is_composite:  # inference mode leaves these whole
                return self._decompose(func, args, kwargs)
            with gpu.call():
                return self._operate(func, traits, args, kwargs)
        finally:
            gpu.start_clock()

    def _decompose(self, func, args, kwargs):
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def _run(self, func, traits, args, kwargs):
        """On the tensors that hold the values."""
        gpu, graph = self._gpu, self._gpu.graph
        if traits.is_view:
            return func(*args, **kwargs)
        if operators.waits(func, args, kwargs, gpu.capability):
            gpu.drain(traits.name)
        if gpu.holds_values and not graph:
            results = func(*args, **kwargs)
        elif traits.written:
            results = operators.written_by(func, args, kwargs)
            if gpu.holds_values:
                graph.record(func, args, kwargs)
            elif not graph and not _lacks_values((args, kwargs)):
                func(*args, **kwargs)
        elif gpu.holds_values:
            results = operators.blank_results(func, args, kwargs, lambda *layout: graph.own(_empty(*layout)))
            if not traits.is_allocation:
                graph.record(func, args, kwargs, results)
        else:
            results = self._without_values(func, traits, args, kwargs)
        if not traits.is_allocation and traits.name != "_local_scalar_dense":
            moved = operators.traffic(func, args, kwargs, results)
            gpu.launch(Launch.of("operator", traits.name, moved, operators.arithmetic(func, args, results)))
        return results

    def _without_values(self, func, traits, args, kwargs):
        """Integers are computed if they can be. All else reads as zero, so a probe finds no error."""
        if traits.reads_values and operators.waits(func, args, kwargs, self._gpu.capability):
            results = func(*map_of(Tensor, _with_values, args), **kwargs)
            return map_of(Tensor, lambda each: each.to("meta") if each.is_floating_point() else each, results)
        results = operators.blank_results(func, args, kwargs, _integers_or_nothing)
        if self._gpu.graph or traits.is_allocation or _lacks_values(results):
            return results
        if not _lacks_values((args, kwargs)):
            return func(*args, **kwargs)
        if torch.Tag.pointwise in func.tags and results.dtype == torch.bool:
            results.fill_(func(*map_of(Tensor, lambda each: torch.zeros((), dtype=each.dtype), args), **kwargs))
        return results.fill_(True) if traits.name == "all" else results


class SharedMemory(_Mode):
    """CPU tensors play the GPU's."""

    def _operate(self, func, traits, args, kwargs):
        if traits.name == "lift_fresh" and (graph := self._gpu.graph):
            if args[0].dim():
                self._gpu.refuse_in_capture("A tensor made from the host's data")
            return graph.constant(args[0])
        return self._run(func, traits, args, kwargs)


class HostCalls(TorchFunctionMode):
    """Beside `SharedMemory`: the calls that would wait, and that reach no operator on a CPU."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("tolist", "numpy", "cpu", "new_tensor") or (name == "tensor" and kwargs.get("device")):
            self._gpu.drain(name)
        return func(*args, **kwargs)


class OwnMemory(_Mode):
    """The GPU's tensors are `DeviceTensor`s."""

    def _operate(self, func, traits, args, kwargs):
        name, target = traits.name, kwargs.get("device")
        is_for_host = target and not is_gpu(target)
        if name == "scalar_tensor" and target == DISGUISE:  # for a GPU, `x[...] = 1` makes it on the host
            return func(*args, **kwargs | {"device": CPU})
        if name == "copy_" and (_is_on_host(args[0]) or (_is_on_host(args[1]) and args[1].dim())):
            return self._copy(*args)
        if name == "_to_copy" and (_is_on_host(args[0]) or is_for_host):
            return self._copy_anew(args[0], **kwargs)
        if name in ("index", "index_put_") and not _is_on_host(args[0]):  # they copy indices, and a number to scatter
            args = (args[0], map_of(Tensor, self._uploaded, args[1]), *args[2:])
            if name == "index_put_" and not args[2].dim() and not operators.is_masked(args[1]):
                args = (*args[:2], self._uploaded(args[2]), *args[3:])
        operands = map_of(Tensor, partial(self._operand, func, target), (args, kwargs))
        results = self._run(func, traits, operands[0], operands[1] | {"device": CPU} if target else operands[1])
        if traits.written and not traits.is_view:
            return operators.written_by(func, args, kwargs)
        if is_for_host:
            return map_of(Tensor, _with_values, results)
        with torch.inference_mode(args[0].is_inference()) if traits.is_view else nullcontext():
            if traits.written:  # `unsqueeze_` and the like
                args[0].data = DeviceTensor(args[0].inner)
                return args[0]
            return map_of(Tensor, DeviceTensor, results)

    def _operand(self, func, target, tensor):
        if not _is_on_host(tensor) or target:  # with a target, it gives only a shape
            return unwrap(tensor)
        if tensor.dim():
            raise RuntimeError(f"Expected all tensors to be on the same device, but {func} got cuda:0 and cpu")
        return self._gpu.graph.constant(tensor) if self._gpu.graph else tensor

    def _uploaded(self, tensor):
        return self._copy_anew(tensor) if _is_on_host(tensor) else tensor

    def _copy_anew(self, source, dtype=None, device=None, non_blocking=False, memory_format=None, **options):
        gpu, like = self._gpu, torch.empty_like(unwrap(source), dtype=dtype, device="meta", memory_format=memory_format)
        layout = like.shape, like.stride(), like.dtype
        if _is_on_host(source):
            inner = (_empty if gpu.holds_values else _integers_or_nothing)(*layout)
            return self._copy(DeviceTensor(gpu.graph.own(inner) if gpu.graph else inner), source, non_blocking)
        if device.type == "meta":
            return like
        return self._copy(pin(_empty(*layout)) if non_blocking else _empty(*layout), source, non_blocking)

    def _copy(self, target, source, non_blocking=False):
        """Between the host and the GPU."""
        gpu, is_upload = self._gpu, _is_on_host(source)
        into, values, stream = unwrap(target), unwrap(source), gpu.current_stream()
        is_async = non_blocking and is_pinned(source if is_upload else target)
        if not is_async:
            gpu.refuse_in_capture("A copy that blocks, or is of pageable host memory,")
        gpu.launch(Launch.of("copy", "to the GPU" if is_upload else "to the host", [operators.whole(into)]))
        if gpu.graph:
            if gpu.holds_values:
                gpu.graph.record(Tensor.copy_, (into, values), {})
            return target
        if is_upload:
            if not into.is_meta:
                into.copy_(_with_values(values))
            if is_async:
                stream.on_completion(partial(_check_unchanged, values, values.clone()))
        else:
            values = gpu.make_up(values.shape, values.dtype) if values.is_meta else values.clone()
            stream.on_completion(torch.inference_mode()(partial(into.copy_, values)))
            spoil(into)
        if not (is_async or (non_blocking and is_upload)):  # the driver copies pageable memory aside at once
            gpu.drain("copy")
        return target


def _names_gpu(args, kwargs):
    return any(type(each) is torch.device and is_gpu(each) for each in (*args, kwargs.get("device")))


def _is_on_host(tensor):
    return not isinstance(tensor, DeviceTensor)


def _lacks_values(value):
    return any(each.is_meta for each in tensors_in(value))


def _with_values(tensor):
    return torch.zeros(tensor.shape, dtype=tensor.dtype) if tensor.is_meta else tensor


def _empty(shape, strides, dtype):
    return torch.empty_strided(shape, strides, dtype=dtype)


def _integers_or_nothing(shape, strides, dtype):
    if dtype.is_floating_point or dtype.is_complex or shape.numel() > _MOST_INTEGERS:
        return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    return _empty(shape, strides, dtype).zero_()


def _check_unchanged(buffer, queued):
    if not torch.allclose(buffer, queued, rtol=0, atol=0, equal_nan=True):
        raise RuntimeError("A pinned buffer was rewritten before the GPU was known to have read it")
