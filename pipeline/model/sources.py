"""Chooses the reader of a checkpoint's weights."""

from ..checkpoint.checkpoint import Checkpoint
from .adapted_weights import AdaptedWeights
from .gguf_weights import GgufWeights
from .hf_quantization import quantization_name
from .hf_weights import HfWeights
from .loader import WeightSource
from .meta_model import MetaModel


def open_weights(checkpoint: Checkpoint, model: MetaModel) -> WeightSource:
    if adapter := checkpoint.adapter:
        if kind := "GGUF" if checkpoint.gguf else quantization_name(checkpoint):
            raise adapter.refusal(
                f"{checkpoint.name} is stored as {kind}, and a merge needs plain safetensors weights",
                "Serve the 16-bit model with this adapter, and add --quantize to round the merged weights.",
            )
        return AdaptedWeights(checkpoint, adapter, HfWeights(checkpoint, model))
    if checkpoint.gguf:
        return GgufWeights(checkpoint, checkpoint.gguf, model)
    return HfWeights(checkpoint, model)


def stored_quantization(checkpoint: Checkpoint) -> str | None:
    """The format of its weights, such as "Q4_K_M" or "awq". None if they are plain floats."""
    if checkpoint.gguf:
        return checkpoint.file_type if any(each.block_type for each in checkpoint.gguf.tensors.values()) else None
    return quantization_name(checkpoint)
