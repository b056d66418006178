"""The thread that owns the model: it loads each epoch's stage, plays its rank's role, and outlives a failed step."""

import gc
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import SimpleQueue

import torch
from loguru import logger

from ..comm.coordinator_link import CoordinatorLink
from ..comm.frames import Span
from ..comm.messages import Layers, ModelCard, Welcome, WorkerState
from ..comm.ring import RingError
from ..pipeline.model.card import read_card
from ..pipeline.model.checkpoint import Checkpoint
from ..pipeline.model.errors import ModelError, NoRoom, is_out_of_memory, summary
from ..pipeline.model.stage import Stage
from .epoch import Epoch, EpochEnded
from .events import Event, Exit, Failed, Measured, Progress
from .keeper import Keeper
from .options import WorkerError, WorkerOptions
from .player import Player
from .watchdog import Watchdog

_LEAST_STEP_LIMIT = {"cpu": 30.0, "cuda": 120.0}  # a GPU may have to compile a kernel
_OVER_TYPICAL_STEP = 100


@dataclass(frozen=True)
class Preparation:
    """Layers to load ahead of a place."""

    layers: Layers
    dropped: threading.Event = field(default_factory=threading.Event)


class Engine:
    def __init__(
        self, options: WorkerOptions, device: torch.device, link: CoordinatorLink, tell: Callable[[Event], None]
    ) -> None:
        self.welcomes: SimpleQueue[Welcome] = SimpleQueue()
        self.tasks: SimpleQueue[Epoch | Preparation] = SimpleQueue()
        self.watchdog = Watchdog(options.step_timeout)
        self._options = options
        self._device = device
        self._player = Player(options, device, link, tell)
        self._tell = tell
        self._cores = torch.get_num_threads()

    def run(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        torch.set_num_threads(self._options.threads or self._cores)
        card, keeper = self._open(self._options.revision)
        served = self.welcomes.get().revision
        if served and card.revision not in (None, served) and self._options.revision is None:
            logger.info("Taking revision {}, which the other workers serve", served)
            card, keeper = self._open(served)
        gc.collect()
        gc.freeze()  # or every full collection would walk through the imported modules, and a failover has one
        self._tell(Measured(card, keeper.profile))
        while True:
            task = self.tasks.get()
            if isinstance(task, Preparation):
                self._prepare(task, keeper)
            elif failure := self._serve(task, keeper, card):
                self._tell(failure)  # the coordinator will end the epoch
            self.watchdog.rest()

    def _open(self, revision: str | None) -> tuple[ModelCard, Keeper]:
        options = self._options
        checkpoint = Checkpoint(options.model, revision, options.trust_remote_code)
        card = read_card(checkpoint)
        if (options.stages or 1) > card.layer_count:
            raise WorkerError(f"{options.model} has {card.layer_count} layers, too few for --stages {options.stages}.")
        if options.layers and options.layers[1] > card.layer_count:
            raise WorkerError(f"{options.model} has {card.layer_count} layers, so --layers can end there at most.")
        self._player.prepare(card)
        return card, Keeper(checkpoint, options, self._device, self._tell)

    def _prepare(self, task: Preparation, keeper: Keeper) -> None:
        def progress(state: WorkerState, detail: str) -> None:
            if task.dropped.is_set():
                raise EpochEnded
            self.watchdog.work(loading=True)
            self._tell(Progress(None, state, detail))

        try:
            keeper.hold(task.layers, 1, progress)
        except NoRoom as error:
            logger.warning("{}", error)
        except EpochEnded:
            pass
        self._tell(Progress(None, "spare"))

    def _serve(self, epoch: Epoch, keeper: Keeper, card: ModelCard) -> Failed | None:
        number, connected = epoch.assignment.epoch, False
        try:
            stage = self._load(epoch, keeper)
            self.watchdog.rest()
            if epoch.ring is not None:
                self._tell(Progress(number, "connecting", "waiting for the other stages"))
                epoch.ring.connect(lambda link: self._tell(Progress(number, "connecting", f"waiting for {link}")))
            connected = True
            return Failed(number, self._play(epoch, stage, keeper, card), own=True)
        except EpochEnded:
            return None
        except (RingError, NoRoom) as error:
            return Failed(number, str(error), own=not connected)

    def _load(self, epoch: Epoch, keeper: Keeper) -> Stage:
        place = epoch.assignment

        def progress(state: WorkerState, detail: str) -> None:
            epoch.check()
            self.watchdog.work(loading=True)
            self._tell(Progress(place.epoch, state, detail))

        epoch.check()
        first, end = place.layers
        logger.info(
            f"Epoch {place.epoch}: rank {place.rank} of {place.world_size}, layers {first} to {end - 1} "
            f"on {self._device}, prime {place.prime_ip}:{place.nccl_port}"
        )
        # Stages on one host work at the same time, so by default they share its cores.
        me = place.members[place.rank]
        neighbours = sum(member.address == me.address for member in place.members)
        torch.set_num_threads(self._options.threads or max(1, self._cores // neighbours))
        typical = keeper.profile.layer_seconds * (end - first) + keeper.profile.head_seconds
        self.watchdog.expected = max(_LEAST_STEP_LIMIT[self._device.type], _OVER_TYPICAL_STEP * typical)
        return keeper.hold(place.layers, sum(member.gpu_id == me.gpu_id for member in place.members), progress)

    def _play(self, epoch: Epoch, stage: Stage, keeper: Keeper, card: ModelCard) -> str:
        try:
            self._player.play(epoch, stage, card, keeper.limits(stage))
        except (EpochEnded, RingError, ModelError, WorkerError):
            raise
        except Exception as error:
            logger.exception("A step of epoch {} failed", epoch.assignment.epoch)
            cause, starved = summary(error), is_out_of_memory(error)
        # Out here the error has let go of the step's tensors.
        if starved:
            keeper.note_out_of_memory()
            return f"a step ran out of memory, so the next will be smaller ({cause})"
        if not _still_computes(stage, last=stage.layers[1] == card.layer_count):
            self._tell(Exit(f"its stage no longer computes ({cause})", failed=True, restart=True))
        return f"a step failed ({cause})"


def _still_computes(stage: Stage, last: bool) -> bool:
    """Tells a bad job from a bad worker. After some errors CUDA refuses all further work in the process."""
    inputs = torch.zeros(1, dtype=torch.long) if stage.layers[0] == 0 else torch.ones(1, stage.hidden_size)
    try:
        hidden = stage.forward([Span(0, 0, 1, [0])], inputs)
        (stage.logits(hidden) if last else hidden).cpu()
    except Exception:
        return False
    return True
