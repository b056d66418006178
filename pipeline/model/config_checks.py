"""What a config alone rules out: formats of weights, tasks and sizes."""

import re

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.context import MAX_CONTEXT, check_rope_base, trained_context
from ..errors import UnsupportedError
from .hf_quantization import find_format

_MAX_LAYERS = 1024  # far above any model's. Building one costs memory in proportion, before any tensor is read
# Such as LlamaForSequenceClassification or Qwen2ForRewardModel.
_OTHER_TASK = re.compile(r"For(?!\w*(?:CausalLM|Generation|MultimodalLM|ToText|2Text))[A-Z]")


def check_config(checkpoint: Checkpoint) -> None:
    find_format(checkpoint)
    config, text = checkpoint.config, checkpoint.config.get_text_config()
    if config.is_encoder_decoder or getattr(text, "add_cross_attention", False):
        raise UnsupportedError("it is an encoder-decoder")
    # With tied embeddings no weight would be missing, and the model would write text that it was trained away from.
    if config.architectures and all(map(_OTHER_TASK.search, config.architectures)):
        raise UnsupportedError(f"the checkpoint is a {config.architectures[0]}, which does not generate text")
    check_rope_base(checkpoint.name, config, checkpoint.read_json("config.json"))
    if (context := trained_context(config)) > MAX_CONTEXT:
        raise UnsupportedError(f"its config claims a context of {context:,} tokens, and the most is {MAX_CONTEXT:,}")
    if isinstance(num_layers := getattr(text, "num_hidden_layers", 0), int) and num_layers > _MAX_LAYERS:
        raise UnsupportedError(f"its config claims {num_layers:,} layers, and the most is {_MAX_LAYERS:,}")
