"""The step loop on the real CUDA platform: on the stand-in, with memory of its own, and on a GPU."""

import pytest
import torch

from tests.pipeline.model.driver import load_pipeline, random_sequences
from tests.support.messages import make_metadata
from tests.support.models import Oracle
from tests.worker.local_ranks import Said, generate, make_epoch
from towline.comm.messages import Lease, SamplingParams, SequenceState
from towline.pipeline.backends.ops import to_device
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.model.metadata import load_metadata
from towline.pipeline.sampling.sampler import Sampler
from towline.pipeline.scheduler.cache_manager import Limits
from towline.pipeline.scheduler.scheduler import Scheduler
from towline.pipeline.spec_decode.speculator import Speculator
from towline.worker.epoch import EpochEnded, JobChanges
from towline.worker.last_stage import LastStage
from towline.worker.stats import BusyClock
from towline.worker.step_loop import Rank


class CountingStage:
    """Each id is followed by the next."""

    mtp_head, sampler, lm_head = None, Sampler(), staticmethod(torch.clone)

    def __init__(self, platform):
        self.platform, self._logits = platform, torch.eye(256).roll(1, 1).to(platform.device)

    def forward(self, spans, ids):
        return self._logits.index_select(0, to_device(ids, self.platform.device))

    def check(self):
        pass


@pytest.mark.skipif(torch.cuda.is_available(), reason="the next test uses the real one")
@pytest.mark.parametrize("stand_in", ["cuda:0"], indirect=True)
@pytest.mark.parametrize("scores", [False, True], ids=["decoding", "scoring too"])
def test_the_host_waits_only_for_a_step_s_results_and_with_the_next_step_queued(stand_in, gpu, scores):
    gpu.is_async = True
    stage, limits, epoch, said = CountingStage(gpu), Limits(8, 8, 16, 1), make_epoch(0, 1), Said()

    def deliver(*results):
        said(*results)
        if said.endings.qsize() == 2:
            epoch.end()

    states = [SequenceState(index=n, choice=0, prompt=[9, 10 * n + 1], max_tokens=6) for n in range(2)]
    epoch.add_jobs(
        JobChanges([Lease("a", SamplingParams(seed=0, temperature=0.0, score_prompt=scores), states)], [], [])
    )
    rank = Rank(epoch, stage, LastStage(stage, make_metadata(), limits, deliver), BusyClock())
    stand_in.waits.clear()
    with pytest.raises(EpochEnded):
        rank.schedule_steps(Scheduler(limits), None)
    assert [[token.id for token in said.by_sequence["a", n][:-1]] for n in range(2)] == [
        [9, 1] * scores + [*range(2, 8)],
        [9, 11] * scores + [*range(12, 18)],
    ]
    assert [(wait.name, bool(wait.behind)) for wait in stand_in.waits] == [
        *[("event", True)] * (5 + 2 * scores),  # each prompt's logprobs have arrived by then
        ("event", False),
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("cuts", [(0, 4), (0, 2, 4), (0, 1, 3, 4)], ids=lambda cuts: f"{len(cuts) - 1} stages")
def test_steps_that_queue_on_a_gpu_give_the_unsplit_model_s_tokens(tiny_model, device, cuts):
    stages, oracle, prompts = load_pipeline(tiny_model, cuts, device=device), Oracle(tiny_model), random_sequences()
    for speculator in None, Speculator():
        said, _ = generate(stages, load_metadata(Checkpoint(str(tiny_model))), prompts, 40, speculator)
        for prompt, tokens in zip(prompts, said, strict=True):
            best = oracle.logprobs(prompt + [token.id for token in tokens[:-1]])[-40:].amax(dim=-1)
            assert [token.logprob for token in tokens] == pytest.approx(best.tolist(), abs=1e-3)
