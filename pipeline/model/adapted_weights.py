"""A checkpoint's weights with a PEFT LoRA merged in, one weight at a time.

Every tensor of the adapter is matched to a weight from the headers alone, so what cannot be exact is refused at once.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor, nn

from ..checkpoint.adapter import PREFIX, Adapter
from ..checkpoint.checkpoint import Checkpoint
from ..errors import ModelError
from ..quantization.stored import FLOATS
from ..quantization.tensor import Weight
from .hf_weights import HfWeights
from .loader import WeightSource, is_transposed
from .meta_model import WeightSpec

# PEFT wraps a module once for each of its parameters that it adapts, and calls what it has wrapped `base_layer`.
_LORA_TENSOR = re.compile(r"(?P<module>.+?)(?P<wrapped>(\.base_layer)*)\.lora_(?P<part>[^.]+(\.bias)?)(\.weight)?")
_WRAPPER = re.compile(r"\.(base_layer|modules_to_save)(?=\.)")
_PARTS = ("A", "B", "embedding_A", "embedding_B", "B.bias", "magnitude_vector")


@dataclass(frozen=True)
class _Lora:
    """The keys of its tensors. `a` is [rank, inputs] and `b` is [outputs, rank], with the rank once for each expert."""

    a: str
    b: str
    magnitude: str | None  # DoRA's
    scale: float
    is_flipped: bool  # the weight has its outputs last


@dataclass
class _Change:
    """What the adapter does to one weight."""

    replacement: str | None = None  # the key of a tensor that was trained whole
    lora: _Lora | None = None
    addend: tuple[str, float] | None = None  # to a bias: its key and its scale

    @property
    def keys(self) -> list[str]:
        lora = (self.lora.a, self.lora.b, self.lora.magnitude) if self.lora else ()
        return [key for key in (self.replacement, *lora, self.addend and self.addend[0]) if key]


class AdaptedWeights(WeightSource):
    """A merged weight is float32. In 16 bits a small change would be rounded away, so only the backend narrows it."""

    def __init__(self, checkpoint: Checkpoint, adapter: Adapter, base: HfWeights) -> None:
        self._checkpoint, self._adapter, self._base = checkpoint, adapter, base
        self._changes = _Matcher(adapter, base).changes()
        untied = {name: replace(spec, tied=self._still_tied(name, spec)) for name, spec in base.model.weights.items()}
        self.model = replace(base.model, weights=untied) if untied != base.model.weights else base.model

    def tensor_names(self, names: Iterable[str]) -> list[str]:
        names = list(names)
        own = {key for name in names if name in self._changes for key in self._changes[name].keys}
        return self._base.tensor_names(name for name in names if not self._replacement(name)) + sorted(own)

    def describe(self, name: str) -> Weight:
        if (change := self._changes.get(name)) is None:
            return self._base.describe(name)
        is_summed = change.lora or change.addend
        dtype = torch.float32 if is_summed else self._adapter.tensors[cast(str, change.replacement)].dtype
        return torch.empty(self.model.weights[name].stored_shape, dtype=dtype, device="meta")

    def read(self, names: Iterable[str]) -> Iterator[tuple[list[str], Weight]]:
        by_replacement: dict[str | None, list[str]] = defaultdict(list)
        for name in names:
            by_replacement[self._replacement(name)].append(name)
        from_base = by_replacement.pop(None, [])
        # Biases come first, as the loader asks.
        biases = [name for name in from_base if name.endswith(".bias")]
        yield from self._read_base(biases)
        for key, aliases in by_replacement.items():
            yield aliases, self._merged(aliases[0], self._checkpoint.read_tensor(cast(str, key)))
        yield from self._read_base(name for name in from_base if not name.endswith(".bias"))

    def _read_base(self, names: Iterable[str]) -> Iterator[tuple[list[str], Weight]]:
        for aliases, weight in self._base.read(names):
            weight = self._merged(aliases[0], cast(Tensor, weight))
            yield aliases, weight
            del weight  # before the next is read

    def _replacement(self, name: str) -> str | None:
        return self._changes[name].replacement if name in self._changes else None

    def _still_tied(self, name: str, spec: WeightSpec) -> tuple[str, ...]:
        return tuple(other for other in spec.tied if self._replacement(other) == self._replacement(name))

    def _merged(self, name: str, weight: Tensor) -> Tensor:
        if (change := self._changes.get(name)) is None:
            return weight
        if change.addend:
            weight = weight.float() + self._read(change.addend[0]) * change.addend[1]
        if lora := change.lora:
            weight = weight.float()
            matrices = (weight if weight.ndim == 3 else weight[None]).unbind()
            a, b = self._read(lora.a), self._read(lora.b)
            a, b = a.view(len(matrices), -1, a.shape[1]), b.view(len(b), -1, len(matrices)).permute(2, 0, 1)
            for matrix, own_a, own_b in zip(matrices, a, b, strict=True):
                matrix = matrix.T if lora.is_flipped else matrix
                matrix.addmm_(own_b, own_a, alpha=lora.scale)  # in place, so that a weight is never held twice
                if lora.magnitude:
                    matrix.mul_((self._read(lora.magnitude) / matrix.norm(dim=1))[:, None])
        if weight.is_floating_point() and weight.numel() and not torch.stack(weight.aminmax()).isfinite().all():
            raise self._adapter.refusal(f"it makes {name} infinite or NaN", "Use one from before training diverged.")
        return weight

    def _read(self, key: str) -> Tensor:
        return self._checkpoint.read_tensor(key).float()


class _Matcher:
    """Finds the weight that each of an adapter's tensors belongs to."""

    def __init__(self, adapter: Adapter, base: HfWeights) -> None:
        self._adapter, self._config, self._base, self._model = adapter, adapter.config, base, base.model
        self._changes: dict[str, _Change] = defaultdict(_Change)
        self._trained_as: dict[str, str] = {}  # the name in training of each module whose weight has a LoRA

    def changes(self) -> dict[str, _Change]:
        wrappers: dict[str, dict[int, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
        for key in self._adapter.tensors:
            name = key.removeprefix(PREFIX)
            if (found := _LORA_TENSOR.fullmatch(name)) and found["part"] in _PARTS:
                wrappers[found["module"]][found["wrapped"].count(".")][found["part"]] = key
            elif ".original_module." not in name:  # the frozen copy of one of `modules_to_save`
                self._add_replacement(_WRAPPER.sub("", name), key)
        for module, by_depth in wrappers.items():
            self._add_loras(module, [by_depth[depth] for depth in sorted(by_depth, reverse=True)])
        if not self._changes:
            raise self._misfit("none of its tensors is for the text model")
        self._check_depth()
        return dict(self._changes)

    def _add_replacement(self, trained: str, key: str) -> None:
        if (name := self._find(trained, key)) is None:
            return
        spec = self._model.weights[name]
        self._check_tensor(key, spec.stored_shape, spec.dtype.is_floating_point)
        self._changes[name].replacement = key
        for other in () if self._config.unties(trained.rpartition(".")[0]) else spec.tied:
            self._changes[other].replacement = key

    def _add_loras(self, module: str, wrappers: list[dict[str, str]]) -> None:
        """`wrappers` are the innermost first, which is the order of the module's parameters."""
        key = next(iter(wrappers[0].values()))
        stated = {f"{module}.{target.rpartition('.')[2]}" for target in self._config.target_parameters or ()}
        parameters = {
            name: trained
            for trained in stated
            if self._config.targets_parameter(trained) and (name := self._base.find(trained))
        }
        if len(parameters) == len(wrappers):
            for name, parts in zip(sorted(parameters, key=list(self._model.weights).index), wrappers, strict=True):
                self._add_lora(name, parameters[name], parts, self._is_flipped(name, parts))
        elif parameters or len(wrappers) > 1:
            raise self._misfit(f"its tensors for {module} are not those of its target_parameters")
        elif name := self._find(f"{module}.weight", key):
            if not self._config.targets_module(module):
                raise self._adapter.refusal(
                    f"its config does not target {key}", "Use the config that it was saved with."
                )
            spec, self._trained_as[name] = self._model.weights[name], module
            self._add_lora(name, module, wrappers[0], is_transposed(spec) or isinstance(spec.module, nn.Embedding))

    def _is_flipped(self, name: str, parts: dict[str, str]) -> bool:
        """For one of `target_parameters`. Releases of PEFT differ, so the shapes decide wherever they can."""
        spec = self._model.weights[name]
        if len(shape := spec.stored_shape) != 3 or "A" not in parts:
            return False
        if shape[1] != shape[2]:
            return self._adapter.tensors[parts["A"]].shape[-1:] == (shape[1],)
        if (is_flipped := self._config.flips_stack(getattr(spec.module, "is_transposed", False))) is None:
            raise self._adapter.refusal(
                f"releases of PEFT differ in which way round they adapt {name}, and its config names none",
                "Put the peft_version that trained it in its adapter_config.json.",
            )
        return is_flipped

    def _add_lora(self, name: str, trained: str, parts: dict[str, str], is_flipped: bool) -> None:
        spec = self._model.weights[name]
        if spec.tied:
            raise self._adapter.refusal(
                f"it adapts {name}, which is tied to {spec.tied[0]}, so a merge would change both",
                "Give the head a weight of its own and merge with PEFT, or train these two as modules_to_save.",
            )
        if len(spec.shape) not in (2, 3) or isinstance(spec.module, nn.Conv1d):
            raise self._adapter.refusal(f"it adapts {name}, which is no matrix")
        a, b = (parts.get(part) or parts.get(f"embedding_{part}") for part in "AB")
        magnitude = parts.get("magnitude_vector")
        if a is None or b is None or (magnitude is not None) != self._config.use_dora:
            wanted = "A, B and magnitude that use_dora needs" if self._config.use_dora else "A and B of a plain LoRA"
            raise self._adapter.refusal(f"its tensors for {trained} are not the {wanted}", "Save it again with PEFT.")
        *stack, outputs, inputs = spec.stored_shape
        outputs, inputs = (inputs, outputs) if is_flipped else (outputs, inputs)
        rank, scale = self._config.rank(trained) * (stack[0] if stack else 1), self._config.scale(trained)
        for key, shape in (a, (rank, inputs)), (b, (outputs, rank)), (magnitude, (outputs,)):
            if key:
                self._check_tensor(key, shape)
        self._changes[name].lora = _Lora(a, b, magnitude, scale, is_flipped)
        if addend := parts.get("B.bias"):
            if (bias := f"{name.rpartition('.')[0]}.bias") not in self._model.weights:
                raise self._adapter.refusal(f"it has a lora_bias, and {trained} has no bias", "Train it without one.")
            self._check_tensor(addend, (outputs,))
            self._changes[bias].addend = addend, scale

    def _find(self, trained: str, key: str) -> str | None:
        """None for a part that text does not run through, such as a vision tower."""
        if (name := self._base.find(trained)) or self._base.leaves_out(trained):
            return name
        if self._base.converts(trained):
            raise self._adapter.refusal(f"{key} is for a matrix that transformers stacks, joins or splits as it loads")
        raise self._misfit(f"its tensor {key} matches no layer of {self._model.name}")

    def _check_tensor(self, key: str, shape: Iterable[int], is_float: bool = True) -> None:
        stored = self._adapter.tensors[key]
        if list(stored.shape) != list(shape):
            raise self._misfit(f"{key} has the shape {list(stored.shape)}, where {list(shape)} would fit")
        if is_float and stored.dtype not in FLOATS:
            raise self._adapter.refusal(f"{key} is stored as {stored.dtype}", "Save it in 16 or 32 bits.")

    def _check_depth(self) -> None:
        """An adapter for a shallower model of the same width fits in every other way."""
        last = len(self._model.layers) - 1
        if not self._changes.keys().isdisjoint(self._model.layer_weights(last)):
            return
        first = f"{self._model.layers_name}.0."
        for name, trained in self._trained_as.items():
            other = name.replace(first, f"{self._model.layers_name}.{last}.")
            is_lacking = name.startswith(first) and other in self._model.weights
            if is_lacking and self._config.targets_module(module := trained.replace(".0.", f".{last}.", 1)):
                raise self._misfit(f"it targets {module}, and has no tensors for that")

    def _misfit(self, reason: str) -> ModelError:
        base = self._config.base_model_name_or_path
        remedy = "Serve it on the model that it was trained on" + (f", which its config calls {base}" if base else "")
        return self._adapter.refusal(reason, f"{remedy}. If tokens were added, merge it with PEFT instead.")
