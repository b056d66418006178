import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from tests.pipeline.model.driver import CPU, load, load_pipeline, random_sequences, run_step, worst_error
from tests.support.models import Oracle
from towline.comm.frames import BLOCK_SIZE, Span
from towline.pipeline.backends.reference.attention import AttentionMetadata
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.errors import ModelError
from towline.pipeline.model.kv_cache import Batch
from towline.pipeline.model.meta_model import WeightSpec

TOKEN_BYTES = 2 * 2 * 16 * 4  # in one layer of the tiny model: a key and a value for two heads of 16 floats


@pytest.fixture(scope="module")
def oracle(llama):
    return Oracle(llama)


@pytest.fixture(params=["auto", "reference"])
def backend(request):
    return request.param


@pytest.mark.parametrize("cuts", [(0, 4), (0, 2, 4), (0, 1, 2, 3, 4)])
def test_any_number_of_stages_matches(llama, oracle, cuts, backend):
    assert worst_error(load_pipeline(llama, cuts, backend=backend), oracle) < 3e-4


def test_a_full_context_matches_beside_short_sequences(llama, oracle, backend):
    sequences = random_sequences([512, 300, 7, 8, 9])
    assert worst_error(load_pipeline(llama, backend=backend), oracle, sequences, chunk=600) < 3e-4


def test_a_span_reads_blocks_that_another_writes_in_the_same_step(llama, oracle, backend):
    first, tail = random_sequences([40, 5])
    second = first[:32] + tail
    logprobs = run_step(
        load_pipeline(llama, backend=backend), [Span(0, 0, 40, [7, 2, 9]), Span(1, 32, 37, [7, 2, 4])], [first, second]
    )
    assert (logprobs[40:] - oracle.logprobs(second)[32:]).abs().max() < 3e-4


def test_a_sequence_rolls_back_by_starting_earlier(llama, oracle, backend):
    stages = load_pipeline(llama, backend=backend)
    first, tail = random_sequences([30, 2])
    second = first[:20] + tail
    run_step(stages, [Span(0, 0, 30, [5, 1])], [first])
    logprobs = run_step(stages, [Span(0, 20, 22, [5, 1])], [second])
    assert (logprobs - oracle.logprobs(second)[20:]).abs().max() < 3e-4


def test_decodes_of_like_length_attend_in_one_call_and_are_not_padded_to_a_long_one():
    spans = [Span(index, end - 1, end, list(range(256))) for index, end in enumerate([40, 4000, 50, 45, 60])]
    assert [tuple(tile.slots.shape) for tile in AttentionMetadata(Batch(spans, CPU)).tiles(None, False)] == [
        (1, 4000),
        (4, 60),
    ]
    assert [tuple(tile.slots.shape) for tile in AttentionMetadata(Batch(spans, CPU)).tiles(8, False)] == [(5, 8)]


def test_a_stage_runs_on_another_thread_than_the_one_that_loaded_it(llama, oracle, backend):
    with torch.inference_mode():
        stages = load_pipeline(llama, backend=backend)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(worst_error, stages, oracle).result() < 3e-4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_activations_may_come_in_any_float_type_and_results_belong_to_the_caller(llama, dtype):
    stage = load(llama, (2, 4))
    inputs = torch.linspace(-1, 1, 3 * 64).view(3, 64).to(dtype)
    kept = inputs.clone()
    output = stage.forward([Span(0, 0, 3, [0])], inputs)
    assert torch.equal(inputs, kept)
    assert torch.equal(output, stage.forward([Span(0, 0, 3, [1])], inputs.float()))
    logits = stage.logits(output.mul_(2)).div_(2)
    assert (logits.shape, logits.dtype, logits.requires_grad) == ((3, 512), torch.float32, False)
    assert stage.logits(output[:0]).shape == (0, 512)


def test_inputs_that_do_not_fit_the_spans_are_an_error(llama):
    stage = load(llama, (0, 2))
    with pytest.raises(ValueError, match="need ids"):
        stage.forward([Span(0, 0, 3, [0])], torch.tensor([1, 2]))
    with pytest.raises(ValueError, match="need ids"):
        stage.forward([Span(0, 0, 3, [0])], torch.ones(3, 64))
    with pytest.raises(ValueError, match="last stage"):
        stage.logits(torch.ones(1, 64))


@pytest.mark.parametrize(("tokens", "blocks"), [(1, 1), (64, 4), (65, 5)])
def test_the_cache_holds_the_tokens_asked_for(llama, tokens, blocks):
    stage = load(llama, (1, 3), cache_tokens=tokens)
    assert (stage.num_blocks, stage.cache_bytes) == (blocks, blocks * BLOCK_SIZE * 2 * TOKEN_BYTES)


def test_the_default_cache_leaves_most_of_the_free_memory(llama, monkeypatch):
    free = psutil.virtual_memory()._replace(available=100 << 20)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: free)
    assert 10 << 20 < load(llama, (0, 4), cache_tokens=None).cache_bytes < 34 << 20


def test_an_unused_cache_takes_no_memory(llama):
    before = psutil.Process().memory_info().rss
    stage = load(llama, (0, 4), cache_tokens=1 << 20)
    assert psutil.Process().memory_info().rss - before < stage.cache_bytes / 10


def test_dropping_a_stage_frees_its_weights_at_once(llama, monkeypatch):
    checkpoint, loaded = Checkpoint(str(llama)), []
    assign = WeightSpec.assign

    def spy(spec, tensor):
        assign(spec, tensor)
        loaded.append(weakref.ref(getattr(spec.module, spec.attribute)))

    monkeypatch.setattr(WeightSpec, "assign", spy)
    load(checkpoint, (0, 1))  # lazy imports leave cycles of their own
    loaded.clear()
    gc.disable()
    try:
        run_step([load(checkpoint, (0, 4))], [Span(0, 0, 3, [0])], [[1, 2, 3]])
        assert loaded
        assert not any(weight() is not None for weight in loaded)
    finally:
        gc.enable()


def test_progress_is_reported_for_each_layer_and_may_abandon_the_load(llama):
    seen = []

    def progress(state, detail):
        seen.append((state, detail))
        if len(seen) == 2:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        load(llama, (1, 3), progress=progress)
    assert seen == [("loading", "layer 1 of 2"), ("loading", "layer 2 of 2")]


def test_a_load_can_be_abandoned_at_every_report_and_is_never_taken_for_a_refusal(llama, backend):
    reports = []
    load(llama, (3, 4), backend=backend, progress=lambda *report: reports.append(report))
    for last in reports:

        def progress(*report, last=last):
            if report == last:
                raise InterruptedError

        with pytest.raises(InterruptedError):
            load(llama, (3, 4), backend=backend, progress=progress)


@pytest.mark.parametrize(
    ("layers", "options", "message"),
    [
        ((0, 4), {"dtype": "int3"}, "--dtype"),
        ((0, 4), {"quantize": "int3"}, "--quantize int8"),
        ((0, 4), {"quantize": "int8", "dtype": "bfloat16"}, "needs the native kernels"),
        ((0, 4), {"backend": "cpu", "dtype": "bfloat16"}, "Cannot use --backend cpu"),
        ((0, 4), {"backend": "cuda"}, "--backend cuda"),
        ((0, 4), {"cache_tokens": 0}, "KV cache"),
        ((0, 4), {"cache_tokens": 1 << 50}, "does not fit"),
        ((2, 2), {}, "has 4 layers"),
        ((3, 5), {}, "has 4 layers"),
    ],
)
def test_bad_options_are_refused(llama, layers, options, message):
    with pytest.raises(ModelError, match=message):
        load(llama, layers, **options)
