"""The thread that owns the models: it loads each epoch's stage, runs the step loop, and survives a failed step."""

import gc
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from queue import SimpleQueue

import torch
from loguru import logger

from ..comm.frames import Span
from ..comm.messages import JoinResponse, Layers, WorkerState, without_keys
from ..comm.ring import RingError
from ..pipeline.backends.base import Platform
from ..pipeline.checkpoint.source import heartbeat
from ..pipeline.errors import ModelError, ModelTooLarge, ShardLost, is_out_of_memory, summary
from ..pipeline.stage import Stage
from .coordinator_client import CoordinatorClient
from .cores import count_threads
from .crashes import CrashRecord
from .devices import check_computes
from .epoch import Chore, Epoch, EpochEnded
from .events import Event, Exit, Failed, ModelRefused, Prepared, Progress, Refusal
from .model_manager import ManagedModel, ModelManager
from .opening import OpenedModel
from .options import WorkerError, WorkerOptions
from .step_loop import StepLoop
from .watchdog import Watchdog

_TIMEOUT_IN_STEPS = 100


@dataclass(frozen=True)
class Preparation:
    """Layers to load ahead of an assignment."""

    model: str
    layers: Layers
    dropped: threading.Event = field(default_factory=threading.Event)


@dataclass(frozen=True)
class Timing:
    """Nothing but a requested model's profile run."""

    model: str


class Closing:
    """A requested model is no longer wanted."""


Task = Epoch | Preparation | Timing | Closing


class Engine:
    _manager: ModelManager  # made and used by the engine thread

    def __init__(
        self,
        models: Sequence[WorkerOptions],
        platform: Platform,
        coordinator: CoordinatorClient,
        crashes: CrashRecord,
        tell: Callable[[Event], None],
    ) -> None:
        self.join_responses: SimpleQueue[JoinResponse] = SimpleQueue()
        self.tasks: SimpleQueue[Task] = SimpleQueue()
        self._models = models
        self._options = options = models[0]
        self.watchdog = Watchdog(options.step_timeout)
        self._platform = platform
        self._step_loop = StepLoop(options, platform, coordinator, tell)
        self._crashes = crashes
        self._tell = tell
        self._cores = torch.get_num_threads()
        self._requested: dict[str, OpenedModel] = {}  # replaced whole, since two threads read it
        self._epoch: Epoch | None = None  # of a requested model

    def run(self) -> None:
        self._platform.activate()
        torch.set_num_threads(self._options.threads or count_threads(self._cores))
        self._manager = manager = ModelManager(
            [each for each in self._models if each.model], self._platform, self._tell
        )
        if self._options.model:
            manager.adopt_revisions(self.join_responses.get().revisions)
        gc.collect()
        gc.freeze()  # or the full collection in a failover would walk all that has been imported and read
        self._tell(manager.measured())
        heartbeat.set(lambda: self.watchdog.work(loading=True))  # a load may wait minutes for the Hub's rate limit
        while True:
            (self._do if self._options.model else self._do_requested)(self.tasks.get(), manager)
            self.watchdog.idle()

    def add_model(self, opened: OpenedModel) -> None:
        """For the main thread, as `remove_model` is. The first task for the model begins with its profile run."""
        self._requested = self._requested | {opened.options.name: opened}

    def remove_model(self, name: str) -> None:
        """One that is being served is closed when its epoch ends, and any other at the latest between two steps."""
        if name not in self._requested:
            return
        self._requested = {other: opened for other, opened in self._requested.items() if other != name}
        self.tasks.put(Closing())
        if epoch := self._epoch:
            epoch.add_chore(Chore(lambda: self._manager.close_others(self._requested, in_use=epoch.model)))

    def _do(self, task: Task, manager: ModelManager) -> None:
        if isinstance(task, Preparation):
            self._prepare(task, manager)
        elif isinstance(task, Epoch) and (failure := self._serve(task, manager)):
            self._tell(failure)  # the coordinator will end the epoch

    def _do_requested(self, task: Task, manager: ModelManager) -> None:
        """Whatever goes wrong with a requested model becomes a refusal, and the worker goes on."""
        self._epoch = task if isinstance(task, Epoch) else None  # first, so that no `remove_model` is missed
        self.watchdog.work(loading=True)
        manager.close_others(self._requested)
        if isinstance(task, Closing):
            return
        try:
            if (opened := self._requested.get(task.model)) is None:
                raise ModelError("Its model is not open on this worker.")
            self._crashes.begin_load(task.model)
            if not manager.has(opened):
                torch.set_num_threads(self._options.threads or count_threads(self._cores))
                self._tell(manager.time(opened, lambda *_: self.watchdog.work(loading=True)))
            self._do(task, manager)
        except Exception as error:
            refusal = Refusal.of(error)
        else:
            self._crashes.end_load()
            return
        finally:
            self._epoch = None
        if opened is not None and self._requested.get(task.model) is opened:
            self._tell(ModelRefused(task.model, refusal))
        if isinstance(task, Epoch):
            self._tell(Failed(task.assignment.epoch, refusal.cause, own=True))
        elif isinstance(task, Preparation):
            self._tell(Progress(None, "spare"))
        gc.collect()  # outside the handler, where the traceback no longer holds what had been loaded
        try:
            self._platform.release_memory()
            check_computes(self._platform)
        except (RuntimeError, WorkerError):  # after some errors CUDA refuses all further work in the process
            self._tell(Exit(f"its device no longer computes ({refusal.cause})", failed=True, restart=True))
        else:
            self._crashes.end_load()

    def _prepare(self, task: Preparation, manager: ModelManager) -> None:
        try:
            manager.activate(task.model, task.layers, 1, self._start_loading(None, task.dropped))
            self._tell(Prepared(task.model, task.layers))
        except (ModelTooLarge, ShardLost) as error:
            logger.warning("{}", error)
        except EpochEnded:
            pass
        self._tell(Progress(None, "spare"))

    def _serve(self, epoch: Epoch, manager: ModelManager) -> Failed | None:
        number, connected = epoch.assignment.epoch, False
        try:
            stage = self._load(epoch, manager)
            self._crashes.end_load(succeeded=True)
            self.watchdog.idle()
            if epoch.ring is not None:
                self._tell(Progress(number, "connecting", "waiting for the other stages"))
                epoch.ring.connect(lambda link: self._tell(Progress(number, "connecting", f"waiting for {link}")))
            connected = True
            return Failed(number, self._run_steps(epoch, stage, manager[epoch.model]), own=True)
        except EpochEnded:
            return None
        except (RingError, ModelTooLarge, ShardLost) as error:
            # A relay's loss also ends the links of ranks that do not use it.
            may_be_relay = isinstance(error, RingError) and bool(epoch.assignment.relayed)
            return Failed(number, str(error), own=not connected and not may_be_relay)

    def _load(self, epoch: Epoch, manager: ModelManager) -> Stage:
        assignment, profile = epoch.assignment, manager[epoch.model].status.profile
        epoch.check()
        first, end = assignment.layers
        rank, store = f"{assignment.rank} of {assignment.world_size}", f"{assignment.prime_ip}:{assignment.nccl_port}"
        logger.info(
            f"Epoch {assignment.epoch}: rank {rank}, layers {first} to {end - 1} "
            f"of {without_keys(epoch.model)} on {self._platform.device}, prime {store}"
        )
        # Stages on one host work at the same time, so by default they share its cores.
        me = assignment.members[assignment.rank]
        others = [member for member in assignment.members if member is not me]
        torch.set_num_threads(self._options.threads or count_threads(self._cores, others))
        typical = profile.fixed_seconds + profile.mixed_layer_seconds * (end - first) + profile.head_seconds
        self.watchdog.min_limit = max(self._platform.min_step_timeout, _TIMEOUT_IN_STEPS * typical)
        on_device = sum(member.gpu_id == me.gpu_id for member in assignment.members)
        return manager.activate(
            epoch.model, assignment.layers, on_device, self._start_loading(assignment.epoch, epoch.ended)
        )

    def _start_loading(self, epoch: int | None, given_up: threading.Event) -> Callable[[WorkerState, str], None]:
        def progress(state: WorkerState, detail: str) -> None:
            if given_up.is_set():
                raise EpochEnded
            self.watchdog.work(loading=True)
            self._tell(Progress(epoch, state, detail))

        self.watchdog.work(loading=True)  # freeing the old stage can hang too, within NCCL
        return progress

    def _run_steps(self, epoch: Epoch, stage: Stage, model: ManagedModel) -> str:
        assignment, metadata = epoch.assignment, model.metadata
        try:
            self._step_loop.run(epoch, stage, metadata, model.limits(stage), model.draft)
        except ShardLost as error:
            cause, out_of_memory = str(error).rstrip("."), False
        except (EpochEnded, RingError, ModelError, WorkerError):
            raise
        except Exception as error:
            logger.exception("Epoch {}, rank {}: a step failed", assignment.epoch, assignment.rank)
            cause, out_of_memory = summary(error), is_out_of_memory(error)
        # Outside the handler, where the traceback no longer holds the step's tensors.
        if out_of_memory:
            model.halve_steps()
            return f"a step ran out of memory, so the next will be smaller ({cause})"
        if not _still_computes(stage, last=stage.layers[1] == metadata.num_layers):
            self._tell(Exit(f"its stage no longer computes ({cause})", failed=True, restart=True))
        return f"a step failed ({cause})"


def _still_computes(stage: Stage, last: bool) -> bool:
    """Tells a bad job from a bad worker. After some errors CUDA refuses all further work in the process."""
    inputs = torch.zeros(1, dtype=torch.long) if stage.layers[0] == 0 else torch.ones(1, stage.input_width)
    try:
        if stage.broken:  # it will be loaded anew, so only the device is in question
            return bool(torch.ones(1, device=stage.platform.device))
        hidden = stage.forward([Span(0, 0, 1, [0])], inputs)
        (stage.logits(hidden) if last else hidden).cpu()
    except Exception:
        return False
    return True
