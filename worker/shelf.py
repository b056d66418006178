"""The worker's models. One has the device, and the others' stages wait in host memory while there is room."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from loguru import logger

from ..comm.messages import Layers, ModelCard, Stock
from ..pipeline.model.cache import free_host_memory
from ..pipeline.model.card import read_card
from ..pipeline.model.checkpoint import Checkpoint
from ..pipeline.model.stage import Progress, Stage
from .events import Event, Measured
from .keeper import Keeper
from .options import WorkerOptions, check_layer_count
from .player import Drafter, load_drafter

_HEADROOM = 1.25  # host memory that must be free, for each byte about to be taken


@dataclass
class Shelved:
    card: ModelCard
    keeper: Keeper
    drafter: Drafter | None


class Shelf:
    def __init__(self, options: Sequence[WorkerOptions], device: torch.device, tell: Callable[[Event], None]) -> None:
        self._options = {each.name: each for each in options}
        self._device = device
        self._tell = tell
        self._models: dict[str, Shelved] = {}  # the one used longest ago first
        self._open({each.name: each.revision for each in options})

    def __getitem__(self, name: str) -> Shelved:
        return self._models[name]

    def follow(self, revisions: Mapping[str, str]) -> None:
        """Takes the revisions that other workers serve, where the user has named none."""
        moved = {
            name: revision
            for name, revision in revisions.items()
            if self._options[name].revision is None and self[name].card.revision not in (None, revision)
        }
        for name, revision in moved.items():
            logger.info("Taking revision {} of {}, which the other workers serve", revision, name)
            self[name].drafter = None  # let go of its memory first
        self._open(moved)

    def measured(self) -> Measured:
        cards = {name: each.card for name, each in self._models.items()}
        return Measured(
            cards, {name: Stock(card.fingerprint, self[name].keeper.profile) for name, card in cards.items()}
        )

    def hold(self, name: str, layers: Layers, sharers: int, progress: Progress) -> Stage:
        self._models[name] = self._models.pop(name)
        *others, keeper = (each.keeper for each in self._models.values())
        if self._device.type == "cuda":
            _free_host(sum(other.uncopied_bytes for other in others), others)
        for other in others:
            other.offload(progress)
        if self._device.type == "cpu" and keeper.layers != layers:
            _free_host(keeper.profile.needs(layers), others)
        return keeper.hold(layers, sharers, progress)

    def _open(self, revisions: Mapping[str, str | None]) -> None:
        """Draft models stay on the device, so all are loaded before any model is told how much memory is free."""
        opened = []
        for name, revision in revisions.items():
            options = self._options[name]
            checkpoint = Checkpoint(options.model, revision, options.trust_remote_code)
            card = read_card(checkpoint)
            check_layer_count(options, options.model, card.layer_count)
            opened.append((options, checkpoint, card, load_drafter(options, self._device, card)))
        for options, checkpoint, card, drafter in opened:
            self._models[options.name] = Shelved(card, Keeper(checkpoint, options, self._device, self._tell), drafter)


def _free_host(needed: int, keepers: Sequence[Keeper]) -> None:
    """The kernel would sooner kill the worker than refuse it memory."""
    for keeper in keepers:
        if keeper.layers is not None and free_host_memory() < _HEADROOM * needed:
            logger.warning("Host memory is short, so {} will be loaded again when it is next wanted", keeper.name)
            keeper.drop()
