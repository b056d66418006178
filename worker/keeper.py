"""Holds the worker's one stage of a model, and keeps it within the worker's memory."""

import gc
import threading
from collections.abc import Callable
from dataclasses import replace

import msgspec
import torch
from loguru import logger

from ..comm.frames import Survey
from ..comm.messages import Layers
from ..pipeline.model.checkpoint import Checkpoint
from ..pipeline.model.errors import HelperLost, NoRoom
from ..pipeline.model.profile import measure
from ..pipeline.model.stage import Progress, Stage, StageOptions, load_stage
from . import machine
from .events import Event, Holding, Relaxed
from .options import WorkerOptions

# Running sequences and prompt tokens in a step, by kind of device.
_BATCH_SIZE = {"cpu": 64, "cuda": 256}
_CHUNK_SIZE = {"cpu": 64, "cuda": 2048}
_CAUTION_SECONDS = 600  # after running out of memory, for which it keeps to smaller steps or stages
_AFTER_NO_ROOM = 0.9  # of what did not fit


def stage_options(options: WorkerOptions, device: torch.device) -> StageOptions:
    sequences, chunk = options.batch_size or _BATCH_SIZE[device.type], options.chunk_size or _CHUNK_SIZE[device.type]
    return StageOptions(
        device,
        options.dtype,
        options.cache_tokens,
        options.quantize,
        sequences=sequences,
        chunk=chunk,
        tensor_parallel=options.tensor_parallel,
    )


class Keeper:
    def __init__(
        self, checkpoint: Checkpoint, options: WorkerOptions, device: torch.device, tell: Callable[[Event], None]
    ) -> None:
        self.name = options.name
        self._checkpoint = checkpoint
        self._tell = tell
        self._capped = options.max_memory is not None
        self._options = stage_options(options, device)
        free = machine.free_memory(device)
        self.profile = self._measured = measure(checkpoint, self._options, min(free, options.max_memory or free))
        self._stage: Stage | None = None
        self._offloaded = self._copied = False
        self._halvings = 0
        self._caution: threading.Timer | None = None

    @property
    def layers(self) -> Layers | None:
        stage = self._stage  # once, for the timer's thread asks too
        return stage.layers if stage else None

    @property
    def uncopied_bytes(self) -> int:
        """The host memory that an offload from a GPU would take. The copy is kept, so only the first takes any."""
        return 0 if self.layers is None or self._copied else self.profile.weight_bytes(self.layers)

    def hold(self, layers: Layers, sharers: int, progress: Progress) -> Stage:
        self._drop_if_broken()
        if self._offloaded and self.layers == layers:
            progress("loading", "back from host memory")
            self._move(offloaded=False)
        if self._stage is not None and self.layers == layers:
            return self._stage
        self.drop()  # the old weights must be gone before the new ones come
        profile = self.profile
        room = (profile.memory - profile.weight_bytes(layers)) // profile.cache_bytes(layers)
        options = replace(self._options, sharers=sharers, most_tokens=room if self._capped else None)
        try:
            self._stage = load_stage(self._checkpoint, layers, options, progress)
        except NoRoom:
            self.profile = msgspec.structs.replace(profile, memory=int(_AFTER_NO_ROOM * profile.needs(layers)))
            self._relax_later()
            raise
        finally:
            self._report()
        return self._stage

    def offload(self, progress: Progress) -> None:
        self._drop_if_broken()
        if self._stage is not None and not self._offloaded:
            progress("loading", f"moving {self.name} to host memory")
            self._move(offloaded=True)

    def drop(self) -> None:
        if self._stage is not None:
            self._stage.close()
        self._stage, self._offloaded, self._copied = None, False, False
        self._report()
        _give_back_memory()

    def limits(self, stage: Stage) -> Survey:
        sequences, chunk = (max(1, most >> self._halvings) for most in (self._options.sequences, self._options.chunk))
        return Survey(stage.block_count, sequences, chunk)

    def note_out_of_memory(self) -> None:
        self._halvings += 1
        self._relax_later()
        _give_back_memory()

    def _drop_if_broken(self) -> None:
        if self._stage is not None and self._stage.broken:
            self.drop()

    def _move(self, offloaded: bool) -> None:
        """A stage for which there is no room is dropped. Loaded again, it sizes its cache to what is free by then."""
        assert self._stage is not None
        try:
            if offloaded:
                self._stage.offload()
            else:
                self._stage.restore()
        except (NoRoom, HelperLost) as error:
            logger.warning("{} {} will be loaded again.", error, self.name)
        else:
            logger.info("{} {} host memory", self.name, "waits in" if offloaded else "is back from")
            self._offloaded, self._copied = offloaded, True
            self._report()
            _give_back_memory()
            return
        self.drop()  # out here the error has let go of the stage

    def _report(self) -> None:
        self._tell(Holding(self.name, self.layers, self._offloaded, self.profile))

    def _relax_later(self) -> None:
        """What took the memory may have been one job, or another program."""
        if self._caution is not None:
            self._caution.cancel()
        self._caution = threading.Timer(_CAUTION_SECONDS, self._relax)
        self._caution.start()

    def _relax(self) -> None:
        self.profile = self._measured
        self._report()
        if self._halvings:
            self._halvings = 0
            self._tell(Relaxed(self.name))


def _give_back_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch._C._host_emptyCache()  # or the pinned copy of a dropped stage would stay in torch's hands
