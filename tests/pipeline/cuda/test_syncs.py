"""Layers never wait for their device. The last stage waits once in a step, whatever rows it samples, and how."""

import warnings

import pytest
import torch

from tests.pipeline.test_output_processor import new_sequence, noise
from tests.support.configs import tiny_config
from tests.support.messages import make_metadata
from tests.support.schemes import use_random_weights
from tests.support.stand_in.serving import EmptyWeights, stand_in_worker
from towline.comm.frames import Span, Step
from towline.pipeline import stage as stages
from towline.pipeline.backends.cuda.linear import CudaMatrix
from towline.pipeline.backends.reference.linear import ReferenceMatrix
from towline.pipeline.quantization.tensor import QuantizedTensor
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


@pytest.mark.parametrize("stand_in", ["cuda:0"], indirect=True)
@pytest.mark.parametrize("step", [SAMPLING, SCORING])
def test_a_step_makes_one_call_that_waits(stand_in, step):
    head, hidden = OutputProcessor(torch.clone, make_metadata(), num_blocks=ROWS), noise(ROWS).to(stand_in.device)
    stand_in.waits.clear()
    result = head.process(step, hidden)
    assert sum(len(delta.tokens) for delta in result.deltas) == ROWS
    assert len(stand_in.waits) == 1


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
def test_a_quantised_mixture_s_layers_never_wait(monkeypatch, architecture, quantize):
    monkeypatch.setattr(stages, "open_weights", EmptyWeights)
    if not quantize:
        use_random_weights(monkeypatch, _proj="GPTQ_act_order", embed_tokens="Q6_K")
    config = tiny_config(architecture, num_hidden_layers=1)
    flags = {"quantize": quantize, "batch_size": 1, "chunk_size": 1, "cache_tokens": 64}
    with stand_in_worker(config, open_weights=stages.open_weights, **flags) as worker:
        stage, spans = worker.stage, [Span(0, 0, 40, [0, 1, 2])]  # too many rows for a graph

        def waits():
            worker.gpu.waits.clear()
            stage.logits(stage.forward(spans, torch.arange(40)))
            return [wait.name for wait in worker.gpu.waits]

        assert any(
            isinstance(getattr(each, "weight", None), QuantizedTensor) for each in stage.model.layers[0].modules()
        )
        assert waits() == []
        monkeypatch.setattr(CudaMatrix, "multiply_by_expert", ReferenceMatrix.multiply_by_expert)
        assert waits()
