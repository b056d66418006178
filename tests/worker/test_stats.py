import time

import pytest
import torch

from towline.comm.messages import Counters, Lease, SamplingParams, SequenceState
from towline.pipeline.scheduler.scheduler import Limits, Scheduler
from towline.worker.stats import Sampler


@pytest.fixture
def sampler():
    return Sampler(torch.device("cpu"), sharded=False)


def reading(prompt_tokens):
    """A scheduler of ten blocks, which has started one prompt."""
    scheduler = Scheduler(Limits(blocks=10, sequences=4, chunk=64, stages=1))
    resume = SequenceState(index=0, choice=0, prompt=list(range(prompt_tokens)), max_tokens=1)
    scheduler.add(Lease("job", SamplingParams(seed=0), [resume]))
    scheduler.schedule()
    return scheduler


def test_the_busy_share_rises_during_a_long_step_and_falls_to_zero_after_it(sampler):
    with sampler.watching(1, "m", None) as clock:
        start = time.monotonic()
        for second in range(1, 4):
            assert sampler.sample(start + second).load.busy == 0
        clock.start(start + 3)
        during = [sampler.sample(start + second).load.busy for second in range(4, 8)]
        clock.stop(start + 7)
        after = [sampler.sample(start + second).load for second in range(8, 11)]
    assert during == pytest.approx([1 / 3, 2 / 3, 1, 1])
    assert [load.busy for load in after] == pytest.approx([2 / 3, 1 / 3, 0])
    assert (after[-1].busy, after[-1].worked) == (0, pytest.approx(4))


def test_counts_run_on_through_epochs_that_were_never_sampled_and_stay_with_their_models(sampler):
    for epoch, model in enumerate("aba"):
        with pytest.raises(EOFError), sampler.watching(epoch, model, reading(20)):
            raise EOFError
    with sampler.watching(3, "a", reading(40)):
        during = sampler.sample(time.monotonic())
    after = sampler.sample(time.monotonic())
    assert during.counts == after.counts == {"a": Counters(prompt_tokens=80), "b": Counters(prompt_tokens=20)}
    assert (during.load.epoch, during.load.kv_use, after.load) == (3, pytest.approx(0.3), None)
    assert 0 < after.memory_used < after.memory_limit
