"""How many tokens a sequence may have: what a config states, what rotary scaling makes of that, and --max-model-len."""

from dataclasses import fields
from typing import Any

from transformers import PreTrainedConfig

from ..errors import ModelError

MAX_CONTEXT = 1 << 24  # far above any model's. Building one costs memory in proportion, before any tensor is read

_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "max_target_positions", "seq_length")
_UNSTATED_CONTEXT = 2048

_Rope = dict[str, Any]


def trained_context(config: PreTrainedConfig) -> int:
    """The stated context, lengthened by YaRN.

    YaRN reaches `factor` times its original context. Some configs state that product, and some the original.
    """
    stated = _stated_context(config) or _UNSTATED_CONTEXT
    ropes = _ropes(config)
    # A layer that sees only a window never meets a longer distance than it was trained on.
    unbounded = [rope for kind, rope in ropes.items() if "sliding" not in kind and "chunked" not in kind]
    return max(stated, min(map(_yarn_context, unbounded or ropes.values()), default=0))


def default_context(config: PreTrainedConfig) -> int:
    """The positions within which a token's rotation depends on its own position only.

    Dynamic scaling sets in past the stated context, so it needs no cap. LongRoPE switches within it, for every row
    of a batch at once, and would also leave the keys that are already cached on the old frequencies.
    """
    return min([trained_context(config), *_longrope_switches(config)])


def check_max_model_len(model: str, config: PreTrainedConfig, asked: int) -> None:
    limit = default_context(config)
    if asked <= limit:
        return
    remedy = f"Give {limit:,} or less."
    if limit in _longrope_switches(config):
        problem = f"past {limit:,} tokens its rotary scaling changes with the longest sequence in a batch"
    elif _stated_context(config) is None:
        if asked <= MAX_CONTEXT:
            return
        problem, remedy = "no model has so long a context", f"Give {MAX_CONTEXT:,} or less."
    elif not (ropes := _ropes(config)):
        problem = f"it has positions for {limit:,} tokens"
    else:
        problem = f"it was trained for {limit:,} tokens"
        where = "its config.json" if config.get_text_config() is config else "the text_config of its config.json"
        if any(map(_yarn_context, ropes.values())):
            remedy += f" If its model card allows more, raise YaRN's factor in {where}."
        else:
            remedy += f" If its model card allows more with YaRN, add the card's rope settings to {where}."
    raise ModelError(f"Cannot serve {model} with --max-model-len {asked}: {problem}. {remedy}")


def check_yarn_place(model: str, stored: dict[str, Any]) -> None:
    """Model cards say to add YaRN to config.json. At the top of a wrapper's, transformers fails and names no cause."""
    text = stored.get("text_config")
    if isinstance(text, dict) and _states_yarn(stored) and not _states_yarn(text):
        raise ModelError(
            f"Cannot serve {model}: the YaRN settings at the top of its config.json do not reach its text model. "
            "Move them into text_config, and into the rope_parameters there if it has them."
        )


def _states_yarn(stored: dict[str, Any]) -> bool:
    ropes = [rope for name in ("rope_scaling", "rope_parameters") if isinstance(rope := stored.get(name), dict)]
    ropes += [inner for rope in ropes for inner in rope.values() if isinstance(inner, dict)]
    return any("yarn" in (rope.get("rope_type"), rope.get("type")) for rope in ropes)


def check_rope_base(model: str, config: PreTrainedConfig, stored: dict[str, Any]) -> None:
    """Model cards tell users to add `rope_scaling`. transformers then drops `rope_parameters`, and the base in it."""
    text = stored.get("text_config") or stored
    if not isinstance(text, dict) or not text.get("rope_scaling") or not isinstance(text.get("rope_parameters"), dict):
        return
    meant = text["rope_parameters"].get("rope_theta")
    if meant and any(rope.get("rope_theta") != meant for rope in _ropes(config).values()):
        raise ModelError(
            f"Cannot serve {model}: the rope_scaling in its config.json hides rope_parameters, and so its rope_theta. "
            "Move the scaling's settings into rope_parameters."
        )


def _stated_context(config: PreTrainedConfig) -> int | None:
    stated = (getattr(config.get_text_config(), name, None) for name in _CONTEXT_NAMES)
    return next((limit for limit in stated if isinstance(limit, int) and limit > 0), None)


def _ropes(config: PreTrainedConfig) -> dict[str, _Rope]:
    """By layer type. Nothing for an architecture that would ignore such settings."""
    text = config.get_text_config()
    has_field = any(field.name == "rope_parameters" for field in fields(text))
    return _by_layer_type(text) if has_field else {}


def _by_layer_type(text: PreTrainedConfig) -> dict[str, _Rope]:
    rope: _Rope = getattr(text, "rope_parameters", None) or {}
    nested = {kind: each for kind, each in rope.items() if isinstance(each, dict)}
    in_use = {kind: each for kind, each in nested.items() if kind in (getattr(text, "layer_types", None) or ())}
    return in_use or nested or ({"": rope} if rope else {})


def _yarn_context(rope: _Rope) -> int:
    factor, original = rope.get("factor"), rope.get("original_max_position_embeddings")
    return int(factor * original) if rope.get("rope_type") == "yarn" and factor and original else 0


def _longrope_switches(config: PreTrainedConfig) -> list[int]:
    ropes = _by_layer_type(config.get_text_config()).values()
    return [int(rope["original_max_position_embeddings"]) for rope in ropes if rope.get("rope_type") == "longrope"]
