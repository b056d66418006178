"""The last stage waits for its device once in a step, however many rows it samples and whatever their settings."""

import warnings

import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.pipeline.test_output_processor import new_sequence, noise
from tests.support.messages import make_metadata
from towline.comm.frames import Span, Step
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
        reads = name in ("tolist", "item", "cpu", "nonzero", "__bool__", "__int__", "__float__")
        copies = name == "new_tensor" or (name == "tensor" and "device" in kwargs)
        if reads or copies or (name in ("__getitem__", "__setitem__") and isinstance(args[1], list)):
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
