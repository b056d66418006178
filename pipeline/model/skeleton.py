"""The stock transformers model with no weights in it, cut into a shell and layers."""

import copy
import inspect
import re
from collections import defaultdict
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel

from ...comm.messages import Layers
from ..checkpoint.checkpoint import Checkpoint
from ..errors import UnsupportedError, refusing
from ..tensor_parallel.group import Group
from ..tensor_parallel.plan import Cut, cut_layers
from . import bridge
from .limits import check_config, context_limit
from .shell import Shell
from .trace import Trace, trace_model


@dataclass(frozen=True, slots=True)
class Slot:
    """The place of one weight in the model."""

    module: nn.Module
    attribute: str
    shape: torch.Size
    dtype: torch.dtype
    tied: tuple[str, ...]  # the other names of the same weight
    cut: Cut | None = None  # if `shape` is that of one shard's slice

    @property
    def stored_shape(self) -> torch.Size:
        return self.cut.whole if self.cut else self.shape

    def fill(self, tensor: Tensor) -> None:
        is_parameter = isinstance(getattr(self.module, self.attribute), nn.Parameter)
        setattr(self.module, self.attribute, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)

    def hollow(self, device: torch.device) -> None:
        """Fills it with zeros that take no memory, so that code which only passes through it still runs."""
        self.fill(torch.zeros((), dtype=self.dtype, device=device).expand(self.shape))


@dataclass(frozen=True, kw_only=True)
class Skeleton:
    model: PreTrainedModel  # with hollow weights, and stand-ins for its layers
    shell: Shell
    layers: list[nn.Module]  # on the meta device
    layers_name: str  # such as "model.layers"
    slots: dict[str, Slot]  # every weight that a checkpoint holds, by its name in the uncut model
    trace: Trace
    context_limit: int
    group: Group  # whose shard of the layers this is

    def layer_weights(self, index: int) -> list[str]:
        return [name for name in self.slots if name.startswith(f"{self.layers_name}.{index}.")]

    def embeds(self, layers: Layers) -> bool:
        """Whether a stage of these layers holds the embedding here. Both ends of a model stay whole, on shard 0."""
        return layers[0] == 0 and self.group.rank == 0

    def has_head(self, layers: Layers) -> bool:
        return layers[1] == len(self.layers) and self.group.rank == 0

    def outside_weights(self, layers: Layers) -> frozenset[str]:
        names = self.trace.argument_weights
        if self.embeds(layers):
            names |= self.trace.embedding_weights
        if self.has_head(layers):
            names |= self.trace.head_weights
        return names

    def stage_weights(self, layers: Layers) -> list[str]:
        inside = (name for index in range(*layers) for name in self.layer_weights(index))
        return [*self.outside_weights(layers), *inside]


def build_skeleton(
    checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device, group: Group | None = None
) -> Skeleton:
    """Refuses every model that can be seen, without its weights, not to work in stages, or in `group`'s shards."""
    with refusing(checkpoint.name, checkpoint.config.model_type), bridge.explaining_misuse(), torch.no_grad():
        check_config(checkpoint.config, checkpoint.trust_code)
        model = _build_on_meta(checkpoint, dtype, device)
        layers_name, layer_list = _find_layers(model)
        _check_modules(model, layer_list)
        slots = _find_slots(model, dtype)
        _compute_buffers(model, slots)
        layers = list(layer_list)
        shell = Shell(model, layer_list)
        outside = {name: slot for name, slot in slots.items() if not name.startswith(f"{layers_name}.")}
        for slot in outside.values():
            slot.hollow(torch.device("cpu"))
        limit = context_limit(checkpoint.config)
        weights = {name: getattr(slot.module, slot.attribute) for name, slot in outside.items()}
        trace = trace_model(shell, layers, weights, limit)
        # A head may be padded with ids that could not be fed back in.
        embedded = len(model.get_input_embeddings().get_parameter("weight"))
        trace = replace(trace, vocab_size=min(trace.vocab_size, embedded))
    group = group or Group(0, 1, device)
    if group.size > 1:
        named = {f"{layers_name}.{index}": layer for index, layer in enumerate(layers)}
        for name, cut in cut_layers(checkpoint, model.config.get_text_config(), named, group).items():
            slot = slots[name]
            slots[name] = replace(slot, shape=getattr(slot.module, slot.attribute).shape, cut=cut)
    for slot in outside.values():
        slot.hollow(device)
    # With the weights there already, this moves the computed buffers only.
    model.to(device)
    return Skeleton(
        model=model,
        shell=shell,
        layers=layers,
        layers_name=layers_name,
        slots=slots,
        trace=trace,
        context_limit=limit,
        group=group,
    )


def _build_on_meta(checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
    bridge.register()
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
            attn_implementation=bridge.IMPLEMENTATION,
            # None is transformers' own choice. Either way a config cannot ask for a kernel to be downloaded.
            experts_implementation="eager" if device.type == "cpu" else None,
            trust_remote_code=checkpoint.trust_code,
        )
    model.eval()
    return model


def _find_layers(model: PreTrainedModel) -> tuple[str, nn.ModuleList]:
    """The heaviest list of modules, looking first among those of the stated length: a vision tower has one too."""
    stated = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    lists = [(name, module) for name, module in model.named_modules() if isinstance(module, nn.ModuleList) and module]
    outermost = [
        (name, module) for name, module in lists if not any(name.startswith(f"{other}.") for other, _ in lists)
    ]
    if not outermost:
        raise UnsupportedError("it has no list of layers")
    return max(outermost, key=lambda item: (len(item[1]) == stated, sum(map(Tensor.numel, item[1].parameters()))))


def _check_modules(model: PreTrainedModel, layers: nn.ModuleList) -> None:
    if getattr(model, "_is_stateful", False) or any(isinstance(module, nn.Conv1d) for module in layers.modules()):
        raise UnsupportedError("it carries recurrent or convolutional state from token to token")
    if "position_ids" not in inspect.signature(model.forward).parameters:
        raise UnsupportedError("it takes no position ids, which packed sequences need")


def _find_slots(model: PreTrainedModel, dtype: torch.dtype) -> dict[str, Slot]:
    weights = model.state_dict(keep_vars=True)
    names: dict[int, list[str]] = defaultdict(list)
    for name, weight in weights.items():
        names[id(weight)].append(name)
    # Weights that overflow or round too much in 16 bits, as `from_pretrained` treats them.
    sensitive = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if dtype == torch.float16:
        sensitive += getattr(model, "_keep_in_fp32_modules", None) or ()
    slots = {}
    for name, weight in weights.items():
        path, _, attribute = name.rpartition(".")
        widen = weight.is_floating_point() and any(re.search(part.replace("*", ".*"), name) for part in sensitive)
        tied = tuple(other for other in names[id(weight)] if other != name)
        slots[name] = Slot(
            model.get_submodule(path), attribute, weight.shape, torch.float32 if widen else weight.dtype, tied
        )
    return slots


def _compute_buffers(model: PreTrainedModel, slots: dict[str, Slot]) -> None:
    """Rotary frequencies and their kin are in no checkpoint: the model's own initializer works them out."""
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if name not in slots:
            path, _, attribute = name.rpartition(".")
            # One that the initializer forgets then fails the self-check.
            blank = torch.full_like(buffer, torch.nan if buffer.is_floating_point() else 0, device="cpu")
            setattr(model.get_submodule(path), attribute, blank)
    # Drawing random weights is slow even on the meta device, and would be half the time that a skeleton takes.
    for module in model.modules():
        if type(module) in (nn.Linear, nn.Embedding) and not any(True for _ in module.buffers()):
            vars(module)["_is_hf_initialized"] = True
    model.initialize_weights()
