"""`transformers` on its own, in this process: `generate` on batches of 16, padded on the left."""

import time

import torch
from transformers import PreTrainedModel

from .workloads import Request


def generate_rate(model: PreTrainedModel, requests: list[Request]) -> float:
    """Wanted tokens per second. A batch runs until its longest request is done."""
    start = time.perf_counter()
    for first in range(0, len(requests), 16):
        batch = requests[first : first + 16]
        width, new_tokens = max(len(each.prompt) for each in batch), max(each.new_tokens for each in batch)
        ids = torch.tensor([[0] * (width - len(each.prompt)) + each.prompt for each in batch])
        mask = torch.tensor([[0] * (width - len(each.prompt)) + [1] * len(each.prompt) for each in batch])
        model.generate(
            ids.to(model.device),
            attention_mask=mask.to(model.device),
            min_new_tokens=new_tokens,
            max_new_tokens=new_tokens,
            do_sample=False,
            pad_token_id=0,
        ).cpu()
    return sum(request.new_tokens for request in requests) / (time.perf_counter() - start)
