"""Who gets which rank and layers, and how neighbours reach each other. Plain functions."""

from collections.abc import Sequence
from itertools import pairwise

from ..comm.http import is_loopback
from ..comm.messages import Assignment, Channel, Member, ModelCard, WorkerInfo

# The head runs for sampled tokens but not for a prompt's, so over a mixed load it costs about half its weight.
_HEAD_SHARE = 0.5


def split_layers(layer_count: int, stages: int, head_cost: float) -> list[tuple[int, int]]:
    """Consecutive ranges of about equal cost, the head counted with the last. None is empty."""
    share = (layer_count + head_cost * _HEAD_SHARE) / stages
    last = max(1, round(share - head_cost * _HEAD_SHARE))
    others = layer_count - min(last, layer_count - stages + 1)
    # Rounding down favours rank 0, which also holds the embedding.
    return list(pairwise([*(others * rank // max(1, stages - 1) for rank in range(stages)), layer_count]))


def assign(pipeline: str, epoch: int, workers: Sequence[WorkerInfo], card: ModelCard) -> list[Assignment]:
    """A place for each of `workers`, who are in rank order."""
    # One that joined over loopback shares the coordinator's machine, so the others can reach it where they reach that.
    outside = next((worker.coordinator_address for worker in workers if not is_loopback(worker.address)), None)
    members = [
        Member(w.id, outside if outside and is_loopback(w.address) else w.address, w.port, w.public_key, w.gpu_id)
        for w in workers
    ]
    channels = [choose_channel(sender, receiver) for sender, receiver in pairwise(workers)]
    return [
        Assignment(
            pipeline=pipeline,
            epoch=epoch,
            rank=rank,
            prime_ip=members[0].address,
            nccl_port=workers[0].store_port,
            layers=layers,
            members=members,
            channels=channels,
        )
        for rank, layers in enumerate(split_layers(card.layer_count, len(workers), card.head_cost))
    ]


def choose_channel(sender: WorkerInfo, receiver: WorkerInfo) -> Channel:
    wishes = {sender.channel, receiver.channel}
    if "inline" in wishes:
        return "inline"
    if sender.gpu_id and receiver.gpu_id:
        return "nccl" if sender.gpu_id != receiver.gpu_id or wishes == {"distributed"} else "inline"
    return "inline" if sender.gpu_id or receiver.gpu_id else "gloo"
