"""Quantised safetensors checkpoints, each weight of which is packed and decoded by its format's makers.

A writer has a config's `settings`, and turns a matrix into its stored tensors, by the last part of their names, and
the float32 weights that the makers' decoder gets from those. Decoders that compute in their scales' dtype are given
the stored scales widened, so they do not round.
"""

import json
import logging
import re
import shutil
import sys
import warnings
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from unittest import mock

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.functional import pad
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

LINEARS = r".*layers\.\d+\..*(_proj|\.w\d)\.weight"


def _import_auto_round(*modules):
    """Without its packages' `__init__`s, which patch transformers for every other test of the process."""
    for package in "auto_round", "auto_round.export", "auto_round.export.export_to_awq":
        sys.modules.setdefault(package, module_from_spec(find_spec(package)))
    with mock.patch.multiple(logging.Logger, warning_once=None, info_once=None, create=True):  # it replaces these too
        import_module("auto_round.schemes")  # the only way into a cycle of its imports
        return [import_module(module) for module in modules]


awq_layer, gptq_layer, gptq_v2_layer = _import_auto_round(
    "auto_round.export.export_to_awq.utils",
    "auto_round_extension.torch.qlinear_torch_zp",
    "auto_round_extension.torch.qlinear_torch",
)


def write_quantized(source, folder, writers, settings=None):
    """Quantises the checkpoint in `source`. `writers` maps patterns of keys to writers, or is one for `LINEARS`.

    Returns the folder, and another that has the decoded weights as an ordinary checkpoint.
    """
    writers = writers if isinstance(writers, dict) else {LINEARS: writers}
    packed, decoded = (Path(shutil.copytree(source, folder / name)) for name in ("packed", "decoded"))
    stored, weights = {}, load_file(source / "model.safetensors")
    for key, weight in weights.items():
        writer = next((writer for pattern, writer in writers.items() if re.fullmatch(pattern, key)), None)
        if writer is None:
            stored[key] = weight
            continue
        parts, weights[key] = writer(weight.float())
        for part, tensor in parts.items():
            if key.endswith(".weight"):
                stored[key.removesuffix("weight") + part] = tensor
            else:  # a stack of experts
                stored[key if part == "weight" else f"{key}_{part.removeprefix('weight_')}"] = tensor
    for tensors, place in (stored, packed), (weights, decoded):
        tensors = {key: tensor.contiguous() for key, tensor in tensors.items()}
        save_file(tensors, place / "model.safetensors", {"format": "pt"})
    config = json.loads((packed / "config.json").read_text())
    config["quantization_config"] = settings or next(filter(None, writers.values())).settings
    (packed / "config.json").write_text(json.dumps(config))
    return packed, decoded


def _ranges(weight, height, width):
    """The least and the greatest of each tile."""
    padded = pad(weight, (0, -weight.shape[1] % width, 0, -weight.shape[0] % height))
    tiles = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    return tiles.amin((1, 3)), tiles.amax((1, 3))


def _integer_scales(weight, bits, group_size):
    low, high = _ranges(weight, 1, weight.shape[1] if group_size == -1 else group_size)
    scales = ((high - low) / ((1 << bits) - 1)).half().float()
    return scales, (-low / scales).round().clamp(1, (1 << bits) - 1)


def _linear(weight):
    linear = nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight
    return linear


def _shuffled(weight):
    """An order of inputs, as act-order would find, that differs from matrix to matrix."""
    return weight[0].argsort()


@dataclass
class Gptq:
    """By auto-round's layers: the one that stores zeros less one, or for version 2 the one that does not."""

    bits: int = 4
    group_size: int = 32
    act_order: bool = False
    version: int = 1

    @property
    def settings(self):
        sizes = {"bits": self.bits, "group_size": self.group_size, "desc_act": self.act_order, "sym": False}
        return {"quant_method": "gptq", "checkpoint_format": "gptq" if self.version == 1 else "gptq_v2", **sizes}

    def __call__(self, weight):
        # The packer has no act-order. Any assignment of inputs to groups is a valid file, which its decoder reads.
        places = _shuffled(weight) if self.act_order else torch.arange(weight.shape[1])
        # Given a `g_idx`, that decoder handles no more outputs than inputs.
        parts, decoded = zip(*(self._pack(rows, places) for rows in weight.split(weight.shape[1])), strict=True)
        joined = {name: torch.cat([each[name] for each in parts], dim=1) for name in ("qweight", "qzeros", "scales")}
        return parts[0] | joined, torch.cat(decoded)

    def _pack(self, weight, places):
        outputs, inputs = weight.shape
        kind = (gptq_layer if self.version == 1 else gptq_v2_layer).QuantLinear
        layer = kind(self.bits, self.group_size, inputs, outputs, bias=False)
        layer.device = "cpu"
        with warnings.catch_warnings(action="ignore"):
            layer.pack(_linear(weight), *_integer_scales(weight, self.bits, self.group_size), device="cpu")
        layer.g_idx = (places // layer.group_size).int()
        parts = {name: getattr(layer, name) for name in ("qweight", "qzeros", "scales", "g_idx")}
        layer.scales = layer.scales.float()
        return parts, layer(torch.eye(inputs)).T


@dataclass
class Awq:
    """By auto-round's copy of AutoAWQ's layer."""

    group_size: int = 32

    @property
    def settings(self):
        return {"quant_method": "awq", "bits": 4, "group_size": self.group_size, "version": "gemm", "zero_point": True}

    def __call__(self, weight):
        scales, zeros = (each.T for each in _integer_scales(weight, 4, self.group_size))
        layer = awq_layer.WQLinear_GEMM.from_linear(
            _linear(weight), 4, self.group_size, scales=scales, zeros=zeros, device="cpu"
        )
        parts = {name: getattr(layer, name) for name in ("qweight", "qzeros", "scales")}
        decoded = awq_layer.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, layer.group_size)
        return parts, decoded.T


class Compressed:
    """By compressed-tensors. `weights` are the fields of its `QuantizationArgs`."""

    def __init__(self, format, act_order=False, **weights):
        self.format, self.act_order, self.args = format, act_order, QuantizationArgs(**weights)

    @property
    def group(self):
        weights = json.loads(self.args.model_dump_json()) | {"actorder": "group" if self.act_order else None}
        return {"targets": ["Linear"], "format": self.format, "weights": weights}

    @property
    def settings(self):
        return {"quant_method": "compressed-tensors", "format": self.format, "config_groups": {"group_0": self.group}}

    def __call__(self, weight):
        if weight.ndim == 3:
            return _each_expert(self, weight)
        args, (outputs, inputs) = self.args, weight.shape
        scheme = QuantizationScheme(targets=["Linear"], weights=args)
        tile = args.block_structure or (outputs if args.strategy == "tensor" else 1, args.group_size or inputs)
        low, high = (each.view(1) if args.strategy == "tensor" else each for each in _ranges(weight, *tile))
        state = {"weight": weight}
        if args.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        scales, zeros = calculate_qparams(low, high, args, state.get("weight_global_scale"))
        state |= {"weight_scale": scales.bfloat16(), "weight_zero_point": zeros}
        compressor = BaseCompressor.get_value_from_registry(self.format)
        parts = compressor.compress(state, scheme)
        if args.type == "float" and args.num_bits == 4:  # its `decompress` is these steps in bfloat16
            scales = parts["weight_scale"]
            scales = (decompress_mx_scale(scales) if scales.dtype == torch.uint8 else scales).float()
            values = unpack_fp4_from_uint8(parts["weight_packed"], outputs, inputs, torch.float32)
            return parts, dequantize(values, scales, args=args, global_scale=parts.get("weight_global_scale"))
        widened = {} if self.format == "mxfp8-quantized" else {"weight_scale": parts["weight_scale"].float()}
        decoded = compressor.decompress(parts | widened, scheme)["weight"].float()
        if not self.act_order:
            return parts, decoded
        # The package has dropped act-order, so codes are moved here, to the inputs that `g_idx` puts in their group.
        places = _shuffled(weight)
        codes = unpack_from_int32(parts["weight_packed"], args.num_bits, weight.shape)[:, places]
        moved = {"weight_packed": pack_to_int32(codes, args.num_bits), "weight_g_idx": (places // tile[1]).int()}
        return parts | moved, decoded[:, places]


@dataclass
class BlockFp8:
    """By transformers."""

    block: tuple[int, int] = (16, 32)
    scale_fmt: str = "float"
    quantization_config: FineGrainedFP8Config = field(init=False)

    def __post_init__(self):
        self.quantization_config = FineGrainedFP8Config(weight_block_size=self.block, scale_fmt=self.scale_fmt)

    @property
    def settings(self):
        return json.loads(self.quantization_config.to_json_string())

    def __call__(self, weight):
        parts = Fp8Quantize(self).convert({"it.weight": weight})
        parts = {key.removeprefix("it."): tensor for key, tensor in parts.items()}
        widened = parts | {"weight_scale_inv": parts["weight_scale_inv"].float()}
        return parts, Fp8Dequantize(self).convert(widened)["weight"]


@dataclass
class RandomFp8:
    """Random codes, scaled by tensor or by row as fbgemm and ModelOpt store them. transformers decodes them."""

    settings: dict
    by_row: bool = False

    def __call__(self, weight):
        generator = _generator(weight)
        codes = (torch.randn(weight.shape, generator=generator) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
        scales = (torch.rand((len(weight), 1) if self.by_row else (), generator=generator) + 0.5) * weight.std() / 100
        decoded = Fp8Dequantize(None).convert({"weight": codes, "weight_scale_inv": scales})["weight"]
        return {"weight": codes, "weight_scale": scales, "input_scale": torch.tensor(0.3)}, decoded


class ModelOptNvfp4:
    """Random blocks. compressed-tensors decodes them, given the product of scales that ModelOpt's decoder takes."""

    @property
    def settings(self):
        return {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}

    def __call__(self, weight):
        (outputs, inputs), generator = weight.shape, _generator(weight)
        codes = torch.randint(256, (outputs, inputs // 2), generator=generator, dtype=torch.uint8)
        scales = (torch.rand(outputs, inputs // 16, generator=generator) * 448).to(torch.float8_e4m3fn)
        parts = {"weight": codes, "weight_scale": scales, "weight_scale_2": weight.std() / 750}
        values = unpack_fp4_from_uint8(codes, outputs, inputs, torch.float32)
        args = QuantizationArgs(num_bits=4, type="float", group_size=16)
        decoded = dequantize(values, scales.float() * parts["weight_scale_2"], args=args)
        return parts | {"input_scale": torch.tensor(0.3)}, decoded


class GptOssMxfp4:
    """Random blocks for a stack [experts, inputs, outputs], which transformers decodes."""

    @property
    def settings(self):
        return {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}

    def __call__(self, weight):
        (experts, inputs, outputs), generator = weight.shape, _generator(weight)
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], generator=generator, dtype=torch.uint8)
        return {"blocks": blocks, "scales": scales}, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)


@dataclass
class Transposed:
    """For a `Conv1D`, which GPTQ and AWQ pack as the linear layer that it equals."""

    writer: Gptq | Awq

    @property
    def settings(self):
        return self.writer.settings

    def __call__(self, weight):
        parts, decoded = self.writer(weight.T)
        return parts, decoded.T


def _each_expert(writer, stack):
    parts, decoded = zip(*map(writer, stack), strict=True)
    stacked = {name: torch.stack([each[name] for each in parts]) for name in parts[0]}
    if "weight_shape" in stacked:
        stacked["weight_shape"] = torch.tensor(stack.shape)
    return stacked, torch.stack(decoded)


def _generator(weight):
    return torch.Generator().manual_seed(int(weight.abs().sum() * 1000))
