"""The worker's side of a sharded stage: it starts the helpers, and takes them through each step."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from ...comm.messages import Layers
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.fingerprint import identify
from ..errors import ShardLost, summary
from ..model.batch import Batch
from ..model.cache import Pages
from ..model.options import StageOptions
from ..model.runner import Runner
from ..model.shortcuts import embedder
from ..model.skeleton import Skeleton
from .nursery import Helper, launch_helper
from .orders import Connect, Load, Order, Ready, Step
from .watch import Watch

_LOADING_SECONDS = 300.0  # between two signs of progress, one of which is a GPU's compiling all its kernels


class Crew:
    """Shards that are out of step cannot find each other again, so any error ends the helpers."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        skeleton: Skeleton,
        layers: Layers,
        options: StageOptions,
        mock: torch.dtype | None = None,
    ) -> None:
        """The helpers start to load at once. `skeleton` is shard 0's."""
        self._skeleton = skeleton
        self._group = skeleton.group
        self._device = device = options.device
        identity = identify(checkpoint) if mock is None else None
        self.helpers = _launch(self._group.size - 1)
        self.watch = Watch(self.helpers, self._group)
        with self.together():
            for rank, helper in enumerate(self.helpers, 1):
                own = torch.device("cuda", device.index + rank) if device.type == "cuda" else device
                order = Load(
                    model=checkpoint.name,
                    commit=checkpoint.commit,
                    trust_code=checkpoint.trust_code,
                    identity=identity,
                    layers=layers,
                    options=replace(options, device=own),
                    rank=rank,
                    threads=self._threads_each(),
                    mock=mock,
                )
                helper.line.send(order)

    def connect(self, tick: Callable[[], None] = lambda: None) -> int:
        """Waits for the helpers to load, and returns the least room of any. `tick` may raise to give up."""
        room = min(ready.room for ready in self._answers(tick))
        with self.together():
            port = self._group.host()
            self._tell(Connect(port, {name: value for name, value in os.environ.items() if "NCCL_" in name}))
            self._group.connect(port)
        return room

    def run(self, runner: Runner, inputs: Tensor, batch: Batch, cache: Sequence[Pages]) -> Tensor:
        """As `runner.run`, with the other shards."""
        hidden = inputs if inputs.is_floating_point() else self._embed(inputs, batch.positions)
        hidden = hidden.float().contiguous()
        self._tell(Step(list(batch.spans), self._threads_each()))
        with self.together(), self._own_threads(), self._group.stepping():
            self._group.share(hidden)
            return runner.run(hidden, batch, cache)

    @contextmanager
    def alongside(self, order: Order) -> Iterator[None]:
        """The helpers carry out the order while shard 0 does its own part."""
        with self.together():
            self._tell(order)
            yield
            self._answers()

    def close(self) -> None:
        self.watch.dismiss()
        self.watch.join()

    @contextmanager
    def together(self) -> Iterator[None]:
        """An error within it ends the helpers."""
        try:
            self.watch.check()
            yield
            self.watch.check()  # after an abort, NCCL's sums return rubbish
        except BaseException as error:
            self.close()
            if self.watch.found_trouble:  # which is the cause, and this error its effect
                self.watch.check()
            if isinstance(error, ConnectionError):
                raise ShardLost(f"A helper of the stage is gone ({summary(error)}).") from error
            raise

    def _tell(self, order: Order) -> None:
        with self.together(), self._group.waiting():
            for helper in self.helpers:
                helper.line.send(order)

    def _answers(self, tick: Callable[[], None] = lambda: None) -> list[Ready]:
        answers: list[Ready] = []
        with self.together():
            while len(answers) < len(self.helpers):
                with self._group.waiting(_LOADING_SECONDS):
                    while (reply := self.watch.reply(1.0)) is None:
                        tick()
                answers += [reply] if isinstance(reply, Ready) else []
        return answers

    @cached_property
    def _embed(self) -> Callable[[Tensor, Tensor], Tensor]:
        return embedder(self._skeleton, self._device)

    def _threads_each(self) -> int:
        return max(1, torch.get_num_threads() // self._group.size)

    @contextmanager
    def _own_threads(self) -> Iterator[None]:
        """The head runs while the helpers rest, so it gets all the threads back."""
        threads = torch.get_num_threads()
        if threads == 1 or self._device.type != "cpu":
            yield
            return
        torch.set_num_threads(self._threads_each())
        try:
            yield
        finally:
            torch.set_num_threads(threads)


def _launch(count: int) -> list[Helper]:
    helpers: list[Helper] = []
    try:
        while len(helpers) < count:
            helpers.append(launch_helper())
    except (EOFError, OSError) as error:
        for helper in helpers:
            helper.nursery.end(helper.pid)
        raise ShardLost(f"A helper for the stage could not be started ({summary(error)}).") from error
    return helpers
