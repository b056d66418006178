"""Where llama.cpp's converter puts each of a model's weights: in which tensors, and in what order."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

import gguf
import torch
from torch import Tensor

from ..checkpoint.gguf_model import GgufModel
from .loader import shape_with_inputs_last
from .meta_model import MetaModel

GATE_UP, LATENT_UP = "experts.gate_up_proj", "self_attn.kv_b_proj.weight"
_QKVZ = "in_proj_qkvz.weight"
# By the end of a weight's name, the ways in which it may be stored. `gguf`'s own map has all the other weights.
_STORED_AS = {
    GATE_UP: (("ffn_gate_exps.weight", "ffn_up_exps.weight"), ("ffn_gate_up_exps.weight",)),
    LATENT_UP: (("attn_k_b.weight", "attn_v_b.weight"), ("attn_kv_b.weight",)),
    _QKVZ: (("attn_qkv.weight", "attn_gate.weight"), ("ssm_in.weight",)),
    "experts.gate_up_proj_bias": (("ffn_gate_exps.bias", "ffn_up_exps.bias"),),
    "experts.up_proj": (("ffn_up_exps.weight",),),
    "experts.down_proj": (("ffn_down_exps.weight",),),
    "experts.down_proj_bias": (("ffn_down_exps.bias",),),
    "shared_mlp.input_linear.weight": (
        ("ffn_gate_shexp.weight", "ffn_up_shexp.weight"),
        ("ffn_gate.weight", "ffn_up.weight"),
    ),
    "shared_mlp.output_linear.weight": (("ffn_down_shexp.weight",), ("ffn_down.weight",)),
    "block_sparse_moe.router.weight": (("ffn_gate_inp.weight",),),
    "router.scale": (("ffn_gate_inp.scale",),),
    "router.per_expert_scale": (("ffn_down_exps.scale",),),
    "gate.e_score_correction_bias": (("exp_probs_b.bias",),),
    "feed_forward.expert_bias": (("exp_probs_b.bias",),),
    "self_attn.sinks": (("attn_sinks.weight",),),
    ".dt_bias": (("ssm_dt.bias",),),
    ".layer_scalar": (("layer_output_scale.weight",),),
}
# Tensors that may hold several weights of one module, one after the other.
_MERGED = {
    "attn_qkv_gate.weight": ("in_proj_qkv.weight", "in_proj_z.weight"),
    "ssm_beta_alpha.weight": ("in_proj_b.weight", "in_proj_a.weight"),
    "attn_qkv.weight": ("q_proj.weight", "k_proj.weight", "v_proj.weight"),
    "attn_qkv.bias": ("q_proj.bias", "k_proj.bias", "v_proj.bias"),
}
# An MTP head is stored as one more block, with these besides.
_OF_HEAD = {"enorm": "enorm", "hnorm": "hnorm", "eh_proj": "eh_proj", "post_norm": "shared_head_norm"}
_IN_HEAD = re.compile(r"layers\.0\.(?:mtp_block\.(?P<in_block>.+)|(?P<own>\w+)\.weight)")
_BLOCK = re.compile(r"blk\.(\d{1,9})\.(?P<keys_or_values>attn_(k|v|k_norm)\.)?")
_ROTATED = re.compile(r"\.[qk]_proj\.")
# Their last outputs belong to the value heads: one to each, or a head's width of them.
_ONE_BY_VALUE_HEAD = re.compile(r"\.linear_attn\.(in_proj_[ab]\.weight|A_log|dt_bias)$")
_WIDE_BY_VALUE_HEAD = re.compile(r"\.linear_attn\.(in_proj_qkv|in_proj_z|conv1d)\.weight$")


@dataclass(frozen=True, slots=True)
class Place:
    """The tensors that hold a weight. Their outputs follow each other."""

    tensors: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]  # that they must have, with inputs last
    start: int | None = None  # the weight's first output, if its tensor holds other weights too


class Layouts:
    def __init__(self, file: GgufModel, model: MetaModel) -> None:
        self._file, self._model = file, model
        self._config, self._architecture = file.config, file.architecture

    def places(self, name: str) -> Iterator[Place]:
        """Where a weight may be, the usual place first."""
        layers, block, in_layer_0 = f"{self._model.layers_name}.", "", name
        if name.startswith(layers):
            index, _, rest = name.removeprefix(layers).partition(".")
            in_layer_0, block = f"{layers}0.{rest}", f"blk.{index}."
        elif head := _IN_HEAD.fullmatch(name):
            in_layer_0, block = f"{layers}0.{head['in_block']}", f"blk.{len(self._model.layers)}."
            if head["own"]:
                yield Place((f"{block}nextn.{_OF_HEAD[head['own']]}.weight",), self._shapes(name, 1))
        for way in self._ways(in_layer_0):
            yield Place(tuple(block + tensor for tensor in way), self._shapes(name, len(way)))
        for tensor, ends in _MERGED.items():
            for position, end in enumerate(ends):
                names = [name.removesuffix(end) + each for each in ends]
                if name.endswith(f".{end}") and all(each in self._model.weights for each in names):
                    sizes = [self._shape(each)[0] for each in names]
                    yield Place((block + tensor,), ((sum(sizes), *self._shape(name)[1:]),), sum(sizes[:position]))

    def is_spare(self, tensor: str) -> bool:
        """Whether its layer predicts further tokens, or it makes keys or values that its layer takes from another."""
        if not (block := _BLOCK.match(tensor)):
            return False
        num_shared = getattr(self._config, "num_kv_shared_layers", 0) if block["keys_or_values"] else 0
        return len(self._model.layers) - num_shared <= int(block[1]) < self._file.num_blocks

    def output_order(self, name: str, place: Place) -> Tensor | None:
        """For each of a weight's outputs, its stored row. None if the rows are all its own, and in order."""
        config, rows = self._config, torch.arange(self._shape(name)[0])
        if self._architecture.pairs_rotary_rows and _ROTATED.search(name):
            rows = rows.view(-1, config.head_dim // 2, 2).mT.flatten()
        elif name.endswith(_QKVZ) and len(place.tensors) > 1:
            # The file has all queries, then all keys, values and gates. The model has those of each key head together.
            keys, values = config.linear_num_key_heads * config.linear_key_head_dim, place.shapes[1][0]
            kinds = rows.split([keys, keys, values, values])
            rows = torch.cat([kind.view(config.linear_num_key_heads, -1) for kind in kinds], dim=1).flatten()
        elif self._tiles_value_heads() and (_ONE_BY_VALUE_HEAD.search(name) or _WIDE_BY_VALUE_HEAD.search(name)):
            order = self._value_order(1 if _ONE_BY_VALUE_HEAD.search(name) else config.linear_value_head_dim)
            rows[-len(order) :] = len(rows) - len(order) + order
        elif place.start is None:
            return None
        return rows + (place.start or 0)

    def input_order(self, name: str) -> Tensor | None:
        """For each of a weight's inputs, its stored column. None if they are in order."""
        if self._tiles_value_heads() and name.endswith(".linear_attn.out_proj.weight"):
            return self._value_order(self._config.linear_value_head_dim)
        return None

    def decoder(self, name: str) -> Callable[[Tensor], Tensor] | None:
        """From the float32 numbers that are stored to the model's, if they differ."""
        if name.endswith(".A_log"):
            return lambda rates: rates.neg().log()
        is_norm = name.endswith("norm.weight") and not name.endswith(".linear_attn.norm.weight")
        return (lambda scales: scales - 1) if self._architecture.norms_plus_one and is_norm else None

    def _ways(self, name: str) -> tuple[tuple[str, ...], ...]:
        for end, ways in _STORED_AS.items():
            if name.endswith(end):
                return ways
        # The map has the names in published checkpoints, where a Mamba's body is its "backbone".
        for spelling in (name, re.sub(r"^model\.", "backbone.", name)):
            if mapped := _name_map(self._file.architecture_name).get_name(spelling, (".weight", ".bias")):
                return ((mapped.removeprefix("blk.0."),),)
        return ()

    def _shape(self, name: str) -> tuple[int, ...]:
        return tuple(shape_with_inputs_last(self._model.weights[name]))

    def _shapes(self, name: str, num_tensors: int) -> tuple[tuple[int, ...], ...]:
        config, shape = self._config, self._shape(name)
        if num_tensors == 1:
            return (shape,)
        if name.endswith(LATENT_UP):
            heads, rank = config.num_attention_heads, config.kv_lora_rank
            return (heads, rank, config.qk_nope_head_dim), (heads, config.v_head_dim, rank)
        if name.endswith(_QKVZ):
            gates = config.linear_num_value_heads * config.linear_value_head_dim
            return (shape[0] - gates, shape[1]), (gates, shape[1])
        half = (shape[0], shape[1] // 2, *shape[2:]) if GATE_UP in name else (shape[0] // 2, shape[1])
        return half, half

    def _tiles_value_heads(self) -> bool:
        config = self._config
        return self._architecture.tiles_value_heads and config.linear_num_value_heads > config.linear_num_key_heads

    def _value_order(self, width: int) -> Tensor:
        stored = torch.arange(self._config.linear_num_value_heads * width)
        return stored.view(-1, self._config.linear_num_key_heads, width).transpose(0, 1).flatten()


@cache
def _name_map(architecture: str) -> gguf.TensorNameMap:
    """The converter's own, for layer 0."""
    return gguf.get_tensor_name_map(next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture), 1)
