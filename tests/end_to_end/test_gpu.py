"""Pipelines of CUDA stages. Their models are made here, so they need no network."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.models import Oracle, save_tiny_model
from tests.support.scores import NEW_TOKENS, PROMPTS, greedy_sequences, worst_error, worst_gap

pytestmark = pytest.mark.gpu


class OnCardInBfloat16:
    def __init__(self, folder):
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).cuda()

    @torch.no_grad()
    def logprobs(self, ids):
        return self.model(torch.tensor([ids]).cuda()).logits[0].float().log_softmax(-1).cpu()


def start(cluster, folder, devices, *flags):
    cluster.start_coordinator()
    workers = [
        # NCCL takes two ranks on one GPU only if they seem to be on different hosts.
        cluster.start_worker(
            folder, len(devices), "--device", device, "--cache-tokens", 4096, *flags, env={"NCCL_HOSTID": f"host{n}"}
        )
        for n, device in enumerate(devices)
    ]
    cluster.ready(workers)


@pytest.mark.parametrize(
    ("devices", "wish", "channels"),
    [
        (["cuda:0"], "auto", []),
        (["cuda:0", "cuda:0"], "distributed", ["nccl"]),
        (["cuda:0", "cuda:0"], "auto", ["inline"]),
        (["cuda:0", "cpu"], "auto", ["inline"]),
    ],
)
def test_float32_stages_match_the_unsplit_model(cluster, tiny_model, devices, wish, channels):
    oracle = Oracle(tiny_model)
    start(cluster, tiny_model, devices, "--channel", wish)
    assert cluster.view()["pipelines"][0]["channels"] == channels
    reply = cluster.complete(
        prompt=PROMPTS, max_tokens=NEW_TOKENS, temperature=0, ignore_eos=True, echo=True, logprobs=5
    )
    assert worst_error(reply["choices"], oracle, greedy_sequences(oracle)) <= 3e-4


def test_an_edge_that_nccl_refuses_goes_inline(cluster, tiny_model):
    cluster.start(tiny_model, 2, "--device", "cuda:0", "--cache-tokens", 4096, "--channel", "distributed")
    view = cluster.view()
    assert view["pipelines"][0]["channels"] == ["inline"]  # two ranks on one GPU of one host
    assert any("go inline, not by nccl" in incident["message"] for incident in view["incidents"])
    assert cluster.complete(prompt="Hi", max_tokens=2, ignore_eos=True)["usage"]["completion_tokens"] == 2


def test_bfloat16_stages_are_within_twice_the_error_of_transformers(cluster, tmp_path):
    folder = save_tiny_model(tmp_path / "model", dtype=torch.bfloat16)
    oracle = Oracle(folder)
    sequences = greedy_sequences(oracle)
    start(cluster, folder, ["cuda:0", "cuda:0"], "--channel", "distributed")
    assert cluster.view()["pipelines"][0]["channels"] == ["nccl"]
    reply = cluster.complete(prompt=sequences, max_tokens=0, echo=True, logprobs=5)
    assert worst_error(reply["choices"], oracle, sequences) <= 2 * worst_gap(
        oracle, OnCardInBfloat16(folder), sequences
    )
