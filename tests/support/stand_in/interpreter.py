"""Runs Triton's kernels on the CPU, in its interpreter."""

import os
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from operator import index
from types import SimpleNamespace
from unittest.mock import patch

_WIDE = {"fp32", "int32", "int64"}


@cache
def use_interpreter():
    """For the rest of this process. It must come before the import of any kernel."""
    os.environ["TRITON_INTERPRET"] = "1"

    import triton.language as tl
    from triton.runtime import interpreter
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder
    from triton.runtime.jit import JITFunction

    # transformers may have imported Triton already, and then its own functions, such as `tl.sum`, missed the setting.
    interpreted = cache(InterpretedFunction)
    JITFunction.__call__ = lambda self, *args, **kwargs: interpreted(self.fn)(*args, **kwargs)
    # These checks are computed for every sum and product, and then ignored outside debug mode.
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)

    @cache
    def patch_for_good(function, patch_lang=interpreter._patch_lang):
        """The interpreter patches `triton.language` anew for each call in a kernel, in a quarter of its time."""
        patch_lang(function)
        tl.tensor.__index__ = lambda self: int(self.handle.data.item())  # Triton 3.6's fails with a recent numpy
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_for_good
    _remember_types()


def _remember_types():
    """For each operation the interpreter works out the same few types and shapes anew, in most of its time."""
    import triton.language as tl
    from triton.runtime import interpreter

    semantic, blocks, tensors, dtypes, constants = interpreter.interpreter_semantic, {}, {}, {}, {}

    def init_block_type(self, element_ty, shape, init=tl.block_type.__init__):
        if (fields := blocks.get(key := (element_ty.name, *shape))) is None:
            init(self, element_ty, shape)
            fields = blocks[key] = vars(self)
        self.__dict__ = fields

    def init_tensor(self, handle, type, init=tl.tensor.__init__):
        if (fields := tensors.get(type.name)) is None:
            init(self, None, type)
            fields = tensors[type.name] = vars(self) | {"sizes": tuple(map(index, self.shape))}
        self.__dict__ = fields.copy()
        self.handle = handle

    def numpy_dtype(type, find=interpreter._get_np_dtype):
        return dtypes[type.name] if type.name in dtypes else dtypes.setdefault(type.name, find(type))

    def broadcast(lhs, rhs, broadcast=semantic.broadcast_impl_value):
        return (lhs, rhs) if lhs.sizes == rhs.sizes else broadcast(lhs, rhs)

    def match_operands(lhs, rhs, *args, match=semantic.binary_op_type_checking_impl, **kwargs):
        """Wide numbers of one type and shape need no promotion."""
        if type(lhs) is type(rhs) is tl.tensor and lhs.type.name == rhs.type.name and lhs.dtype.name in _WIDE:
            return lhs, rhs
        return match(lhs, rhs, *args, **kwargs)

    def constant(value, dtype, make=semantic.scalar_constant):
        if type(value) is not int or dtype is None:
            return make(value, dtype)
        if (key := (value, dtype.name)) not in constants:
            constants[key] = make(value, dtype)
        return constants[key]

    semantic.binary_op_type_checking_impl, semantic.scalar_constant = match_operands, constant
    tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype = init_block_type, init_tensor, numpy_dtype
    semantic.broadcast_impl_value = broadcast
    semantic.computation_type_impl = cache(semantic.computation_type_impl)


@contextmanager
def watching_memory(note):
    """Calls `note(pointers, itemsize, is_read, is_written)` before each load, store and atomic in a kernel."""
    from triton.runtime.interpreter import _interpreter

    def load(pointers, mask, other, dtype):
        note(_active(pointers, mask), dtype.itemsize, True, False)
        return _interpreter.load(pointers, mask, other, dtype)

    def store(pointers, values, mask):
        note(_active(pointers, mask), values.itemsize, False, True)
        return _interpreter.store(pointers, values, mask)

    def atomic_rmw(operation, pointers, values, mask, order):
        note(_active(pointers, mask), values.itemsize, True, True)
        return _interpreter.atomic_rmw(operation, pointers, values, mask, order)

    def atomic_cas(pointers, expected, values, order):
        note(pointers.ravel(), values.itemsize, True, True)
        return _interpreter.atomic_cas(pointers, expected, values, order)

    watched = {"load": load, "store": store, "atomic_rmw": atomic_rmw, "atomic_cas": atomic_cas}
    with patch("triton.runtime.interpreter._interpreter", SimpleNamespace(**vars(_interpreter) | watched)):
        yield


@contextmanager
def counting_bytes():
    """Yields a list, to which each access in a kernel adds the bytes that it moves."""
    moved = []
    with watching_memory(lambda pointers, itemsize, *ways: moved.append(pointers.size * itemsize * sum(ways))):
        yield moved


def _active(pointers, mask):
    return pointers.ravel()[mask.ravel().astype(bool, copy=False)]
