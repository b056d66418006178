"""What every ring must do: carry its steps in order, and leave nothing behind."""

import torch

from tests.comm.ranks import TIMEOUT, activations, same, step
from tests.support.cluster import wait_for
from towline.comm.frames import Sample, StepOutput
from towline.comm.ring import Arrival

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def assert_steps_go_round(ranks, rows=(1, 1, 7, 0, None, 1500, 3, 600, None, 1)):
    """Sends every step before any is taken, so that several are in flight."""
    tensors = [None if n is None else activations(i, n, dtype=DTYPES[i % 3]) for i, n in enumerate(rows)]
    for number, tensor in enumerate(tensors):
        ranks[0].send(step(number), tensor)
    for rank in ranks[1:]:
        for number, tensor in enumerate(tensors):
            arrival = rank.take()
            assert isinstance(arrival, Arrival), arrival
            assert arrival.frame == step(number)
            assert arrival.tensor is None if tensor is None else same(arrival.tensor, tensor)
            if rank is ranks[-1]:
                rank.send(StepOutput(number, [Sample(0, number)]))
            else:
                rank.send(arrival.frame, arrival.tensor)
    for number in range(len(tensors)):
        assert ranks[0].take() == Arrival(StepOutput(number, [Sample(0, number)]), None)


def settles_to(measure, limits):
    """A thread that has been joined can still be counted for a moment."""

    def settled():
        return all(now <= limit for now, limit in zip(measure(), limits, strict=True))

    return wait_for(settled, f"no more threads and descriptors than {limits}", TIMEOUT / 6)
