"""What the coordinator needs to know of a model, found without its weights."""

import torch
from loguru import logger
from torch import nn

from ...comm.messages import ModelCard
from .checkpoint import Checkpoint
from .fingerprint import fingerprint
from .limits import stated_context
from .skeleton import Skeleton, build_skeleton
from .vocabulary import plain_tokenizer, token_bytes

# Configs have several names for the number of experts that one token visits.
_EXPERTS_PER_TOKEN = ("num_experts_per_tok", "moe_k", "moe_topk", "top_k_experts")


def read_card(checkpoint: Checkpoint) -> ModelCard:
    """Describes the model, or refuses it before any of its weights are downloaded."""
    skeleton = build_skeleton(checkpoint, torch.float32, torch.device("cpu"))
    if skeleton.context_limit < stated_context(checkpoint.config):
        logger.warning(
            "{} is limited to {} tokens: past that, its rotary scaling changes with the longest sequence in a batch",
            checkpoint.name,
            skeleton.context_limit,
        )
    tokenizer = plain_tokenizer(checkpoint)
    vocab_size = skeleton.trace.vocab_size
    added = tokenizer.get_added_tokens_decoder()
    special = {*checkpoint.tokenizer.all_special_ids, *(id_ for id_, token in added.items() if token.special)}
    template = checkpoint.tokenizer.chat_template
    return ModelCard(
        fingerprint=fingerprint(checkpoint),
        layer_count=len(skeleton.layers),
        head_cost=_head_cost(skeleton),
        vocab_size=vocab_size,
        context_limit=skeleton.context_limit,
        eos_ids=_among(_eos_ids(checkpoint), vocab_size),
        tokenizer_json=tokenizer.to_str(),
        token_bytes=token_bytes(checkpoint, tokenizer, vocab_size),
        special_ids=_among(special, vocab_size),
        special_tokens={
            name: token for name, token in checkpoint.tokenizer.special_tokens_map.items() if isinstance(token, str)
        },
        chat_template=template.get("default") if isinstance(template, dict) else template,
        revision=checkpoint.commit,
    )


def _eos_ids(checkpoint: Checkpoint) -> set[int]:
    # The files, not the config object, whose class fills in ids from some other model's vocabulary.
    config = checkpoint.read_json("config.json")
    sources = (checkpoint.read_json("generation_config.json"), config, config.get("text_config") or {})
    stated = [checkpoint.tokenizer.eos_token_id, *(source.get("eos_token_id") for source in sources)]
    return {id_ for entry in stated for id_ in (entry if isinstance(entry, list) else [entry]) if isinstance(id_, int)}


def _among(ids: set[int], vocab_size: int) -> list[int]:
    return sorted(id_ for id_ in ids if 0 <= id_ < vocab_size)


def _head_cost(skeleton: Skeleton) -> float:
    config = skeleton.model.config.get_text_config()
    stated = (getattr(config, name, None) for name in _EXPERTS_PER_TOKEN)
    experts_per_token = next((count for count in stated if isinstance(count, int)), None)
    head = sum(skeleton.slots[name].shape.numel() for name in skeleton.trace.head_weights)
    layers = sum(_active_weights(layer, experts_per_token) for layer in skeleton.layers)
    return head * len(skeleton.layers) / layers


def _active_weights(layer: nn.Module, experts_per_token: int | None) -> int:
    total = 0
    for name, weight in layer.named_parameters():
        stacked_experts = weight.ndim == 3 and "expert" in name
        total += weight[0].numel() * experts_per_token if stacked_experts and experts_per_token else weight.numel()
    return total
