"""Holds the worker's one stage, and keeps it within the worker's memory."""

import gc
import time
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
from .events import Event, Holding
from .options import WorkerOptions

# Running sequences and prompt tokens in a step, by kind of device.
_BATCH_SIZE = {"cpu": 64, "cuda": 256}
_CHUNK_SIZE = {"cpu": 64, "cuda": 2048}
_CAUTION_SECONDS = 600  # after running out of memory, for which new epochs keep to smaller steps
_AFTER_NO_ROOM = 0.9  # of what did not fit


class Keeper:
    def __init__(
        self, checkpoint: Checkpoint, options: WorkerOptions, device: torch.device, tell: Callable[[Event], None]
    ) -> None:
        self._checkpoint = checkpoint
        self._tell = tell
        self._capped = options.max_memory is not None
        self._options = StageOptions(
            device,
            options.dtype,
            options.cache_tokens,
            options.quantize,
            sequences=options.batch_size or _BATCH_SIZE[device.type],
            chunk=options.chunk_size or _CHUNK_SIZE[device.type],
        )
        free = machine.free_memory(device)
        self.profile = measure(checkpoint, self._options, min(free, options.max_memory or free))
        self._stage: Stage | None = None
        self._halvings = 0
        self._cautious_until = 0.0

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
            raise
        finally:
            self._tell(Holding(layers if self._stage else None, self.profile))
        return self._stage

    def limits(self, stage: Stage) -> Survey:
        if time.monotonic() > self._cautious_until:
            self._halvings = 0
        sequences, chunk = (max(1, most >> self._halvings) for most in (self._options.sequences, self._options.chunk))
        return Survey(stage.block_count, sequences, chunk)

    def note_out_of_memory(self) -> None:
        self._halvings += 1
        self._cautious_until = time.monotonic() + _CAUTION_SECONDS
        _give_back_memory()


def _give_back_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
