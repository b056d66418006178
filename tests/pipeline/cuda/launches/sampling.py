from array import array

import torch

from tests.pipeline.cuda.launches import Launch
from towline.comm.messages import SamplingParams
from towline.pipeline.backends.cuda.sampling import TritonSampling
from towline.pipeline.sampling.fused_sampler import FusedSampler
from towline.pipeline.sampling.sampler import SampleRequest


def sample(dtype, vocab_size, is_float32=False):
    dtype = torch.float32 if is_float32 else dtype
    sampler = FusedSampler(TritonSampling(), vocab_size, dtype, torch.device("cpu"), 1)
    logits, ids = torch.empty(19, vocab_size, dtype=dtype), torch.zeros(19, dtype=torch.int64)
    for rows, settings in ((1, {}), (16, {"top_k": 1}), (17, {"presence_penalty": 1.0}), (3, {"logit_bias": {1: 1.0}})):
        request = SampleRequest(SamplingParams(seed=0, **settings), 0, array("i", range(rows)), 1)
        sampler.sample(logits[1 : 1 + rows], [request] * rows, rows)
        sampler.propose(logits[:rows], [request] * rows, vocab_size)
        sampler.score(logits[:rows], ids[1 : 1 + rows], rows - 1, rows == 1)


LAUNCHES = [
    Launch(sample, 128_256, sample=[90], num_kernels=6),
    Launch(sample, 262_208, num_kernels=6),
    Launch(sample, 50_257, True, num_kernels=6),
]
