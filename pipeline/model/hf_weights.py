"""A safetensors checkpoint's tensors as the model's weights, whether they are quantised or not."""

import copy
import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce
from statistics import mode
from typing import Any, cast

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Concatenate, MergeModulelist, Transpose, WeightConverter

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.headers import prefetch_headers
from ..errors import ModelError, is_out_of_memory, summary
from ..quantization.stored import FLOATS, FormatError, LazyWeight, StoredWeight, allocate
from ..quantization.tensor import Concatenated, QuantizedTensor, Scheme, Weight, concatenate
from .hf_quantization import find_format, group_parts, is_unused
from .loader import WeightSource, is_transposed, shape_with_inputs_last
from .meta_model import MetaModel, WeightSpec
from .text_model import removed_towers

# The converters' operations that only move values, and so can be applied to the outputs of a packed weight.
_REARRANGEMENTS = ("Chunk", "Split", "Concatenate", "Interleave", "PermuteForRope")
# What quantisers call the linear layers of an expert that they have taken out of a stack.
_EXPERT_LINEARS = {
    ("gate_proj", "up_proj"): "gate_up_proj",
    ("gate_up_proj",): "gate_up_proj",
    ("input_linear",): "gate_up_proj",
    ("down_proj",): "down_proj",
    ("output_linear",): "down_proj",
}


@dataclass(frozen=True, slots=True)
class _Source:
    key: str  # in the checkpoint. If it is quantised, the key that it would have otherwise
    pattern: str  # which of a converter's inputs it is


@dataclass(eq=False)
class _Conversion:
    """How stored tensors become the weight called `target`, and any others that are split from them."""

    target: str
    converter: Any  # a `WeightConverter`, or None for a tensor that is used as it is stored
    sources: list[_Source] = field(default_factory=list)


class HfWeights(WeightSource):
    """Finds weights by their names in the model, through transformers' table of renamed, fused and split tensors."""

    def __init__(
        self, checkpoint: Checkpoint, model: MetaModel, only: Collection[str] = (), table: Sequence[Any] = ()
    ) -> None:
        """A part with names of its own, such as an MTP head, reads `only` its tensors, through its own `table`."""
        self.model = model
        self._checkpoint = checkpoint
        self._format = find_format(checkpoint)
        self._conversions: dict[str, _Conversion] = {}
        self._has_headers = False
        self._transforms = [*(table or get_model_conversion_mapping(model.module)), *_unstacked_experts(model)]
        keys = dict.fromkeys(only) or checkpoint.tensor_files
        others = [key for key in keys if not self._map_key(key)]
        self._unmapped = others
        self._parts = group_parts(checkpoint, others) if self._format else {}  # of each quantised source
        for key, parts in self._parts.items():
            if key in keys:
                parts["weight"] = key
            else:
                self._map_key(key)

    def find(self, key: str) -> str | None:
        """The weight that a tensor of this name would be, with no more than renaming."""
        name, converter, _ = self._rename(key)
        return self._in_model(key) if converter else self._in_model(name) or self._in_model(key)

    def converts(self, key: str) -> bool:
        """Whether a tensor of this name would be stacked, joined or split on its way to a weight."""
        name, converter, _ = self._rename(key)
        return converter is not None and self._in_model(name) is not None

    def leaves_out(self, key: str) -> bool:
        """Whether a tensor of this name belongs to a part of the checkpoint that text does not need."""
        name = self._rename(key)[0]
        return name in self._unused or name.startswith(removed_towers(self.model.module))

    def tensor_names(self, names: Iterable[str]) -> list[str]:
        """With the unused scales of activations, which would otherwise cut a download into a request for each scale."""
        keys: set[str] = set()
        for name in names:
            conversion = self._conversion(name)
            if self._format:
                self._describe_quantized(name)  # refuses it before it is downloaded
            for source in conversion.sources:
                keys.update(self._parts[source.key].values() if source.key in self._parts else [source.key])
        return sorted(keys)

    def read(self, names: Iterable[str]) -> Iterator[tuple[list[str], Weight]]:
        wanted: dict[_Conversion, dict[str, list[str]]] = {}
        for name in names:
            wanted.setdefault(self._conversion(name), {}).setdefault(self._stored_as(name), []).append(name)
        for conversion, targets in wanted.items():
            made = self._convert(conversion, "cpu")
            for target, aliases in targets.items():
                yield aliases, self._checked(target, made.pop(target, None))

    def describe(self, name: str) -> Weight:
        if self._format:
            if not self._has_headers:  # any tensor may be quantised in a way of its own, so all are needed
                prefetch_headers(self._checkpoint)
                self._has_headers = True
            return self._describe_quantized(name)
        spec = self.model.weights[name]
        self._stored_as(name)  # fails if the checkpoint lacks it
        dtype = self._stored_dtype if len(spec.shape) > 1 and spec.dtype.is_floating_point else spec.dtype
        return torch.empty(spec.stored_shape, dtype=dtype, device="meta")

    def _describe_quantized(self, name: str) -> Weight:
        """Takes the same path as `read`, so that the two agree."""
        target = self._stored_as(name)
        return self._checked(target, self._convert(self._conversion(name), "meta").get(target))

    @cached_property
    def _stored_dtype(self) -> torch.dtype:
        """Of the matrices in the files, which a config may misstate. One text layer's stand for all."""
        in_layer = self.model.layer_weights(len(self.model.layers) // 2)  # none, in a part with names of its own
        conversions = map(self._conversion, in_layer or self.model.weights)
        stored = (self._checkpoint.stored(source.key) for each in conversions for source in each.sources)
        found = [each.dtype for each in stored if len(each.shape) > 1 and each.dtype in FLOATS]
        return mode(found or [torch.float32])

    @cached_property
    def _unused(self) -> set[str]:
        return {self._rename(key)[0] for key in self._unmapped}

    def _rename(self, key: str) -> tuple[str, Any, str]:
        """Its name in the model, the converter that it goes through, if any, and which input of that it is."""
        name = key
        for transform in self._transforms:
            if not isinstance(transform, WeightConverter):
                name, _ = transform.rename_source_key(name)
        for transform in self._transforms:
            if isinstance(transform, WeightConverter):
                renamed, matched = transform.rename_source_key(name)
                if matched is not None:
                    return renamed, transform, matched
        return name, None, key

    def _map_key(self, key: str) -> bool:
        """False if the model has no weight for it."""
        name, converter, pattern = self._rename(key)
        target = self._in_model(name)
        if target is None:
            # Already in the model's form, or of no use, as the masks in old checkpoints are.
            target, converter = self._in_model(key), None
        if target is None:
            return False
        conversion = self._conversions.setdefault(target, _Conversion(target, converter))
        conversion.sources.append(_Source(key, pattern))
        if converter is not None:
            first, *others = converter.target_patterns
            self._conversions.update({target.replace(first, other): conversion for other in others})
        return True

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
        first_expert = f"{name.rpartition('.')[0]}.0."
        if example := next((key for key in self._checkpoint.tensor_files if key.startswith(first_expert)), None):
            raise self._refusal(f"{name} cannot be made of experts that are stored one by one, as in {example}")
        if (packed := name.removesuffix("weight") + "qweight") in self._checkpoint.tensor_files:
            raise self._refusal(f"it has {packed}, but neither a quantization_config nor a quantize_config.json")
        raise self._refusal(f"it lacks the tensor {name}")

    def _conversion(self, name: str) -> _Conversion:
        return self._conversions[self._stored_as(name)]

    def _convert(self, conversion: _Conversion, device: str) -> dict[str, Weight]:
        """For the meta device it reads only headers."""
        target, converter, spec = conversion.target, conversion.converter, self.model.weights[conversion.target]
        # Experts are stacked in this order, so 10 must follow 9.
        sources = sorted(conversion.sources, key=lambda each: re.sub(r"\d+", lambda n: n[0].zfill(9), each.key))
        with self._explaining(target):
            if converter is None:
                return {target: _load(self._open(sources[0].key, spec), device)}
            if _transposes_stack(converter):
                return {target: self._load_either_way(sources[0].key, spec, device)}
            opened = {source: self._open(source.key, spec) for source in sources}
            if _stacks_experts(converter) and not is_transposed(spec):
                patterns = converter.source_patterns
                columns = [[opened[each] for each in sources if each.pattern == pattern] for pattern in patterns]
                return {target: _stack(target, columns, spec.stored_shape[0], device)}
            if any(isinstance(each.form, Scheme) for each in opened.values()):
                return self._rearrange(conversion, opened, device)
            inputs = {source: partial(_load, each, device) for source, each in opened.items()}
            return {**self._run_converter(conversion, inputs)}

    def _load_either_way(self, key: str, spec: WeightSpec, device: str) -> Weight:
        """A stack that may be stored transposed. The converter would compare its shape with a shard's."""
        num_experts, height, width = spec.stored_shape
        has_shape = key in self._checkpoint.tensor_files and height != width
        is_flipped = has_shape and self._checkpoint.stored(key).shape == (num_experts, width, height)
        weight = _load(self._open(key, spec, is_flipped), device)
        return weight.mT.contiguous() if is_flipped and isinstance(weight, Tensor) else weight

    def _open(self, key: str, spec: WeightSpec, is_flipped: bool = False) -> LazyWeight:
        checkpoint = self._checkpoint
        if self._format and (parts := self._parts.get(key)):
            if len(spec.shape) < 2:
                raise FormatError(f"{key} is quantised, and is no matrix")
            stored = StoredWeight(
                name=key.removesuffix(".weight"),
                headers={part: checkpoint.stored(name) for part, name in parts.items() if not is_unused(part)},
                read=lambda part: checkpoint.read_tensor(parts[part]),
                in_features=shape_with_inputs_last(spec)[-1],
                is_transposed=is_transposed(spec) != is_flipped,
            )
            return self._format.open_weight(stored)
        header = checkpoint.stored(key)
        if spec.dtype.is_floating_point and (not header.dtype.is_floating_point or header.dtype.itemsize < 2):
            lacking = "it has no scales" if self._format else "the config does not say how it is quantised"
            raise FormatError(f"{key} is stored as {header.dtype}, but {lacking}")
        return LazyWeight(header.dtype, header.shape, partial(checkpoint.read_tensor, key))

    def _rearrange(self, conversion: _Conversion, opened: dict[_Source, LazyWeight], device: str) -> dict[str, Weight]:
        """Splits, joins or reorders packed outputs. The converter is run on their numbers, to see where each goes."""
        for name in (type(operation).__name__ for operation in conversion.converter.operations):
            if name not in _REARRANGEMENTS:
                raise FormatError(f"{conversion.target} is quantised, and so cannot be converted by {name}")
        weights = list(opened.values())
        if len({(each.form, each.shape[:-2]) for each in weights}) > 1:
            raise FormatError(f"the parts of {conversion.target} are quantised in different ways")
        sizes, leading = [each.shape[-2] for each in weights], weights[0].shape[:-2]
        numbers = torch.arange(math.prod(leading) * sum(sizes)).view(*leading, -1, 1).split(sizes, dim=-2)
        placed = self._run_converter(conversion, {key: own.clone for key, own in zip(opened, numbers, strict=True)})
        if any(rows.shape[-1] != 1 or rows.shape[:-2] != leading for rows in placed.values()):
            raise FormatError(f"{conversion.target} is quantised, and so cannot be joined along its inputs")
        if device == "meta":
            form, inputs = weights[0].form, weights[0].shape[-1]
            return {name: allocate(form, (*rows.shape[:-1], inputs), device) for name, rows in placed.items()}
        parts = [cast(QuantizedTensor, each.read()) for each in weights]
        whole = concatenate(parts) if len(parts) > 1 else parts[0]
        return {name: whole.map_rows(partial(_take_rows, rows=rows[..., 0])) for name, rows in placed.items()}

    def _run_converter(self, conversion: _Conversion, inputs: dict[_Source, Any]) -> dict[str, Tensor]:
        """`inputs` are functions that give tensors."""
        converter = copy.deepcopy(conversion.converter)
        for source, read in inputs.items():
            converter.add_tensor(conversion.target, source.key, source.pattern, read)
        made = converter.convert(conversion.target, model=self.model.module, config=self.model.module.config)
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in made.items()}

    def _checked(self, name: str, weight: Weight | None) -> Weight:
        spec = self.model.weights[name]
        if weight is None:
            raise self._refusal(f"it lacks the tensor {name}")
        expected = spec.stored_shape if isinstance(weight, Tensor) else shape_with_inputs_last(spec)
        if weight.shape != expected:
            raise self._refusal(f"{name} has the shape {list(weight.shape)} where its config implies {list(expected)}")
        return weight

    @contextmanager
    def _explaining(self, target: str) -> Iterator[None]:
        try:
            yield
        except FormatError as error:
            raise self._refusal(str(error)) from error
        except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            raise self._refusal(f"the parts of {target} do not fit together ({summary(error)})") from error

    def _refusal(self, reason: str) -> ModelError:
        return ModelError(
            f"Cannot load {self._checkpoint.name}: {reason}. Use a complete checkpoint and its own config, or another."
        )


def _unstacked_experts(model: MetaModel) -> list[Any]:
    """Quantisers save a linear layer for each expert, even where the original checkpoint has stacks."""
    modules = [spec.module for name, spec in model.weights.items() if name.endswith(".experts.gate_up_proj")]
    if not modules or not all(getattr(each, "is_concatenated", False) and not each.is_transposed for each in modules):
        return []
    return [
        WeightConverter(
            [f".experts.*.{linear}.weight" for linear in linears],
            f".experts.{stack}",
            [MergeModulelist(dim=0), Concatenate(dim=1)][: len(linears)],
        )
        for linears, stack in _EXPERT_LINEARS.items()
    ]


def _stacks_experts(converter: Any) -> bool:
    steps = [(type(operation), getattr(operation, "dim", None)) for operation in converter.operations]
    return steps in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])


def _transposes_stack(converter: Any) -> bool:
    """Whether all that it does is to transpose each expert, where the stored shape is not the model's."""
    step, *others = converter.operations
    return not others and isinstance(step, Transpose) and step.check_dims and {step.dim0, step.dim1} == {1, 2}


def _stack(name: str, columns: Sequence[Sequence[LazyWeight]], num_experts: int, device: str) -> Weight:
    """A column has one matrix of each expert, such as its gate. The stock converter would hold them all twice."""
    for column in columns:
        if len(column) != num_experts:
            raise FormatError(f"{name} has matrices for {len(column)} experts where its config implies {num_experts}")
        if len({each.shape for each in column}) > 1 or column[0].shape[1:] != columns[0][0].shape[1:]:
            raise FormatError(f"the experts of {name} differ in shape")
    form = _common_form(each for column in columns for each in column)
    # Headers do not show whether two orders of inputs are equal, and the memory estimate has only those.
    if len(columns) > 1 and (form is None or (isinstance(form, Scheme) and form.is_permuted)):
        stacks = (_stack(name, [column], num_experts, device) for column in columns)
        return Concatenated(cast(tuple[Tensor | QuantizedTensor, ...], tuple(stacks)))
    if form is None:
        raise FormatError(f"the experts of {name} are quantised in different ways, which is not supported")
    heights = [column[0].shape[0] for column in columns]
    stack = allocate(form, (num_experts, sum(heights), *columns[0][0].shape[1:]), device)
    for place, column in enumerate(columns if device != "meta" else ()):
        rows = slice(sum(heights[:place]), sum(heights[: place + 1]))
        for expert, each in enumerate(column):
            _copy_expert(stack, expert, rows, each.read())
    return stack


def _common_form(weights: Iterable[LazyWeight]) -> Scheme | torch.dtype | None:
    forms = {each.form for each in weights}
    if all(isinstance(form, torch.dtype) for form in forms):
        return reduce(torch.promote_types, cast(set[torch.dtype], forms))
    return forms.pop() if len(forms) == 1 else None


def _copy_expert(stack: Tensor | QuantizedTensor, expert: int, rows: slice, matrix: Tensor | QuantizedTensor) -> None:
    if isinstance(stack, Tensor):
        stack[expert, rows] = cast(Tensor, matrix)
        return
    assert isinstance(matrix, QuantizedTensor)
    for name, part in matrix.parts.items():
        stack.parts[name][expert, rows] = part
    if stack.permutation is not None and matrix.permutation is not None:
        stack.permutation[expert] = matrix.permutation


def _take_rows(part: Tensor, rows: Tensor) -> Tensor:
    return part.flatten(0, -2)[rows]


def _load(weight: LazyWeight, device: str) -> Tensor | QuantizedTensor:
    return allocate(weight.form, weight.shape, device) if device == "meta" else weight.read()
