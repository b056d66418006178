"""The real loop where the device is asynchronous: with tiny models, and with a device that a test holds up."""

import threading
import time
from queue import SimpleQueue

import pytest
import torch
from msgspec.structs import replace

from tests.pipeline.model.driver import load_pipeline, random_sequences
from tests.pipeline.test_output_processor import new_sequence
from tests.support.messages import make_metadata
from tests.support.mtp import HeadOracle
from tests.worker.local_ranks import CPU, PATIENCE, AsyncPlatform, HeldPlatform, RunningRank, generate
from towline.comm.frames import MtpRequest, Span, Step, StepLatency
from towline.comm.messages import Lease, SamplingParams, SequenceState
from towline.comm.ring import Arrival
from towline.pipeline.backends.base import StepTimer
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.errors import ShardLost
from towline.pipeline.model.metadata import load_metadata
from towline.pipeline.sampling.sampler import Sampler
from towline.pipeline.scheduler.cache_manager import Limits
from towline.pipeline.spec_decode.speculator import Speculator
from towline.worker.epoch import JobChanges

PROMPTS, NUM_TOKENS = random_sequences((40, 9, 3)), 12


class SlowPlatform(AsyncPlatform):
    """It says that every step takes a second, so drafts always pay."""

    def step_timer(self, record):
        return StepTimer(lambda num_rows, _: record(num_rows, 1.0))


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """With an MTP head that is mostly right. Each prompt's greedy tokens and their logprobs, from the unsplit model."""
    oracle = HeadOracle(tmp_path_factory.mktemp("model"), "qwen3_5", is_good=True)
    texts = [prompt + oracle.greedy(prompt, NUM_TOKENS) for prompt in PROMPTS]
    return oracle.folder, [oracle.logprobs(text[:-1])[-NUM_TOKENS:].max(dim=-1) for text in texts]


@pytest.mark.parametrize("cuts", [(0, 4), (0, 1, 3, 4)], ids=lambda cuts: f"{len(cuts) - 1} stages")
def test_the_tokens_are_the_unsplit_model_s_with_drafts_and_without(hybrid, cuts):
    folder, expected = hybrid
    stages = load_pipeline(folder, cuts, cache_tokens=4096, mtp=True, backend="reference")
    for stage in stages:
        stage.platform = SlowPlatform(CPU)
    for speculator in None, Speculator():
        said, scheduler = generate(stages, load_metadata(Checkpoint(str(folder))), PROMPTS, NUM_TOKENS, speculator)
        for tokens, best in zip(said, expected, strict=True):
            assert [token.id for token in tokens] == best.indices.tolist()
            assert [token.logprob for token in tokens] == pytest.approx(best.values.tolist(), abs=1e-3)
        assert (scheduler.num_accepted_drafts > 5) == bool(speculator)
        assert not waiters()


class HeldStage:
    """`queued` gets each step's first sequence as its layers are queued."""

    mtp_head = failure = None

    def __init__(self):
        self.platform, self.sampler, self.queued = HeldPlatform(), Sampler(), SimpleQueue()
        self.lm_head = torch.clone

    def forward(self, spans, inputs):
        self.queued.put(spans[0].sequence)
        return torch.zeros(len(inputs), 256)

    def check(self):
        if self.failure:
            raise self.failure


def held(rank):
    """One of three stages."""
    return (stage := HeldStage()), RunningRank(stage, rank, Limits(16, 8, 16, 3), make_metadata())


def arrive(rank, number, **fields):
    step = Step(number, [Span(number, 0, 1, [number])], [new_sequence(number, [5])])
    rank.epoch.ring.deliver(Arrival(replace(step, **fields), torch.zeros(1, 256)))


def take(queue):
    return queue.get(timeout=PATIENCE)


def waiters():
    return [thread for thread in threading.enumerate() if thread.name == "device waiter"]


def test_a_middle_rank_queues_steps_while_its_device_works_and_sends_each_once_it_is_done():
    stage, rank = held(1)
    with rank:
        for number in range(3):
            arrive(rank, number)
        marks, queued_at = [take(stage.platform.marks) for _ in range(3)], time.monotonic()
        marks[1].passed.set()
        assert rank.epoch.ring.sent.empty()
        held_for = time.monotonic() - queued_at
        marks[0].passed.set()
        sent = [take(rank.epoch.ring.sent).frame for _ in range(2)]
        assert [step.number for step in sent] == [0, 1] and rank.epoch.ring.sent.empty()
        assert sent[1].timing.stage_seconds > held_for  # or rank 0 would take it for network time
        assert sent[1].timing.latencies[0] != StepLatency()
        marks[2].passed.set()


def test_rank_0_keeps_one_step_queued_behind_the_one_that_runs():
    stage, rank = held(0)
    with rank:
        rank.add(Lease("a", SamplingParams(seed=0), [SequenceState(index=0, choice=0, prompt=[5] * 99, max_tokens=1)]))
        marks = [take(stage.platform.marks) for _ in range(2)]
        assert rank.epoch.ring.sent.empty() and stage.platform.marks.empty()
        marks[0].passed.set()
        assert take(rank.epoch.ring.sent).frame.number == 0
        for mark in marks[1], take(stage.platform.marks):
            mark.passed.set()


def test_the_last_rank_queues_an_arrival_while_it_waits_for_samples_and_holds_none_back_for_an_arrival():
    stage, rank = held(2)
    with rank:
        arrive(rank, 0)
        first = take(stage.platform.marks)
        arrive(rank, 1)
        assert [take(stage.queued), take(stage.queued)] == [0, 1] and rank.epoch.ring.sent.empty()
        first.passed.set()
        assert take(rank.epoch.ring.sent).frame.samples[0].sequence == 0
        take(stage.platform.marks).passed.set()
        assert take(rank.epoch.ring.sent).frame.samples[0].sequence == 1


def test_the_last_rank_queues_nothing_in_front_of_the_passes_of_an_mtp_head():
    stage, rank = held(2)
    arrive(rank, 0, mtp_requests=[MtpRequest(0, 1)])
    arrive(rank, 1)
    rank.epoch.ring.onward = lambda output: stage.queued.put(f"output {output.frame.number}")
    with rank:
        for _ in range(2):
            take(stage.platform.marks).passed.set()
        assert [take(stage.queued) for _ in range(4)] == [0, "output 0", 1, "output 1"]


def test_a_hung_device_counts_as_busy_and_stalls_the_watchdog_whatever_else_arrives():
    stage, rank = held(0)
    with rank:
        rank.add(Lease("a", SamplingParams(seed=0), [SequenceState(index=0, choice=0, prompt=[5], max_tokens=9)]))
        mark, taken, stalled = take(stage.platform.marks), SimpleQueue(), []
        rank.scheduler.promote = taken.put
        for second in range(PATIENCE + 3):
            rank.epoch.add_jobs(JobChanges([], [], ["a"]))
            take(taken)
            stalled.append(rank.watchdog.is_stalled(second))
        assert stalled[-1] and not any(stalled[:PATIENCE])
        assert rank.busy.read(time.monotonic() + 100) > 100
        mark.passed.set()


@pytest.mark.parametrize("place", [1, 2], ids=["middle", "last"])
@pytest.mark.parametrize("error", [RuntimeError("CUDA error"), ShardLost("A shard is gone.")], ids=["device", "shard"])
def test_a_step_that_fails_on_the_device_ends_the_loop_and_nothing_of_it_leaves(place, error):
    stage, rank = held(place)
    with rank:
        arrive(rank, 0)
        mark = take(stage.platform.marks)
        mark.error, stage.failure = (None, error) if isinstance(error, ShardLost) else (error, None)
        mark.passed.set()
        assert take(rank.outcome) is error
        assert rank.epoch.ring.sent.empty() and not rank.said.by_sequence and not waiters()
