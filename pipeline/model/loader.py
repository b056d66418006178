"""Weight loading: from a checkpoint's weights to the meta model's, one at a time.

So loading needs little more memory than serving.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import cast

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..errors import ModelError
from ..quantization.rounding import Role, choose_scheme, round_weight
from ..quantization.tensor import Concatenated, QuantizedTensor, Scheme, Weight, dequantize
from . import hf_experts, hf_latent
from .linear import Linear, LinearMethod, Matrix, MatrixAsTensor
from .meta_model import MetaModel, WeightSpec


class WeightSource(ABC):
    """Gives weights by their names in the model.

    A plain tensor has the shape that its module expects. Any other weight has its inputs last, even if `is_transposed`.
    """

    model: MetaModel

    @abstractmethod
    def tensor_names(self, names: Iterable[str]) -> list[str]:
        """The stored tensors that these weights are made of. Fails if the checkpoint lacks one."""

    @abstractmethod
    def describe(self, name: str) -> Weight:
        """What `read` would give, on the meta device. It reads only headers."""

    @abstractmethod
    def read(self, names: Iterable[str]) -> Iterator[tuple[list[str], Weight]]:
        """Each weight, whole and not widened, one at a time, with all of those names that it goes by."""


def is_transposed(spec: WeightSpec) -> bool:
    """Whether the module keeps this matrix or stack with its outputs last."""
    if _is_stack(spec):
        return bool(spec.module.is_transposed)
    return spec.attribute == "weight" and isinstance(spec.module, Conv1D)


def shape_with_inputs_last(spec: WeightSpec) -> torch.Size:
    shape = spec.stored_shape
    return torch.Size((*shape[:-2], shape[-1], shape[-2])) if is_transposed(spec) else shape


class WeightLoader:
    def __init__(self, source: WeightSource, method: LinearMethod) -> None:
        self._source = source
        self._model = source.model
        self._method = method
        self.plain: dict[str, int] = {}  # the bytes of each matrix that ought to be a `Matrix`, but could not be

    def load_layer(self, index: int) -> None:
        self.load(self._model.layer_weights(index))
        self._model.layers[index].to(self._model.device)  # its computed buffers are still on the CPU

    def load(self, names: Iterable[str]) -> None:
        # Biases first: the module that replaces a linear layer takes its bias along.
        for aliases, stored in self._source.read(sorted(names, key=lambda name: (not name.endswith(".bias"), name))):
            self._load(aliases, self._own_part(aliases[0], stored))
            del stored  # before the next is read

    def num_bytes(self, names: Iterable[str]) -> int:
        """The memory that `load` would take for these. It refuses what `load` would refuse."""
        held = {}
        for name in names:
            spec, stored = self._model.weights[name], self._own_part(name, self._source.describe(name))
            aliases, scheme = frozenset((name, *spec.tied)), self._rounding(name, stored)
            if parts := self._matrix_parts(name, stored, scheme):
                held[aliases, True, scheme] = sum(map(self._method.num_bytes, parts))
            else:
                held[aliases, False, None] = spec.shape.numel() * spec.dtype.itemsize
        return sum(held.values())

    def _load(self, aliases: list[str], stored: Weight) -> None:
        """Tied weights stay one tensor, or one matrix."""
        if hf_latent.is_expansion(self._model.weights[aliases[0]].module):
            absorbed = map(self._method.create, self._matrix_parts(aliases[0], stored, None))
            self._model.module.set_submodule(aliases[0].removesuffix(".weight"), hf_latent.AbsorbedExpansion(*absorbed))
            return
        matrices: dict[Scheme | None, Matrix] = {}
        plain = None
        for name in aliases:
            spec, scheme = self._model.weights[name], self._rounding(name, stored)
            if scheme not in matrices and (parts := self._matrix_parts(name, stored, scheme)):
                made = [self._method.create(part) for part in parts]
                order = stored.order if isinstance(stored, Concatenated) else None
                matrices[scheme] = made[0] if len(made) == 1 else hf_experts.ConcatenatedMatrix(made, order)
            if scheme in matrices and self._role(name):
                self._install(name, matrices[scheme])
                continue
            if plain is None:
                widened = dequantize(stored, spec.dtype)
                flip = is_transposed(spec) and not isinstance(stored, Tensor)
                plain = (widened.mT if flip else widened).to(self._model.device).contiguous()
                cannot_round = self._method.quantization and not self._role(name)  # others were left on purpose
                is_missed = self._method.takes_floats or cannot_round or not isinstance(stored, Tensor)
                if is_missed and plain.squeeze().ndim > 1 and not _stays_plain(name, spec):
                    self.plain[name] = plain.nbytes
            spec.assign(plain)

    def _own_part(self, name: str, stored: Weight) -> Weight:
        part = self._model.weights[name].slice
        return part.take(stored) if part else stored

    def _role(self, name: str) -> Role | None:
        """None for a weight that cannot be a `Matrix`. A subclass of a linear layer may compute anything."""
        spec = self._model.weights[name]
        if _is_stack(spec):
            return "experts"
        if spec.attribute != "weight" or not spec.shape.numel():
            return None
        if type(spec.module) in (nn.Linear, Conv1D):
            return "head" if name in self._model.trace.head_weights else "linear"
        return "embedding" if isinstance(spec.module, nn.Embedding) and spec.module.max_norm is None else None

    def _rounding(self, name: str, stored: Weight) -> Scheme | None:
        if not (quantization := self._method.quantization) or not (role := self._role(name)):
            return None
        for part in stored.parts if isinstance(stored, Concatenated) else [stored]:
            if isinstance(part, QuantizedTensor):
                raise ModelError(
                    f"{self._model.name} is quantised already: {name} is {part.scheme.name}. Leave out --quantize."
                )
        spec, shape = self._model.weights[name], self._inputs_last(name, stored)[0].shape
        num_shards = spec.stored_shape.numel() // spec.shape.numel()
        return choose_scheme(quantization, name, role, shape, len(self._model.layers), num_shards)

    def _matrix_parts(self, name: str, stored: Weight, scheme: Scheme | None) -> list[Tensor | QuantizedTensor]:
        """What the method is to be given, or nothing if the weight stays a plain tensor."""
        if hf_latent.is_expansion((spec := self._model.weights[name]).module):
            # Half of it is transposed, which a quantised matrix cannot be. It is a small part of a layer.
            weight = stored if isinstance(stored, Tensor) else dequantize(stored, spec.dtype)
            return [*hf_latent.split_expansion(spec.module, weight)]
        if not self._role(name):
            return []
        parts = self._inputs_last(name, stored)
        if scheme:
            parts = [round_weight(cast(Tensor, part), scheme, self._model.device) for part in parts]
        return parts if all(map(self._method.accepts, parts)) else []

    def _inputs_last(self, name: str, stored: Weight) -> list[Tensor | QuantizedTensor]:
        if isinstance(stored, Concatenated):
            return list(stored.parts)
        return [stored.mT if isinstance(stored, Tensor) and is_transposed(self._model.weights[name]) else stored]

    def _install(self, name: str, matrix: Matrix) -> None:
        spec, role = self._model.weights[name], self._role(name)
        module = spec.module
        delattr(module, spec.attribute)
        if role == "experts":
            setattr(module, spec.attribute, matrix)
        elif role == "embedding":  # the module stays, since many models scale what it looks up
            module.matrix, module.weight = matrix, MatrixAsTensor(matrix)
        else:
            bias = cast(Tensor | None, module.bias)
            linear = Linear(matrix, None if bias is None else bias.detach())
            linear._forward_pre_hooks.update(module._forward_pre_hooks)
            linear._forward_hooks.update(module._forward_hooks)
            self._model.module.set_submodule(name.removesuffix(".weight"), linear)


def _is_stack(spec: WeightSpec) -> bool:
    return spec.attribute in hf_experts.STACKS and len(spec.shape) == 3 and hf_experts.uses_interface(spec.module)


def _stays_plain(name: str, spec: WeightSpec) -> bool:
    """Biases, convolutions and routers are small, and are never rounded."""
    is_router = "router" in type(spec.module).__name__.lower() or name.endswith((".gate.weight", ".router.weight"))
    return is_router or name.endswith("bias") or isinstance(spec.module, nn.Embedding | nn.Conv1d)
