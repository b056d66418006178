"""The `transformers` model that turns a checkpoint's text into logits, built on the meta device."""

import copy

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from ..checkpoint.checkpoint import Checkpoint
from . import hf_attention, hf_experts


def build_text_model(checkpoint: Checkpoint, dtype: torch.dtype) -> PreTrainedModel:
    hf_attention.register()
    hf_experts.register()
    config = copy.deepcopy(checkpoint.config)
    for part in (config, config.get_text_config()):
        for output in ("output_attentions", "output_hidden_states", "output_router_logits"):
            if getattr(part, output, False):
                setattr(part, output, False)
        part.return_dict = True
    with torch.device("meta"):
        model: PreTrainedModel = AutoModelForCausalLM.from_config(
            config,
            dtype=dtype,
            attn_implementation=hf_attention.IMPLEMENTATION,
            experts_implementation=hf_experts.IMPLEMENTATION,  # so a config cannot ask for a kernel to be downloaded
            trust_remote_code=checkpoint.trust_code,
        )
    model.eval()
    return model
