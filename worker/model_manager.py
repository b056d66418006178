"""The worker's models. One has the device, and the others' stages wait in host memory while there is room."""

import gc
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import msgspec
import torch
from loguru import logger

from ..comm.frames import RingLimits
from ..comm.messages import Identity, Layers, ModelMetadata, ModelStatus
from ..pipeline.checkpoint.checkpoint import Checkpoint
from ..pipeline.checkpoint.fingerprint import fingerprint, identify
from ..pipeline.errors import ModelError, ModelTooLarge, ShardLost
from ..pipeline.model.cache import free_host_memory
from ..pipeline.model.metadata import load_metadata, with_identity
from ..pipeline.model.precision import choose_precision, default_dtype, dtype_name
from ..pipeline.profile import measure
from ..pipeline.stage import Progress, Stage, StageOptions, load_stage
from . import events, machine
from .events import Event, Holding, Measured, Relaxed
from .options import WorkerOptions, check_layer_count
from .step_loop import DraftModelFactory, load_drafter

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
        except ModelTooLarge:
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

    def limits(self, stage: Stage) -> RingLimits:
        sequences, chunk = (max(1, most >> self._halvings) for most in (self._options.sequences, self._options.chunk))
        return RingLimits(stage.num_blocks, sequences, chunk)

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
        except (ModelTooLarge, ShardLost) as error:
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


_HEADROOM = 1.25  # host memory that must be free, for each byte about to be taken


@dataclass
class Shelved:
    metadata: ModelMetadata
    model_status: ModelStatus
    keeper: Keeper
    drafter: DraftModelFactory | None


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
            if options.revision is not None or self[name].metadata.revision in (None, revision):
                continue
            logger.info("Taking revision {} of {}, which the other workers serve", revision, name)
            try:
                moved[name] = Checkpoint(options.model, revision, options.trust_remote_code)
            except ModelError as error:
                # Its own may have the same files, as a fork's does. If not, the coordinator refuses it.
                logger.warning("Keeping revision {} of {}: {}", self[name].metadata.revision, name, error)
            else:
                self[name].drafter = None  # let go of its memory first
        self._open(moved)

    def measured(self) -> Measured:
        metadata_by_model = {name: each.metadata for name, each in self._models.items()}
        return Measured(metadata_by_model, {name: each.model_status for name, each in self._models.items()})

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
            metadata = load_metadata(checkpoint)
            check_layer_count(options, options.model, metadata.num_layers)
            dtype = choose_precision(checkpoint, options.dtype, self._device, options.quantize).dtype
            identity = msgspec.structs.replace(
                identify(checkpoint, self._say),
                dtype=dtype_name(dtype),
                quantize=options.quantize,
                activation_bits=options.activation_bits,
            )
            self._say("measuring the model")
            opened.append((options, checkpoint, metadata, identity, load_drafter(options, self._device, metadata)))
        for options, checkpoint, metadata, identity, drafter in opened:
            keeper = Keeper(checkpoint, options, self._device, self._tell)
            self._models[options.name] = self._shelved(checkpoint, metadata, identity, keeper, drafter)

    def _shelved(
        self,
        checkpoint: Checkpoint,
        metadata: ModelMetadata,
        exact: Identity,
        keeper: Keeper,
        drafter: DraftModelFactory | None,
    ) -> Shelved:
        """A dtype that the device would take anyway is the default, whether or not it was asked for.

        Such a worker can also serve beside one that had to ask for that dtype, as a CPU can beside a GPU in float32.
        """
        assert exact.dtype is not None
        is_default = exact.dtype == dtype_name(default_dtype(checkpoint, self._device))
        metadata = with_identity(metadata, msgspec.structs.replace(exact, dtype=None) if is_default else exact)
        model_status = ModelStatus(
            metadata.fingerprint,
            keeper.profile,
            dtype=exact.dtype,
            quantization=exact.quantize,
            activation_bits=exact.activation_bits,
            alias=fingerprint(exact) if is_default else None,
        )
        return Shelved(metadata, model_status, keeper, drafter)

    def _say(self, detail: str) -> None:
        self._tell(events.Progress(None, "starting", detail))


def _free_host(needed: int, keepers: Sequence[Keeper]) -> None:
    """The kernel would sooner kill the worker than refuse it memory."""
    for keeper in keepers:
        if keeper.layers is not None and free_host_memory() < _HEADROOM * needed:
            logger.warning("Host memory is short, so {} will be loaded again when it is next wanted", keeper.name)
            keeper.drop()
