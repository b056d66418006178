"""How a safetensors checkpoint is quantised: the format that its config names, and the tensors of each weight."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from ..checkpoint.checkpoint import Checkpoint
from ..errors import ModelError
from ..quantization.formats import READABLE, Format, Settings, parse_format
from ..quantization.stored import FormatError

# A stack of experts is no module of its own, so its tensors are told apart by suffix.
_STACK_PART = re.compile(r"(.+_proj)_(blocks|scales|scale|scale_inv|weight_scale|weight_scale_2)")
# Scales of activations and of the KV cache, and the zeros that AutoGPTQ stores for a layer with no bias.
_UNUSED_PART = re.compile(r"(input|output|activation|act|q|k|v|kv|prob)_\w+|bias")
_QUANTIZED_PART = re.compile(r"qweight|qzeros|g_idx|blocks|scales?|scale_inv|weight_\w+")


def find_format(checkpoint: Checkpoint) -> Format | None:
    """None if no weights are quantised. It refuses by name what cannot be read, and needs only the small files."""
    with _refusing(checkpoint):
        settings = _settings(checkpoint)
        return parse_format(settings) if settings else None


def quantization_name(checkpoint: Checkpoint) -> str | None:
    """Such as "awq", "gptq", "int4", "nvfp4", or "fp8+nvfp4" for a mix."""
    found = find_format(checkpoint)
    return found.name if found else None


def group_parts(checkpoint: Checkpoint, keys: Iterable[str]) -> dict[str, dict[str, str]]:
    """Sorts stored tensors that are not themselves weights of the model: by the key that their weight would have
    unquantised, and then by part. It refuses those that would change a weight's inputs.
    """
    grouped: dict[str, dict[str, str]] = {}
    with _refusing(checkpoint):
        for key in keys:
            module, _, part = key.rpartition(".")
            if part.endswith("pre_quant_scale"):
                raise FormatError(f"it scales a layer's inputs by {key}, which is not supported")
            if part == "scales" and re.search(r"\.(act|gelu)\w*$", module):
                raise FormatError(f"it has AWQ's ScaledActivation, {key}, which is not supported")
            weight, part = stack.groups() if (stack := _STACK_PART.fullmatch(key)) else (f"{module}.weight", part)
            grouped.setdefault(weight, {})[part] = key
    return {weight: parts for weight, parts in grouped.items() if any(map(_QUANTIZED_PART.fullmatch, parts))}


def is_unused(part: str) -> bool:
    return bool(_UNUSED_PART.fullmatch(part))


def _settings(checkpoint: Checkpoint) -> Settings | None:
    for config in checkpoint.config, checkpoint.config.get_text_config():
        # MLX also copies its settings to `quantization_config`, or leaves those of the model that it converted.
        if isinstance(mlx := getattr(config, "quantization", None), dict) and "bits" in mlx:
            return {"quant_method": "mlx"}
        for field in "quantization_config", "compression_config":  # the second is compressed-tensors' old name
            settings: Settings | None = getattr(config, field, None)
            if settings:
                return settings
    for file, method, mark in (
        ("hf_quant_config.json", "modelopt", "quantization"),
        ("quantize_config.json", "gptq", "bits"),
        ("quant_config.json", "awq", "w_bit"),
    ):
        if file in checkpoint.small_files and (stored := checkpoint.read_json(file)):
            return {"quant_method": method, **stored} if mark in stored else stored
    return None


@contextmanager
def _refusing(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except FormatError as error:
        raise ModelError(
            f"Cannot serve {checkpoint.name}: {error}. Choose the 16-bit model, or another copy in {READABLE}."
        ) from error
