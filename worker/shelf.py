"""The worker's models. One has the device, and the others' stages wait in host memory while there is room."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from loguru import logger
from msgspec.structs import replace

from ..comm.messages import Identity, Layers, ModelCard, Stock
from ..pipeline.model.cache import free_host_memory
from ..pipeline.model.card import describe, with_identity
from ..pipeline.model.checkpoint import Checkpoint
from ..pipeline.model.errors import ModelError
from ..pipeline.model.fingerprint import fingerprint, identify
from ..pipeline.model.precision import choose_precision, default_dtype, dtype_name
from ..pipeline.model.stage import Progress, Stage
from . import events
from .events import Event, Measured
from .keeper import Keeper
from .options import WorkerOptions, check_layer_count
from .player import Drafter, load_drafter

_HEADROOM = 1.25  # host memory that must be free, for each byte about to be taken


@dataclass
class Shelved:
    card: ModelCard
    stock: Stock
    keeper: Keeper
    drafter: Drafter | None


class Shelf:
    def __init__(self, options: Sequence[WorkerOptions], device: torch.device, tell: Callable[[Event], None]) -> None:
        self._options = {each.name: each for each in options}
        self._device = device
        self._tell = tell
        self._models: dict[str, Shelved] = {}  # the one used longest ago first
        self._open({each.name: Checkpoint(each.model, each.revision, each.trust_remote_code) for each in options})

    def __getitem__(self, name: str) -> Shelved:
        return self._models[name]

    def follow(self, revisions: Mapping[str, str]) -> None:
        """Takes the revisions that other workers serve, where the user has named none."""
        moved = {}
        for name, revision in revisions.items():
            options = self._options[name]
            if options.revision is not None or self[name].card.revision in (None, revision):
                continue
            logger.info("Taking revision {} of {}, which the other workers serve", revision, name)
            try:
                moved[name] = Checkpoint(options.model, revision, options.trust_remote_code)
            except ModelError as error:
                # Its own may have the same files, as a fork's does. If not, the coordinator refuses it.
                logger.warning("Keeping revision {} of {}: {}", self[name].card.revision, name, error)
            else:
                self[name].drafter = None  # let go of its memory first
        self._open(moved)

    def measured(self) -> Measured:
        cards = {name: each.card for name, each in self._models.items()}
        return Measured(cards, {name: each.stock for name, each in self._models.items()})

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

    def _open(self, checkpoints: Mapping[str, Checkpoint]) -> None:
        """Draft models stay on the device, so all are loaded before any model is told how much memory is free."""
        opened = []
        for name, checkpoint in checkpoints.items():
            options = self._options[name]
            card = describe(checkpoint)
            check_layer_count(options, options.model, card.layer_count)
            dtype = choose_precision(checkpoint, options.dtype, self._device, options.quantize).dtype
            identity = replace(
                identify(checkpoint, self._say),
                dtype=dtype_name(dtype),
                quantize=options.quantize,
                activation_bits=options.activation_bits,
            )
            self._say("measuring the model")
            opened.append((options, checkpoint, card, identity, load_drafter(options, self._device, card)))
        for options, checkpoint, card, identity, drafter in opened:
            keeper = Keeper(checkpoint, options, self._device, self._tell)
            self._models[options.name] = self._shelved(checkpoint, card, identity, keeper, drafter)

    def _shelved(
        self, checkpoint: Checkpoint, card: ModelCard, exact: Identity, keeper: Keeper, drafter: Drafter | None
    ) -> Shelved:
        """A dtype that the device would take anyway is the default, whether or not it was asked for.

        Such a worker can also serve beside one that had to ask for that dtype, as a CPU can beside a GPU in float32.
        """
        assert exact.dtype is not None
        is_default = exact.dtype == dtype_name(default_dtype(checkpoint, self._device))
        card = with_identity(card, replace(exact, dtype=None) if is_default else exact)
        stock = Stock(
            card.fingerprint,
            keeper.profile,
            dtype=exact.dtype,
            quantize=exact.quantize,
            activation_bits=exact.activation_bits,
            alias=fingerprint(exact) if is_default else None,
        )
        return Shelved(card, stock, keeper, drafter)

    def _say(self, detail: str) -> None:
        self._tell(events.Progress(None, "starting", detail))


def _free_host(needed: int, keepers: Sequence[Keeper]) -> None:
    """The kernel would sooner kill the worker than refuse it memory."""
    for keeper in keepers:
        if keeper.layers is not None and free_host_memory() < _HEADROOM * needed:
            logger.warning("Host memory is short, so {} will be loaded again when it is next wanted", keeper.name)
            keeper.drop()
