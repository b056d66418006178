"""Tensors in the stand-in's memory and in pinned host memory."""

import torch
from torch import Tensor

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
# What torch's C++ takes the device for. A CPU build refuses even to index a tensor that is really on `cuda`.
DISGUISE = torch.device("meta", 7)
_HOLDERS = (list, tuple, dict, Tensor)


class DeviceTensor(Tensor):
    """Says that it is on `cuda:0`. It wraps a CPU tensor with its values, or a meta tensor if it has none."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    device, is_cuda, is_meta = CUDA, True, False

    @staticmethod
    def __new__(cls, inner):
        layout = inner.shape, inner.stride(), inner.storage_offset()
        tensor = Tensor._make_wrapper_subclass(cls, *layout, dtype=inner.dtype, device=DISGUISE)
        tensor.inner = inner
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise RuntimeError(f"{func} was given a stand-in's tensor outside `StandIn.installed` or `StandIn.watching`")

    def __repr__(self):
        return f"DeviceTensor({self.inner!r})"

    def to(self, *args, **kwargs):
        """As on a GPU, a move to its own device returns it, and is no copy."""
        args, kwargs = map_of(torch.device, lambda each: DISGUISE if is_gpu(each) else each, (args, kwargs))
        return super().to(*args, **kwargs)

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        return self.cpu().numpy()

    def new_tensor(self, data, dtype=None, device=CUDA):
        return torch.tensor(data, dtype=dtype or self.dtype, device=device)

    def untyped_storage(self):
        return self.inner.untyped_storage()

    def data_ptr(self):
        return self.inner.data_ptr()


def unwrap(tensor):
    return tensor.inner if isinstance(tensor, DeviceTensor) else tensor


def is_gpu(device):
    return device.type == "cuda" or device == DISGUISE


def pin(tensor):
    tensor.untyped_storage().is_stand_in_pinned = True
    return tensor


def is_pinned(tensor):
    return hasattr(tensor.untyped_storage(), "is_stand_in_pinned")


def spoil(tensor):
    """Fills it with what no right result has: NaN, or an index that is out of range."""
    if not tensor.is_meta:
        is_number = tensor.dtype not in (torch.bool, torch.uint8, torch.int8, torch.int16)
        tensor.fill_(torch.nan if tensor.is_floating_point() else 1 << 20 if is_number else 1)
    return tensor


def map_of(kind, function, value):
    """`value`, with `function` applied to each `kind` in it. torch's pytrees would take several times as long."""
    if isinstance(value, kind):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([map_of(kind, function, each) for each in value])
    if type(value) is dict:
        return {name: map_of(kind, function, each) for name, each in value.items()}
    return value


def tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    items = value.values() if type(value) is dict else value if isinstance(value, list | tuple) else ()
    return [tensor for item in items if isinstance(item, _HOLDERS) for tensor in tensors_in(item)]
