"""The `transformers` model that turns a checkpoint's text into logits, built on the meta device.

A multimodal wrapper keeps its own forward and its names for weights, and loses its towers.
"""

import copy
import re
from typing import Any, NoReturn

import torch
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    PreTrainedConfig,
    PreTrainedModel,
)

from ..checkpoint.checkpoint import Checkpoint
from ..errors import UnsupportedError
from . import hf_attention, hf_experts

_HEAD_TENSOR = re.compile(r"(^|\.)lm_head\.")


def build_text_model(checkpoint: Checkpoint, dtype: torch.dtype) -> PreTrainedModel:
    hf_attention.register()
    hf_experts.register()
    config = copy.deepcopy(_text_writer(checkpoint.config))
    auto_class, text = _auto_class(config, checkpoint.trust_code), config.get_text_config()
    for part in (config, text):
        for output in ("output_attentions", "output_hidden_states", "output_router_logits"):
            if getattr(part, output, False):
                setattr(part, output, False)
        part.return_dict = True
    # Wrappers differ in which of the two settings they follow, and checkpoints in which they state.
    if getattr(config, "tie_word_embeddings", False) != getattr(text, "tie_word_embeddings", False):
        has_head = any(map(_HEAD_TENSOR.search, checkpoint.tensor_files))
        config.tie_word_embeddings = text.tie_word_embeddings = not has_head
    with torch.device("meta"):
        model: PreTrainedModel = auto_class.from_config(
            config,
            dtype=dtype,
            attn_implementation=_for_text(config, hf_attention.IMPLEMENTATION),
            # Also so that a config cannot ask for a kernel to be downloaded.
            experts_implementation=_for_text(config, hf_experts.IMPLEMENTATION),
            trust_remote_code=checkpoint.trust_code,
        )
    _remove_towers(model)
    model.eval()
    return model


def placeholder_ids(config: PreTrainedConfig) -> list[int]:
    """The ids that stand for images and their like, which a wrapper may embed in another way than the rest."""
    named = (value for name, value in vars(config).items() if name.endswith(("_token_id", "_token_index")))
    return [id_ for id_ in named if isinstance(id_, int)]


def removed_towers(model: nn.Module) -> tuple[str, ...]:
    """The starts of the names of the weights that they had."""
    return tuple(f"{name}." for name, module in model.named_modules() if isinstance(module, _RemovedTower))


def text_parts(config: PreTrainedConfig) -> dict[str, PreTrainedConfig]:
    """Those of a wrapper's inner configs that are the text model's, or hold it. The others are its towers'."""
    text = config.get_text_config()
    return {name: part for name, part in _parts(config).items() if part.get_text_config() is text}


def _text_writer(config: PreTrainedConfig) -> PreTrainedConfig:
    """A model that also speaks has no forward of its own, and holds a whole wrapper that writes its text."""
    wrappers = (part for part in text_parts(config).values() if text_parts(part))
    return next((part for part in wrappers if type(part) in MODEL_FOR_MULTIMODAL_LM_MAPPING), config)


def _auto_class(config: PreTrainedConfig, trust_code: bool) -> Any:
    has_own_class = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or ())
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or (has_own_class and trust_code):
        return AutoModelForCausalLM
    if type(config) in MODEL_FOR_MULTIMODAL_LM_MAPPING:
        return AutoModelForMultimodalLM
    if has_own_class:
        raise UnsupportedError("it needs its own code, which runs only with --trust-remote-code")
    raise UnsupportedError("it is not a causal language model")


def _for_text(config: PreTrainedConfig, implementation: str) -> str | dict[str, str]:
    """A tower that knows only the stock implementations could not be built with ours."""
    if not (inner := text_parts(config)):
        return implementation
    return dict.fromkeys(_parts(config), "eager") | dict.fromkeys(["", *inner], implementation)


def _parts(config: PreTrainedConfig) -> dict[str, PreTrainedConfig]:
    return {name: part for name, part in vars(config).items() if isinstance(part, PreTrainedConfig)}


def _remove_towers(model: PreTrainedModel) -> None:
    """So that their layers are not taken for the text model's, and their buffers are not computed."""
    config = model.config
    towers = {type(part) for part in _parts(config).values()} - {type(part) for part in text_parts(config).values()}
    removed: list[str] = []
    for name, module in list(model.named_modules()):
        is_tower = isinstance(module, PreTrainedModel) and type(module.config) in towers
        if is_tower and not name.startswith(tuple(removed)):
            model.set_submodule(name, _RemovedTower(name))
            removed.append(f"{name}.")


class _RemovedTower(nn.Module):
    device = torch.device("meta")  # where a wrapper would send images or sounds, if it were given any

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def forward(self, *args: object, **kwargs: object) -> NoReturn:
        raise UnsupportedError(f"it runs {self._name} even for plain text")
