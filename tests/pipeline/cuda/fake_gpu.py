"""Takes whole stages through the CUDA backend on a CPU."""

from functools import partial
from types import SimpleNamespace

from tests.support.stand_in.repeats import run_or_repeat
from towline.pipeline.backends.cpu.platform import CpuPlatform
from towline.pipeline.backends.cuda import attention_probe, hardware, matmul
from towline.pipeline.backends.cuda.platform import CudaPlatform
from towline.pipeline.backends.cuda.runner import GraphRunner


class FakeGpu(CudaPlatform):
    """The real platform on a stand-in, but with the memory that a test gives it, and with gloo in place of NCCL."""

    is_async = False
    peak, free = 0, 1 << 31
    capture = None  # a test's own, in place of the real one

    def __init__(self, stand_in, num_stages=1, num_shards=1):
        super().__init__(stand_in.device, num_stages, num_shards)
        self.stand_in = stand_in

    def graph_recorder(self, *arguments, **options):
        return self.capture or super().graph_recorder(*arguments, **options)

    def measure_memory(self, work):
        work()
        return self.peak, self.free

    def shard_device(self, rank):
        return self.device

    def process_group(self, store, rank, size, address, name, *arguments, **options):
        return RecordedGroup(CpuPlatform.process_group(self, store, rank, size, address, name), self.stand_in)


class RecordedGroup:
    """As with NCCL, a capture records a collective and exchanges nothing, and each replay does the exchange."""

    def __init__(self, group, stand_in):
        self._group, self._stand_in = group, stand_in

    def __getattr__(self, name):
        found = getattr(self._group, name)
        is_collective = name.lstrip("_").startswith(("all", "broadcast", "reduce"))
        return partial(self._queue, name, found) if is_collective else found

    def _queue(self, name, start, *arguments):
        self._stand_in.collective(name, lambda *arguments: start(*arguments).wait(), arguments)
        return SimpleNamespace(wait=lambda *_: True, is_completed=lambda: True)


def spare_the_interpreter(gpu, monkeypatch):
    """Makes for few and large programs, and runs no launch twice."""
    monkeypatch.setattr(gpu.stand_in, "run_kernel", partial(run_or_repeat, gpu.stand_in.run_kernel))
    monkeypatch.setattr(hardware, "gpu_of", lambda device: hardware.Gpu(hardware.AMPERE, 1, 1 << 10))
    monkeypatch.setattr(matmul, "programs_to_fill", lambda device: 1)
    monkeypatch.setattr(matmul, "_FLOAT32_TILINGS", (matmul.Tiling(16, 512, 128, 4, 2),))
    monkeypatch.setattr(attention_probe, "_PROBE_LENGTH", 20)
    monkeypatch.setitem(attention_probe._PROBED, "steps with a prompt", [(0, 1)])  # its own tests run the long chunk
    gpu.cache_budget = lambda *_: 1 << 24


def num_replays(stages):
    return sum(stage.runner.num_replays for stage in stages if isinstance(stage.runner, GraphRunner))
