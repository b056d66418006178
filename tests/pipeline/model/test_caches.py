"""Models with recurrent layers or windows, on two stages under the real scheduler, against the unsplit model."""

import pytest
import torch

from tests.pipeline.model.architectures import SPECIAL_CACHES
from tests.pipeline.model.driver import load_pipeline, random_sequences
from tests.pipeline.model.local_pipeline import LocalPipeline, ScriptedDrafts
from tests.support.models import Oracle, save_tiny_model
from towline.pipeline.backends.cpu.jit.target import host_target
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.model.kv_cache import state_caches
from towline.pipeline.model.metadata import load_metadata

LONG, OTHER, THIRD = random_sequences([90, 30, 30])


class Model:
    def __init__(self, folder):
        self.metadata = load_metadata(Checkpoint(str(folder)))
        self.stages = load_pipeline(folder, (0, 2, self.metadata.num_layers), cache_tokens=4096)
        self.oracle = Oracle(folder)

    def pipeline(self, **options):
        """With caches that are full of NaN, as those of a pipeline that has formed anew might be."""
        for cache in (cache for stage in self.stages for cache in stage.cache):
            cache.fill(torch.nan)
        return LocalPipeline(self.stages, self.metadata, **options)

    def run(self, pipeline, prompts, max_tokens, **settings):
        """Each sequence's ids, once every logprob that it reports has been checked."""
        texts = []
        for prompt, tokens in zip(prompts, pipeline.run(prompts, max_tokens, **settings), strict=True):
            known = [] if settings.get("score_prompt") else prompt + settings.get("generated", [])
            texts.append(ids := known + [token.id for token in tokens])
            assert len(ids) == len(prompt) + max_tokens
            first = max(1, len(known))
            expected = self.oracle.logprobs(ids)[range(first - 1, len(ids) - 1), ids[first:]]
            actual = torch.tensor([token.logprob for token in tokens[first - len(ids) :]])
            assert (actual - expected).abs().max() < 2e-3
        return texts


@pytest.fixture(scope="module", params=SPECIAL_CACHES)
def model(request, tmp_path_factory):
    return Model(save_tiny_model(tmp_path_factory.mktemp("model"), request.param, **SPECIAL_CACHES[request.param]))


def test_a_hybrid_has_no_slow_path(model):
    if host_target() is None or not any(state_caches(each for stage in model.stages for each in stage.cache)):
        pytest.skip("it is no hybrid, or the CPU kernels do not run on this processor")
    assert not [note for stage in model.stages for note in stage.slow_paths]


def test_a_chats_next_turn_starts_from_the_end_of_the_reply_or_of_the_prompt(model):
    pipeline = model.pipeline()
    (first,) = model.run(pipeline, [LONG], 24)
    for kept, num_cached in ((first, 112), (LONG[:-4], 80)):  # some templates drop the reasoning, and its opening mark
        before = pipeline.num_rows
        model.run(pipeline, [kept + OTHER], 2)
        assert pipeline.num_rows - before == len(kept + OTHER) + 1 - num_cached


def test_prompts_that_fork_inside_a_block_are_scored_from_one_reading_of_their_prefix(model):
    pipeline = model.pipeline()
    model.run(pipeline, [LONG[:70] + OTHER, LONG[:70] + THIRD, LONG[:70] + THIRD], 1, score_prompt=True)
    assert pipeline.num_rows == 100 + (100 - 64) + (100 - 96)


def test_choices_that_outgrow_the_cache_are_preempted_and_go_on(model):
    pipeline = model.pipeline(num_blocks=6)
    model.run(pipeline, [OTHER[:10]] * 3, 30)
    assert pipeline.num_rows > 3 * 39


def test_wrong_drafts_change_nothing_and_a_new_pipeline_goes_on_with_the_same_text(model):
    drafts = ScriptedDrafts()
    (drafts.text,) = model.run(model.pipeline(), [OTHER], 24)
    pipeline = model.pipeline(speculator=drafts)
    assert model.run(pipeline, [OTHER], 24) == [drafts.text]
    assert 10 < pipeline.scheduler.num_accepted_drafts < pipeline.scheduler.num_drafts
    before = pipeline.num_rows
    model.run(pipeline, [drafts.text], 1)
    assert pipeline.num_rows - before == 54 - 48, "the reply's last block was filled by drafts"
    assert model.run(model.pipeline(), [OTHER], 24, generated=drafts.text[30:50]) == [drafts.text]
