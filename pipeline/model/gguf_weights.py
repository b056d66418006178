"""A GGUF file's tensors as the model's weights: it undoes what llama.cpp's converter did, and decodes no blocks."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.gguf import ROPE_TENSORS, type_name, weight_shape
from ..checkpoint.gguf_model import GgufModel, refusal
from ..errors import ModelError
from ..quantization import ggml
from ..quantization.stored import allocate
from ..quantization.tensor import Concatenated, QuantizedTensor, Weight, dequantize
from .gguf_layouts import GATE_UP, LATENT_UP, Layouts, Place
from .loader import WeightSource, is_transposed
from .meta_model import MetaModel

_Matrix = Tensor | QuantizedTensor


class GgufWeights(WeightSource):
    """Refuses a file that lacks a weight of the model, has one in another shape, or has one that the model lacks."""

    def __init__(self, checkpoint: Checkpoint, file: GgufModel, model: MetaModel, is_whole: bool = True) -> None:
        """`is_whole` is false for a part of the model, such as its MTP head."""
        self.model = model
        self._checkpoint = checkpoint
        self._file = file
        self._layouts = Layouts(file, model)
        self._places = {name: self._find(name) for name in model.weights}
        if is_whole:
            self._check_all_used()
        for name in model.weights:
            self._check(name)

    def tensor_names(self, names: Iterable[str]) -> list[str]:
        return sorted({tensor for name in names for tensor in self._places[name].tensors})

    def describe(self, name: str) -> Weight:
        return self._assemble(name, torch.device("meta"))

    def read(self, names: Iterable[str]) -> Iterator[tuple[list[str], Weight]]:
        aliases: dict[Place, list[str]] = {}
        for name in names:
            aliases.setdefault(self._places[name], []).append(name)
        for each in aliases.values():
            yield each, self._assemble(each[0], torch.device("cpu"))

    def _find(self, name: str) -> Place:
        places = [place for alias in (name, *self.model.weights[name].tied) for place in self._layouts.places(alias)]
        for place in places:
            if all(tensor in self._file.tensors for tensor in place.tensors):
                return place
        raise self._refusal(f"it lacks the tensor {' or '.join(places[0].tensors) if places else f'for {name}'}")

    def _check_all_used(self) -> None:
        used = {*ROPE_TENSORS, *self.tensor_names(self.model.weights)}
        for tensor in sorted(self._file.tensors.keys() - used):
            if not self._layouts.is_spare(tensor):
                raise self._refusal(f"it has the tensor {tensor}, for which {self.model.architecture} has no place")

    def _check(self, name: str) -> None:
        place, stored = self._places[name], self._file.tensors
        for tensor, expected in zip(place.tensors, place.shapes, strict=True):
            if not _fits(found := weight_shape(stored[tensor]), expected):
                raise self._refusal(f"{tensor} has the shape {list(found)} where its settings imply {list(expected)}")
            if stored[tensor].block_type and (len(expected) < 2 or tensor.endswith(".bias")):
                raise self._refusal(f"{tensor} is stored as {type_name(stored[tensor])}, which only a matrix can be")
        is_interleaved = name.endswith(GATE_UP) and self._file.architecture.interleaves_experts
        if is_interleaved and (len(place.tensors) != 2 or not self._has_one_type(place)):
            raise self._refusal(f"the gate and up rows in {' and '.join(place.tensors)} cannot be interleaved")

    def _assemble(self, name: str, device: torch.device) -> Weight:
        place = self._places[name]
        order = self._layouts.output_order(name, place)
        weight: Weight
        if len(place.tensors) > 1 and name.endswith(LATENT_UP):
            # The keys' half is stored transposed, so its blocks run along the outputs, and cannot stay packed.
            keys, values = self._each_tensor(name, place, device)
            dtype = keys.dtype if isinstance(keys, Tensor) and self._has_one_type(place) else torch.float32
            weight = torch.cat([dequantize(keys, dtype).mT, dequantize(values, dtype)], dim=1).flatten(0, 1)
        elif not self._has_one_type(place):
            if name.endswith("bias"):
                raise self._refusal(f"{' and '.join(place.tensors)} have different types")
            weight = Concatenated(self._each_tensor(name, place, device), order)
        elif len(place.tensors) > 1 and GATE_UP in name:
            weight = self._joined_experts(place, device)
        else:
            weight = self._gathered(name, place, order, device)
        return weight.mT if isinstance(weight, Tensor) and is_transposed(self.model.weights[name]) else weight

    def _has_one_type(self, place: Place) -> bool:
        return len({type_name(self._file.tensors[tensor]) for tensor in place.tensors}) == 1

    def _each_tensor(self, name: str, place: Place, device: torch.device) -> tuple[_Matrix, ...]:
        parts = zip(place.tensors, place.shapes, strict=True)
        return tuple(self._gathered(name, Place((tensor,), (shape,)), None, device) for tensor, shape in parts)

    def _gathered(self, name: str, place: Place, order: Tensor | None, device: torch.device) -> _Matrix:
        """From tensors of one type. A row of blocks is one output, so rows move without being decoded."""
        first, decode, columns = place.tensors[0], self._layouts.decoder(name), self._layouts.input_order(name)
        shape = (sum(each[0] for each in place.shapes) if order is None else len(order), *place.shapes[0][1:])
        if self._file.tensors[first].block_type:
            weight = self._empty(first, shape, device)
            assert isinstance(weight, QuantizedTensor)
            if device.type != "meta":
                ggml.repack(self._ordered_rows(place, order), weight)
            if columns is None:
                return weight
            # Columns share scales in blocks, so they stay as they are, and the inputs are reordered instead.
            scheme = replace(weight.scheme, is_permuted=True)
            return replace(weight, scheme=scheme, permutation=columns.argsort().to(device, torch.int32))
        if device.type == "meta":
            return torch.empty(shape, device=device) if decode else self._empty(first, shape, device)
        rows = self._ordered_rows(place, order)
        if decode and not (rows := decode(rows.float())).lt(math.inf).all():
            raise self._refusal(f"{first} has values that {name} cannot have")
        return rows if columns is None else rows[:, columns]

    def _joined_experts(self, place: Place, device: torch.device) -> _Matrix:
        """Their gates and ups. Each is read into its place, so that only one is ever held twice."""
        experts, width, *inputs = shape = place.shapes[0]
        whole = self._empty(place.tensors[0], (experts, 2 * width, *inputs), device)
        if device.type == "meta":
            return whole
        interleaves = self._file.architecture.interleaves_experts
        for index, tensor in enumerate(place.tensors):
            rows = slice(index, None, 2) if interleaves else slice(index * width, (index + 1) * width)
            _fill(_outputs(whole, rows), self._read_rows(tensor, shape))
        return whole

    def _ordered_rows(self, place: Place, order: Tensor | None) -> Tensor:
        parts = list(map(self._read_rows, place.tensors, place.shapes))
        rows = parts[0] if len(parts) == 1 else torch.cat(parts)
        return rows if order is None else rows[order]

    def _read_rows(self, tensor: str, shape: tuple[int, ...]) -> Tensor:
        return self._checkpoint.read_tensor(tensor).view(*shape[:-1], -1)

    def _empty(self, tensor: str, shape: tuple[int, ...], device: torch.device) -> _Matrix:
        stored = self._file.tensors[tensor]
        form = stored.dtype if stored.block_type is None else ggml.BLOCK_TYPES[stored.block_type].scheme
        return allocate(form, shape, device)

    def _refusal(self, reason: str) -> ModelError:
        return refusal(self._checkpoint.name, reason)


def _fill(weight: _Matrix, rows: Tensor) -> None:
    if isinstance(weight, Tensor):
        weight.copy_(rows)
    else:
        ggml.repack(rows, weight)


def _outputs(stack: _Matrix, rows: slice) -> _Matrix:
    """A view."""
    return stack[:, rows] if isinstance(stack, Tensor) else stack.map_rows(lambda part: part[:, rows])


def _fits(found: tuple[int, ...], expected: tuple[int, ...]) -> bool:
    """The converter adds and drops dimensions of one, and folds a norm into its groups."""
    if len(expected) == 1:
        return math.prod(found) == expected[0]
    return [size for size in found if size != 1] == [size for size in expected if size != 1]
