"""Drafts from a checkpoint's own MTP head: its logits, its cache, its memory, and when it is left out."""

import shutil
from unittest import mock

import pytest
import torch
from msgspec.structs import replace

from tests.pipeline.model.driver import CPU, load, load_pipeline, random_sequences
from tests.pipeline.model.editing import edit_tensors
from tests.pipeline.model.local_pipeline import LocalPipeline
from tests.pipeline.model.test_profile import held_bytes
from tests.support.gguf import tiny_gguf
from tests.support.hub import REPOSITORY
from tests.support.mtp import HeadOracle, new_head
from tests.support.quantized import BlockFp8, write_quantized
from towline.comm.frames import Span, StepLatency
from towline.pipeline.backends.registry import create_platform
from towline.pipeline.backends.verify import noise
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.errors import ModelTooLarge
from towline.pipeline.memory_estimate import estimate
from towline.pipeline.model.metadata import load_metadata
from towline.pipeline.mtp_head import find_head
from towline.pipeline.spec_decode.speculator import Speculator
from towline.pipeline.stage import StageOptions
from towline.worker.model_manager import ModelManager
from towline.worker.options import WorkerOptions

LONG, SHORT = random_sequences([70, 10])
IDLE, BUSY = StepLatency(0.002, 0.0001), StepLatency(0.002, 0.5)
LAST = (2, 4)


def head_logits(stages, ids):
    spans, hidden, head = [Span(0, 0, len(ids) - 1, [0])], torch.tensor(ids[:-1]), stages[-1].mtp_head
    for stage in stages:
        hidden = stage.forward(spans, hidden)
    return head.logits(head.forward(spans, torch.tensor(ids[1:]), head.normalize(hidden)))[-1]


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return HeadOracle(tmp_path_factory.mktemp("mixture"), "glm4_moe", tie_word_embeddings=True)


@pytest.mark.parametrize("architecture", ["deepseek_v3", "glm4_moe_lite", "glm4v_moe", "qwen3_5_moe", "qwen3_next"])
def test_the_heads_logits_are_those_of_transformers(tmp_path, architecture):
    stated = {} if architecture.startswith("qwen") else {"num_nextn_predict_layers": 1}  # as published configs have it
    oracle = HeadOracle(tmp_path, architecture, num_hidden_layers=2, **stated)
    stages = [load(tmp_path, (0, 2), mtp=True, backend="reference")]
    torch.testing.assert_close(head_logits(stages, SHORT), oracle.chain_logits(SHORT)[0], atol=2e-3, rtol=0)


@pytest.mark.parametrize(("architecture", "norm_offset"), [("glm4_moe", 0), ("qwen3_5_text", 1)])
def test_a_head_is_read_from_the_last_block_of_a_gguf_file(tmp_path, architecture, norm_offset):
    """The block is the last layer of a model with one more."""
    tiny = tiny_gguf(architecture, "Q8_0")
    oracle, decoder = HeadOracle.__new__(HeadOracle), tiny.oracle.model.model
    oracle.model, oracle.head = tiny.oracle.model, new_head(tiny.oracle.model).eval()
    layer = oracle.head.layers[0].requires_grad_(False)
    layer.mtp_block, decoder.layers = decoder.layers[-1], decoder.layers[:-1]
    stored_as = {"enorm": "enorm", "hnorm": "hnorm", "eh_proj": "eh_proj", "post_norm": "shared_head_norm"}
    for seed, (name, stored) in enumerate(stored_as.items()):
        weight = layer.get_parameter(f"{name}.weight")
        weight += 0.1 * noise(weight.shape, seed)
        tiny.tensors[f"blk.3.nextn.{stored}.weight"] = (weight + norm_offset * ("norm" in name)).numpy(), "F32"
    tiny.keys[f"{tiny.architecture}.nextn_predict_layers"] = 1
    stages = [load(tiny.write(tmp_path / "model.gguf"), (0, 3), mtp=True, backend="reference")]
    torch.testing.assert_close(head_logits(stages, SHORT), oracle.chain_logits(SHORT)[0], atol=2e-3, rtol=0)


def test_a_quantised_head_is_read_and_comes_back_from_an_offload(mixture, tmp_path):
    packed, decoded = write_quantized(mixture.folder, tmp_path, {r".*layers\.4\..*_proj\.weight": BlockFp8()})
    ours, theirs = (load(folder, (0, 4), mtp=True, backend="reference") for folder in (packed, decoded))
    ours.offload()
    assert not ours.mtp_head.cache
    ours.restore()
    torch.testing.assert_close(head_logits([ours], SHORT), head_logits([theirs], SHORT), atol=2e-3, rtol=0)


class Model:
    """A hybrid inside a multimodal wrapper, whose head is mostly right."""

    def __init__(self, folder):
        self.oracle = HeadOracle(folder, "qwen3_5", is_good=True)
        self.stages = load_pipeline(folder, (0, 2, 4), cache_tokens=4096, mtp=True)
        self.metadata = load_metadata(Checkpoint(str(folder)))

    def pipeline(self, latency=IDLE, **options):
        for cache in self.stages[-1].mtp_head.cache:
            cache.fill(torch.nan)
        return LocalPipeline(self.stages, self.metadata, Speculator(), latency=latency, lap=0.2, **options)

    def plain(self, *job, **settings):
        return ids_of(LocalPipeline(self.stages, self.metadata).run(*job, **settings))

    def check_chains(self, pipeline):
        """Its first and its last greedy chain are those of transformers, which they can be only with a right cache."""
        for known, chain in (pipeline.chains[0], pipeline.chains[-1]):
            expected = self.oracle.chain_logits(known, chain.tokens[:-1]).softmax(dim=-1).max(dim=-1)
            assert chain.tokens == expected.indices.tolist()
            assert chain.confidences == pytest.approx(expected.values.tolist(), abs=1e-4)
        pipeline.chains.clear()


def ids_of(tokens):
    return [[token.id for token in each] for each in tokens]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("model"))


def test_sampled_text_is_the_same_and_takes_few_round_trips(model):
    settings = {"temperature": 1.0, "frequency_penalty": 2.0}  # so that n-grams find nothing to copy
    expected, pipeline = model.plain([SHORT] * 2, 30, **settings), model.pipeline()
    assert ids_of(pipeline.run([SHORT] * 2, 30, **settings)) == expected
    assert 30 < pipeline.scheduler.num_accepted_drafts < pipeline.scheduler.num_drafts


def test_the_head_rests_under_load_and_catches_up_with_a_prefix_that_was_read_meanwhile(model):
    pipeline = model.pipeline(BUSY)
    with mock.patch.object(model.stages[-1].mtp_head, "forward", side_effect=AssertionError):
        pipeline.run([LONG], 4, temperature=0.0)
    pipeline.latency = IDLE
    for prompt in (LONG, LONG[:64] + SHORT):  # the second differs in the token after the last block that they share
        before = pipeline.scheduler.num_cached_tokens
        pipeline.run([prompt], 12, temperature=0.0)
        assert pipeline.scheduler.num_cached_tokens > before
        model.check_chains(pipeline)


def test_the_head_goes_on_after_preemption_and_in_a_new_pipeline(model):
    prompts = [SHORT, LONG[:10], LONG[10:20]]
    expected, pipeline = model.plain(prompts, 30, temperature=0.0), model.pipeline(num_blocks=6)
    with mock.patch.object(pipeline.scheduler, "_preempt", wraps=pipeline.scheduler._preempt) as release:
        assert ids_of(pipeline.run(prompts, 30, temperature=0.0)) == expected
    assert release.call_count > len(prompts)
    model.check_chains(pipeline)
    pipeline = model.pipeline()
    assert ids_of(pipeline.run([SHORT], 30, expected[0][:10], temperature=0.0)) == [expected[0][10:]]
    model.check_chains(pipeline)


@pytest.mark.parametrize(
    ("tensor", "reason"),
    [
        (None, "it lacks the tensor"),
        (torch.ones(3, 3), "has the shape"),
        (torch.full((64, 128), torch.nan), "not finite"),
    ],
)
def test_a_broken_head_is_left_out_with_a_note(mixture, tmp_path, tensor, reason):
    with edit_tensors(folder := shutil.copytree(mixture.folder, tmp_path / "model")) as tensors:
        del tensors[name := "model.layers.4.eh_proj.weight"]
        tensors |= {} if tensor is None else {name: tensor}
    stage = load(folder, (3, 4), mtp=True, backend="reference")
    (note,) = stage.slow_paths
    assert stage.mtp_head is None and "MTP head" in note and reason in note


def test_only_a_last_stage_that_speculates_downloads_the_head(mixture, hub):
    hub.publish(mixture.folder)
    checkpoint = Checkpoint(REPOSITORY)
    for layers, mtp, is_wanted in ((2, 3), True, False), ((3, 4), False, False), ((3, 4), True, True):
        stage = load(checkpoint, layers, mtp=mtp, backend="reference")
        assert (
            (stage.mtp_head is not None)
            == is_wanted
            == (not checkpoint.missing_bytes(["model.layers.4.eh_proj.weight"]))
        )


@pytest.mark.parametrize("settings", [{}, {"quantize": "int4", "backend": "reference"}])
def test_the_estimate_counts_the_head_and_the_embedding_that_it_reads(mixture, tmp_path, settings):
    with edit_tensors(folder := shutil.copytree(mixture.folder, tmp_path / "model")) as tensors:
        tensors |= {name: tensor.bfloat16() for name, tensor in tensors.items()}  # which a CPU keeps as they are
    (profile,) = estimate(Checkpoint(str(folder)), StageOptions(CPU, mtp=True, **settings), [1 << 30])
    stage = load(folder, (3, 4), mtp=True, **settings)
    head = stage.mtp_head
    own = mock.Mock(model=mock.Mock(module=head.modules[0], layers=head.modules[1:]), layers=(0, 1))
    cache = sum(each.nbytes for each in head.cache) - 1024 * profile.mtp.per_token
    assert profile.as_loaded(stage.layers).weight_bytes(stage.layers) == held_bytes(stage) + held_bytes(own) + cache
    assert profile.mtp.embedding_bytes == 0, "it is tied to the LM head"


def test_tensor_parallelism_goes_without_the_head(mixture):
    checkpoint = Checkpoint(str(mixture.folder))
    backend = StageOptions(CPU, backend="reference").create_backend(checkpoint, num_shards=2)
    assert find_head(checkpoint, backend.build_model(checkpoint), backend) is None
    assert "--tensor-parallel" in next(iter(backend.slow_paths))


def test_a_stage_that_finds_no_room_for_the_head_is_served_without_it(mixture, monkeypatch):
    def measure(checkpoint, options, *_):
        return replace(estimate(checkpoint, options, [0])[0], memory=1 << 30)

    monkeypatch.setattr("towline.worker.model_manager.measure", measure)
    monkeypatch.setattr("threading.Timer", mock.Mock())
    options = [
        WorkerOptions(model=str(mixture.folder), served_name=str(on), backend="reference", speculation=on)
        for on in (True, False)
    ]
    manager = ModelManager(options, create_platform(CPU), lambda event: None)
    on, off = manager["True"], manager["False"]
    assert on.status.fingerprint == off.status.fingerprint and on.status.profile.mtp and not off.status.profile.mtp
    with mock.patch("towline.worker.model_manager.load_stage", side_effect=ModelTooLarge), pytest.raises(ModelTooLarge):
        on.load(LAST, 1, lambda *_: None)
    assert on.status.profile.needs(LAST) <= on.status.profile.memory
    assert on.load(LAST, 1, lambda *_: None).mtp_head is None
    assert "no memory to spare" in on.status.slow_paths[-1]
