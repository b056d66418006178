"""What a config alone rules out: formats of weights, tasks, sizes and positions."""

import re
from typing import Any

from transformers import PreTrainedConfig

from ..checkpoint.checkpoint import Checkpoint
from ..errors import UnsupportedError
from .hf_quantization import find_format

_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "max_target_positions", "seq_length")
_UNSTATED_CONTEXT = 2048
# Far above any model's. Building one costs memory in proportion to both, before any tensor is looked at.
_MAX_CONTEXT, _MAX_LAYERS = 1 << 24, 1024
# Such as LlamaForSequenceClassification or Qwen2ForRewardModel.
_OTHER_TASK = re.compile(r"For(?!\w*(?:CausalLM|Generation|MultimodalLM|ToText))[A-Z]")


def check_config(checkpoint: Checkpoint) -> None:
    find_format(checkpoint)
    config, text = checkpoint.config, checkpoint.config.get_text_config()
    if config.is_encoder_decoder or getattr(text, "add_cross_attention", False):
        raise UnsupportedError("it is an encoder-decoder")
    # With tied embeddings no weight would be missing, and the model would write text that it was trained away from.
    if config.architectures and all(map(_OTHER_TASK.search, config.architectures)):
        raise UnsupportedError(f"the checkpoint is a {config.architectures[0]}, which does not generate text")
    if (context := stated_context(config)) > _MAX_CONTEXT:
        raise UnsupportedError(f"its config claims a context of {context:,} tokens, and the most is {_MAX_CONTEXT:,}")
    if isinstance(num_layers := getattr(text, "num_hidden_layers", 0), int) and num_layers > _MAX_LAYERS:
        raise UnsupportedError(f"its config claims {num_layers:,} layers, and the most is {_MAX_LAYERS:,}")


def stated_context(config: PreTrainedConfig) -> int:
    stated = (getattr(config.get_text_config(), name, None) for name in _CONTEXT_NAMES)
    return next((limit for limit in stated if isinstance(limit, int) and limit > 0), _UNSTATED_CONTEXT)


def context_limit(config: PreTrainedConfig) -> int:
    """The positions within which a token's rotation depends on its own position only.

    Dynamic scaling sets in past the stated context, so it needs no cap. LongRoPE switches within it, for every row
    of a batch at once, and would also leave the keys that are already cached on the old frequencies.
    """
    rope: dict[str, Any] = getattr(config.get_text_config(), "rope_parameters", None) or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    switches = [
        int(settings["original_max_position_embeddings"])
        for settings in by_layer_type or [rope]
        if settings.get("rope_type") == "longrope"
    ]
    return min([stated_context(config), *switches])
