"""Real numbers through a stand-in with memory of its own, which shows what a CPU hides: mixed devices, and races."""

import pytest
import torch

from tests.pipeline.cuda.fake_gpu import num_replays
from tests.pipeline.model.driver import load, random_sequences
from tests.support.messages import make_metadata
from tests.support.models import save_tiny_model
from tests.worker.local_ranks import Said, make_epoch
from towline.comm.messages import Lease, SamplingParams, SequenceState, Token
from towline.pipeline.backends.cuda import timing
from towline.pipeline.sampling import sampler_probe
from towline.pipeline.scheduler.cache_manager import Limits
from towline.pipeline.scheduler.scheduler import Scheduler
from towline.worker.epoch import EpochEnded, JobChanges
from towline.worker.last_stage import LastStage
from towline.worker.stats import BusyClock
from towline.worker.step_loop import Rank

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="test_real_gpu.py uses the real one")

SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 24}
SETTINGS = [
    {"top_p": 0.9, "score_prompt": True, "logprobs": 1},
    {"temperature": 0.0, "repetition_penalty": 1.5, "logit_bias": {7: 1.0}},
]


def generate(stage):
    """Through the loop of a worker that is alone. The first sequence grows into a second block."""
    said, epoch, vocab_size = Said(), make_epoch(0, 1), stage.model.trace.vocab_size
    metadata = make_metadata(vocab_size=vocab_size, context_limit=24, token_bytes=[b"x"] * vocab_size)
    limits = Limits(num_blocks=stage.num_blocks, max_num_sequences=2, chunk_size=16, num_stages=1)
    for seed, (prompt, settings) in enumerate(zip(random_sequences([15, 2]), SETTINGS, strict=True)):
        state = SequenceState(index=0, choice=0, prompt=prompt, max_tokens=4)
        epoch.add_jobs(JobChanges([Lease(str(seed), SamplingParams(seed=seed, **settings), [state])], [], []))

    def deliver(*results):
        said(*results)
        if said.failures or said.endings.qsize() == len(SETTINGS):
            epoch.end()

    with pytest.raises(EpochEnded):
        Rank(epoch, stage, LastStage(stage, metadata, limits, deliver), BusyClock()).schedule_steps(
            Scheduler(limits), None
        )
    assert not said.failures
    return [each for key in sorted(said.by_sequence) for each in said.by_sequence[key] if isinstance(each, Token)]


@pytest.fixture
def expected(tmp_path):
    return generate(load(save_tiny_model(tmp_path, **SMALL), (0, 1), backend="reference"))


@pytest.mark.parametrize("stand_in", ["cuda:0"], indirect=True)
def test_steps_that_run_ahead_on_a_gpu_say_what_the_cpu_does(tmp_path, expected, interpreted, stand_in, monkeypatch):
    # Both have tests of their own, and are slow in the interpreter.
    monkeypatch.setattr(timing, "time_with_events", lambda works, device: [0.0] * len(works))
    monkeypatch.setattr(sampler_probe, "verify_sampler", lambda *_: None)
    monkeypatch.setattr(sampler_probe, "_verified", set())
    interpreted.is_async = True
    stage = load(tmp_path, (0, 1), device=stand_in.device, backend="cuda", batch_size=2, chunk_size=0, cache_tokens=64)
    before, stand_in.waits = num_replays([stage]), []
    actual = generate(stage)
    assert [each.id for each in actual] == [each.id for each in expected]
    assert [each.logprob for each in actual] == pytest.approx([each.logprob for each in expected], abs=3e-4)
    assert num_replays([stage]) >= before + 3 and sum(bool(wait.behind) for wait in stand_in.waits) >= 3
