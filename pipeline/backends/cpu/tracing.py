"""Runs a layer's own code once, on two rows, and records it as a `RowGraph`. It knows no architecture.

Symbols are kept for each storage, so a view of a tensor finds its own by its strides.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ...model.hf_attention import AttentionInputs
from ...model.hf_mixers import MixerCall
from ...model.linear import MatrixAsTensor
from ...model.outer_model import LayerCall
from ...slow_paths import NoFastPath
from ..reference.linear import ReferenceMatrix
from .attention import Attention
from .linear import PackedLinearMethod, PackedMatrix
from .lowering import LOWERINGS
from .mixer_tracing import trace_mixer
from .recurrent import Recurrence
from .row_graph import ARGUMENTS, HIDDEN, NUM_ROWS, RowGraph, RowGraphBuilder, Symbols, buffer_symbols, constant_symbols

_DTYPES = (torch.float32, torch.int64, torch.int32, torch.bool)  # that a float32 can stand for
_MAX_COPIED_WEIGHTS = 1 << 22  # in a layer's plain matrices, such as a router's, which are packed as copies

Argument = tuple[Tensor, int, int]  # a tensor that has rows: its axis of rows, and its offset among the arguments


@torch.inference_mode()
def trace_layer(
    layer: nn.Module, call: LayerCall, arguments: Sequence[Argument], method: PackedLinearMethod
) -> RowGraph:
    """`call` is for `NUM_ROWS` rows. Any tensor of it that is not among the `arguments` is taken to be constant."""
    if any(isinstance(module, ReferenceMatrix) for module in layer.modules()):
        raise NoFastPath("not all its matrices can be packed")
    tracer, copies = _Tracer(method), {}
    for tensor, axis, offset in arguments:
        rows = tensor.movedim(axis, 0)
        symbols = buffer_symbols(ARGUMENTS, offset + np.arange(rows[0].numel()).reshape(rows.shape[1:]))
        copies[id(tensor)] = tracer.bind(tensor.clone(), np.moveaxis(symbols, 0, axis))
    args, kwargs = tree_map_only(Tensor, lambda each: copies.get(id(each), each), (call.args, call.kwargs))
    hidden = torch.zeros(call.hidden.shape, dtype=torch.float32)
    tracer.bind(hidden, buffer_symbols(HIDDEN, np.arange(hidden.shape[-1])))
    with _WholeCalls(tracer), tracer:
        output = replace(call, args=args, kwargs=kwargs).apply(layer, hidden, tracer.attend, tracer.mix)
    if output.shape != hidden.shape:
        raise NoFastPath("its output does not have the shape of its input")
    return tracer.graph.finish(tracer.symbols(output))


class _Tracer(TorchDispatchMode):
    """Operators also run, on numbers that mean nothing, which gives their results' shapes and strides."""

    def __init__(self, method: PackedLinearMethod) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = RowGraphBuilder()
        self._method = method
        self._num_copied = 0
        self._num_mixers = 0
        self._symbols: dict[int, Symbols] = {}  # by the address of a storage that holds more than constants
        self._made: dict[int, Tensor] = {}  # in this run. They are kept, so that no address is used twice

    def is_traced(self, value: object) -> bool:
        return isinstance(value, Tensor) and not isinstance(value, MatrixAsTensor) and _key(value) in self._symbols

    def symbols(self, tensor: Tensor) -> Symbols:
        """A view, if the tensor is traced."""
        if not self.is_traced(tensor):
            return constant_symbols(tensor.detach().float().numpy())
        stored = self._symbols[_key(tensor)][tensor.storage_offset() :]
        return as_strided(stored, tensor.shape, [stride * stored.itemsize for stride in tensor.stride()])

    def bind(self, tensor: Tensor, symbols: Symbols) -> Tensor:
        if tensor.dtype not in _DTYPES:
            raise NoFastPath(f"it computes in {tensor.dtype}")
        if tensor.numel():
            if not self.is_traced(tensor):
                whole = tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.element_size()], [1], 0)
                self._symbols[_key(tensor)], self._made[_key(tensor)] = self.symbols(whole), tensor
            self.symbols(tensor)[...] = symbols.reshape(tensor.shape)
        return tensor

    def attend(self, inputs: AttentionInputs) -> Tensor:
        if self.is_traced(inputs.sinks) or len(inputs.query) != NUM_ROWS:
            raise NoFastPath("its attention is not of one query for each row, with fixed sinks")
        heads = (self.symbols(each) for each in (inputs.query, inputs.key, inputs.value))
        return self.bind(inputs.new_output().zero_(), self.graph.attend(Attention.of(inputs), *heads))

    def mix(self, call: MixerCall) -> Tensor:
        output = trace_mixer(call, self._recur)
        self._num_mixers += 1
        return output

    def _recur(self, recurrence: Recurrence, inputs: Sequence[Tensor], width: int) -> Tensor:
        if any(map(self.is_traced, recurrence.weights)) or any(each.shape[:2] != (1, NUM_ROWS) for each in inputs):
            raise NoFastPath("its mixer is not of one input for each row, with fixed weights")
        symbols = self.graph.recur(recurrence, self._num_mixers, list(map(self.symbols, inputs)), width)
        return self.bind(torch.zeros(1, NUM_ROWS, width, dtype=torch.float32), symbols)

    def whole_call(self, method: Callable[..., Tensor], owner: object, rows: Tensor, *others: Any) -> Tensor:
        if isinstance(owner, PackedMatrix):
            (experts,) = others
            symbols = self.graph.product(owner, self.symbols(rows), None if experts is None else self.symbols(experts))
        else:
            symbols = self.graph.host_call(partial(method, owner), self.symbols(rows))
        return self.bind(torch.zeros(symbols.shape, dtype=torch.float32), symbols)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        leaves = tree_leaves((args, kwargs))
        if any(isinstance(leaf, MatrixAsTensor) for leaf in leaves):
            raise NoFastPath("it computes with a linear layer's weight itself")
        if not any(map(self.is_traced, leaves)) or name.startswith("new_") or name.endswith("_like"):
            result = func(*args, **kwargs)
            if isinstance(result, Tensor) and not any(_key(result) == _key(x) for x in leaves if isinstance(x, Tensor)):
                self._made[_key(result)] = result
            return result
        if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:
                return func.decompose(*args, **kwargs)
        if func.is_view or name in ("_unsafe_view", "squeeze_", "unsqueeze_"):
            return self._view(func(*args, **kwargs), args[0])
        if func._schema.is_mutable and not (name.endswith("_") and _key(args[0]) in self._made):
            raise NoFastPath("it writes to a tensor that outlives the step")
        symbols = self._lower(name.removesuffix("_"), args, kwargs)
        result = func(*args, **kwargs)
        for tensor, own in zip(tree_leaves(result), tree_leaves(symbols), strict=True):
            self.bind(tensor, own)
        return result

    def _view(self, result: Any, base: Tensor) -> Any:
        if any(each.dtype != base.dtype for each in tree_leaves(result)):
            raise NoFastPath("it views a tensor as another type")
        return result

    def _lower(self, name: str, args: Any, kwargs: Any) -> Symbols | tuple[Symbols, ...]:
        if name in ("mm", "addmm") and not kwargs and not self.is_traced(args[-1]):
            product = self.graph.product(self._packed(args[-1].T), self.symbols(args[-2])[:, None], None)[:, 0]
            return product if name == "mm" else self.graph.pointwise("add", product, self.symbols(args[0]))
        if name == "copy":
            return np.broadcast_to(self._converted(args[1], args[0].dtype), args[0].shape).copy()
        if name == "_to_copy":
            return self._converted(args[0], kwargs.get("dtype") or args[0].dtype)
        if name == "bitwise_not" and args[0].dtype == torch.bool:
            name = "logical_not"
        if name not in LOWERINGS or (name in ("add", "sub") and torch.result_type(*args[:2]) == torch.bool):
            raise NoFastPath(f"it uses {name}, which the row kernel lacks")
        args, kwargs = tree_map_only(Tensor, lambda each: self.symbols(each).copy(), (args, kwargs))
        try:
            return LOWERINGS[name](self.graph, *args, **kwargs)
        except TypeError as error:
            raise NoFastPath(f"it uses a form of {name} that the row kernel lacks") from error

    def _converted(self, tensor: Tensor, dtype: torch.dtype) -> Symbols:
        symbols = self.symbols(tensor)
        if dtype == torch.bool and tensor.dtype != dtype:
            return self.graph.pointwise("eq", self.graph.pointwise("eq", symbols, 0.0), 0.0)
        if tensor.is_floating_point() and not dtype.is_floating_point:
            raise NoFastPath("it turns floats into integers")
        return symbols

    def _packed(self, weight: Tensor) -> PackedMatrix:
        self._num_copied += weight.numel()
        if self._num_copied > _MAX_COPIED_WEIGHTS or not self._method.accepts(weight):
            raise NoFastPath("not all its matrices can be packed")
        matrix = self._method.create(weight)
        assert isinstance(matrix, PackedMatrix)
        return matrix


class _WholeCalls(TorchFunctionMode):
    """Catches what is not an operator."""

    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "is_traceable", False):
            return self._tracer.whole_call(func, *args)
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.data_ptr) and self._tracer.is_traced(args[0]):
            raise NoFastPath("its Python reads its activations")
        return func(*args, **kwargs or {})


def _key(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
