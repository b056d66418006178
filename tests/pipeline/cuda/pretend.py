"""Takes whole stages through the GPU path on a CPU."""

from dataclasses import dataclass, field

import torch

from towline.pipeline.backends.cuda.card import Memory


@dataclass
class PretendCard:
    """A replay redoes the work, and so like a graph it sees only what is in the buffers that the work was given."""

    memory: Memory = field(default_factory=lambda: Memory(peak=0, free=1 << 31))
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    def capture(self, work):
        result = work()
        return lambda: result.copy_(work())

    def measure(self, work):
        work()
        return self.memory

    def release(self):
        pass
