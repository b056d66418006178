"""A safetensors checkpoint's tensors as the model's weights."""

import copy
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from statistics import mode
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

from ..checkpoint.checkpoint import Checkpoint
from ..errors import ModelError, is_out_of_memory, summary
from ..quantization.tensor import Weight
from .loader import WeightSource
from .meta_model import MetaModel


@dataclass(frozen=True, slots=True)
class _Part:
    key: str  # in the checkpoint
    pattern: str  # which of a converter's inputs it is


@dataclass(eq=False)
class _Conversion:
    """How stored tensors become the weight called `target`, and any others that are split from them."""

    target: str
    converter: Any  # a `WeightConverter`, or None for a tensor that is used as it is stored
    parts: list[_Part] = field(default_factory=list)


class HfWeights(WeightSource):
    """Finds weights by their names in the model, through transformers' table of renamed, fused and split tensors."""

    def __init__(self, checkpoint: Checkpoint, model: MetaModel) -> None:
        self.model = model
        self._checkpoint = checkpoint
        self._conversions: dict[str, _Conversion] = {}
        transforms = get_model_conversion_mapping(model.module)
        # Experts are stacked in the order in which they are added, so 10 must follow 9.
        for key in sorted(checkpoint.tensor_files, key=lambda key: re.sub(r"\d+", lambda n: n[0].zfill(9), key)):
            self._map_key(key, transforms)

    def tensor_names(self, names: Iterable[str]) -> list[str]:
        return sorted({part.key for name in names for part in self._conversion(name).parts})

    def read(self, names: Iterable[str]) -> Iterator[tuple[list[str], Weight]]:
        wanted: dict[_Conversion, dict[str, list[str]]] = {}
        for name in names:
            wanted.setdefault(self._conversion(name), {}).setdefault(self._stored_as(name), []).append(name)
        for conversion, targets in wanted.items():
            made = self._convert(conversion)
            for target, aliases in targets.items():
                yield aliases, self._checked(target, made.pop(target, None))

    def describe(self, name: str) -> Weight:
        spec = self.model.weights[name]
        dtype = self._stored_dtype if len(spec.shape) > 1 and spec.dtype.is_floating_point else spec.dtype
        return torch.empty(spec.stored_shape, dtype=dtype, device="meta")

    @cached_property
    def _stored_dtype(self) -> torch.dtype:
        """Of the matrices in the files, which a config may misstate. One file's header stands for all."""
        header = self._checkpoint.header(self._checkpoint.files[len(self._checkpoint.files) // 2])
        floats = torch.bfloat16, torch.float16, torch.float32
        found = [each.dtype for each in header.values() if len(each.shape) > 1 and each.dtype in floats]
        return mode(found or floats[2:])

    def _map_key(self, key: str, transforms: list[Any]) -> None:
        name, converter, pattern = key, None, key
        for transform in transforms:
            if not isinstance(transform, WeightConverter):
                name, _ = transform.rename_source_key(name)
        for transform in transforms:
            if isinstance(transform, WeightConverter):
                renamed, matched = transform.rename_source_key(name)
                if matched is not None:
                    name, converter, pattern = renamed, transform, matched
                    break
        target = self._in_model(name)
        if target is None:
            # Already in the model's form, or of no use, as the masks in old checkpoints are.
            target, converter = self._in_model(key), None
        if target is None:
            return
        conversion = self._conversions.setdefault(target, _Conversion(target, converter))
        conversion.parts.append(_Part(key, pattern))
        if converter is not None:
            first, *others = converter.target_patterns
            self._conversions.update({target.replace(first, other): conversion for other in others})

    def _in_model(self, name: str) -> str | None:
        """A checkpoint that was saved without the head, as GPT-2's was, lacks the prefix of the model's body."""
        prefix = f"{self.model.module.base_model_prefix}."
        return next(
            (form for form in (name, prefix + name, name.removeprefix(prefix)) if form in self.model.weights), None
        )

    def _stored_as(self, name: str) -> str:
        for candidate in (name, *self.model.weights[name].tied):
            if candidate in self._conversions:
                return candidate
        raise self._refusal(f"it lacks the tensor {name}")

    def _conversion(self, name: str) -> _Conversion:
        return self._conversions[self._stored_as(name)]

    def _convert(self, conversion: _Conversion) -> dict[str, Tensor]:
        if conversion.converter is None:
            return {conversion.target: self._checkpoint.read_tensor(conversion.parts[0].key)}
        converter = copy.deepcopy(conversion.converter)
        for part in conversion.parts:
            converter.add_tensor(
                conversion.target, part.key, part.pattern, partial(self._checkpoint.read_tensor, part.key)
            )
        try:
            made = converter.convert(conversion.target, model=self.model.module, config=self.model.module.config)
        except Exception as error:
            if isinstance(error, ModelError) or is_out_of_memory(error):
                raise
            raise self._refusal(f"the parts of {conversion.target} do not fit together ({summary(error)})") from error
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in made.items()}

    def _checked(self, name: str, tensor: Tensor | None) -> Tensor:
        spec = self.model.weights[name]
        if tensor is None:
            raise self._refusal(f"it lacks the tensor {name}")
        if spec.dtype.is_floating_point and (not tensor.is_floating_point() or tensor.element_size() < 2):
            raise self._refusal(f"{name} is stored as {tensor.dtype}, and pre-quantized weights are not supported")
        if tensor.shape != spec.stored_shape:
            raise self._refusal(
                f"{name} has the shape {list(tensor.shape)} where its config implies {list(spec.stored_shape)}"
            )
        return tensor

    def _refusal(self, reason: str) -> ModelError:
        return ModelError(
            f"Cannot load {self._checkpoint.name}: {reason}. Use a complete, unquantized checkpoint and its config."
        )
