"""Which attention a stage gets, with fake libraries and invented times."""

import sys
import weakref
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from loguru import logger

from tests.pipeline.cuda import fake_libraries
from towline.pipeline.backends.cuda import (
    attention,
    attention_gathered,
    attention_libraries,
    attention_probe,
    hardware,
    timing,
)
from towline.pipeline.backends.cuda.attention_gathered import FlashAttention2, TorchFlashAttention, chunks_to_gather
from towline.pipeline.backends.cuda.attention_libraries import (
    FlashAttention3,
    FlashInferXqa,
    Library,
    VllmFlashAttention2,
    VllmFlashAttention3,
)
from towline.pipeline.backends.cuda.attention_probe import LIBRARIES, _Step, choose_attention, paged_attention
from towline.pipeline.backends.registry import create_platform
from towline.pipeline.backends.verify import noise
from towline.pipeline.model.hf_attention import AttentionInputs
from towline.pipeline.slow_paths import NoFastPath, SlowPaths

on_the_stand_in = pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter")

KINDS = {
    "plain": {},
    "window": {"window": 4096},
    "chunked": {"window": 4096, "is_chunked": True},
    "softcap": {"softcap": 2.0},
    "sinks": {"sinks": noise([2]) + 3},
    "latent": {"widths": (64, 512), "is_latent": True},
    "narrow values": {"widths": (192, 128)},
    "float32": {"dtype": torch.float32},
    "tiny window": {"window": 8},
}
PROBE_LENGTH = attention_probe._PROBE_LENGTH
STEPS = {"decodes": [(3, 4)], "steps with a prompt": [(0, 9)], "long chunks": [(0, 256)]}
SUPPORTED = {
    FlashAttention3: ["plain", "window", "chunked", "softcap", "latent", "narrow values"],
    VllmFlashAttention3: ["plain", "window", "softcap", "latent", "narrow values"],  # and sinks, in bfloat16
    VllmFlashAttention2: ["plain", "window", "softcap"],
    FlashInferXqa: ["plain", "window", "sinks"],
    TorchFlashAttention: ["plain", "window"],
    FlashAttention2: ["plain", "window", "softcap"],
}


def call(widths=(64, 64), dtype=torch.float16, heads=(2, 1), device="cpu", sinks=None, **options):
    zeros = partial(torch.zeros, 1, dtype=dtype, device=device)
    query = zeros(heads[0], widths[0] + widths[1] * options.get("is_latent", 0))
    key, value = (zeros(heads[1], width) for width in widths)
    sinks = None if sinks is None else sinks.repeat(heads[0] // 2).to(query)
    return AttentionInputs(query=query, key=key, value=value, scale=0.05, sinks=sinks, **options)


@pytest.fixture
def hopper(gpu, monkeypatch):
    """With no library installed, and keys stored without the interpreter, which would take a program for each row."""
    monkeypatch.setattr(hardware, "gpu_of", lambda device: hardware.Gpu(90, 1, 1 << 10))
    monkeypatch.setattr(attention_probe, "_PROBE_LENGTH", 70)
    monkeypatch.setattr(attention_probe, "_TIMED", STEPS)
    monkeypatch.setattr(attention_gathered, "SCRATCH_BYTES", 1 << 20)
    for module in (attention, attention_libraries):
        monkeypatch.setattr(module, "store_kv", store_kv)
    monkeypatch.setattr("gc.collect", lambda: 0)
    for *_, marker in fake_libraries.FUNCTIONS.values():
        monkeypatch.setitem(sys.modules, marker, None)
    with fake_libraries.torch_flash_attention():
        yield gpu
    sys.modules.pop("_vllm_kernels", None)


def store_kv(inputs, cache, metadata, output=None):
    """Padding repeats the first row."""
    rows = torch.arange(len(inputs.key))
    rows = rows * (rows < metadata.num_rows)
    positions = metadata.positions[rows]
    slots = metadata.block_tables[metadata.row_tables[rows], positions // 16] * 16 + positions % 16
    cache.keys[slots], cache.values[slots] = inputs.key[rows], inputs.value[rows]
    if output is not None:
        output.zero_()


def invent_times(monkeypatch, triton=1.0, reference=10.0, libraries=lambda library, metadata: 0.5):
    def seconds(work):
        if not isinstance(work, partial):
            return reference
        return libraries(type(work.func), work.args[2]) if isinstance(work.func, Library) else triton

    monkeypatch.setattr(timing, "device_seconds", lambda works, device: [*map(seconds, works)])


@pytest.fixture
def unverified_triton(monkeypatch):
    verify = _Step.verify
    monkeypatch.setattr(_Step, "verify", lambda step, attend, in_graph=False: in_graph and verify(step, attend, True))


@on_the_stand_in
def test_the_probe_has_split_and_whole_tiles_of_both_kinds_and_triton_passes_it(hopper, monkeypatch):
    monkeypatch.setattr(hardware, "gpu_of", lambda device: hardware.Gpu(90, 132, 1 << 10))
    monkeypatch.setattr(attention_probe, "_PROBE_LENGTH", PROBE_LENGTH)
    step = _Step.for_probe(call(), "steps with a prompt", hopper)
    _, _, metadata = step.bind(paged_attention).args
    for work in (metadata.prefills, metadata.decodes):
        num_splits = work.tiles[work.tiles[:, 2] > 0, 5]
        assert num_splits.min() == 1 < num_splits.max()
    monkeypatch.setattr(hardware, "gpu_of", lambda device: hardware.Gpu(90, 1, 1 << 10))
    _Step.for_probe(call(), "steps with a prompt", hopper).verify(paged_attention)


@on_the_stand_in
@pytest.mark.parametrize("library", LIBRARIES)
def test_a_library_matches_on_every_kind_of_call_that_it_takes(hopper, monkeypatch, library):
    if library is not TorchFlashAttention:
        fake_libraries.install(monkeypatch, library.module_name)
    assert [name for name, options in KINDS.items() if library.supports(call(**options))] == SUPPORTED[library]
    attend = library(hopper.device)
    for name in SUPPORTED[library]:
        for steps in library.steps:
            _Step.for_probe(call(**KINDS[name]), steps, hopper).verify(attend, in_graph=True)


@on_the_stand_in
def test_the_clearly_fastest_serves_each_kind_of_step_and_is_logged(hopper, unverified_triton, monkeypatch):
    used, lines, slow_paths = [], [], SlowPaths(strict=True)
    for name in fake_libraries.FUNCTIONS:
        fake_libraries.install(monkeypatch, name, lambda f, name=name: lambda *a, **k: used.append(name) or f(*a, **k))
    prefill = {FlashAttention3: 0.5, VllmFlashAttention3: 0.45, VllmFlashAttention2: 2.0, FlashAttention2: 0.3}
    invent_times(
        monkeypatch,
        libraries=lambda each, step: prefill[each] if step.has_prefills else 1 - (each is FlashInferXqa) / 2,
    )
    sink = logger.add(lines.append, format="{message}")
    attend = choose_attention([call(), call(dtype=torch.float32)], hopper, slow_paths)
    logger.remove(sink)
    assert list(slow_paths) == []
    assert lines[-1] == (
        "Attention: FlashInfer's XQA and Triton for decodes, FlashAttention 3 and Triton for steps with a prompt, "
        "FlashAttention 2 and Triton for long chunks\n"
    )

    def library_for(steps, ranges, like=None):
        used.clear()
        _Step(like or call(), steps, ranges, hopper).bind(attend)()
        return used

    assert library_for("decodes", [(0, 1)]) == ["flashinfer.decode"]
    assert library_for("decodes", [(0, 1)], call(dtype=torch.float32)) == []
    assert library_for("long chunks", [(0, 256)]) == ["flash_attn"]
    # In a graph, too short, and with more keys than the buffer holds.
    assert library_for("steps with a prompt", [(0, 256)]) == ["flash_attn_interface"]
    assert library_for("long chunks", [(0, 255)]) == ["flash_attn_interface"]
    assert library_for("long chunks", [(0, 256), (3832, 3841)]) == ["flash_attn_interface"]


@on_the_stand_in
def test_a_step_s_chunks_are_found_once_for_each_window_and_end_with_it(hopper):
    _, _, metadata = _Step(call(), "long chunks", [(0, 1), (100, 356)], hopper).bind(paged_attention).args
    whole, windowed = (chunks_to_gather(call(window=window), metadata) for window in (None, 41))
    assert (len(whole.slots), len(windowed.slots)) == (356, 296)
    assert chunks_to_gather(call(), metadata) is whole
    slots = weakref.ref(whole.slots)
    del metadata, whole
    assert slots() is None


def test_vllm_s_kernels_are_imported_without_its_package(device, tmp_path, monkeypatch):
    (folder := tmp_path / "vllm/vllm_flash_attn").mkdir(parents=True)
    for package in (folder, folder.parent):
        (package / "__init__.py").write_text("raise RuntimeError('it changes the environment')")
    (folder / "_vllm_fa2_C.py").write_text("IS_LOADED = True")
    (folder / "flash_attn_interface.py").write_text("from . import _vllm_fa2_C")
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(sys.modules):
        for name in [name for name in sys.modules if name.startswith(("vllm", "_vllm"))]:
            del sys.modules[name]
        assert VllmFlashAttention2.is_installed()
        assert VllmFlashAttention2(device)._module._vllm_fa2_C.IS_LOADED


@pytest.mark.parametrize(("num_rows", "count"), [(8, 16), (256, 2), (2048, 1)])
def test_the_sums_of_flash_attention_3_s_splits_fit_the_scratch(num_rows, count):
    like = call((64, 512), heads=(128, 1), is_latent=True)
    like = replace(like, query=like.query.expand(num_rows, -1, -1))
    assert attention_libraries._num_splits(like, SimpleNamespace(has_prefills=False)) == count


def wrong(function):
    return lambda *arguments, **options: function(*arguments, **options) * 1.02


def reads_the_lengths_on_the_host(function):
    return lambda *arguments, **options: function(
        *arguments, **options | {"max_seqlen_q": int(options["cu_seqlens_q"].max())}
    )


def missing(function):
    return None


@on_the_stand_in
@pytest.mark.parametrize(
    ("fault", "why"),
    [(wrong, "is off by"), (reads_the_lengths_on_the_host, "waits for the GPU"), (missing, "TypeError")],
)
def test_a_broken_library_is_reported_and_is_no_error(hopper, unverified_triton, monkeypatch, fault, why):
    fake_libraries.install(monkeypatch, "flash_attn_interface", fault)
    invent_times(monkeypatch)
    slow_paths = SlowPaths(strict=True)
    assert choose_attention([call()], hopper, slow_paths) is paged_attention
    (note,) = slow_paths
    assert note.startswith("Not using FlashAttention 3") and why in note


@on_the_stand_in
@pytest.mark.parametrize("why", ["absent", "turned off", "for another GPU"])
def test_a_library_that_is_not_tried_is_no_slow_path(hopper, unverified_triton, monkeypatch, why):
    if why != "absent":
        fake_libraries.install(monkeypatch, "flash_attn_interface", missing)
    if why == "turned off":
        monkeypatch.setenv("TOWLINE_ATTENTION_LIBRARIES", "0")
    if why == "for another GPU":
        monkeypatch.setattr(hardware, "gpu_of", lambda device: hardware.Gpu(86, 1, 1 << 10))
    slow_paths = SlowPaths(strict=True)
    assert choose_attention([call()], hopper, slow_paths) is paged_attention
    assert list(slow_paths) == []


@on_the_stand_in
def test_triton_loses_only_if_it_is_slower_than_the_reference_without_graphs(hopper, unverified_triton, monkeypatch):
    invent_times(monkeypatch, triton=3e-4, reference=1e-4)
    assert choose_attention([call()], hopper, SlowPaths(strict=True)) is paged_attention
    invent_times(monkeypatch, triton=3e-3, reference=1e-3)
    with pytest.raises(NoFastPath, match=r"2\.0 times as long"):
        choose_attention([call()], hopper, SlowPaths(strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("name", KINDS)
def test_an_installed_library_matches_on_a_gpu(device, library, name):
    like = call(
        **{"dtype": torch.bfloat16, "heads": (16, 1 if name == "latent" else 4), "device": device} | KINDS[name]
    )
    if library not in attention_probe._installed(device) or not library.supports(like):
        pytest.skip("it is not installed, or not for this GPU or this kind of call")
    platform, attend = create_platform(device), library(device)
    for steps in library.steps:
        _Step.for_probe(like, steps, platform).verify(attend, in_graph=True)
