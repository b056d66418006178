"""The sampling settings that a model's makers recommend."""

from typing import Any

from loguru import logger

from ...comm.messages import SamplingDefaults
from .checkpoint import Checkpoint

_GGUF_KEYS = {"temp": "temperature", "penalty_repeat": "repetition_penalty"} | {
    key: key for key in ("top_k", "top_p", "min_p")
}
# What a request may ask for, since clients send these on.
_RANGES = {
    "temperature": (0, 2),
    "top_k": (0, 2**31 - 1),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
}


def read_recommended(checkpoint: Checkpoint) -> SamplingDefaults:
    """Only what the model states. An unusable value is left out, since the model serves well without it."""
    stated = _stated(checkpoint)
    if (samples := stated.get("do_sample")) is not None and not samples:  # transformers then heeds only the penalty
        stated = {"temperature": 0, "repetition_penalty": stated.get("repetition_penalty")}
    if stated.get("top_k") == -1:  # vLLM's way to keep all
        stated["top_k"] = 0
    usable: dict[str, Any] = {}
    for name, (least, most) in _RANGES.items():
        if (value := stated.get(name)) is None:
            continue
        if type(value) in (int, float) and least <= value <= most and (name != "top_k" or value == int(value)):
            usable[name] = int(value) if name == "top_k" else float(value)
        else:
            logger.warning("Ignoring the {} that {} recommends, {!r:.40}", name, checkpoint.name, value)
    return SamplingDefaults(**usable)


def _stated(checkpoint: Checkpoint) -> dict[str, Any]:
    if not checkpoint.gguf:
        return checkpoint.read_json("generation_config.json")
    values = {name: checkpoint.gguf.value(f"general.sampling.{key}") for key, name in _GGUF_KEYS.items()}
    # In float32, 0.7 has become 0.699999988.
    return {name: float(f"{value:.6g}") if isinstance(value, float) else value for name, value in values.items()}
