"""From a checkpoint's quantisation settings to the reader of its weights, or to the reason that there is none.

Settings for activations and the KV cache are ignored: we compute with the file's weights, widened exactly.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from . import gptq, scaled
from .stored import WHOLE, Encoding, FormatError, LazyWeight, StoredWeight

READABLE = "GGUF, AWQ, GPTQ, AutoRound, compressed-tensors, FP8, NVFP4 or MXFP4"

Settings = Mapping[str, Any]

_MXFP4 = Encoding(name="MXFP4", bits=4, is_float=True, tile=(1, 32))
_NVFP4 = Encoding(name="NVFP4", bits=4, is_float=True, tile=(1, 16), global_scale="weight_scale_2")
_GPTQ_BITS = (2, 3, 4, 8)
_LAST_GPTQMODEL_THAT_BORROWS = (7, 7)
_AUTO_ROUND_PACKINGS: dict[str, gptq.Packing] = {
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}
_COMPRESSED_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)


@dataclass(frozen=True)
class Format:
    name: str  # for status, such as "awq" or "fp8+nvfp4"
    open_weight: Callable[[StoredWeight], LazyWeight]  # it reads only headers


def parse_format(settings: Settings) -> Format | None:
    """`settings` is a config's `quantization_config`. None if it quantises no weights. Raises `FormatError`."""
    try:
        method = _method(settings)
        if method not in _PARSERS:
            raise FormatError(f"it is quantised with {method}, which is not supported")
        return _PARSERS[method](settings)
    except KeyError as error:
        raise FormatError(f"its quantisation settings lack {error}") from error
    except (AttributeError, TypeError, ValueError) as error:
        raise FormatError(f"its quantisation settings are malformed ({error})") from error


def _method(settings: Settings) -> str:
    """Older configs do not all name it."""
    if method := settings.get("quant_method"):
        return str(method).lower().replace("_", "-")
    if "quant_algo" in settings:
        return "modelopt"
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    return "a method that its config does not name"


def _gptq(settings: Settings) -> Format:
    stated = (
        "marlin" if settings.get("is_marlin_format") else settings.get("checkpoint_format") or settings.get("format")
    )
    packing = _one_of("GPTQ format", str(stated or "gptq").lower(), ("gptq", "gptq_v2"))
    _one_of("GPTQ pack_dtype", settings.get("pack_dtype") or "int32", ("int32", "torch.int32"))
    version = _gptqmodel_version(settings)
    if packing == "gptq" and version and version <= _LAST_GPTQMODEL_THAT_BORROWS:
        packing = "gptqmodel"
        overrides = (settings.get("dynamic") or {}).values()
        if version < (7, 0) and any(own.get("bits") == 3 for own in (settings, *overrides) if own):
            raise FormatError("it has 3-bit zeros from a GPTQModel before 7.0, whose own offsets are not supported")
    return _word_format("GPTQ", settings, packing)


def _gptqmodel_version(settings: Settings) -> tuple[int, int] | None:
    """Of the GPTQModel that wrote the checkpoint, if one did."""
    found = re.search(r"gptqmodel:(\d+)\.(\d+)", str((settings.get("meta") or {}).get("quantizer")))
    return (int(found[1]), int(found[2])) if found else None


def _awq(settings: Settings) -> Format:
    stated = settings.get("version") or settings.get("checkpoint_format") or settings.get("format") or "gemm"
    _one_of("AWQ version", "llm-awq" if settings.get("backend") == "llm-awq" else str(stated).lower(), ("gemm",))
    renamed = {"bits": settings.get("w_bit", 4), "group_size": settings.get("q_group_size", 128)}
    return _word_format("AWQ", {**renamed, **settings}, "awq")


def _auto_round(settings: Settings) -> Format:
    stated = settings.get("packing_format") or "auto_round:auto_gptq"
    packing = _AUTO_ROUND_PACKINGS[_one_of("AutoRound packing_format", stated, _AUTO_ROUND_PACKINGS)]
    return _word_format("AutoRound", settings, packing)


def _word_format(name: str, settings: Settings, packing: gptq.Packing) -> Format:
    dynamic = [own for pattern, own in (settings.get("dynamic") or {}).items() if not pattern.startswith("-:")]
    encodings = []
    for override in (settings, *dynamic, *(settings.get("extra_config") or {}).values()):
        own = {**settings, **{key: value for key, value in override.items() if value is not None}}
        _refuse_if_set(own, "adapter", "rotation", "rotation_config", "spinquant_config", "hadamard_config")
        if own["bits"] >= 16:
            continue
        _one_of(f"{name} data_type", own.get("data_type") or "int", ("int", "int_sym", "int_asym"))
        bits = _one_of(f"{name} number of bits", own["bits"], (4,) if packing == "awq" else _GPTQ_BITS)
        # Static groups are chosen before the inputs are reordered, so they stay runs.
        act_order = bool(own.get("desc_act")) and not own.get("static_groups")
        encodings.append(
            Encoding(name=name, bits=bits, tile=_tile(1, own.get("group_size", WHOLE)), act_order=act_order)
        )
    return Format(name.lower(), partial(gptq.open_weight, encodings=_distinct(encodings), packing=packing))


def _compressed_tensors(settings: Settings) -> Format | None:
    # Sparse weights that are stored whole, zeros included, mean what they say.
    _one_of("sparsity format", (settings.get("sparsity_config") or {}).get("format") or "dense", ("dense",))
    for name, transform in ((settings.get("transform_config") or {}).get("config_groups") or {}).items():
        for place in transform.get("apply") or ():
            if place["location"] not in ("weight_input", "weight_output"):  # these are already in the weights
                raise FormatError(f"it has an online transform, {name} at {place['location']}, which is not supported")
    encodings = []
    for group in (settings.get("config_groups") or {}).values():
        if weights := group.get("weights"):
            _one_of("compressed-tensors format", group.get("format") or settings["format"], _COMPRESSED_FORMATS)
            encodings.append(_compressed_encoding(weights))
    return _scaled_format(encodings)


def _compressed_encoding(weights: Settings) -> Encoding:
    is_float = _one_of("type of weights", str(weights.get("type", "int")).lower(), ("int", "float")) == "float"
    bits = _one_of("number of bits", weights.get("num_bits", 8), (4, 8) if is_float else (2, 3, 4, 5, 6, 8))
    is_symmetric, size = bool(weights.get("symmetric", True)), weights.get("group_size")
    if is_float and not is_symmetric:
        raise FormatError("its weights are floats with zero points, which are not supported")
    implied = "tensor" if size is None else "channel" if size == WHOLE else "group"
    strategies = "tensor", "channel", "group", "tensor_group", "block"
    strategy = _one_of("strategy of scales", str(weights.get("strategy") or implied).lower(), strategies)
    if strategy == "block":
        block = weights["block_structure"]
        tile = _tile(*(map(int, block.split("x")) if isinstance(block, str) else block))
    else:
        tile = _tile(WHOLE if strategy == "tensor" else 1, size if "group" in strategy else WHOLE)
    has_global_scale = strategy == "tensor_group"
    return Encoding(
        name=f"int{bits}" if not is_float else "FP8" if bits == 8 else "NVFP4" if has_global_scale else "MXFP4",
        bits=bits,
        is_float=is_float,
        tile=tile,
        is_symmetric=is_symmetric,
        act_order=weights.get("actorder") in (True, "group", "dynamic"),  # the other kinds leave no trace in the file
        global_scale="weight_global_scale" if has_global_scale else None,
    )


def _fp8(settings: Settings, default_block: Sequence[int] = (128, 128)) -> Format | None:
    _one_of("FP8 type", settings.get("fmt") or "e4m3", ("e4m3",))
    _one_of("FP8 expert_dtype", settings.get("expert_dtype") or "fp8", ("fp8",))
    return _scaled_format(_fp8_encodings(settings.get("weight_block_size") or default_block))


def _fp8_encodings(block: Sequence[int]) -> list[Encoding]:
    tiles = (WHOLE, WHOLE), (1, WHOLE), _tile(*block)
    return [Encoding(name="FP8", bits=8, is_float=True, tile=tile) for tile in tiles]


def _modelopt(settings: Settings) -> Format | None:
    settings = settings.get("quantization") or settings  # as hf_quant_config.json nests them
    is_mixed = settings["quant_algo"] == "MIXED_PRECISION"
    encodings = []
    for own in settings["quantized_layers"].values() if is_mixed else [settings]:
        if own["quant_algo"] is None:
            continue
        known = "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8", "NVFP4", "W4A16_NVFP4"
        algorithm = _one_of("ModelOpt quant_algo", str(own["quant_algo"]).upper(), known)
        _refuse_if_set(own, "pre_quant_scale", "has_zero_point", "weight_scale_encoding")
        if algorithm.endswith("NVFP4"):
            encodings.append(replace(_NVFP4, tile=_tile(1, own.get("group_size") or 16)))
        else:
            encodings += _fp8_encodings((1, 32) if algorithm == "MXFP8" else own.get("weight_block_size") or (128, 128))
    return _scaled_format(encodings)


def _scaled_format(encodings: Sequence[Encoding]) -> Format | None:
    name = "+".join(sorted({each.name.lower() for each in encodings}))
    return Format(name, partial(scaled.open_weight, encodings=_distinct(encodings))) if encodings else None


def _distinct(encodings: Iterable[Encoding]) -> list[Encoding]:
    return list(dict.fromkeys(encodings))


def _tile(*sizes: object) -> tuple[int, int]:
    match sizes:
        case (int(height), int(width)) if all(size > 0 or size == WHOLE for size in (height, width)):
            return height, width
    raise ValueError(f"{list(sizes)} is no size for a group or a block")


def _one_of(what: str, value: Any, supported: Iterable[object]) -> Any:
    if not any(value == each and type(value) is type(each) for each in supported):
        raise FormatError(f"its {what} is {value}, which is not supported (only {', '.join(map(str, supported))})")
    return value


def _refuse_if_set(settings: Settings, *keys: str) -> None:
    """Each changes what the weights mean."""
    for key in keys:
        if settings.get(key):
            raise FormatError(f"its quantisation has {key} set, which is not supported")


_PARSERS: dict[str, Callable[[Settings], Format | None]] = {
    "gptq": _gptq,
    "awq": _awq,
    "auto-round": _auto_round,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "fbgemm-fp8": _fp8,
    "mxfp8": partial(_fp8, default_block=(1, 32)),
    "modelopt": _modelopt,
    "mxfp4": lambda settings: _scaled_format([_MXFP4]),
}
