"""The worker's side of a sharded stage: it starts the shard processes, and takes them through each step.

Shards that are out of step cannot recover, so any error ends the processes, and the stage is loaded anew.
"""

import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import Pipe, wait
from queue import Empty, SimpleQueue

import torch
from torch import Tensor

from ...comm.frames import Span
from ...comm.messages import Layers
from ..backends.ops import to_device
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.fingerprint import identify
from ..errors import ShardLost, summary
from ..stage import LocalStage, Progress, StageOptions, download_mtp_head, downloaded
from .fork_server import ForkedProcess, start_process
from .group import ShardGroup
from .shard import Busy, Connect, Forward, Load, Message, Offload, Ready, run_shard
from .sharding import shard_model

_LOADING_SECONDS = 300.0  # between two signs of progress, in which a GPU may compile all its kernels
_TICK_SECONDS = 0.5


def load_sharded_stage(
    checkpoint: Checkpoint, layers: Layers, options: StageOptions, progress: Progress, num_shards: int
) -> "ShardedStage":
    """As `load_stage`, on so many devices from `options.device` upwards. The tensors are downloaded once, first."""
    backend = options.create_backend(checkpoint, num_shards)
    group = ShardGroup(0, backend.platform)
    with downloaded(
        checkpoint, lambda each: shard_model(backend.build_model(each), group), layers, options, progress
    ) as weights:
        mtp = download_mtp_head(checkpoint, weights, backend, layers, options, progress)
        executor = ShardExecutor(checkpoint, group, layers, options)
        with executor.guard():
            local = LocalStage(weights, backend, layers, options, progress, mtp)
            return ShardedStage(local, executor, lambda: progress("loading", "the other shards"))


class ShardedStage:
    """A `Stage` that wraps shard 0's, and has the other shards do whatever that one does."""

    def __init__(self, local: LocalStage, executor: "ShardExecutor", tick: Callable[[], None] = lambda: None) -> None:
        """Waits for the other shards to load. `tick` may raise to give up."""
        others = executor.connect(tick)
        self.local, self.executor = local, executor
        self.layers, self.platform, self.input_width = local.layers, local.platform, local.input_width
        self.logits, self.cache_shape, self.mtp_head = local.logits, local.cache_shape, local.mtp_head
        self.sampler = local.sampler
        self.num_blocks = min(local.num_blocks, *(other.num_blocks for other in others))
        self.min_free_memory = min(other.free_memory for other in others)
        notes = [*local.slow_paths, *(note for other in others for note in other.slow_paths)]
        self.slow_paths = list(dict.fromkeys(notes))
        weakref.finalize(self, executor.monitor.stop)

    @property
    def broken(self) -> bool:
        return self.executor.monitor.failure is not None

    def forward(self, spans: Sequence[Span], inputs: Tensor) -> Tensor:
        batch = self.local.prepare(spans, inputs)
        with torch.inference_mode():
            hidden = to_device(inputs, batch.device)
            if not hidden.is_floating_point():  # only shard 0 has the embedding
                hidden = self.local.model.fast_embed(hidden, batch.positions)[:, : self.input_width]
            hidden = hidden.float().contiguous()
        with self.executor.forward(spans, hidden):
            return self.local.run_layers(batch, hidden)

    def check(self) -> None:
        self.executor.monitor.check()

    def offload(self) -> None:
        with self.executor.alongside(Offload(undo=False)):
            self.local.offload()

    def restore(self) -> None:
        with self.executor.alongside(Offload(undo=True)):
            self.local.restore()

    def close(self) -> None:
        self.executor.close()


class ShardExecutor:
    def __init__(
        self,
        checkpoint: Checkpoint,
        group: ShardGroup,
        layers: Layers,
        options: StageOptions,
        is_dummy: bool = False,
    ) -> None:
        """The shard processes start to load at once."""
        self._group = group
        identity = None if is_dummy else identify(checkpoint)
        self.processes = _start(group.size - 1)
        self.monitor = _Monitor(self.processes, group)
        with self.guard():
            for rank, process in enumerate(self.processes, 1):
                load = Load(
                    model=checkpoint.name,
                    commit=checkpoint.commit,
                    trust_code=checkpoint.trust_code,
                    max_model_len=checkpoint.max_model_len,
                    adapter=checkpoint.adapter.pinned if checkpoint.adapter else None,
                    allowed=checkpoint.allowed,
                    identity=identity,
                    layers=layers,
                    options=replace(options, device=group.platform.shard_device(rank)),
                    rank=rank,
                    num_shards=group.size,
                    num_threads=self._threads_each(),
                )
                process.connection.send(load)

    def connect(self, tick: Callable[[], None]) -> list[Ready]:
        loaded = self._await_ready(tick)
        with self.guard():
            access = self._group.host()
            self._send(Connect(access, {name: value for name, value in os.environ.items() if "NCCL_" in name}))
            self._group.connect(access)
        return loaded

    @contextmanager
    def forward(self, spans: Sequence[Span], hidden: Tensor) -> Iterator[None]:
        """Surrounds shard 0's own forward pass."""
        self._send(Forward(list(spans), self._threads_each()))
        with self.guard(), self._share_of_threads(), self._group.stepping():
            with torch.inference_mode():
                self._group.broadcast(hidden)
            yield

    @contextmanager
    def alongside(self, message: Message) -> Iterator[None]:
        """The other shards act on the message while shard 0 does its own part."""
        with self.guard():
            self._send(message)
            yield
            self._await_ready()

    def close(self) -> None:
        self.monitor.stop()
        self.monitor.thread.join()

    @contextmanager
    def guard(self) -> Iterator[None]:
        """An error within it ends the shard processes."""
        try:
            self.monitor.check()
            yield
            self.monitor.check()  # after an abort, NCCL's all-reduces return garbage
        except BaseException as error:
            self.close()
            if not isinstance(self.monitor.failure, _Stopped):  # that failure is the cause, and this error its effect
                self.monitor.check()
            if isinstance(error, ConnectionError):
                raise ShardLost(f"A shard process of the stage is gone ({summary(error)}).") from error
            raise

    def _send(self, message: Message) -> None:
        with self.guard(), self._group.waiting():
            for process in self.processes:
                process.connection.send(message)

    def _await_ready(self, tick: Callable[[], None] = lambda: None) -> list[Ready]:
        answers: list[Ready] = []
        with self.guard():
            while len(answers) < len(self.processes):
                with self._group.waiting(_LOADING_SECONDS):
                    while (reply := self.monitor.reply(1.0)) is None:
                        tick()
                answers += [reply] if isinstance(reply, Ready) else []
        return answers

    def _threads_each(self) -> int:
        return max(1, torch.get_num_threads() // self._group.size)

    @contextmanager
    def _share_of_threads(self) -> Iterator[None]:
        """The head runs while the other shards are idle, so it gets all the threads back."""
        threads = torch.get_num_threads()
        if threads == 1 or self._group.platform.is_async:
            yield
            return
        torch.set_num_threads(self._threads_each())
        try:
            yield
        finally:
            torch.set_num_threads(threads)


def _start(count: int) -> list[ForkedProcess]:
    processes: list[ForkedProcess] = []
    try:
        while len(processes) < count:
            processes.append(start_process(run_shard))
    except (EOFError, OSError) as error:
        for process in processes:
            process.kill()
        raise ShardLost(f"A shard process for the stage could not be started ({summary(error)}).") from error
    return processes


class _Monitor:
    """Reads the shard processes' replies. At the first failure it ends them all, which unblocks the engine."""

    def __init__(self, processes: list[ForkedProcess], group: ShardGroup) -> None:
        self.failure: Exception | None = None  # set before the group is aborted
        self._processes = list(processes)
        self._group = group
        self._replies: SimpleQueue[Busy | Ready | None] = SimpleQueue()
        self._stopped, self._stopper = Pipe(duplex=False)
        self.thread = threading.Thread(target=self._run, name="shard monitor", daemon=True)
        self.thread.start()

    def check(self) -> None:
        if self.failure is not None:
            # A copy, because the traceback of a kept error would keep the stage's weights.
            raise type(self.failure)(*self.failure.args)

    def reply(self, seconds: float) -> Busy | Ready | None:
        self.check()
        with suppress(Empty):
            return self._replies.get(timeout=seconds)
        return None

    def stop(self) -> None:
        """Has the processes ended. It does not wait, so a finalizer may call it."""
        self._stopper.close()

    def _run(self) -> None:
        self.failure = self._await_failure()
        for process in self._processes:
            process.kill()
        self._group.abort()
        self._replies.put(None)

    def _await_failure(self) -> Exception:
        while True:
            ready = wait([self._stopped, *(process.connection for process in self._processes)], _TICK_SECONDS)
            for rank, process in enumerate(self._processes, 1):
                if process.connection in ready and (failure := self._receive(rank, process)):
                    return failure
            if self._stopped in ready:
                return _Stopped("The shard processes of the stage have been ended.")
            # Counted and not read from a clock, which would run on while the whole worker is stopped.
            if not ready and (countdown := self._group.countdown):
                countdown.seconds -= _TICK_SECONDS
                if countdown.seconds < 0:
                    return ShardLost("A shard process of the stage stopped answering.")

    def _receive(self, rank: int, process: ForkedProcess) -> Exception | None:
        try:
            message: Busy | Ready | Exception = process.connection.recv()
        except (EOFError, OSError):
            self._processes.remove(process)
            code = process.kill() or 0
            ended = f"was killed by {signal.Signals(-code).name}" if code < 0 else "exited"
            return ShardLost(f"The process with shard {rank} of the stage {ended}.")
        if isinstance(message, Exception):
            return message
        self._replies.put(message)
        return None


class _Stopped(ShardLost):
    """The shard processes did nothing wrong."""
