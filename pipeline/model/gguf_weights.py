"""A GGUF file's tensors as the model's weights: it undoes what llama.cpp's converter did, and decodes no blocks."""

import re
from collections.abc import Iterable, Iterator
from functools import cache

import gguf
import torch
from torch import Tensor

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.gguf import ROPE_TENSORS, type_name, weight_shape
from ..checkpoint.gguf_model import GgufModel, refusal
from ..errors import ModelError
from ..quantization import ggml
from ..quantization.stored import allocate
from ..quantization.tensor import Concatenated, QuantizedTensor, Weight, dequantize
from .loader import WeightSource, is_transposed, shape_with_inputs_last
from .meta_model import MetaModel

_GATE_UP, _GATE_UP_BIAS, _LATENT_UP = "experts.gate_up_proj", "experts.gate_up_proj_bias", "self_attn.kv_b_proj.weight"
# By the end of a weight's name, the ways in which it may be stored. `gguf`'s own map has all the other weights.
_STORED_AS = {
    _GATE_UP: (("ffn_gate_exps.weight", "ffn_up_exps.weight"), ("ffn_gate_up_exps.weight",)),
    _GATE_UP_BIAS: (("ffn_gate_exps.bias", "ffn_up_exps.bias"),),
    _LATENT_UP: (("attn_k_b.weight", "attn_v_b.weight"), ("attn_kv_b.weight",)),
    "experts.down_proj": (("ffn_down_exps.weight",),),
    "experts.down_proj_bias": (("ffn_down_exps.bias",),),
    "block_sparse_moe.router.weight": (("ffn_gate_inp.weight",),),
    "mlp.gate.e_score_correction_bias": (("exp_probs_b.bias",),),
    "self_attn.sinks": (("attn_sinks.weight",),),
}
_ROTATED = re.compile(r"\.self_attn\.[qk]_proj\.")
_BLOCK = re.compile(r"blk\.(\d+)\.")

_Matrix = Tensor | QuantizedTensor


class GgufWeights(WeightSource):
    """Refuses a file that lacks a weight of the model, has one in another shape, or has one that the model lacks."""

    def __init__(self, checkpoint: Checkpoint, file: GgufModel, model: MetaModel) -> None:
        self.model = model
        self._checkpoint = checkpoint
        self._file = file
        self._config = file.config
        self._stored = {name: self._find(name) for name in model.weights}
        self._check_all_used()
        for name in model.weights:
            self._check(name)

    def tensor_names(self, names: Iterable[str]) -> list[str]:
        return sorted({tensor for name in names for tensor in self._stored[name]})

    def describe(self, name: str) -> Weight:
        return self._assemble(name, torch.device("meta"))

    def read(self, names: Iterable[str]) -> Iterator[tuple[list[str], Weight]]:
        aliases: dict[tuple[str, ...], list[str]] = {}
        for name in names:
            aliases.setdefault(self._stored[name], []).append(name)
        for each in aliases.values():
            yield each, self._assemble(each[0], torch.device("cpu"))

    def _find(self, name: str) -> tuple[str, ...]:
        ways = [way for alias in (name, *self.model.weights[name].tied) for way in self._ways(alias)]
        for way in ways:
            if all(tensor in self._file.tensors for tensor in way):
                return way
        raise self._refusal(f"it lacks the tensor {' or '.join(ways[0]) if ways else f'for {name}'}")

    def _ways(self, name: str) -> list[tuple[str, ...]]:
        layers, block = f"{self.model.layers_name}.", ""
        if name.startswith(layers):
            index, _, rest = name.removeprefix(layers).partition(".")
            name, block = f"{layers}0.{rest}", f"blk.{index}."
        for end, ways in _STORED_AS.items():
            if name.endswith(end):
                return [tuple(block + tensor for tensor in way) for way in ways]
        mapped = _name_map(self._file.architecture_name).get_name(name, try_suffixes=(".weight", ".bias"))
        return [(block + mapped.removeprefix("blk.0."),)] if mapped else []

    def _check_all_used(self) -> None:
        used = {*ROPE_TENSORS, *self.tensor_names(self.model.weights)}
        for tensor in sorted(self._file.tensors.keys() - used):
            block = _BLOCK.match(tensor)
            if not block or not len(self.model.layers) <= int(block[1]) < self._file.num_blocks:
                raise self._refusal(f"it has the tensor {tensor}, for which {self.model.architecture} has no place")

    def _check(self, name: str) -> None:
        tensors, stored = self._stored[name], self._file.tensors
        for tensor, expected in zip(tensors, self._shapes(name), strict=True):
            found = weight_shape(stored[tensor])
            if _without_leading_ones(found) != _without_leading_ones(expected):
                raise self._refusal(f"{tensor} has the shape {list(found)} where its settings imply {list(expected)}")
            if stored[tensor].block_type and (len(expected) < 2 or tensor.endswith(".bias")):
                raise self._refusal(f"{tensor} is stored as {type_name(stored[tensor])}, which only a matrix can be")
        if name.endswith(_GATE_UP) and self._file.architecture.interleaves_experts:
            types = {type_name(stored[tensor]) for tensor in tensors}
            if len(tensors) != 2 or len(types) != 1:
                raise self._refusal(f"the gate and up rows in {' and '.join(tensors)} cannot be interleaved")

    def _shapes(self, name: str) -> list[tuple[int, ...]]:
        """Those that a weight's tensors must have, with inputs last."""
        shape = tuple(shape_with_inputs_last(self.model.weights[name]))
        if len(self._stored[name]) == 1:
            return [shape]
        if name.endswith(_LATENT_UP):
            heads, rank = self._config.num_attention_heads, self._config.kv_lora_rank
            return [(heads, rank, self._config.qk_nope_head_dim), (heads, self._config.v_head_dim, rank)]
        return [(shape[0], shape[1] // 2, *shape[2:])] * 2

    def _assemble(self, name: str, device: torch.device) -> Weight:
        parts = list(zip(self._stored[name], self._shapes(name), strict=True))
        weight: Weight
        if len(parts) == 1:
            weight = self._single(name, *parts[0], device)
        elif name.endswith(_LATENT_UP):
            # The keys' half is stored transposed, so its blocks run along the outputs, and cannot stay packed.
            keys, values = (self._single(name, *part, device) for part in parts)
            dtype = keys.dtype if isinstance(keys, Tensor) and self._have_one_type(name) else torch.float32
            weight = torch.cat([dequantize(keys, dtype).mT, dequantize(values, dtype)], dim=1).flatten(0, 1)
        elif self._have_one_type(name):
            weight = self._joined(self._stored[name], parts[0][1], device)
        elif name.endswith(_GATE_UP):
            weight = Concatenated(tuple(self._single(name, *part, device) for part in parts))
        else:
            raise self._refusal(f"{' and '.join(self._stored[name])} have different types")
        return weight.mT if isinstance(weight, Tensor) and is_transposed(self.model.weights[name]) else weight

    def _have_one_type(self, name: str) -> bool:
        return len({type_name(self._file.tensors[tensor]) for tensor in self._stored[name]}) == 1

    def _single(self, name: str, tensor: str, shape: tuple[int, ...], device: torch.device) -> _Matrix:
        architecture = self._file.architecture
        shifted = architecture.norms_plus_one and name.endswith("norm.weight")
        if device.type == "meta":
            return torch.empty(shape, device=device) if shifted else self._empty(tensor, shape, device)
        rows = self._read_rows(tensor, shape)
        if architecture.pairs_rotary_rows and _ROTATED.search(name):
            rows = rows.unflatten(0, (-1, self._config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
        if self._file.tensors[tensor].block_type is None:
            return rows.float() - 1 if shifted else rows
        return _fill(self._empty(tensor, shape, device), rows)

    def _joined(self, tensors: tuple[str, ...], shape: tuple[int, ...], device: torch.device) -> _Matrix:
        """The experts' gates and ups. Each is read into its place, so that only one is ever held twice."""
        experts, width, *inputs = shape
        whole = self._empty(tensors[0], (experts, 2 * width, *inputs), device)
        if device.type == "meta":
            return whole
        interleaves = self._file.architecture.interleaves_experts
        for index, tensor in enumerate(tensors):
            rows = slice(index, None, 2) if interleaves else slice(index * width, (index + 1) * width)
            _fill(_outputs(whole, rows), self._read_rows(tensor, shape))
        return whole

    def _read_rows(self, tensor: str, shape: tuple[int, ...]) -> Tensor:
        return self._checkpoint.read_tensor(tensor).view(*shape[:-1], -1)

    def _empty(self, tensor: str, shape: tuple[int, ...], device: torch.device) -> _Matrix:
        stored = self._file.tensors[tensor]
        form = stored.dtype if stored.block_type is None else ggml.BLOCK_TYPES[stored.block_type].scheme
        return allocate(form, shape, device)

    def _refusal(self, reason: str) -> ModelError:
        return refusal(self._checkpoint.name, reason)


def _fill(weight: _Matrix, rows: Tensor) -> _Matrix:
    if isinstance(weight, Tensor):
        return weight.copy_(rows)
    ggml.repack(rows, weight)
    return weight


def _outputs(stack: _Matrix, rows: slice) -> _Matrix:
    """A view."""
    return stack[:, rows] if isinstance(stack, Tensor) else stack.map_rows(lambda part: part[:, rows])


def _without_leading_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    """ggml does not tell a matrix of one row from a vector."""
    return _without_leading_ones(shape[1:]) if len(shape) > 1 and shape[0] == 1 else shape


@cache
def _name_map(architecture: str) -> gguf.TensorNameMap:
    """The converter's own, for layer 0."""
    return gguf.get_tensor_name_map(next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture), 1)
