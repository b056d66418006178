"""Runs a model's forward without its weights, to prove that it can be cut between layers and to see what goes where."""

from collections import UserDict, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from transformers.cache_utils import KVSharingDict

from ...comm.cache_size import CacheShape
from ...comm.messages import Layers
from ..errors import UnsupportedError
from .hf_attention import AttentionInputs, Mask
from .hf_mixers import MixerCall, MixerState, mixers_of
from .kv_cache import CacheSpec, KVSpec, shape_of
from .outer_model import LayerCall, OuterModel
from .row_layout import Columns, Place, RowLayout, SharedStates

# These take only a type, device or shape from any further tensor.
_FIRST_ONLY = frozenset({"to", "type_as", "expand_as", "view_as", "reshape_as"})
_ROWS = 5
_IDS = "the ids"
_LAST_OUTPUT = "the last layer's output"
_OTHER_OUTPUT = "another output of a layer"
_NOT_A_CHAIN = "more than one tensor of hidden states passes between its layers, or is changed on the way"


@dataclass(frozen=True, kw_only=True)
class Trace:
    hidden_size: int
    kv_owners: Mapping[int, int]  # for each layer that needs no cache of its own: the layer whose cache it uses
    inseparable: list[Layers]  # the ranges within which layers share keys and values
    vocab_size: int
    cache_shape: CacheShape
    # The weights outside the layers, by what they are needed for.
    embedding_weights: frozenset[str]
    argument_weights: frozenset[str]  # for the layers' other arguments, and so on every stage
    head_weights: frozenset[str]


def trace_model(
    outer: OuterModel, layers: Sequence[nn.Module], weights: Mapping[str, Tensor], context_limit: int
) -> Trace:
    """`weights` are the outer model's placeholders. The layers are on the meta device."""
    _find_output_form(outer)
    flow = _Dataflow()
    for name, weight in weights.items():
        flow.label(weight, name)
    calls: list[LayerCall] = []
    outputs: list[Tensor] = []

    def respond(call: LayerCall) -> object:
        calls.append(call)
        last = len(calls) == len(layers)
        # From here on the meta device spares us the head's work and memory.
        output = torch.zeros_like(call.hidden, device="meta" if last else None)
        outputs.append(flow.label(output, _LAST_OUTPUT if last else _OTHER_OUTPUT))
        return outer.as_output(output, flow.label(torch.zeros_like(output), _OTHER_OUTPUT))

    with flow:
        logits = outer.run(flow.label(_ids(), _IDS), torch.arange(_ROWS), respond)
    if [call.index for call in calls] != list(range(len(layers))):
        raise UnsupportedError("it does not run its layers once each, in order")
    inputs = [_per_layer_inputs(call, flow, weights.keys() | {_IDS}) for call in calls]
    arguments = [call.with_arguments(dict.fromkeys(own)).arguments for call, own in zip(calls, inputs, strict=True)]
    if (
        calls[0].hidden.shape[:-1] != (1, _ROWS)
        or any(call.hidden is not output for call, output in zip(calls[1:], outputs, strict=False))
        or flow.sources(arguments) - weights.keys()
        or flow.sources(logits) - weights.keys() != {_LAST_OUTPUT}
    ):
        raise UnsupportedError(_NOT_A_CHAIN)
    if logits.shape[:-1] != (_ROWS,):
        raise UnsupportedError("it does not give one row of logits for each token")
    hidden = calls[0].hidden
    outer.layout = _lay_out_inputs(hidden.shape[-1], inputs)
    kv_owners, inseparable = trace_sharing(outer, layers, hidden.device)
    calls = outer.layer_calls(_ids(), torch.arange(_ROWS), len(layers))
    specs = trace_caches(layers, calls)
    _check_arguments(calls, context_limit)
    _check_positions(outer, len(layers), context_limit)
    return Trace(
        hidden_size=hidden.shape[-1],
        kv_owners=kv_owners,
        inseparable=inseparable,
        vocab_size=logits.shape[-1],
        cache_shape=shape_of([spec for index, each in enumerate(specs) if index not in kv_owners for spec in each]),
        embedding_weights=flow.sources((hidden, inputs)) - {_IDS},
        argument_weights=flow.sources(arguments),
        head_weights=flow.sources(logits) - {_LAST_OUTPUT},
    )


def _per_layer_inputs(call: LayerCall, flow: "_Dataflow", allowed: set[str]) -> dict[Place, Tensor]:
    """The arguments that are computed from the ids, and can travel beside the hidden states."""
    return {
        place: value
        for place, value in call.arguments.items()
        if isinstance(value, Tensor) and value.shape[:2] == (1, _ROWS) and value.dtype == call.hidden.dtype
        if {_IDS} <= flow.sources(value) <= allowed
    }


def _lay_out_inputs(hidden_size: int, inputs: Sequence[Mapping[Place, Tensor]]) -> RowLayout:
    columns, end = dict[int, Columns](), hidden_size  # by tensor, since several layers may be given the same
    for tensor in (tensor for own in reversed(inputs) for tensor in own.values()):
        end = max(end, columns.setdefault(id(tensor), Columns.like(tensor, 1, end)).end)
    return RowLayout(hidden_size, [{place: columns[id(each)] for place, each in own.items()} for own in inputs], {}, {})


def trace_sharing(
    outer: OuterModel, layers: Sequence[nn.Module], device: torch.device
) -> tuple[dict[int, int], list[Layers]]:
    """Gives what the weightless layers share its columns in `outer.layout`. Returns `kv_owners` and `inseparable`."""
    assert outer.layout
    outer.layout = layout = replace(outer.layout, reads={}, writes={})
    shared, attended, owners = _WatchedStates(), dict[Hashable, int](), {}

    def attend(inputs: AttentionInputs) -> Tensor:
        views = [(each.untyped_storage(), each.storage_offset(), each.stride()) for each in (inputs.key, inputs.value)]
        # A layer that computes its keys from what is shared, or has another window, needs a cache of its own.
        if (owner := attended.setdefault((inputs.cache_spec, *views), shared.layer)) != shared.layer:
            owners[shared.layer] = owner
        raise _AttendedError

    for call in outer.layer_calls(_ids().to(device), torch.arange(_ROWS, device=device), len(layers)):
        if places := [place for place, value in call.arguments.items() if isinstance(value, KVSharingDict)]:
            shared.layer = call.index
            with suppress(_AttendedError), _Dataflow():
                call.with_arguments(dict.fromkeys(places, shared)).apply(
                    layers[call.index], call.hidden.to("meta"), attend
                )
    reads, writes = (defaultdict[int, SharedStates](dict) for _ in range(2))
    end = layout.width
    for reader, writer, key, tensors in shared.reads:
        if key not in writes[writer]:
            writes[writer][key] = ()
            for tensor in tensors:
                if tensor.ndim != 4 or tensor.shape[2] != _ROWS:
                    raise UnsupportedError("its layers share something other than each token's keys and values")
                writes[writer][key] += (columns := Columns.like(tensor, 2, end),)
                end = columns.end
        reads[reader][key] = writes[writer][key]
    outer.layout = replace(layout, reads=dict(reads), writes=dict(writes))
    inseparable: list[Layers] = []
    for first, end in sorted((writer, reader + 1) for reader, writer, _, _ in shared.reads):
        if inseparable and first < inseparable[-1][1]:
            first, end = inseparable[-1][0], max(end, inseparable.pop()[1])
        inseparable.append((first, end))
    return owners, inseparable


class _WatchedStates(UserDict[str, tuple[Tensor, ...]]):
    """Stands for a `KVSharingDict`, and notes which layer reads what another has left there."""

    def __init__(self) -> None:
        super().__init__()
        self.layer = 0  # that is running
        self.reads: list[tuple[int, int, str, tuple[Tensor, ...]]] = []  # reader, writer, key and entry
        self._writers: dict[str, int] = {}

    def __setitem__(self, key: str, entry: tuple[Tensor, ...]) -> None:
        self.data[key], self._writers[key] = entry, self.layer

    def __getitem__(self, key: str) -> tuple[Tensor, ...]:
        if key not in self.data:
            raise UnsupportedError(f"layer {self.layer} uses keys and values that no earlier layer of it makes")
        if self._writers[key] != self.layer:
            self.reads.append((self.layer, self._writers[key], key, self.data[key]))
        return self.data[key]


def trace_caches(layers: Sequence[nn.Module], calls: Sequence[LayerCall]) -> list[list[CacheSpec]]:
    """What each weightless layer will cache, up to its first call of attention. One layer of each kind is run."""
    kinds: dict[Hashable, list[CacheSpec]] = {}
    specs, is_hybrid = [], any(map(mixers_of, layers))
    for layer, call in zip(layers, calls, strict=True):
        windows = tuple(leaf.window for leaf in _leaves((call.args, call.kwargs)) if isinstance(leaf, Mask))
        kind = windows, tuple(map(type, layer.modules())), tuple(weight.shape for weight in layer.parameters())
        if kind not in kinds:
            kinds[kind] = _trace_cache(layer, call, windows)
        if not kinds[kind] and not is_hybrid:  # whose layers may be a bare MLP
            raise UnsupportedError(f"layer {call.index} does not use the attention interface of transformers")
        specs.append(kinds[kind])
    return specs


def _trace_cache(layer: nn.Module, call: LayerCall, windows: Sequence[int | None]) -> list[CacheSpec]:
    specs: list[CacheSpec] = []

    def attend(inputs: AttentionInputs) -> Tensor:
        specs.append(inputs.cache_spec)
        if len(specs) > len(mixers_of(layer)):
            raise _AttendedError
        return inputs.new_output()

    def mix(mixer: MixerCall) -> Tensor:
        output = mixer.run(mixer.hidden[None], state := MixerState({}))
        specs.append(state.spec)
        _check_mixer(mixer, state)
        return output[0]

    try:
        with suppress(_AttendedError), _Dataflow():
            call.apply(layer, call.hidden.to("meta"), attend, mix)
    except RuntimeError as error:
        if "meta tensor" not in str(error).lower():
            raise
        # It needs real numbers, so only the self-check can tell. Until then, allow for full keys and values.
        width = call.hidden.shape[-1]
        return specs or [KVSpec(1, width, width, call.hidden.dtype, window) for window in windows[:1]]
    return specs


def _check_mixer(mixer: MixerCall, state: MixerState) -> None:
    """Some start from nothing whenever they are given several rows, which would spoil every chunk but the first."""
    flow = _Dataflow()
    labels = {str(name) for name in state.tensors}
    earlier = MixerState({name: flow.label(tensor.clone(), str(name)) for name, tensor in state.tensors.items()})
    with flow:
        output = mixer.run(mixer.hidden[None], earlier)
    if not labels or labels - flow.sources(output):
        raise UnsupportedError("its recurrent layers forget their state when a prompt is read in chunks")


def _ids() -> Tensor:
    return torch.zeros(_ROWS, dtype=torch.int64)


def _find_output_form(outer: OuterModel) -> None:
    """Some models expect a tensor from a layer, and some a tuple. The right form gets through to the logits."""
    (first,) = outer.layer_calls(_ids(), torch.arange(_ROWS), 1)  # a failure before the layers is not a matter of form
    if any(isinstance(value, KVSharingDict) for value in first.arguments.values()):
        outer.options["logits_to_keep"] = slice(None)  # given a count, it would slice the rows and masks of sharers

    def respond(call: LayerCall) -> object:
        if call.hidden.ndim < 3:  # the model took the first member of what was not a tuple
            raise UnsupportedError(_NOT_A_CHAIN)
        return outer.as_output(call.hidden.to("meta"))

    for extra_outputs in (None, 0, 1, 2, 3):
        outer.extra_outputs = extra_outputs
        with suppress(Exception), _Dataflow():
            if outer.run(_ids(), torch.arange(_ROWS), respond).ndim == 2:
                return
    raise UnsupportedError(_NOT_A_CHAIN)


def _check_arguments(calls: Sequence[LayerCall], context_limit: int) -> None:
    masks: dict[int, Mask] = {}
    for call in calls:
        for leaf in _leaves([*call.args, *call.kwargs.values(), None]):
            if isinstance(leaf, Mask):
                masks[id(leaf)] = leaf
            elif not isinstance(leaf, Tensor | Columns | KVSharingDict | int | float | str | None):
                raise UnsupportedError(f"its layers share state, in a {type(leaf).__name__}")
    for mask in masks.values():
        _check_mask(mask, context_limit)


def _check_mask(mask: Mask, context_limit: int) -> None:
    window = mask.window or context_limit
    queries = torch.tensor([0, 1, window, window + 1, context_limit - 1]).clamp(max=context_limit - 1)[:, None]
    keys, zero = torch.arange(context_limit), torch.tensor(0)
    with _EndlessText():
        allowed = mask.allows(zero, zero, queries, keys)
    if (allowed & (keys > queries)).any():
        raise UnsupportedError("its attention is not causal")
    oldest = queries // window * window if mask.is_chunked else queries - window + 1
    if (allowed != ((keys <= queries) & (keys >= oldest))).any():
        raise UnsupportedError("its attention mask is neither full nor a sliding window nor chunked")


class _EndlessText(TorchFunctionMode):
    """A mask may look up what kind each token is. If all the traced ones are of one kind, so are any further on."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ and args[0].shape == (1, _ROWS) and len(args[0].unique()) == 1:
            args = args[0], tree_map_only(Tensor, torch.zeros_like, args[1])
        return func(*args, **kwargs or {})


def _check_positions(outer: OuterModel, num_layers: int, context_limit: int) -> None:
    """What the layers are told of a row must depend on its position only: not on its index, nor on other rows."""
    alone = outer.layer_calls(_ids(), None, num_layers)
    positions = torch.cat([torch.tensor([context_limit - 1]), torch.arange(_ROWS)])
    packed = outer.layer_calls(torch.zeros_like(positions), positions, num_layers)
    for one, other in zip(alone, packed, strict=True):
        shared = [*zip(one.args, other.args, strict=True)]
        shared += [(value, other.kwargs[name]) for name, value in one.kwargs.items()]
        for expected, actual in (pair for both in shared for pair in zip(*map(_leaves, both), strict=False)):
            if isinstance(expected, Tensor) and isinstance(actual, Tensor) and not _same_rows(expected, actual):
                raise UnsupportedError("its encoding of positions depends on the other sequences in a batch")


def _same_rows(alone: Tensor, packed: Tensor) -> bool:
    for dimension, (size, packed_size) in enumerate(zip(alone.shape, packed.shape, strict=True)):
        if size != packed_size:
            packed = packed.narrow(dimension, 1, size)
    return torch.allclose(alone, packed, rtol=0, atol=1e-5 if alone.element_size() > 2 else 1e-2)


class _AttendedError(Exception):
    """A layer has reached its attention."""


class _Dataflow(TorchFunctionMode):
    """Follows which tensors each result was computed from, through code that we did not write.

    While it is active, results inherit their inputs' labels, and a meta input makes a whole operation meta.
    """

    def __init__(self) -> None:
        super().__init__()
        # Tensors are kept, so that no id is used twice.
        self._labels: dict[int, tuple[Tensor, frozenset[str]]] = {}

    def label(self, tensor: Tensor, label: str) -> Tensor:
        self._labels[id(tensor)] = tensor, frozenset({label})
        return tensor

    def sources(self, value: object) -> frozenset[str]:
        """The labels of all that went into the tensors in `value`."""
        return frozenset().union(*(self._labels[id(leaf)][1] for leaf in _leaves(value) if id(leaf) in self._labels))

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        sources = self.sources(args[:1] if name in _FIRST_ONLY else (args, kwargs))
        if name.startswith("new_") or name.endswith("_like"):
            sources = frozenset()
        if any(isinstance(leaf, Tensor) and leaf.is_meta for leaf in _leaves((args, kwargs))):
            result = func(*_on_meta(args), **{key: _on_meta(value) for key, value in kwargs.items()})
        else:
            result = func(*args, **kwargs)
        for leaf in _leaves(args[0] if name == "__setitem__" else result):
            if isinstance(leaf, Tensor):
                self._labels[id(leaf)] = leaf, sources | self.sources(leaf)
        return result


def _leaves(value: object) -> Iterator[object]:
    """What nested containers hold. An empty container counts as a leaf."""
    if isinstance(value, tuple | list | Mapping) and value:
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    else:
        yield value


def _on_meta(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_on_meta, value))
    return value.to("meta") if isinstance(value, Tensor) else value
