"""Layers never wait for their device. The last stage waits once in a step, whatever rows it samples, and how."""

import warnings

import pytest
import torch
from torch.overrides import TorchFunctionMode
from triton.runtime.interpreter import InterpretedFunction

from tests.pipeline.model.driver import load
from tests.pipeline.test_output_processor import new_sequence, noise
from tests.support.messages import make_metadata
from tests.support.models import save_tiny_model
from tests.support.schemes import use_random_weights
from towline.comm.frames import Span, Step
from towline.pipeline.backends.cuda.linear import CudaMatrix
from towline.pipeline.backends.reference.linear import ReferenceMatrix
from towline.pipeline.sampling.output_processor import OutputProcessor
from towline.pipeline.sampling.prompt_logprobs import MAX_LOGIT_ROWS

ROWS = MAX_LOGIT_ROWS + 5
SETTINGS = [
    {"temperature": 0.0, "logprobs": 3},
    {"top_p": 0.5, "top_k": 9, "min_p": 0.1},
    {"repetition_penalty": 1.3, "logit_bias": {3: 1.0}, "min_tokens": 2, "stop_ids": [1]},
]
SAMPLING = Step(
    0, [Span(n, 0, 1, [n]) for n in range(ROWS)], [new_sequence(n, [5], **SETTINGS[n % 3]) for n in range(ROWS)]
)
SCORING = Step(0, [Span(0, 0, ROWS, [0, 1, 2, 3, 4])], [new_sequence(0, range(ROWS), 0, score_prompt=True)])


class Waits(TorchFunctionMode):
    """Notes the calls that would wait, were the tensors on a GPU."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, kwargs or {}
        reads = name in ("tolist", "item", "cpu", "nonzero", "unique", "bincount", "__bool__", "__int__", "__float__")
        copies = name == "new_tensor" or (name == "tensor" and "device" in kwargs)
        index = args[1] if name in ("__getitem__", "__setitem__") else None
        if reads or copies or isinstance(index, list) or getattr(index, "dtype", None) == torch.bool:
            self.calls.append(name)
        return func(*args, **kwargs)


@pytest.mark.parametrize(("step", "wait"), [(SAMPLING, "tolist"), (SCORING, "cpu")])
def test_a_step_makes_one_call_that_waits(step, wait):
    head, hidden = OutputProcessor(torch.clone, make_metadata(), num_blocks=ROWS), noise(ROWS)
    with Waits() as waits:
        result = head.process(step, hidden)
    assert sum(len(delta.tokens) for delta in result.deltas) == ROWS
    assert waits.calls == [wait]


@pytest.mark.gpu
@pytest.mark.parametrize("step", [SAMPLING, SCORING])
def test_a_gpu_is_waited_for_once(step):
    head, hidden = OutputProcessor(torch.clone, make_metadata(), num_blocks=ROWS), noise(ROWS).cuda()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            head.process(step, hidden)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="test_real_gpu.py uses the real one")
@pytest.mark.parametrize(("architecture", "quantize"), [("qwen3_moe", "int8"), ("gpt_oss", None)])
def test_a_mixture_s_decode_step_never_waits(tmp_path, interpreted, monkeypatch, architecture, quantize):
    save_tiny_model(tmp_path, architecture, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    if not quantize:
        use_random_weights(monkeypatch, _proj="GPTQ_act_order", embed_tokens="Q6_K")
    stage = load(tmp_path, (0, 1), backend="cuda", quantize=quantize, batch_size=1)
    spans, ids = [Span(0, 0, 1, [0]), Span(1, 0, 1, [1])], torch.tensor([5, 6])

    def waits():
        with Waits() as found:
            stage.logits(stage.forward(spans, ids))
        return found.calls

    monkeypatch.setattr(InterpretedFunction, "run", unobserved(InterpretedFunction.run))
    assert waits() == []
    monkeypatch.setattr(CudaMatrix, "multiply_by_expert", ReferenceMatrix.multiply_by_expert)
    assert "unique" in waits()


def unobserved(function):
    """The interpreter copies a kernel's arguments to the host, as a real launch does not."""

    def call(*arguments, **options):
        with torch._C.DisableTorchFunction():
            return function(*arguments, **options)

    return call
