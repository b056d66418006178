"""The thread that owns the model: it loads each epoch's stage, and plays its rank's role."""

import gc
from collections.abc import Callable
from queue import SimpleQueue

import torch
from loguru import logger

from ..comm.coordinator_link import CoordinatorLink
from ..comm.frames import BLOCK_SIZE, Survey
from ..comm.messages import Capacity, ModelCard, WorkerState
from ..comm.ring import RingError
from ..pipeline.head import Head
from ..pipeline.model.card import read_card
from ..pipeline.model.checkpoint import Checkpoint
from ..pipeline.model.stage import Stage, StageOptions, load_stage
from ..pipeline.scheduler import Limits, Scheduler
from . import roles
from .epoch import Epoch, EpochEnded
from .events import CardRead, Event, Progress
from .options import WorkerError, WorkerOptions
from .outbox import Outbox
from .threads import start_thread

# Running sequences and prompt tokens in a step, by kind of device.
_BATCH_SIZE = {"cpu": 64, "cuda": 256}
_CHUNK_SIZE = {"cpu": 64, "cuda": 2048}


class Engine:
    def __init__(
        self, options: WorkerOptions, device: torch.device, link: CoordinatorLink, tell: Callable[[Event], None]
    ) -> None:
        self.epochs: SimpleQueue[Epoch] = SimpleQueue()
        self._options = options
        self._device = device
        self._link = link
        self._tell = tell
        self._sequences = options.batch_size or _BATCH_SIZE[device.type]
        self._chunk = options.chunk_size or _CHUNK_SIZE[device.type]
        self._cores = torch.get_num_threads()
        self._loaded: dict[tuple[int, int], Stage] = {}  # one at most, kept for an epoch with the same layers

    def run(self) -> None:
        options = self._options
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        checkpoint = Checkpoint(options.model)
        card = read_card(checkpoint)
        if options.stages > card.layer_count:
            raise WorkerError(f"{options.model} has {card.layer_count} layers, too few for --stages {options.stages}.")
        self._tell(CardRead(card))
        while True:
            epoch = self.epochs.get()
            try:
                self._play(epoch, self._load(epoch, checkpoint), card)
            except EpochEnded:
                pass
            except RingError as error:
                # Only the coordinator can tell who is to blame. It will end the epoch.
                self._tell(Progress(epoch.assignment.epoch, "failed", str(error)))

    def _load(self, epoch: Epoch, checkpoint: Checkpoint) -> Stage:
        place = epoch.assignment

        def progress(state: WorkerState, detail: str) -> None:
            epoch.check()
            self._tell(Progress(place.epoch, state, detail))

        epoch.check()
        logger.info(
            f"Epoch {place.epoch}: rank {place.rank} of {place.world_size}, layers {place.layers[0]} to "
            f"{place.layers[1] - 1} on {self._device}, prime {place.prime_ip}:{place.nccl_port}"
        )
        # Stages on one host work at the same time, so by default they share its cores.
        me = place.members[place.rank]
        neighbours = sum(member.address == me.address for member in place.members)
        torch.set_num_threads(self._options.threads or max(1, self._cores // neighbours))
        if place.layers not in self._loaded:
            self._loaded.clear()
            gc.collect()  # the old weights must be gone before the new ones come
            options = StageOptions(
                self._device,
                self._options.dtype,
                self._options.cache_tokens,
                self._options.quantize,
                sequences=self._sequences,
                chunk=self._chunk,
                sharers=sum(member.gpu_id == me.gpu_id for member in place.members),
            )
            self._loaded[place.layers] = load_stage(checkpoint, place.layers, options, progress)
        return self._loaded[place.layers]

    def _play(self, epoch: Epoch, stage: Stage, card: ModelCard) -> None:
        place = epoch.assignment
        if epoch.ring is not None:
            self._tell(Progress(place.epoch, "connecting", "waiting for the other stages"))
            epoch.ring.connect()
        smallest = roles.survey(epoch, Survey(stage.block_count, self._sequences, self._chunk))
        tail = self._tail(epoch, stage, card, smallest.blocks) if place.rank == place.world_size - 1 else None
        if place.rank > 0:
            self._tell(Progress(place.epoch, "ready"))
            roles.follow(epoch, stage, tail)
        limits = Limits(smallest.blocks, smallest.sequences, smallest.chunk, depth=place.world_size)
        self._tell(Progress(place.epoch, "ready", capacity=Capacity(limits.sequences, limits.blocks * BLOCK_SIZE)))
        roles.lead(epoch, stage, Scheduler(limits), tail)

    def _tail(self, epoch: Epoch, stage: Stage, card: ModelCard, blocks: int) -> roles.Tail:
        outbox = Outbox(epoch.assignment.epoch, self._link.deliver, epoch.ended)
        start_thread("outbox", outbox.run, self._tell)
        return roles.Tail(Head(stage.logits, card, blocks), outbox)
