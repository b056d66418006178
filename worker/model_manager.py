"""The worker's models, with one stage of each. One has the device, and the others are offloaded while there is room."""

import dataclasses
import gc
import re
import threading
from collections.abc import Callable, Mapping, Sequence

from loguru import logger
from msgspec.structs import replace

from ..comm.frames import RingLimits
from ..comm.messages import Layers, ModelMetadata, ModelStatus, Profile, without_keys
from ..pipeline.backends.base import Platform
from ..pipeline.backends.cpu.platform import free_host_memory
from ..pipeline.checkpoint.checkpoint import Checkpoint
from ..pipeline.checkpoint.source import heartbeat
from ..pipeline.errors import ModelError, ModelTooLarge, ShardLost
from ..pipeline.mtp_head import left_out
from ..pipeline.profile import measure
from ..pipeline.sampling.grammar import forget_tokenizers
from ..pipeline.spec_decode.draft_model import DraftModelFactory, load_draft_model
from ..pipeline.stage import Progress, Stage, load_stage
from ..pipeline.tensor_parallel.executor import load_sharded_stage
from . import events
from .events import Event, Profiled, StageChanged, StepSizeReset, Timed
from .opening import (
    OpenedModel,
    describe_model,
    open_checkpoint,
    prepare_to_hold,
    read_model,
    reopen_checkpoint,
    stage_options,
)
from .options import WorkerOptions

_COMMIT = re.compile("[0-9a-f]{32,40}")  # the Hub's, or a bucket's digest
_HEADROOM = 1.25  # host memory that must be free, for each byte about to be taken
_BACKOFF_SECONDS = 600  # after running out of memory, for which it keeps to smaller steps or stages
_BACKOFF_SHARE = 0.9  # of the memory that a stage needed and did not get


class ModelManager:
    def __init__(self, options: Sequence[WorkerOptions], platform: Platform, tell: Callable[[Event], None]) -> None:
        self._options = {each.name: each for each in options}
        self._platform = platform
        self._tell = tell
        self._models: dict[str, ManagedModel] = {}  # least recently used first
        self._admitted: dict[str, OpenedModel] = {}  # those of them that were requested
        self._memory = 0  # that was free when no stage was last held
        self._open({each.name: open_checkpoint(each, each.revision) for each in options})

    def __getitem__(self, name: str) -> "ManagedModel":
        return self._models[name]

    def adopt_revisions(self, revisions: Mapping[str, str]) -> None:
        """Takes the revisions that other workers serve, where the user has named none."""
        moved = {}
        for name, revision in revisions.items():
            options = self._options.get(name)
            if options is None or options.revision is not None or self[name].metadata.revision in (None, revision):
                continue
            try:
                if not _COMMIT.fullmatch(revision):
                    raise ModelError("what the coordinator names is no commit")
                if self[name].runs_own_code:  # anyone can make a commit, by opening a pull request
                    raise ModelError(f"its own code runs here. To run the others' instead, pass --revision {revision}")
                logger.info("Taking revision {} of {}, which the other workers serve", revision, name)
                moved[name] = open_checkpoint(dataclasses.replace(options, trust_remote_code=False), revision)
            except ModelError as error:
                # Its own may have the same files, as a fork's does. If not, the coordinator refuses it.
                logger.warning("Keeping revision {} of {}: {}", self[name].metadata.revision, name, error)
            else:
                self[name].draft = None  # free its memory first
        self._open(moved)

    def has(self, opened: OpenedModel) -> bool:
        return self._admitted.get(opened.options.name) is opened

    def time(self, opened: OpenedModel, progress: Progress) -> Timed:
        """Takes on a requested model, with a profile run. It needs the device, so no step may be running."""
        options, estimated, others = opened.options, opened.status.profile, list(self._models.values())
        checkpoint = reopen_checkpoint(options, opened.identity, lambda _: heartbeat.get()())
        prepare_to_hold(checkpoint)
        self._clear_device(others, progress)
        if self._platform.uses_host_memory:
            _free_host_memory(max(estimated.layer_bytes), others)
        # A stage that is still held gives way when its memory is needed, so that memory counts as free.
        if all(other.status.held is None for other in others):
            self._memory = self._platform.free_memory()
        memory = estimated.memory if estimated.is_scaled else self._memory  # it may have been placed by that figure
        status = replace(opened.status, profile=self._measure(checkpoint, options, memory))
        model = ManagedModel(options, checkpoint, opened.metadata, status, None, self._platform, self._tell)
        self._models[options.name], self._admitted[options.name] = model, opened
        return Timed(options.name, opened, status, self._memory)

    def close_others(self, wanted: Mapping[str, OpenedModel], in_use: str | None = None) -> None:
        """Gives back all that is held of the requested models that are not among these."""
        unwanted = [name for name, each in self._admitted.items() if wanted.get(name) is not each and name != in_use]
        for name in unwanted:
            del self._admitted[name]
            self._models.pop(name).close()
        if unwanted:
            forget_tokenizers()
            gc.collect()
            self._platform.release_memory()

    def measured(self) -> Profiled:
        metadata = {name: model.metadata for name, model in self._models.items()}
        return Profiled(metadata, {name: model.status for name, model in self._models.items()})

    def activate(self, name: str, layers: Layers, num_stages_on_device: int, progress: Progress) -> Stage:
        """Offloads the other models, and loads or restores these layers of this one."""
        self._models[name] = self._models.pop(name)
        *others, model = self._models.values()
        self._clear_device(others, progress)
        if self._platform.uses_host_memory and model.status.held != layers:
            _free_host_memory(model.status.profile.as_loaded(layers).needs(layers), others)
        return model.load(layers, num_stages_on_device, progress)

    def _clear_device(self, models: Sequence["ManagedModel"], progress: Progress) -> None:
        if not self._platform.uses_host_memory:
            _free_host_memory(sum(model.bytes_to_offload for model in models), models)
        for model in models:
            model.offload(progress)

    def _open(self, checkpoints: Mapping[str, Checkpoint]) -> None:
        """Draft models stay on the device, so all are loaded before any model is told how much memory is free."""
        opened = []
        for name, checkpoint in checkpoints.items():
            options = self._options[name]
            metadata = read_model(checkpoint, options, self._platform, self._say)
            prepare_to_hold(checkpoint)
            self._say("measuring the model")
            opened.append((options, checkpoint, metadata, self._load_draft_model(options, metadata)))
        for options, checkpoint, metadata, draft in opened:
            profile = self._measure(checkpoint, options, self._platform.free_memory())
            described = describe_model(checkpoint, options, self._platform, metadata, profile)
            self._models[options.name] = ManagedModel(
                options, checkpoint, *described, draft, self._platform, self._tell
            )

    def _measure(self, checkpoint: Checkpoint, options: WorkerOptions, free: int) -> Profile:
        platform = self._platform
        return measure(checkpoint, stage_options(options, platform), options.usable(free), platform.num_shards)

    def _load_draft_model(self, options: WorkerOptions, metadata: ModelMetadata) -> DraftModelFactory | None:
        """Any worker may become rank 0, which drafts."""
        if options.draft_model is None:
            return None
        if not options.speculation:
            logger.warning("Not loading the draft model {}, because speculation is off", options.draft_model)
            return None
        logger.info("Loading the draft model {}", options.draft_model)
        checkpoint = Checkpoint(options.draft_model, trust_code=options.trust_remote_code)
        wanted = stage_options(options, self._platform)
        return load_draft_model(checkpoint, metadata, wanted, lambda _, detail: logger.debug(detail))

    def _say(self, detail: str) -> None:
        self._tell(events.Progress(None, "starting", detail))


class ManagedModel:
    """Holds the worker's one stage of a model, and keeps it within the worker's memory."""

    def __init__(
        self,
        options: WorkerOptions,
        checkpoint: Checkpoint,
        metadata: ModelMetadata,
        measured: ModelStatus,
        draft: DraftModelFactory | None,
        platform: Platform,
        tell: Callable[[Event], None],
    ) -> None:
        self.name = options.name
        self.label = without_keys(options.name)  # for people
        self.metadata = metadata
        self.draft = draft
        self.runs_own_code = checkpoint.runs_own_code
        self._measured = measured
        self._profile = measured.profile
        self._checkpoint = checkpoint
        self._platform = platform
        self._tell = tell
        self._capped = options.max_memory is not None
        self._options = stage_options(options, platform)
        self._stage: Stage | None = None
        self._offloaded = self._copied_to_host = False
        self._num_halvings = 0
        self._backoff: threading.Timer | None = None

    @property
    def status(self) -> ModelStatus:
        stage, draft = self._stage, self.draft  # read once, because the back-off timer's thread asks too
        notes = [f"Draft model: {note}" for note in draft.stage.slow_paths] if draft else []
        if stage and not stage.mtp_head and self._profile.lacks_room_for_mtp(stage.layers):
            notes.append(left_out("this stage has no memory to spare for it"))
        return replace(
            self._measured,
            profile=self._profile,
            held=stage.layers if stage else None,
            offloaded=self._offloaded,
            slow_paths=(stage or self._measured).slow_paths + notes,
        )

    @property
    def bytes_to_offload(self) -> int:
        """The host memory that an offload from a GPU would take. The copy is kept, so only the first takes any."""
        if self._stage is None or self._copied_to_host:
            return 0
        return self._profile.as_loaded(self._stage.layers).weight_bytes(self._stage.layers)

    def load(self, layers: Layers, num_stages_on_device: int, progress: Progress) -> Stage:
        self._drop_if_broken()
        if self._offloaded and self.status.held == layers:
            progress("loading", "back from host memory")
            self._move(offloaded=False)
        if self._stage is not None and self._stage.layers == layers:
            if layers[1] == self.metadata.num_layers and not self._platform.uses_host_memory:
                # Each epoch keeps a hidden state for every token of the cache, and there is no room for two such.
                self._platform.release_memory()
            return self._stage
        self.drop()  # the old weights must be gone before the new ones come
        profile, num_shards = self._profile, self._platform.num_shards
        room = profile.as_loaded(layers).max_cache_tokens(layers)
        options = dataclasses.replace(
            self._options, num_stages_on_device=num_stages_on_device, max_cache_tokens=room if self._capped else None
        )
        if profile.lacks_room_for_mtp(layers):
            options = dataclasses.replace(options, mtp=False)
        try:
            if num_shards > 1:
                self._stage = load_sharded_stage(self._checkpoint, layers, options, progress, num_shards)
            else:
                self._stage = load_stage(self._checkpoint, layers, options, progress)
        except ModelTooLarge:
            had_mtp = profile.as_loaded(layers).needs(layers) > profile.needs(layers)  # the layers alone may yet fit
            self._profile = replace(profile, memory=int((1 if had_mtp else _BACKOFF_SHARE) * profile.needs(layers)))
            self._start_backoff()
            raise
        finally:
            self._report()
        for note in self._stage.slow_paths:
            logger.warning("{}", note)
        return self._stage

    def offload(self, progress: Progress) -> None:
        self._drop_if_broken()
        if self._stage is not None and not self._offloaded:
            progress("loading", f"moving {self.label} to host memory")
            self._move(offloaded=True)

    def drop(self) -> None:
        if self._stage is not None:
            self._stage.close()
        self._stage, self._offloaded, self._copied_to_host = None, False, False
        self._report()
        self._release_memory()

    def close(self) -> None:
        if self._backoff is not None:
            self._backoff.cancel()
        if self._stage is not None:
            self._stage.close()

    def limits(self, stage: Stage) -> RingLimits:
        sizes = self._options.batch_size, self._options.chunk_size
        return RingLimits(stage.num_blocks, *(max(1, size >> self._num_halvings) for size in sizes))

    def halve_steps(self) -> None:
        """After one has run out of memory."""
        self._num_halvings += 1
        self._start_backoff()
        self._release_memory()

    def _drop_if_broken(self) -> None:
        if self._stage is not None and self._stage.broken:
            self.drop()

    def _move(self, offloaded: bool) -> None:
        """A stage for which there is no room is dropped. Loaded again, it sizes its cache to what is free by then."""
        assert self._stage is not None
        try:
            (self._stage.offload if offloaded else self._stage.restore)()
        except (ModelTooLarge, ShardLost) as error:
            logger.warning("{} {} will be loaded again.", error, self.label)
        else:
            logger.info("{} {} host memory", self.label, "waits in" if offloaded else "is back from")
            self._offloaded, self._copied_to_host = offloaded, True
            self._report()
            self._release_memory()
            return
        self.drop()  # outside the handler, where the traceback no longer holds the stage

    def _report(self) -> None:
        self._tell(StageChanged(self.name, self.status))

    def _release_memory(self) -> None:
        gc.collect()
        self._platform.release_memory()

    def _start_backoff(self) -> None:
        """It ends by itself, because what took the memory may have been one job, or another program."""
        if self._backoff is not None:
            self._backoff.cancel()
        self._backoff = threading.Timer(_BACKOFF_SECONDS, self._end_backoff)
        self._backoff.start()

    def _end_backoff(self) -> None:
        self._profile = self._measured.profile
        self._report()
        if self._num_halvings:
            self._num_halvings = 0
            self._tell(StepSizeReset(self.name))


def _free_host_memory(needed: int, models: Sequence[ManagedModel]) -> None:
    """Linux would kill the worker rather than refuse it memory."""
    for model in models:
        if model.status.held is not None and free_host_memory() < _HEADROOM * needed:
            logger.warning("Host memory is short, so {} will be loaded again when it is next wanted", model.label)
            model.drop()
