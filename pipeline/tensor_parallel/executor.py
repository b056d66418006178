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
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...comm.frames import Span
from ...comm.messages import Layers
from ...comm.table_deltas import TableDeltas
from ..backends.base import Peers, Value, dtype_name
from ..backends.ops import positions_of, to_device
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.fingerprint import identify
from ..errors import ShardLost, summary
from ..stage import LocalStage, Progress, StageOptions, download_mtp_head, downloaded
from .fork_server import ForkedProcess, start_process
from .group import ShardGroup
from .shard import Busy, Capture, Connect, Forward, Load, Message, Offload, Ready, Reply, Vote, run_shard
from .sharding import shard_model

_LOADING_SECONDS = 300.0  # between two signs of progress, in which a GPU may compile all its kernels
_TICK_SECONDS = 0.5
_ABORT_SECONDS = 20.0  # NCCL's abort can hang, and then its thread is left behind

Answer = TypeVar("Answer", Ready, Vote)

# Shard 0's objection to graphs, once a trial has lost the shards. If NCCL cannot replay here, every load would end so.
_capture_failure: str | None = None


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
        try:
            with executor.guard():
                local = LocalStage(weights, backend, layers, options, progress, mtp)
                return ShardedStage(local, executor, lambda: progress("loading", "the other shards"))
        except BaseException:
            executor.close()
            raise


class ShardedStage:
    """A `Stage` that wraps shard 0's, and has the other shards do whatever that one does."""

    def __init__(self, local: LocalStage, executor: "ShardExecutor", tick: Callable[[], None] = lambda: None) -> None:
        """Waits for the other shards to load. `tick` may raise to give up."""
        others = executor.connect(tick)
        self.local, self.executor = local, executor
        self.layers, self.platform, self.input_width = local.layers, local.platform, local.input_width
        self.logits, self.cache_shape, self.mtp_head = local.logits, local.cache_shape, local.mtp_head
        self.sampler, self.lm_head = local.sampler, local.lm_head
        self.num_blocks = min(local.num_blocks, *(other.num_blocks for other in others))
        self.min_free_memory = min(other.free_memory for other in others)
        weakref.finalize(self, executor.monitor.stop)
        executor.drop_graphs = local.unbind_cache
        self._others = others
        self._capture(tick)

    @property
    def slow_paths(self) -> list[str]:
        notes = [*self.local.slow_paths, *(note for other in self._others for note in other.slow_paths)]
        return list(dict.fromkeys(notes))

    @property
    def broken(self) -> bool:
        return self.executor.monitor.failure is not None

    def forward(self, spans: Sequence[Span], inputs: Tensor) -> Tensor:
        batch = self.local.prepare(spans, inputs)
        with torch.inference_mode():
            hidden = to_device(inputs, batch.device)
            if not hidden.is_floating_point():  # only shard 0 has the embedding
                hidden = self.local.model.fast_embed(hidden, positions_of(batch))[:, : self.input_width]
            hidden = hidden.float().contiguous()
        with self.executor.forward(spans, hidden):
            return self.local.run_layers(batch, hidden)

    def check(self) -> None:
        self.executor.monitor.check()  # its failure is set before the abort that makes NCCL's results garbage

    def offload(self) -> None:
        with self.executor.alongside(Offload(undo=False)):
            self.local.offload()

    def restore(self) -> None:
        with self.executor.alongside(Offload(undo=True)):
            self.local.restore()
        self._capture()

    def close(self) -> None:
        self.executor.close()

    def _capture(self, tick: Callable[[], None] = lambda: None) -> None:
        global _capture_failure
        peers = _Peers(self.executor, tick)
        try:
            with self.executor.guard():
                self.executor.send(Capture())
                self.local.bind_cache(peers)
                self._others = self.executor.collect(Ready, tick)
        except ShardLost as error:
            if peers.have_stepped:
                _capture_failure = f"the shards were lost when this worker last tried them ({str(error).rstrip('.')})"
            raise


class _Peers(Peers):
    """Votes go by the shards' sockets, which work whatever a failed capture has done to the group."""

    def __init__(self, executor: "ShardExecutor", tick: Callable[[], None]) -> None:
        self.have_stepped = False
        self._executor = executor
        self._tick = tick

    def gather(self, value: Value) -> list[Value]:
        self._tick()
        votes = sorted(self._executor.collect(Vote, self._tick), key=lambda vote: vote.rank)
        values: list[Any] = [_capture_failure or value, *(vote.value for vote in votes)]  # it ends the first vote
        self._executor.send(values)
        return values

    @contextmanager
    def stepping(self) -> Iterator[None]:
        self.have_stepped = True
        try:
            with self._executor.guard(), self._executor.group.stepping():
                yield
        except ShardLost:
            raise
        except Exception as error:
            raise ShardLost(f"Shard 0 of the stage failed ({summary(error)}).") from error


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
        self.group = group
        self.drop_graphs: Callable[[], None] = lambda: None
        self._tables = TableDeltas()
        identity = None if is_dummy else identify(checkpoint)
        if options.dtype == "auto":  # which depends on the GPU, and all-reduces need one dtype
            options = replace(options, dtype=dtype_name(group.platform.default_dtype(checkpoint)))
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
        loaded = self.collect(Ready, tick)
        with self.guard():
            access = self.group.host()
            self.send(Connect(access, {name: value for name, value in os.environ.items() if "NCCL_" in name}))
            self.group.connect(access)
        return loaded

    @contextmanager
    def forward(self, spans: Sequence[Span], hidden: Tensor) -> Iterator[None]:
        """Surrounds shard 0's own forward pass."""
        self.send(Forward(self._tables.encode(spans), self._threads_each()))
        with self.guard(), self._share_of_threads(), self.group.stepping():
            with torch.inference_mode():
                self.group.broadcast(hidden)
            yield

    @contextmanager
    def alongside(self, message: Message) -> Iterator[None]:
        """The other shards act on the message while shard 0 does its own part."""
        with self.guard():
            self.send(message)
            yield
            self.collect(Ready)

    def close(self) -> None:
        self._end_processes()
        self.monitor.thread.join(_ABORT_SECONDS)

    @contextmanager
    def guard(self) -> Iterator[None]:
        """An error within it ends the shard processes."""
        try:
            self.monitor.check()
            yield
            self.monitor.check()  # after an abort, NCCL's all-reduces return garbage
        except BaseException as error:
            self._end_processes()  # and no more: a capture that is under way still has graphs
            if not isinstance(self.monitor.failure, _Stopped):  # that failure is the cause, and this error its effect
                self.monitor.check()
            if isinstance(error, ConnectionError):
                raise ShardLost(f"A shard process of the stage is gone ({summary(error)}).") from error
            raise

    def send(self, message: Message) -> None:
        with self.guard(), self.group.waiting():
            for process in self.processes:
                process.connection.send(message)

    def collect(self, kind: type[Answer], tick: Callable[[], None] = lambda: None) -> list[Answer]:
        """A reply of this kind from each of the other shards."""
        answers: list[Answer] = []
        with self.guard():
            while len(answers) < len(self.processes):
                with self.group.waiting(_LOADING_SECONDS):
                    while (reply := self.monitor.reply(1.0)) is None:
                        tick()
                if isinstance(reply, kind):
                    answers.append(reply)
                elif not isinstance(reply, Busy):
                    raise ShardLost("The shards of the stage are out of step.")
        return answers

    def _end_processes(self) -> None:
        self.monitor.stop()
        self.drop_graphs()  # for which NCCL's abort waits
        self.drop_graphs = lambda: None  # it holds the stage
        self.monitor.killed.wait()

    def _threads_each(self) -> int:
        return max(1, torch.get_num_threads() // self.group.size)

    @contextmanager
    def _share_of_threads(self) -> Iterator[None]:
        """The head runs while the other shards are idle, so it gets all the threads back."""
        threads = torch.get_num_threads()
        if threads == 1 or self.group.platform.is_async:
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
        self._replies: SimpleQueue[Reply | None] = SimpleQueue()
        self._stopped, self._stopper = Pipe(duplex=False)
        self.killed = threading.Event()
        self.thread = threading.Thread(target=self._run, name="shard monitor", daemon=True)
        self.thread.start()

    def check(self) -> None:
        if self.failure is not None:
            # A copy, because the traceback of a kept error would keep the stage's weights.
            raise type(self.failure)(*self.failure.args)

    def reply(self, seconds: float) -> Reply | None:
        self.check()
        with suppress(Empty):
            return self._replies.get(timeout=seconds)
        return None

    def stop(self) -> None:
        """Has the processes ended. It does not wait, so a finalizer may call it."""
        self._stopper.close()

    def _run(self) -> None:
        try:
            self.failure = self._await_failure()
        except Exception as error:  # as from asking a GPU that has failed
            self.failure = RuntimeError(summary(error))
        for process in self._processes:
            process.kill()
        self.killed.set()
        self._replies.put(None)  # first, since the abort waits until the engine has dropped its graphs
        self._group.abort()

    def _await_failure(self) -> Exception:
        self._group.platform.activate()  # or asking about an event would make a CUDA context on the first GPU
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
            message: Reply | Exception = process.connection.recv()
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
