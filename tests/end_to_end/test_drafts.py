"""Drafts on two real workers with a slow link between them, compared with the unsplit model."""

import re
import shutil
from contextlib import ExitStack, contextmanager
from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.cluster import Cluster, free_port, wait_for
from tests.support.forwarder import Forwarder, Link
from tests.support.gguf import tiny_gguf
from tests.support.models import Oracle, save_tiny_model
from tests.support.mtp import HeadOracle
from tests.support.scores import worst_error
from towline.comm.messages import SamplingParams
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.errors import ModelError
from towline.pipeline.model.metadata import read_metadata
from towline.pipeline.sampling.sampler import SampleRequest, sample
from towline.pipeline.spec_decode.draft_model import load_draft_model
from towline.pipeline.stage import StageOptions

PROMPT = list(range(40, 52))
NEW_TOKENS = 32


@pytest.fixture(scope="module")
def drafting(tmp_path_factory, tiny_model):
    """Its draft model is the served one with noise in its weights, so it is often right and sometimes not."""
    blurred = shutil.copytree(tiny_model, tmp_path_factory.mktemp("draft") / "model")
    noise = torch.Generator().manual_seed(0)
    weights = load_file(tiny_model / "model.safetensors")
    weights = {name: w * (1 + 0.02 * torch.randn(w.shape, generator=noise)) for name, w in weights.items()}
    save_file(weights, blurred / "model.safetensors")
    with slow_ring(tmp_path_factory.mktemp("state"), tiny_model, "--draft-model", blurred) as started:
        yield started


@contextmanager
def slow_ring(state, model, *flags):
    with Cluster(state) as cluster, ExitStack() as stack:
        cluster.start_coordinator()
        for _ in range(2):
            forwarder = stack.enter_context(Forwarder(port := free_port()))
            forwarder.link = Link(delay=0.1)
            reach = ("--port", port, "--advertise", f"127.0.0.1:{forwarder.port}", "--channel", "inline")
            cluster.start_worker(model, 2, *reach, "--served-name", "tiny", *flags, "--verbose")
        yield cluster, cluster.ready(cluster.workers)[0]


def num_accepted(worker):
    counts = [re.search(r"(\d+) of \d+ drafts were accepted", line) for line in worker.lines]
    return max((int(count[1]) for count in counts if count), default=0)


@pytest.mark.parametrize("settings", [{"temperature": 0.0}, {"temperature": 1.0, "frequency_penalty": 0.5}])
def test_drafts_are_accepted_and_every_token_is_the_unsplit_models(drafting, tiny_model, settings):
    (cluster, first), oracle, ids = drafting, Oracle(tiny_model), list(PROMPT)
    for _ in range(NEW_TOKENS):
        request = SampleRequest(SamplingParams(seed=7, **settings), 0, ids, len(PROMPT))
        ids.append(int(sample(oracle.logprobs(ids)[-1:], [request])))
    before = num_accepted(first)
    body = {"prompt": PROMPT, "max_tokens": NEW_TOKENS, "ignore_eos": True, "echo": True, "logprobs": 5, "seed": 7}
    reply = cluster.complete(model="tiny", **body, **settings)
    assert reply["choices"][0]["text"] == oracle.tokenizer.decode(ids)
    assert reply["usage"]["completion_tokens"] == NEW_TOKENS
    assert worst_error(reply["choices"], oracle, [ids]) < 1e-4
    wait_for(lambda: num_accepted(first) - before > NEW_TOKENS // 3, "rank 0 to count its drafts")


def test_a_checkpoints_mtp_head_drafts_by_default(tmp_path):
    oracle = HeadOracle(tmp_path / "model", "glm4_moe", is_good=True, num_hidden_layers=2)
    expected = oracle.greedy(PROMPT, 12)
    assert len(set(pairs := list(pairwise(PROMPT + expected)))) == len(pairs), "no n-gram can be right"
    with slow_ring(tmp_path, oracle.folder, "--backend", "reference") as (cluster, first):
        reply = cluster.complete(model="tiny", prompt=PROMPT, max_tokens=12, ignore_eos=True, temperature=0)
        assert reply["choices"][0]["text"] == oracle.tokenizer.decode(expected)
        wait_for(lambda: num_accepted(first) > 0, "rank 0 to count its drafts")


@pytest.mark.parametrize(("kind", "asked"), [("Q8_0", {"quantize": "int4"}), ("F16", {"dtype": "int8"})])
def test_a_draft_model_does_without_an_option_that_suits_only_the_served_model(tmp_path, kind, asked):
    draft = Checkpoint(str(tiny_gguf("llama", kind, num_hidden_layers=1).write(tmp_path / "draft.gguf")))
    options = StageOptions(torch.device("cpu"), **asked)
    assert load_draft_model(draft, read_metadata(draft), options, lambda *_: None).stage.layers == (0, 1)


def test_a_draft_model_with_another_tokenizer_is_refused(tiny_model, tmp_path):
    other = Checkpoint(str(save_tiny_model(tmp_path, tokenizer="sentencepiece")))
    with pytest.raises(ModelError, match=r"cannot be the draft model, because its tokenizer differs.*--draft-model"):
        load_draft_model(other, read_metadata(Checkpoint(str(tiny_model))), StageOptions(torch.device("cpu")), print)
