import time

import pytest
import torch

from towline.comm.messages import Counters, Lease, SamplingParams, SequenceState
from towline.pipeline.backends.registry import create_platform
from towline.pipeline.scheduler.cache_manager import Limits
from towline.pipeline.scheduler.scheduler import Scheduler
from towline.worker.stats import StatsMonitor


@pytest.fixture
def monitor():
    return StatsMonitor(create_platform(torch.device("cpu")))


def prefilling(prompt_tokens):
    """A scheduler of ten blocks, which has started one prompt."""
    scheduler = Scheduler(Limits(num_blocks=10, max_num_sequences=4, chunk_size=64, num_stages=1))
    state = SequenceState(index=0, choice=0, prompt=list(range(prompt_tokens)), max_tokens=1)
    scheduler.add(Lease("job", SamplingParams(seed=0), [state]))
    scheduler.schedule()
    return scheduler


def test_the_busy_share_rises_during_a_long_step_and_falls_to_zero_after_it(monitor):
    with monitor.serving(1, "m", None) as clock:
        start = time.monotonic()
        for second in range(1, 4):
            assert monitor.sample(start + second).load.busy == 0
        clock.start(start + 3)
        during = [monitor.sample(start + second).load.busy for second in range(4, 8)]
        clock.stop(start + 7)
        after = [monitor.sample(start + second).load for second in range(8, 11)]
    assert during == pytest.approx([1 / 3, 2 / 3, 1, 1])
    assert [load.busy for load in after] == pytest.approx([2 / 3, 1 / 3, 0])
    assert (after[-1].busy, after[-1].worked) == (0, pytest.approx(4))


def test_counters_run_on_through_epochs_that_were_never_sampled_and_stay_with_their_models(monitor):
    for epoch, model in enumerate("aba"):
        with pytest.raises(EOFError), monitor.serving(epoch, model, prefilling(20)):
            raise EOFError
    with monitor.serving(3, "a", prefilling(40)):
        during = monitor.sample(time.monotonic())
    after = monitor.sample(time.monotonic())
    assert during.counters == after.counters == {"a": Counters(prompt_tokens=80), "b": Counters(prompt_tokens=20)}
    assert (during.load.epoch, during.load.kv_use, after.load) == (3, pytest.approx(0.3), None)
    assert 0 < after.memory_used < after.memory_limit
