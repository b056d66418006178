"""Mixers through their own code, as the reference backend and a GPU run them."""

import pytest
import torch

from tests.pipeline.model.driver import load_pipeline, worst_error
from tests.support.models import Oracle, save_tiny_model
from towline.comm.frames import Span
from towline.pipeline.model.hf_mixers import MixerCall


@pytest.mark.parametrize(("architecture", "config"), [("qwen3_next", {}), ("bamba", {"time_step_limit": (1.0, 1.4)})])
def test_mixers_match_the_unsplit_model_and_a_steps_decodes_are_one_call(tmp_path, monkeypatch, architecture, config):
    stages = load_pipeline(save_tiny_model(tmp_path, architecture, **config), (0, 1, 4), backend="reference")
    assert worst_error(stages, Oracle(tmp_path)) < 2e-3
    shapes, run = [], MixerCall.run

    def spy(call, hidden, state):
        shapes.append(hidden.shape[:2])
        return run(call, hidden, state)

    monkeypatch.setattr(MixerCall, "run", spy)
    spans = [Span(0, 3, 4, [0]), Span(1, 0, 5, [1]), Span(2, 7, 8, [2]), Span(3, 1, 2, [3])]
    stages[0].forward(spans, torch.arange(8))
    assert shapes == [(3, 1), (1, 5)]
    shapes.clear()
    spans = [Span(number, 0, 1 + number % 2, [number]) for number in range(20)]
    stages[0].forward(spans, torch.arange(30))
    assert shapes == [(10, 1), (8, 2), (2, 2)], "each of these is padded to a chunk, so a call takes only a few"
