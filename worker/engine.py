"""The thread that owns the models: it loads each epoch's stage, plays its rank's role, and outlives a failed step."""

import gc
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from queue import SimpleQueue

import torch
from loguru import logger

from ..comm.coordinator_link import CoordinatorLink
from ..comm.frames import Span
from ..comm.messages import JoinResponse, Layers, WorkerState
from ..comm.ring import RingError
from ..pipeline.checkpoint.source import heartbeat
from ..pipeline.errors import ModelError, ModelTooLarge, ShardLost, is_out_of_memory, summary
from ..pipeline.stage import Stage
from .cores import count_threads
from .epoch import Epoch, EpochEnded
from .events import Event, Exit, Failed, Progress
from .model_manager import Shelf, Shelved
from .options import WorkerError, WorkerOptions
from .step_loop import StepLoop
from .watchdog import Watchdog

_LEAST_STEP_LIMIT = {"cpu": 30.0, "cuda": 120.0}  # a GPU may have to compile a kernel
_OVER_TYPICAL_STEP = 100


@dataclass(frozen=True)
class Preparation:
    """Layers to load ahead of a place."""

    model: str
    layers: Layers
    dropped: threading.Event = field(default_factory=threading.Event)


class Engine:
    def __init__(
        self,
        models: Sequence[WorkerOptions],
        device: torch.device,
        link: CoordinatorLink,
        tell: Callable[[Event], None],
    ) -> None:
        self.welcomes: SimpleQueue[JoinResponse] = SimpleQueue()
        self.tasks: SimpleQueue[Epoch | Preparation] = SimpleQueue()
        self._models = models
        self._options = options = models[0]
        self.watchdog = Watchdog(options.step_timeout)
        self._device = device
        self._step_loop = StepLoop(options, device, link, tell)
        self._tell = tell
        self._cores = torch.get_num_threads()

    def run(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        torch.set_num_threads(self._options.threads or count_threads(self._cores))
        shelf = Shelf(self._models, self._device, self._tell)
        shelf.follow(self.welcomes.get().revisions)
        gc.collect()
        gc.freeze()  # what has been imported and read since the start: a failover has a full collection
        self._tell(shelf.measured())
        heartbeat.set(lambda: self.watchdog.work(loading=True))  # a load may wait minutes for the Hub's rate limit
        while True:
            task = self.tasks.get()
            if isinstance(task, Preparation):
                self._prepare(task, shelf)
            elif failure := self._serve(task, shelf):
                self._tell(failure)  # the coordinator will end the epoch
            self.watchdog.rest()

    def _prepare(self, task: Preparation, shelf: Shelf) -> None:
        try:
            shelf.hold(task.model, task.layers, 1, self._start_loading(None, task.dropped))
        except (ModelTooLarge, ShardLost) as error:
            logger.warning("{}", error)
        except EpochEnded:
            pass
        self._tell(Progress(None, "spare"))

    def _serve(self, epoch: Epoch, shelf: Shelf) -> Failed | None:
        number, connected = epoch.assignment.epoch, False
        try:
            stage = self._load(epoch, shelf)
            self.watchdog.rest()
            if epoch.ring is not None:
                self._tell(Progress(number, "connecting", "waiting for the other stages"))
                epoch.ring.connect(lambda link: self._tell(Progress(number, "connecting", f"waiting for {link}")))
            connected = True
            return Failed(number, self._play(epoch, stage, shelf[epoch.model]), own=True)
        except EpochEnded:
            return None
        except (RingError, ModelTooLarge, ShardLost) as error:
            return Failed(number, str(error), own=not connected)

    def _load(self, epoch: Epoch, shelf: Shelf) -> Stage:
        place, profile = epoch.assignment, shelf[epoch.model].keeper.profile
        epoch.check()
        first, end = place.layers
        logger.info(
            f"Epoch {place.epoch}: rank {place.rank} of {place.world_size}, layers {first} to {end - 1} "
            f"of {epoch.model} on {self._device}, prime {place.prime_ip}:{place.nccl_port}"
        )
        # Stages on one host work at the same time, so by default they share its cores.
        me = place.members[place.rank]
        others = [member for member in place.members if member is not me]
        torch.set_num_threads(self._options.threads or count_threads(self._cores, others))
        typical = profile.layer_seconds * (end - first) + profile.head_seconds
        self.watchdog.expected = max(_LEAST_STEP_LIMIT[self._device.type], _OVER_TYPICAL_STEP * typical)
        sharers = sum(member.gpu_id == me.gpu_id for member in place.members)
        return shelf.hold(epoch.model, place.layers, sharers, self._start_loading(place.epoch, epoch.ended))

    def _start_loading(self, epoch: int | None, given_up: threading.Event) -> Callable[[WorkerState, str], None]:
        def progress(state: WorkerState, detail: str) -> None:
            if given_up.is_set():
                raise EpochEnded
            self.watchdog.work(loading=True)
            self._tell(Progress(epoch, state, detail))

        self.watchdog.work(loading=True)  # letting go of the old stage can hang too, within NCCL
        return progress

    def _play(self, epoch: Epoch, stage: Stage, model: Shelved) -> str:
        place, metadata, keeper = epoch.assignment, model.metadata, model.keeper
        try:
            self._step_loop.run(epoch, stage, metadata, keeper.limits(stage), model.drafter)
        except ShardLost as error:
            cause, starved = str(error).rstrip("."), False
        except (EpochEnded, RingError, ModelError, WorkerError):
            raise
        except Exception as error:
            logger.exception("Epoch {}, rank {}: a step failed", place.epoch, place.rank)
            cause, starved = summary(error), is_out_of_memory(error)
        # Out here the error has let go of the step's tensors.
        if starved:
            keeper.note_out_of_memory()
            return f"a step ran out of memory, so the next will be smaller ({cause})"
        if not _still_computes(stage, last=stage.layers[1] == metadata.num_layers):
            self._tell(Exit(f"its stage no longer computes ({cause})", failed=True, restart=True))
        return f"a step failed ({cause})"


def _still_computes(stage: Stage, last: bool) -> bool:
    """Tells a bad job from a bad worker. After some errors CUDA refuses all further work in the process."""
    inputs = torch.zeros(1, dtype=torch.long) if stage.layers[0] == 0 else torch.ones(1, stage.hidden_size)
    try:
        if stage.broken:  # it will be loaded anew, so only the device is in question
            return bool(torch.ones(1, device=stage.device))
        hidden = stage.forward([Span(0, 0, 1, [0])], inputs)
        (stage.logits(hidden) if last else hidden).cpu()
    except Exception:
        return False
    return True
