"""Where the shards' parts of a layer meet: hooks on the modules that were cut."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn.functional import pad

from .group import Group


@dataclass(frozen=True)
class Seam:
    """The module's outputs are summed over the shards."""

    group: Group
    splits: bool = False  # it is given the whole input, and takes its slice
    gathers: bool = False  # it gives a slice of the output, and what follows needs the whole

    def attach(self, module: nn.Module) -> None:
        vars(module)["_seam"] = self
        if self.splits:
            module.register_forward_pre_hook(self._before)
        module.register_forward_hook(self._after)

    def _before(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        return inputs[0].chunk(self.group.size, dim=-1)[self.group.rank].contiguous()

    def _after(self, _: nn.Module, inputs: object, output: Tensor) -> Tensor:
        if self.gathers:
            width, rank = output.shape[-1], self.group.rank
            output = pad(output, (rank * width, (self.group.size - 1 - rank) * width))
        return self.group.sum(output)


def seam_of(module: nn.Module) -> Seam | None:
    return vars(module).get("_seam")


def sum_after(module: nn.Module) -> Callable[[Tensor], Tensor] | None:
    """For fused layers, which take a module's weights and never call it."""
    seam = seam_of(module)
    return seam.group.sum if seam else None
