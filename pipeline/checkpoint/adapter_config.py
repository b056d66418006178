"""A PEFT adapter's `adapter_config.json`: what it means for each module, and which kinds cannot be merged."""

import json
import math
import re
from functools import cached_property
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from ..errors import UnsupportedError

_MAX_BYTES = 1 << 22
_Rank = Annotated[int, Meta(ge=1, le=2**31)]
_Alpha = Annotated[float, Meta(ge=-1e30, le=1e30)]
_LAYER_INDEX = re.compile(r"\.(\d+)\.")

# Initialisations that leave the base weights as they are. The others train against weights that they have changed.
_PLAIN_STARTS = ("gaussian", "eva", "orthogonal", "mica", "nora")
# Settings that matter only in training, or that the tensors and their layers show too.
_WITHOUT_EFFECT = {
    *("peft_type", "task_type", "auto_mapping", "revision", "inference_mode", "runtime_config"),
    *("lora_dropout", "fan_in_fan_out", "bias", "lora_bias", "layers_pattern", "merge_weights", "init_lora_weights"),
    *("megatron_core", "qalora_group_size", "loftq_config", "eva_config", "corda_config", "astra_config"),
    "lora_ga_config",
}
_NO_MERGED_FORM = {
    "alora_invocation_tokens": "it is an activated LoRA, which applies to only some tokens",
    "arrow_config": "it routes each token between several LoRAs",
}


class NotMergeableError(UnsupportedError):
    """Not even PEFT could merge it."""


class AdapterConfig(msgspec.Struct, frozen=True, dict=True):
    """With PEFT's names and defaults. A module is named as it was in training."""

    r: _Rank = 8
    lora_alpha: _Alpha = 8
    use_rslora: bool = False
    use_dora: bool = False
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, _Alpha] | None = None
    target_modules: list[str] | str | None = None  # ends of names, or one regular expression
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    target_parameters: list[str] | None = None
    modules_to_save: list[str] | None = None
    ensure_weight_tying: bool = False
    base_model_name_or_path: str | None = None
    peft_version: str | None = None

    @property
    def effect(self) -> list[object]:
        """What decides the merged weights, given the tensors. PEFT writes its lists in any order."""
        patterns = [list((each or {}).items()) for each in (self.rank_pattern, self.alpha_pattern)]
        lists = [sorted(each or ()) for each in (self.target_parameters, self.modules_to_save)]
        layouts = [self.flips_stack(each) for each in (False, True) if self.target_parameters]
        return [self.r, float(self.lora_alpha), self.use_rslora, self.ensure_weight_tying, *patterns, *lists, layouts]

    def rank(self, name: str) -> int:
        return int(_look_up(self._patterns[0], name, self.r))

    def scale(self, name: str) -> float:
        alpha, rank = _look_up(self._patterns[1], name, self.lora_alpha), self.rank(name)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets_module(self, name: str) -> bool:
        if _matches(self.exclude_modules, name):
            return False
        if isinstance(self.target_modules, str) or self.target_modules is None:  # None leaves the choice to PEFT
            is_open = self.target_modules == "all-linear" or not (self.target_modules or self.target_parameters)
            return is_open or _matches(self.target_modules, name)
        layers = [self.layers_to_transform] if isinstance(self.layers_to_transform, int) else self.layers_to_transform
        in_layers = not layers or bool((index := _LAYER_INDEX.search(name)) and int(index[1]) in layers)
        return name in self.target_modules or (in_layers and _matches(self.target_modules, name))

    def targets_parameter(self, name: str) -> bool:
        return _matches(self.target_parameters, name)

    def flips_stack(self, is_transposed: bool) -> bool | None:
        """Whether PEFT took a stack of experts for [experts, inputs, outputs]. None if there is no telling."""
        if not (found := re.match(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})", self.peft_version or "")):
            return is_transposed or None  # the releases that state no version agree with today's on these alone
        version = tuple(map(int, found.groups()))
        return is_transposed if version > (0, 19, 0) else version < (0, 19, 0) or not is_transposed

    def unties(self, name: str) -> bool:
        """Whether the module was trained as a copy, apart from any weight that it was tied to."""
        return not self.ensure_weight_tying and name.endswith(tuple(self.modules_to_save or ()))

    @cached_property
    def _patterns(self) -> list[list[tuple[re.Pattern[str], float]]]:
        tables = self.rank_pattern or {}, self.alpha_pattern or {}
        return [[(re.compile(rf"(.*\.)?({key})$"), value) for key, value in table.items()] for table in tables]


def parse_adapter_config(content: bytes) -> AdapterConfig:
    """Raises `ValueError` if it is damaged, and `UnsupportedError` if the adapter is of a kind that is not merged."""
    if len(content) > _MAX_BYTES:
        raise ValueError(f"it has over {_MAX_BYTES:,} bytes")
    try:
        stated = json.loads(content)
        if not isinstance(stated, dict) or "peft_type" not in stated:
            raise ValueError("it has no peft_type")
        _check_kind(stated)
        config = msgspec.convert(stated, AdapterConfig)
        config.scale("")  # these compile the patterns
        _matches(config.target_modules, ""), _matches(config.exclude_modules, "")
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON: {error}") from error
    except re.error as error:
        raise ValueError(f"it has the pattern {error.pattern!r}, with {error.msg}") from error
    except (msgspec.ValidationError, RecursionError) as error:
        raise ValueError(str(error)) from error
    return config


def _check_kind(stated: dict[str, Any]) -> None:
    if (kind := stated["peft_type"]) != "LORA":
        raise UnsupportedError(f"its peft_type is {kind!r:.40}, and only 'LORA' is merged")
    start = stated.get("init_lora_weights")
    if isinstance(start, str) and start.lower() not in _PLAIN_STARTS:
        raise UnsupportedError(
            f"its init_lora_weights is {start!r:.40}, so it was trained against base weights that had been changed"
        )
    # A setting that a later PEFT adds may change the arithmetic, so any unknown one that is on is refused.
    for key in sorted(stated.keys() - _WITHOUT_EFFECT - set(AdapterConfig.__struct_fields__)):
        if stated[key] and key in _NO_MERGED_FORM:
            raise NotMergeableError(_NO_MERGED_FORM[key])
        if stated[key]:
            raise UnsupportedError(f"it sets {key!r:.40}, which is not supported and may change how it applies")


def _look_up(patterns: list[tuple[re.Pattern[str], float]], name: str, default: float) -> float:
    return next((value for pattern, value in patterns if pattern.match(name)), default)


def _matches(targets: list[str] | str | None, name: str) -> bool:
    if isinstance(targets, str):
        return re.fullmatch(targets, name) is not None
    return any(name == target or name.endswith(f".{target}") for target in targets or ())
