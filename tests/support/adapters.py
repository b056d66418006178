"""LoRA adapters that PEFT writes, and PEFT's own merge of them."""

import warnings

import peft
import torch

from tests.support.models import Oracle


def save_adapter(model, folder, kind=peft.LoraConfig, *, size=0.05, **config):
    """As if trained: all that training would change has moved by about `size`."""
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.manual_seed(1)
        adapted = peft.get_peft_model(Oracle(model).model, kind(**config))
        for weight in adapted.parameters():
            if weight.requires_grad:
                weight.add_(torch.randn_like(weight), alpha=size)
        adapted.save_pretrained(folder)
    return folder


def merged_oracle(model, adapter, dtype=torch.float32):
    oracle = Oracle(model)
    with warnings.catch_warnings(action="ignore"):
        oracle.model = peft.PeftModel.from_pretrained(oracle.model.to(dtype), adapter).merge_and_unload()
    return oracle
