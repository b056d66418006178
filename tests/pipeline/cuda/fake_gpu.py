"""Takes whole stages through the CUDA backend on a CPU."""

from towline.pipeline.backends.cpu.platform import CpuPlatform
from towline.pipeline.backends.cuda.platform import CudaPlatform
from towline.pipeline.backends.cuda.runner import GraphRunner


class FakeGpu(CudaPlatform):
    """A replay redoes the work, and so like a graph it sees only what is in the buffers that the work was given."""

    is_async = False
    peak, free = 0, 1 << 31

    def capture(self, work):
        result = work()
        return lambda: result.copy_(work())

    def graph_recorder(self):
        return self.capture

    def measure_memory(self, work):
        work()
        return self.peak, self.free

    def shard_device(self, rank):
        return self.device

    def process_group(self, *arguments):
        return CpuPlatform.process_group(self, *arguments)

    def synchronize(self):
        pass


def num_replays(stages):
    return sum(stage.runner.num_replays for stage in stages if isinstance(stage.runner, GraphRunner))
