"""What torch's operators would do on a GPU: which launch a kernel or wait, what they return, and what they cost."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from tests.support.stand_in.tensors import map_of, tensors_in

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_MATMULS = {"mm", "addmm", "bmm", "baddbmm"}
_GATHERS = {"embedding", "gather", "index", "index_select"}
_SCATTERS = {"index_add_", "index_copy_", "index_fill_", "index_put_", "scatter_", "scatter_add_"}
_WRITE_ONLY = {"copy_", "fill_", "zero_"}


class Traits(NamedTuple):
    name: str
    is_composite: bool  # made of other operators
    is_view: bool  # it changes or returns a layout, and touches no element
    is_allocation: bool
    reads_values: bool  # its result, or its result's shape, depends on its arguments' values
    written: tuple[tuple[int, str], ...]  # the place and name of each argument that it changes


@cache
def traits_of(func):
    name, schema = func.overloadpacket.__name__, func._schema
    is_composite = func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    return Traits(
        name,
        is_composite and name != "scaled_dot_product_attention",
        func.is_view or torch.Tag.inplace_view in func.tags or name == "_unsafe_view",
        name in _ALLOCATIONS,
        torch.Tag.dynamic_output_shape in func.tags or torch.Tag.data_dependent_output in func.tags,
        tuple((at, each.name) for at, each in enumerate(schema.arguments) if each.alias_info and each.is_write),
    )


def written_by(func, args, kwargs):
    """What an operator that works in place returns."""
    written = tuple(args[at] if at < len(args) else kwargs[name] for at, name in traits_of(func).written)
    return None if not func._schema.returns else written[0] if len(written) == 1 else written


def waits(func, args, kwargs, capability):
    """Whether the host would wait for the GPU. Copies between the two are not judged here."""
    traits = traits_of(func)
    if traits.name in ("index", "index_put", "index_put_"):
        return is_masked(args[1]) and (
            traits.name == "index" or args[2].numel() > 1
        )  # a scalar becomes a `masked_fill`
    if traits.name == "_grouped_mm":  # elsewhere it reads the groups' sizes, and loops over them
        return capability[0] not in (9, 10) or args[0].dtype != torch.bfloat16
    return traits.reads_values and kwargs.get("output_size") is None


def is_masked(indices):
    return any(index is not None and index.dtype == torch.bool for index in indices)


def blank_results(func, args, kwargs, allocate):
    """What it would return, uninitialised, from `allocate(shape, strides, dtype)`."""
    key = func, _signature(args), _signature(tuple(kwargs.items()))
    if (layouts := _LAYOUTS.get(key)) is None:  # many meta kernels are slow Python
        args, kwargs = map_of(Tensor, _as_meta, (args, kwargs))
        results = func(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        layouts = _LAYOUTS[key] = map_of(Tensor, lambda each: _Layout(each.shape, each.stride(), each.dtype), results)
    return map_of(_Layout, lambda layout: allocate(*layout), layouts)


class _Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


_LAYOUTS = {}


def _signature(value):
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else (type(value), value)


def _as_meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def traffic(func, args, kwargs, results):
    """The least that it must read and write: the bytes, for each tensor."""
    name, inputs, outputs = traits_of(func).name, tensors_in((args, kwargs)), tensors_in(results)
    if name in _GATHERS:
        return [(inputs[0], outputs[0].nbytes), *map(whole, inputs[1:] + outputs)]
    if name in _SCATTERS:
        return [(inputs[0], inputs[-1].numel() * inputs[0].itemsize), *map(whole, inputs[1:])]
    return list(
        map(whole, inputs[name in _WRITE_ONLY or name.startswith("new_") or name.endswith("_like") :] + outputs)
    )


def whole(tensor):
    """With its bytes, of which a broadcast repeats none."""
    count = tensor.itemsize
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        count *= size if stride else min(size, 1)
    return tensor, count


def arithmetic(func, args, results):
    """Floating-point operations. Only a matmul has enough to matter."""
    return 2 * results.numel() * args[-1].shape[-2] if traits_of(func).name in _MATMULS else 0
