"""Chooses the reader of a checkpoint's weights."""

from ..checkpoint.checkpoint import Checkpoint
from .gguf_weights import GgufWeights
from .hf_weights import HfWeights
from .loader import WeightSource
from .meta_model import MetaModel


def open_weights(checkpoint: Checkpoint, model: MetaModel) -> WeightSource:
    if checkpoint.gguf:
        return GgufWeights(checkpoint, checkpoint.gguf, model)
    return HfWeights(checkpoint, model)
