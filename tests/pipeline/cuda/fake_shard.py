"""Shard processes on a stand-in GPU, and the faults that a test may give to any shard."""

from functools import partial
from importlib import import_module

import pytest
import torch

from tests.support.stand_in.interpreter import use_interpreter
from towline.pipeline.tensor_parallel import fork_server, shard


def serve(connection):
    """A fork server that has imported the kernels too."""
    use_interpreter()
    for name in ("tests.pipeline.cuda.fake_gpu", "towline.pipeline.backends.cuda.backend"):
        import_module(name)
    fork_server.serve(connection, warm=True)


def run_shard(connection, fault=None):
    from tests.pipeline.cuda.fake_gpu import FakeGpu, spare_the_interpreter
    from tests.support.stand_in.device import StandIn

    with StandIn().installed() as stand_in, pytest.MonkeyPatch.context() as patch:
        gpu = FakeGpu(stand_in, num_shards=2)
        gpu.is_async = True
        gpu.default_dtype = lambda _: torch.bfloat16  # as a newer GPU's may be. It has to take shard 0's
        patch.setattr("towline.pipeline.stage.create_platform", lambda *_: gpu)
        spare_the_interpreter(gpu, patch)
        for probe in ("attention_probe._Step.verify", "backend.verify_layer"):  # shard 0 runs the same
            patch.setattr(f"towline.pipeline.backends.cuda.{probe}", lambda *_: None)
        if fault:
            fault(gpu, patch)
        shard.run_shard(connection)


def no_memory_for_prompts(gpu, patch):
    """Once, at the end of a capture, when all its all-reduces have been recorded."""
    from towline.pipeline.backends.cuda.runner import GraphRunner

    work_for, errors = GraphRunner.work_for, [torch.OutOfMemoryError("CUDA out of memory")]

    def greedy(work, shape):
        result = work()
        if gpu.is_capturing and shape.has_prefills and errors:
            raise errors.pop()
        return result

    patch.setattr(GraphRunner, "work_for", lambda runner, shape: partial(greedy, work_for(runner, shape), shape))


def wrong_replays(gpu, patch):
    from towline.pipeline.backends.cuda.runner import GraphRunner

    replay = GraphRunner.replay
    patch.setattr(GraphRunner, "replay", lambda *arguments: replay(*arguments) * 1.01)


def broken_replays(gpu, patch):
    patch.setattr("towline.pipeline.backends.cuda.runner.GraphRunner.replay", lambda *_: 1 / 0)


def no_mixer_kernels(gpu, patch):
    patch.setattr("towline.pipeline.backends.cuda.backend.has_mixer_kernels", lambda *_: False)
