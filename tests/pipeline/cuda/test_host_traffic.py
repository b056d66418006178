"""No step waits for the device or copies to it, but for the exceptions. `host_traffic.py` tries every architecture."""

from copy import deepcopy

import pytest
import torch

from tests.pipeline.cuda.host_traffic import host_traffic, weightless
from towline.pipeline.model.host_free import keep_off_host

SAMPLE = ("deepseek_v3", "gemma4_text", "nemotron_h", "phimoe")
EXCEPTIONS = {
    "chameleon": "a copy from the host",  # in its head alone, which indexes by a list
    "dbrx": "a sync",  # these two loop over their experts themselves
    "jetmoe": "a sync",
}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "factor": 2.0,
    "original_max_position_embeddings": 256,
    "short_factor": [1.5] * 8,
    "long_factor": [4.0] * 8,
}
SCALED = {
    "dynamic": ("llama", DYNAMIC),
    "dynamic, by type of layer": ("gemma3_text", {"full_attention": DYNAMIC, "sliding_attention": {"rope_theta": 1e3}}),
    "dynamic M-RoPE": ("qwen3_vl", DYNAMIC),
    "LongRoPE": ("llama", LONGROPE),
    "LongRoPE with scales of its own": ("phimoe", LONGROPE | {"short_mscale": 1.1, "long_mscale": 1.3}),
}


@pytest.mark.parametrize("architecture", [*SAMPLE, *EXCEPTIONS])
def test_a_step_does_not_use_the_host(tmp_path, architecture):
    keep_off_host(model := weightless(tmp_path, architecture))
    traffic = host_traffic(model)
    assert (traffic and traffic.partition(" at ")[0]) == EXCEPTIONS.get(architecture), traffic


@pytest.mark.parametrize(("architecture", "config"), [("lfm2", {}), ("llama", {"rope_parameters": {**DYNAMIC}})])
def test_the_model_s_own_code_would_wait(tmp_path, architecture, config):
    assert host_traffic(weightless(tmp_path, architecture, **config)).startswith("a sync")


@pytest.mark.parametrize(("architecture", "rope"), SCALED.values(), ids=SCALED)
def test_rotary_scaling_keeps_its_numbers_and_never_seeks_the_last_position(tmp_path, monkeypatch, architecture, rope):
    model = weightless(tmp_path, architecture, "cpu", torch.float32, rope_parameters=deepcopy(rope))

    def angles(*positions):
        calls = model.outer.layer_calls(torch.zeros(len(positions), dtype=torch.int64), torch.tensor(positions), 2)
        return [call.kwargs["position_embeddings"] for call in calls]

    steps = [(0,), (7, 3, 3), (model.context_limit - 1, 1)]
    expected = [angles(*positions) for positions in steps]
    for _ in range(2):
        keep_off_host(model)
    with monkeypatch.context() as patch:
        patch.delattr(torch, "max")
        angles(model.context_limit + 1)  # an MTP head's draft, which must not switch the scaling on
        torch.testing.assert_close([angles(*positions) for positions in steps], expected, rtol=0, atol=2e-7)
    # A table would take half a gigabyte for a context of a million.
    assert any("table" in name for name, _ in model.module.named_buffers()) == (architecture == "phimoe")
