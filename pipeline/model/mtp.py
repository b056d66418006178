"""A checkpoint's multi-token prediction (MTP) head, built with no weights from the `MtpModel` of transformers.

The head mixes a hidden state with the next token's embedding, and runs one more decoder layer, its *block*, on that.
The block stands in for one of the model's own layers, and gets that layer's arguments. So any backend can run it.
"""

import copy
import re
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig
from transformers.core_model_loading import WeightRenaming
from transformers.modeling_layers import MtpLayer, MtpModel

from ..checkpoint.checkpoint import Checkpoint
from ..errors import UnsupportedError
from .gguf_weights import GgufWeights
from .hf_attention import adapt_layers
from .hf_mixers import mixers_of
from .hf_weights import HfWeights
from .kv_cache import CacheSpec
from .loader import WeightSource
from .meta_model import MetaModel, compute_buffers, find_weights
from .trace import trace_caches

_NAMED = r"(^|\.)(mtp|nextn)[._]"
# Checkpoints state the second, and only some classes of config know it as the first.
_LAYER_COUNTS = ("num_mtp_layers", "num_nextn_predict_layers")


@dataclass(frozen=True)
class MetaHead:
    """Of a head with several layers, only the first is used."""

    model: MetaModel  # the served one, but with the head's module and weights, and with the block as layer `index`
    index: int
    weights: WeightSource
    cache_specs: list[CacheSpec]


def head_tensors(checkpoint: Checkpoint, model: MetaModel) -> list[str]:
    """The stored tensors of a head: those that are named so, or those of one layer more than the model has."""
    pattern, text = _NAMED, model.module.config.get_text_config()
    if any(getattr(text, name, None) for name in _LAYER_COUNTS):
        pattern += rf"|^(model\.|language_model\.)*layers\.{len(model.layers)}\."
    return list(filter(re.compile(pattern).search, checkpoint.tensor_files))


@torch.no_grad()
def build_meta_head(checkpoint: Checkpoint, model: MetaModel) -> MetaHead:
    """`model` has no weights in it yet. Raises if the head is incomplete, or of a kind that cannot be run."""
    if model.layout.width != model.trace.hidden_size:
        raise UnsupportedError("more than hidden states pass between the model's layers")
    if not isinstance(getattr(model.module.get_decoder(), "norm", None), nn.Module):
        raise UnsupportedError("the model has no plain final norm")
    config = _head_config(model.module.config.get_text_config())
    index = _similar_layer(config)
    module = _build_module(config, model, model.layers[index])
    block = module.get_submodule("layers.0.mtp_block")
    if mixers_of(block):
        raise UnsupportedError("it has recurrent state")
    adapt_layers(nn.ModuleList([block]))
    weights = find_weights(module, model.dtype)
    compute_buffers(module, weights)
    layers = [block if at == index else layer for at, layer in enumerate(model.layers)]
    own = replace(model, module=module, layers=layers, weights=weights, layers_only=True)

    source = _open_weights(checkpoint, model, own, module)
    zeros = torch.zeros(2, dtype=torch.int64, device=model.device)
    (specs,) = trace_caches([block], model.outer.layer_calls(zeros, zeros, index + 1)[index:])
    return MetaHead(own, index, source, specs)


def _open_weights(checkpoint: Checkpoint, served: MetaModel, own: MetaModel, module: MtpModel) -> WeightSource:
    if checkpoint.gguf:
        return GgufWeights(checkpoint, checkpoint.gguf, own, is_whole=False)
    shared = getattr(served.module, "_keys_shared_with_mtp", ())
    keys = head_tensors(checkpoint, served)
    keys += [key for key in checkpoint.tensor_files if any(re.search(pattern, key) for pattern in shared)]
    unwrap = WeightRenaming(r"^(?:model\.)?language_model\.(?:model\.)?", "model.")
    source = HfWeights(checkpoint, own, keys, [unwrap, *module.get_weight_conversions(served.module)])
    for name in source.tensor_names(own.weights):
        checkpoint.stored(name)  # an index may still list a head that was stripped from the files
    return source


def _head_config(text: PreTrainedConfig) -> PreTrainedConfig:
    """Many configs do not describe their head. Its block then has full attention, and the last layer's kind of MLP."""
    config: Any = copy.deepcopy(text)
    config.num_mtp_layers = getattr(config, "num_mtp_layers", None) or 1
    if getattr(config, "layer_types", None) and not getattr(config, "mtp_layer_types", None):
        config.mtp_layer_types = ["full_attention"] * config.num_mtp_layers
    if getattr(config, "mlp_layer_types", None) and not getattr(config, "mtp_mlp_layer_types", None):
        config.mtp_mlp_layer_types = config.mlp_layer_types[-1:] * config.num_mtp_layers
    result: PreTrainedConfig = config
    return result


def _similar_layer(config: Any) -> int:
    """The first that takes the mask and the rotary encoding that the block does."""
    if not (kinds := getattr(config, "layer_types", None)):
        return 0
    if (kind := config.mtp_layer_types[0]) not in kinds:
        raise UnsupportedError(f"it is a layer of the kind {kind}, and the model has none such")
    return int(kinds.index(kind))


def _build_module(config: PreTrainedConfig, model: MetaModel, layer: nn.Module) -> MtpModel:
    """`MtpModel` copies the classes of a whole model's last layer, and ours has stubs. So it is shown a stand-in."""
    if hasattr(model.module.get_decoder(), "hyper_connection_mixer"):
        raise UnsupportedError("it mixes several residual streams")
    decoder = SimpleNamespace(layers=[layer])
    stand_in: Any = SimpleNamespace(
        config=config, get_decoder=lambda: decoder, get_input_embeddings=nn.Identity, lm_head=nn.Identity()
    )
    with torch.device("meta"):
        module = MtpModel(stand_in, 1)
    if not (isinstance(module.layers[0], MtpLayer) and module.use_post_norm):
        raise UnsupportedError("it has no final norm of its own")
    for sensitive in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"):
        setattr(module, sensitive, getattr(model.module, sensitive, None))
    module.to(model.dtype).eval()
    return module
