"""The profile run's times, on a simulated device whose costs are known."""

from collections import deque
from types import SimpleNamespace

import pytest
import torch

from tests.pipeline.model.driver import CPU
from tests.support.gguf import tiny_gguf
from tests.support.models import save_tiny_model
from towline.pipeline import profile as profiles
from towline.pipeline import profile_timing
from towline.pipeline.backends.cpu.platform import CpuPlatform
from towline.pipeline.backends.reference.linear import ReferenceMatrix
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.errors import ShardLost
from towline.pipeline.model.dummy_weights import with_head
from towline.pipeline.model.outer_model import OuterModel
from towline.pipeline.profile import choose_layers, fit, measure
from towline.pipeline.profile_timing import Speed, Timing
from towline.pipeline.stage import StageOptions, load_dummy_stage

OPTIONS = StageOptions(CPU, backend="reference")
MB, GB = 1 << 20, 1 << 30
VOCAB_SIZE, LAYER_BYTES = 8192, 123_392
# In seconds. A layer takes the longer of reading its weights and of its arithmetic.
FIXED, READING, READING_CACHED, PER_ROW = 3e-4, 2e-4, 5e-5, 4e-6
HEAD, SAMPLING_A_ROW = 6e-4, 1e-5


class Simulated(CpuPlatform):
    """A CPU whose cache holds the three layers that ran last. It is also the clock."""

    processor_cache_bytes = 7 * LAYER_BYTES
    share, queueing = 1.0, 0.0

    def __init__(self):
        super().__init__(CPU)
        self.busy = self.host = 0.0
        self.stages = []
        self._cached = deque(maxlen=3)

    def load(self, checkpoint, model, backend, layers, options):
        def forward(spans, inputs):
            self._spend(FIXED)
            for index in range(*layers):
                self._spend(max(READING_CACHED if index in self._cached else READING, PER_ROW * len(inputs)))
                self._cached.append(index)
                self.host += self.queueing

        def lm_head(hidden):
            assert model.has_head(layers)
            self._spend(HEAD * model.trace.vocab_size / VOCAB_SIZE)
            return hidden

        def sample(logits, requests, num_alternatives):
            self._spend(SAMPLING_A_ROW * sum(not request.is_greedy for request in requests))

        parts = {"forward": forward, "lm_head": lm_head, "sampler": SimpleNamespace(sample=sample)}
        self.stages.append(SimpleNamespace(model=model, layers=layers, input_width=64, cache=[], **parts))
        return self.stages[-1]

    def _spend(self, seconds):
        self.busy += seconds
        self.host += 0 if self.is_async else seconds


class SimulatedGpu(Simulated):
    processor_cache_bytes = 3 * LAYER_BYTES
    chunk_size, is_async, uses_host_memory = 2048, True, False

    def device_seconds(self, works):
        marks = [self.busy, *((work(), self.busy)[1] for work in works)]
        return torch.tensor(marks, dtype=torch.float64).diff().tolist()


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deep")
    return Checkpoint(str(save_tiny_model(folder, num_hidden_layers=12, vocab_size=VOCAB_SIZE)))


@pytest.fixture
def measure_on(checkpoint, monkeypatch):
    def measure_on(device, memory=GB):
        clock = SimpleNamespace(perf_counter=lambda: device.host / device.share, thread_time=lambda: device.host)
        monkeypatch.setattr(profile_timing, "time", clock)
        monkeypatch.setattr(
            profile_timing, "_read_clocks", lambda: profile_timing._Clocks(clock.perf_counter(), device.host, 0)
        )
        monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
        monkeypatch.setattr("towline.pipeline.stage.create_platform", lambda *_: device)
        monkeypatch.setattr(profiles, "load_dummy_stage", device.load)
        monkeypatch.setattr(profiles, "_CPU_HEAD_BYTES", LAYER_BYTES)
        monkeypatch.setattr(profiles, "_CPU_MIN_BYTES", 0)
        monkeypatch.setattr(profiles, "_CPU_LOGITS", 3 * VOCAB_SIZE)
        return measure(checkpoint, OPTIONS, memory)

    return measure_on


def times(profile):
    return [profile.fixed_seconds, profile.layer_seconds, profile.prefill_seconds, profile.head_seconds]


@pytest.mark.parametrize(("kind", "share"), [(SimulatedGpu, 1), (Simulated, 1), (Simulated, 0.25)])
def test_the_costs_of_a_device_are_recovered_though_its_cache_would_hold_a_few_layers(measure_on, kind, share):
    device = kind()
    device.share = share
    profile = measure_on(device)
    assert profile.layer_bytes[0] == LAYER_BYTES
    expected = [FIXED, READING, 32 * PER_ROW, HEAD + 8 * SAMPLING_A_ROW]
    assert times(profile) == pytest.approx([seconds / share for seconds in expected])
    assert (profile.share, profile.has_own_clock) == (pytest.approx(share), device.is_async)
    # A CPU holds only a part of the head.
    assert device.stages[0].model.trace.vocab_size == (VOCAB_SIZE if device.is_async else 256)


def test_a_gpu_that_waits_for_the_host_to_queue_each_layer_is_as_slow_as_the_host(measure_on):
    device = SimulatedGpu()
    device.queueing = 4 * READING
    profile = measure_on(device)
    assert times(profile)[:3] == pytest.approx([FIXED, 4 * READING, 32 * PER_ROW])


def test_with_room_for_one_layer_and_not_the_head_the_profile_is_right_for_such_a_stage(measure_on):
    device = SimulatedGpu()
    profile = measure_on(device, memory=LAYER_BYTES + 1)
    (stage,) = device.stages
    assert stage.layers == (6, 7) and stage.model.trace.vocab_size == 256
    assert times(profile)[:2] == pytest.approx([0, FIXED + 16 * PER_ROW])
    assert profile.head_seconds == pytest.approx(HEAD + 8 * SAMPLING_A_ROW)


def test_a_head_that_needs_its_whole_vocabulary_counts_by_its_size(measure_on, monkeypatch):
    logits = OuterModel.logits
    monkeypatch.setattr(OuterModel, "logits", lambda *arguments: logits(*arguments)[:, torch.arange(VOCAB_SIZE)])
    profile = measure_on(Simulated())
    assert profile.head_seconds == pytest.approx(READING * profile.head_bytes / LAYER_BYTES, rel=0.01)


def test_a_run_whose_gpu_shards_are_lost_is_repeated_once(measure_on):
    def load(*arguments):
        if losses:
            raise losses.pop()
        return Simulated.load(device, *arguments)

    device, losses = SimulatedGpu(), [ShardLost("lost")] * 3
    device.load = load
    with pytest.raises(ShardLost):
        measure_on(device)
    assert len(losses) == 1 and measure_on(device).layer_seconds == pytest.approx(READING)


def test_a_run_whose_memory_other_workers_have_taken_is_repeated_with_fewer_layers(measure_on):
    def load(checkpoint, model, backend, layers, options):
        if layers[1] - layers[0] > 2:
            raise torch.OutOfMemoryError
        return Simulated.load(device, checkpoint, model, backend, layers, options)

    device, memory = SimulatedGpu(), 48 * LAYER_BYTES
    device.load = load
    profile, undisturbed = measure_on(device, memory), measure_on(SimulatedGpu(), memory)
    assert [end - first for first, end in (stage.layers for stage in device.stages)] == [1, 1, 2]
    assert (profile.memory, profile.head_seconds) == pytest.approx((undisturbed.memory, undisturbed.head_seconds))


@pytest.mark.parametrize(
    ("shallow", "deep", "fixed", "layer"),
    [(3, 5, 2, 1), (3, 3, 0, 1), (6, 3, 0, 1), (1, 6, 0, 2), (5, 5.002, 4, 0.334)],
)
def test_noise_makes_no_cost_negative_and_no_layer_free(shallow, deep, fixed, layer):
    assert fit([1, 3], [Timing(shallow, shallow), Timing(deep, deep)]) == pytest.approx((fixed, layer))


@pytest.mark.parametrize(
    ("kinds", "size", "memory", "on_gpu", "chosen"),
    [
        ("a" * 32, 400 * MB, 80 * GB, True, ["a", "aa"]),
        ("a" * 30, 14 * MB, 80 * GB, True, ["a", "a" * 6]),
        ("mmma" * 12, 400 * MB, 80 * GB, True, ["ammm", "aammmmmm"]),
        ("mmma" * 12, 400 * MB, 4 * GB, True, ["ammm"]),
        ("mmma" * 12, 400 * MB, GB // 2, True, ["m"]),
        ("ddd" + "e" * 58, 5 * GB, 80 * GB, True, ["e", "ee"]),
        ("a" * 30, 7 * MB, 8 * GB, False, ["a", "aaaa"]),
        ("a" * 32, 400 * MB, 80 * GB, False, ["a"]),
        ("a" * 4, MB // 8, 8 * GB, False, ["aa"]),
        ("a", MB, 8 * GB, True, ["a"]),
        ("a" * 4, 2 * GB, GB, True, []),
    ],
)
def test_the_timed_layers_are_whole_periods_of_the_models_kinds(kinds, size, memory, on_gpu, chosen):
    platform = SimpleNamespace(processor_cache_bytes=48 * MB, uses_host_memory=not on_gpu, num_shards=1)
    ranges = choose_layers([size] * len(kinds), kinds, range(len(kinds)), memory, platform)
    assert ["".join(sorted(kinds[first:end])) for first, end in ranges] == chosen
    indices = [index for layers in ranges for index in range(*layers)]
    assert len(set(indices)) == len(indices)


def test_the_timed_layers_start_where_a_stage_may():
    platform = SimpleNamespace(processor_cache_bytes=MB, uses_host_memory=False, num_shards=1)
    assert choose_layers([GB] * 32, "a" * 32, [0, 1, 2], 80 * GB, platform) == [(1, 2), (2, 4)]


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_random_weights_spread_a_steps_rows_over_the_experts(tmp_path, monkeypatch, quantize):
    def record(matrix, rows, experts):
        if len(rows) == 32:
            visited.append(len(experts.unique()))
        return multiply(matrix, rows, experts)

    visited, multiply = [], ReferenceMatrix.multiply_by_expert
    monkeypatch.setattr(ReferenceMatrix, "multiply_by_expert", record)
    monkeypatch.setattr(profiles, "TYPICAL_DECODES", 32)
    monkeypatch.setattr(profile_timing, "time_work", lambda work: work() or Speed(1, 1))
    save_tiny_model(tmp_path, "qwen3_moe", num_experts=32, num_experts_per_tok=2, num_hidden_layers=2)
    measure(Checkpoint(str(tmp_path)), StageOptions(CPU, backend="reference", quantize=quantize), GB)
    assert min(visited) >= 24  # an even choice would reach 28


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_part_of_a_quantised_head_is_loaded_in_its_own_format(tmp_path, is_tied):
    checkpoint = Checkpoint(str(tiny_gguf(types="Q8_0", tie_word_embeddings=is_tied).write(tmp_path / "tiny.gguf")))
    backend = OPTIONS.create_backend(checkpoint)
    model = with_head(backend.build_model(checkpoint), 0.5)
    stage = load_dummy_stage(checkpoint, model, backend, (1, 2), StageOptions(CPU, cache_tokens=16))
    weight = model.module.lm_head.matrix.weight
    assert (weight.scheme.name, weight.shape) == ("Q8_0", (256, 64))
    logits = stage.logits(torch.randn(3, 64))
    assert logits.shape == (3, 256) and 0.5 < logits.std() < 2
