"""Runs Triton's kernels on the CPU, in its interpreter."""

import os
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch


@cache
def use_interpreter():
    """For the rest of this process. It must come before the import of any kernel."""
    os.environ["TRITON_INTERPRET"] = "1"

    from triton.runtime import interpreter
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder
    from triton.runtime.jit import JITFunction

    # transformers may have imported Triton already, and then its own functions, such as `tl.sum`, missed the setting.
    JITFunction.__call__ = lambda self, *args, **kwargs: InterpretedFunction(self.fn)(*args, **kwargs)
    # These checks are computed for every sum and product, and then ignored outside debug mode.
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)

    @cache
    def patch_for_good(function, patch_lang=interpreter._patch_lang):
        """The interpreter patches `triton.language` anew for each call in a kernel, in a quarter of its time."""
        patch_lang(function)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_for_good


@contextmanager
def counting_bytes():
    """Yields a list, to which each load, store and atomic operation in a kernel adds the bytes that it moves."""
    from triton.runtime.interpreter import _interpreter

    moved = []

    def load(pointers, mask, other, dtype):
        moved.append(int(mask.sum()) * dtype.itemsize)
        return _interpreter.load(pointers, mask, other, dtype)

    def store(pointers, values, mask):
        moved.append(int(mask.sum()) * values.itemsize)
        return _interpreter.store(pointers, values, mask)

    def atomic_rmw(operation, pointers, values, mask, order):
        moved.append(2 * int(mask.sum()) * values.itemsize)
        return _interpreter.atomic_rmw(operation, pointers, values, mask, order)

    def atomic_cas(pointers, expected, values, order):
        moved.append(2 * values.nbytes)
        return _interpreter.atomic_cas(pointers, expected, values, order)

    counting = {"load": load, "store": store, "atomic_rmw": atomic_rmw, "atomic_cas": atomic_cas}
    with patch("triton.runtime.interpreter._interpreter", SimpleNamespace(**vars(_interpreter) | counting)):
        yield moved
