"""Holds the worker's one stage, and keeps it within the worker's memory."""

import gc
import threading
from collections.abc import Callable
from dataclasses import replace

import msgspec
import torch

from ..comm.frames import Survey
from ..comm.messages import Layers
from ..pipeline.model.checkpoint import Checkpoint
from ..pipeline.model.errors import NoRoom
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
        self._checkpoint = checkpoint
        self._tell = tell
        self._capped = options.max_memory is not None
        self._options = stage_options(options, device)
        free = machine.free_memory(device)
        self.profile = self._measured = measure(checkpoint, self._options, min(free, options.max_memory or free))
        self._stage: Stage | None = None
        self._halvings = 0
        self._caution: threading.Timer | None = None

    def hold(self, layers: Layers, sharers: int, progress: Progress) -> Stage:
        if self._stage is not None and self._stage.layers == layers:
            return self._stage
        self._stage = None
        self._tell(Holding(None, self.profile))
        _give_back_memory()  # the old weights must be gone before the new ones come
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
            self._tell(Holding(layers if self._stage else None, self.profile))
        return self._stage

    def limits(self, stage: Stage) -> Survey:
        sequences, chunk = (max(1, most >> self._halvings) for most in (self._options.sequences, self._options.chunk))
        return Survey(stage.block_count, sequences, chunk)

    def note_out_of_memory(self) -> None:
        self._halvings += 1
        self._relax_later()
        _give_back_memory()

    def _relax_later(self) -> None:
        """What took the memory may have been one job, or another program."""
        if self._caution is not None:
            self._caution.cancel()
        self._caution = threading.Timer(_CAUTION_SECONDS, self._relax)
        self._caution.start()

    def _relax(self) -> None:
        self.profile, stage = self._measured, self._stage
        self._tell(Holding(stage.layers if stage else None, self.profile))
        if self._halvings:
            self._halvings = 0
            self._tell(Relaxed())


def _give_back_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
