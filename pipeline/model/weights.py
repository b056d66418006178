"""Reads weights by their names in the model, whatever the checkpoint calls them and however it splits them."""

import copy
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

from ..checkpoint.checkpoint import Checkpoint
from ..errors import ModelError, is_out_of_memory, summary
from .skeleton import Skeleton


@dataclass(frozen=True, slots=True)
class _Part:
    key: str  # in the checkpoint
    pattern: str  # which of a converter's inputs it is


@dataclass(eq=False)
class _Recipe:
    """How stored tensors become the weight called `target`, and any others that are split from them."""

    target: str
    converter: Any  # a `WeightConverter`, or None for a tensor that is used as it is stored
    parts: list[_Part] = field(default_factory=list)


class WeightReader:
    """Follows transformers' own table of renamed, fused and split tensors."""

    def __init__(self, checkpoint: Checkpoint, skeleton: Skeleton) -> None:
        self._checkpoint = checkpoint
        self._model = skeleton.model
        self._slots = skeleton.slots
        self._recipes: dict[str, _Recipe] = {}
        transforms = get_model_conversion_mapping(skeleton.model)
        # Experts are stacked in the order in which they are added, so 10 must follow 9.
        for key in sorted(checkpoint.tensor_files, key=lambda key: re.sub(r"\d+", lambda n: n[0].zfill(9), key)):
            self._place(key, transforms)

    def keys(self, names: Iterable[str]) -> list[str]:
        """The stored tensors that these weights are made of. Fails if the checkpoint lacks one."""
        return sorted({part.key for name in names for part in self._recipe(name).parts})

    def read(self, names: Iterable[str]) -> Iterator[tuple[list[str], Tensor]]:
        """Each weight, or its shard's slice, as stored, one at a time, with all of those names that it goes by."""
        wanted: dict[_Recipe, dict[str, list[str]]] = {}
        for name in names:
            wanted.setdefault(self._recipe(name), {}).setdefault(self._stored_as(name), []).append(name)
        for recipe, targets in wanted.items():
            made = self._make(recipe)
            for target, aliases in targets.items():
                yield aliases, self._checked(target, made.pop(target, None))

    def _place(self, key: str, transforms: list[Any]) -> None:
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
        recipe = self._recipes.setdefault(target, _Recipe(target, converter))
        recipe.parts.append(_Part(key, pattern))
        if converter is not None:
            first, *others = converter.target_patterns
            self._recipes.update({target.replace(first, other): recipe for other in others})

    def _in_model(self, name: str) -> str | None:
        """A checkpoint that was saved without the head, as GPT-2's was, lacks the prefix of the model's body."""
        prefix = f"{self._model.base_model_prefix}."
        return next((form for form in (name, prefix + name, name.removeprefix(prefix)) if form in self._slots), None)

    def _stored_as(self, name: str) -> str:
        for candidate in (name, *self._slots[name].tied):
            if candidate in self._recipes:
                return candidate
        raise self._refusal(f"it lacks the tensor {name}")

    def _recipe(self, name: str) -> _Recipe:
        return self._recipes[self._stored_as(name)]

    def _make(self, recipe: _Recipe) -> dict[str, Tensor]:
        if recipe.converter is None:
            return {recipe.target: self._checkpoint.read_tensor(recipe.parts[0].key)}
        converter = copy.deepcopy(recipe.converter)
        for part in recipe.parts:
            converter.add_tensor(recipe.target, part.key, part.pattern, partial(self._checkpoint.read_tensor, part.key))
        try:
            made = converter.convert(recipe.target, model=self._model, config=self._model.config)
        except Exception as error:
            if isinstance(error, ModelError) or is_out_of_memory(error):
                raise
            raise self._refusal(f"the parts of {recipe.target} do not fit together ({summary(error)})") from error
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in made.items()}

    def _checked(self, name: str, tensor: Tensor | None) -> Tensor:
        slot = self._slots[name]
        if tensor is None:
            raise self._refusal(f"it lacks the tensor {name}")
        if slot.dtype.is_floating_point and (not tensor.is_floating_point() or tensor.element_size() < 2):
            raise self._refusal(f"{name} is stored as {tensor.dtype}, and pre-quantized weights are not supported")
        if tensor.shape != slot.stored_shape:
            raise self._refusal(
                f"{name} has the shape {list(tensor.shape)} where its config implies {list(slot.stored_shape)}"
            )
        return slot.cut.take(tensor) if slot.cut else tensor

    def _refusal(self, reason: str) -> ModelError:
        return ModelError(
            f"Cannot load {self._checkpoint.name}: {reason}. Use a complete, unquantized checkpoint and its config."
        )
