"""Moves weights to the host and back underneath their tensors, so that joined and tied ones stay shared."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, UntypedStorage, nn

_PIECE = 16 << 20  # torch rounds pinned memory up to a power of two, which could double a whole tensor


class Parking:
    """Weights never change, so the host keeps its copy, and only the first parking has to make it."""

    def __init__(self, roots: Iterable[nn.Module], device: torch.device) -> None:
        storages = (tensor.untyped_storage() for tensor in _tensors(roots) if tensor.device == device)
        distinct = {storage.data_ptr(): storage for storage in storages if storage.resizable() and storage.nbytes()}
        self._copies = [(each, [_on_host(piece) for piece in _pieces(each)]) for each in distinct.values()]

    def park(self) -> None:
        """Until `fetch`, any use of the weights would read memory that is not theirs."""
        for storage, _ in self._copies:
            storage.resize_(0)

    def fetch(self) -> None:
        for storage, copy in self._copies:
            storage.resize_(sum(map(len, copy)))
            for piece, kept in zip(_pieces(storage), copy, strict=True):
                piece.copy_(kept, non_blocking=True)


def _tensors(roots: Iterable[nn.Module]) -> Iterator[Tensor]:
    for root in roots:
        yield from root.parameters()
        yield from root.buffers()
        for module in root.modules():  # int8 weights are neither
            yield from (value for value in vars(module).values() if isinstance(value, Tensor))


def _pieces(storage: UntypedStorage) -> tuple[Tensor, ...]:
    return torch.split(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage), _PIECE)


def _on_host(piece: Tensor) -> Tensor:
    try:
        copy = torch.empty(len(piece), dtype=torch.uint8, pin_memory=piece.is_cuda)
    except RuntimeError:  # the system pins no more, and the way back is only slower
        copy = torch.empty(len(piece), dtype=torch.uint8)
    return copy.copy_(piece)
