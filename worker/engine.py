"""The thread that owns the model: it loads each epoch's stage, and plays its rank's role."""

import gc
from collections.abc import Callable
from queue import SimpleQueue

import torch
from loguru import logger

from ..comm.coordinator_link import CoordinatorLink
from ..comm.frames import Survey
from ..comm.messages import WorkerState
from ..comm.ring import RingError
from ..pipeline.model.card import read_card
from ..pipeline.model.checkpoint import Checkpoint
from ..pipeline.model.stage import Stage, StageOptions, load_stage
from .epoch import Epoch, EpochEnded
from .events import CardRead, Event, Progress
from .options import WorkerError, WorkerOptions
from .player import Player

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
        self._player = Player(options, device, link, tell)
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
        if (options.stages or 1) > card.layer_count:
            raise WorkerError(f"{options.model} has {card.layer_count} layers, too few for --stages {options.stages}.")
        self._player.prepare(card)
        self._tell(CardRead(card))
        while True:
            epoch = self.epochs.get()
            try:
                stage = self._load(epoch, checkpoint)
                if epoch.ring is not None:
                    self._tell(Progress(epoch.assignment.epoch, "connecting", "waiting for the other stages"))
                    epoch.ring.connect()
                self._player.play(epoch, stage, card, Survey(stage.block_count, self._sequences, self._chunk))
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
