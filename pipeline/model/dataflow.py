"""Follows which tensors each result was computed from, through code that we did not write."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

# These take only a type, device or shape from any further tensor.
_FIRST_ONLY = frozenset({"to", "type_as", "expand_as", "view_as", "reshape_as"})


class Dataflow(TorchFunctionMode):
    """While it is active, results inherit their inputs' labels, and a meta input makes a whole operation meta."""

    def __init__(self) -> None:
        super().__init__()
        # Tensors are kept, so that no id is used twice.
        self._labels: dict[int, tuple[Tensor, frozenset[str]]] = {}

    def label(self, tensor: Tensor, label: str) -> Tensor:
        self._labels[id(tensor)] = tensor, frozenset({label})
        return tensor

    def sources(self, value: object) -> frozenset[str]:
        """The labels of all that went into the tensors in `value`."""
        return frozenset().union(*(self._labels[id(leaf)][1] for leaf in leaves(value) if id(leaf) in self._labels))

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        sources = self.sources(args[:1] if name in _FIRST_ONLY else (args, kwargs))
        if name.startswith("new_") or name.endswith("_like"):
            sources = frozenset()
        if any(isinstance(leaf, Tensor) and leaf.is_meta for leaf in leaves((args, kwargs))):
            result = func(*_on_meta(args), **{key: _on_meta(value) for key, value in kwargs.items()})
        else:
            result = func(*args, **kwargs)
        for leaf in leaves(args[0] if name == "__setitem__" else result):
            if isinstance(leaf, Tensor):
                self._labels[id(leaf)] = leaf, sources | self.sources(leaf)
        return result


def leaves(value: object) -> Iterator[object]:
    """What nested containers hold. An empty container counts as a leaf."""
    if isinstance(value, tuple | list | Mapping) and value:
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(item)
    else:
        yield value


def _on_meta(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_on_meta, value))
    return value.to("meta") if isinstance(value, Tensor) else value
