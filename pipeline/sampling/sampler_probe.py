"""Chooses a stage's sampler: the fused one, once it has matched the plain one on this device and vocabulary."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...comm.messages import MAX_ALTERNATIVES, SamplingParams
from ..backends.base import Backend
from ..backends.verify import MismatchError, noise
from ..model.meta_model import MetaModel
from .fused_sampler import FusedSampler
from .sampler import Sampler, SampleRequest

_TOLERANCE = 1e-3  # of a logprob or a confidence
# Each row's spread of logits, and its settings. Between them they take every branch of the kernels.
_ROWS: list[tuple[float, dict[str, Any]]] = [
    (4.0, {"temperature": 0.0, "presence_penalty": 1.5, "frequency_penalty": 0.7}),
    (1.0, {"temperature": 1.3}),
    (0.1, {"top_p": 0.05, "min_tokens": 99}),
    (3.0, {"temperature": 2.0, "top_k": 40, "top_p": 0.6, "repetition_penalty": 1.2}),
    (1.0, {"min_p": 0.3, "logit_bias": {1: 2.0}}),
]
_verified: set[tuple[object, ...]] = set()  # in this process, which keeps the compiled kernels too


def create_sampler(backend: Backend, head: Callable[[Tensor], Tensor], model: MetaModel, batch_size: int) -> Sampler:
    if kernels := backend.sampling_kernels():
        with backend.slow_paths.attempt("the fused sampler", "Sampling is plain PyTorch."), torch.inference_mode():
            dtype = head(torch.zeros(1, model.trace.hidden_size, dtype=model.dtype, device=model.device)).dtype
            case = model.trace.vocab_size, dtype, model.device
            if (type(kernels), *case) not in _verified:
                verify_sampler(FusedSampler(kernels, *case, 1), *case)
                _verified.add((type(kernels), *case))
            sampler = FusedSampler(kernels, *case, batch_size)
            sampler.allocate()  # before the KV cache takes what is free
            return sampler
    return Sampler()


def verify_sampler(fused: Sampler, vocab_size: int, dtype: torch.dtype, device: torch.device) -> None:
    """Against the plain sampler on the host. It compiles every kernel, since no setting has one of its own."""
    logits = (noise((len(_ROWS), vocab_size)) * torch.tensor([[spread] for spread, _ in _ROWS])).to(dtype)
    requests = [
        _request(index, row, settings) for index, (row, (_, settings)) in enumerate(zip(logits, _ROWS, strict=True))
    ]
    plain, count = Sampler(), min(MAX_ALTERNATIVES, vocab_size)

    expected = plain.sample(logits.clone(), requests, 0)
    _compare("samples", fused.sample(logits.to(device), requests, 0), expected)

    ids = expected[:1, 0].long()
    actual = fused.score(logits[:1].to(device), ids.to(device), count, True).cpu()
    expected = plain.score(logits[:1], ids, count, True)
    alternatives = actual[0, 2 : 2 + count].long()
    for each in (actual, expected):  # equal logits may come in any order
        each[0, 2 : 2 + count] = logits[0, each[0, 2 : 2 + count].long()]
    _compare("logprobs", actual, expected)
    if len(set(alternatives.tolist())) < count:
        raise MismatchError("it repeats an alternative")

    proposals = fused.propose(logits[1:4:2].to(device), requests[1:4:2], vocab_size)
    wanted = plain.propose(logits[1:4:2].clone(), requests[1:4:2], vocab_size)
    _compare("proposals", torch.tensor(proposals), torch.tensor(wanted))


def _request(seed: int, logits: Tensor, settings: dict[str, Any]) -> SampleRequest:
    """Its history and its stop ids are the likeliest tokens, so that they matter."""
    likeliest = logits.float().topk(min(8, len(logits) - 1)).indices.tolist()
    words = torch.full((-(-len(logits) // 32),), 0x6DB6DB6F, dtype=torch.int32) if "min_p" in settings else None
    sampling = SamplingParams(seed=seed, stop_ids=likeliest, **settings)
    return SampleRequest(sampling, 0, [*likeliest[::-1], *likeliest[:2]], 2, words, likeliest[:1])


def _compare(what: str, actual: Tensor, expected: Tensor) -> None:
    if not torch.allclose(actual.cpu(), expected, rtol=0, atol=_TOLERANCE):
        raise MismatchError(f"its {what} differ from the plain sampler's")
