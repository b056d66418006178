"""The outer model: a `transformers` model with stubs for its layers.

Running its own forward yields the embedding, each layer's arguments and the LM head, with no per-model code.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel
from transformers.cache_utils import KVSharingDict

from .hf_attention import Attend, Mask
from .hf_mixers import Mix, MixerCall, mixing_with
from .row_layout import Place, RowLayout


@dataclass(frozen=True, slots=True)
class LayerCall:
    """The arguments that the model gives to one layer."""

    index: int
    hidden: Tensor  # [1, rows, width]
    args: tuple[object, ...]
    kwargs: dict[str, object]
    layout: RowLayout | None = None  # if a row holds more than hidden states

    @property
    def arguments(self) -> dict[Place, object]:
        return dict([*enumerate(self.args), *self.kwargs.items()])

    def with_arguments(self, changes: Mapping[Place, object]) -> "LayerCall":
        args = tuple(changes.get(place, value) for place, value in enumerate(self.args))
        return replace(self, args=args, kwargs={name: changes.get(name, value) for name, value in self.kwargs.items()})

    def apply(self, layer: nn.Module, hidden: Tensor, attend: Attend, mix: Mix = MixerCall.run_as_called) -> Tensor:
        """Makes this call on the real layer, with this attention and these mixers, on rows that it may change."""
        if not (layout := self.layout):
            return self._run(layer, hidden, attend, mix, KVSharingDict())
        reads, own = layout.reads.get(self.index, {}), hidden[..., : layout.hidden_size]
        shared = KVSharingDict({key: tuple(each.of(hidden) for each in entry) for key, entry in reads.items()})
        call = self.with_arguments({place: each.of(hidden) for place, each in layout.inputs[self.index].items()})
        own.copy_(call._run(layer, own.clone(memory_format=torch.contiguous_format), attend, mix, shared))
        for key, entry in layout.writes.get(self.index, {}).items():
            for columns, tensor in zip(entry, shared[key], strict=True):
                columns.of(hidden).copy_(tensor)
        return hidden

    def _run(self, layer: nn.Module, hidden: Tensor, attend: Attend, mix: Mix, shared: KVSharingDict) -> Tensor:
        def bind(argument: object) -> object:
            if isinstance(argument, KVSharingDict):
                return shared
            return argument.bind(attend) if isinstance(argument, Mask) else argument

        with mixing_with(layer, mix):
            output = layer(hidden, *map(bind, self.args), **{name: bind(value) for name, value in self.kwargs.items()})
        result: Tensor = output if isinstance(output, Tensor) else output[0]
        return result


class OuterModel:
    """One thread may use it at a time."""

    def __init__(self, model: PreTrainedModel, layers: nn.ModuleList) -> None:
        self._model = model
        self._callback = _Callback()
        self.extra_outputs: int | None = None  # for models that expect a tuple from a layer: its other members
        self.options: dict[str, object] = {}  # for the model's forward
        self.layout: RowLayout | None = None  # once it has been traced
        self.watch_mask: Callable[[Tensor], AbstractContextManager[object]] = nullcontext  # surrounds its forward
        for index, layer in enumerate(layers):
            layers[index] = _LayerStub(index, layer, self._callback)

    def layer_calls(self, ids: Tensor, positions: Tensor | None, end: int) -> list[LayerCall]:
        """What the layers below `end` would be given. The first call's hidden states are the embedded ids."""
        layout = self.layout
        if not layout or layout.width == layout.hidden_size:
            return self._record(ids, positions, end)
        calls = self._record(ids, positions, len(layout.inputs))
        rows = pad(calls[0].hidden, (0, layout.width - layout.hidden_size))
        for call, inputs in zip(calls, layout.inputs, strict=True):
            for place, columns in inputs.items():
                columns.of(rows).copy_(cast(Tensor, call.arguments[place]))
        return [
            replace(call.with_arguments(inputs), hidden=rows, layout=layout)
            for call, inputs in zip(calls[:end], layout.inputs, strict=False)
        ]

    def _record(self, ids: Tensor, positions: Tensor | None, end: int) -> list[LayerCall]:
        layer_calls = []

        def record(call: LayerCall) -> object:
            layer_calls.append(call)
            if len(layer_calls) == end:
                raise _StopForward
            return self.as_output(call.hidden)

        with suppress(_StopForward):
            self.run(ids, positions, record)
        return layer_calls

    def embed(self, ids: Tensor, positions: Tensor | None) -> Tensor:
        """The first layer's input, [rows, width]."""
        return self.layer_calls(ids, positions, 1)[0].hidden[0]

    def logits(self, hidden: Tensor) -> Tensor:
        """Applies all that follows the layers to the last one's output, [rows, hidden]."""
        zeros = torch.zeros(len(hidden), dtype=torch.int64, device=hidden.device)
        return self.run(zeros, zeros, lambda call: self.as_output(hidden[None].to(call.hidden.dtype)))

    def run(self, ids: Tensor, positions: Tensor | None, respond: Callable[[LayerCall], object]) -> Tensor:
        """The logits of one packed row, with `respond` in the place of every layer."""
        self._callback.respond = respond
        # Given no mask, transformers searches the positions for the bounds of sequences.
        mask = torch.ones(1, len(ids), dtype=torch.int64, device=ids.device)
        try:
            with self.watch_mask(mask):
                output = self._model(
                    input_ids=ids[None],
                    position_ids=None if positions is None else positions[None],
                    attention_mask=mask,
                    use_cache=False,
                    **self.options,
                )
        finally:
            self._callback.respond = None
        logits: Tensor = output.logits[0]
        return logits

    def as_output(self, hidden: Tensor, extra: Tensor | None = None) -> object:
        """Hidden states in the form in which the model expects them from a layer."""
        return hidden if self.extra_outputs is None else (hidden, *[extra] * self.extra_outputs)


def with_scaling(function: nn.Module, last: nn.Module, run: Callable[[], object]) -> Callable[[Tensor], Tensor]:
    """`function`, and then whatever scales or caps the output of the module `last` when the model is `run`."""
    with _Scaling() as scaling, last.register_forward_hook(lambda _, inputs, output: scaling.follow(output)):
        run()
    steps = scaling.steps

    def scaled(inputs: Tensor) -> Tensor:
        outputs: Tensor = function(inputs)
        for step, numbers in steps:
            outputs = step(outputs, *numbers)
        return outputs

    return scaled


class _Scaling(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[tuple[Callable[..., Tensor], tuple[float, ...]]] = []
        self._followed: Tensor | None = None

    def follow(self, tensor: Tensor) -> None:
        self._followed = tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        is_scaling = getattr(func, "__name__", "") in ("mul", "div", "tanh") and args[0] is self._followed
        if is_scaling and all(isinstance(each, int | float) for each in args[1:]):
            self.steps.append((func, args[1:]))
            self._followed = result
        return result


@dataclass
class _Callback:
    """What the stubs call. A reference to the outer model would be a cycle, and would delay freeing the weights."""

    respond: Callable[[LayerCall], object] | None = None


class _StopForward(Exception):
    """Leaves the model's forward before it reaches weights that this stage lacks."""


class _LayerStub(nn.Module):
    def __init__(self, index: int, layer: nn.Module, callback: _Callback) -> None:
        super().__init__()
        # Set past `nn.Module`, which would make the layer a child of the model again.
        vars(self).update(_index=index, _layer=layer, _callback=callback)

    def __call__(self, *args: Any, **kwargs: Any) -> object:
        hidden = args[0] if args else kwargs.pop("hidden_states")
        return self._callback.respond(LayerCall(self._index, hidden, args[1:], kwargs))

    def __getattr__(self, name: str) -> Any:
        # Some models ask a layer which mask it wants.
        return getattr(vars(self)["_layer"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        # So a layer's parts can be replaced by their names in the uncut model.
        setattr(vars(self)["_layer"], name, value)
