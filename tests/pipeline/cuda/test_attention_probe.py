"""Which attention a stage gets, with fake libraries and invented times."""

import sys
from functools import partial

import pytest
import torch
from loguru import logger

from tests.pipeline.cuda import fake_libraries
from towline.pipeline.backends.cuda import attention_probe, hardware, timing
from towline.pipeline.backends.cuda.attention_libraries import (
    LIBRARIES,
    FlashAttention3,
    FlashInferXqa,
    Library,
    VllmFlashAttention2,
    VllmFlashAttention3,
)
from towline.pipeline.backends.cuda.attention_probe import _Step, choose_attention, paged_attention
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
SUPPORTED = {
    FlashAttention3: ["plain", "window", "chunked", "softcap", "latent", "narrow values"],
    VllmFlashAttention3: ["plain", "window", "softcap", "latent", "narrow values"],  # and sinks, in bfloat16
    VllmFlashAttention2: ["plain", "window", "softcap"],
    FlashInferXqa: ["plain", "window", "sinks"],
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
    monkeypatch.setattr(attention_probe, "_PROBE_LENGTH", 130)
    monkeypatch.setattr(attention_probe, "_TIMED", {False: [(3, 4)], True: [(0, 9)]})
    monkeypatch.setattr("towline.pipeline.backends.cuda.attention_libraries.store_kv", store_kv)
    monkeypatch.setattr("gc.collect", lambda: 0)
    for name in fake_libraries.FUNCTIONS:
        monkeypatch.setitem(sys.modules, name.partition(".")[0], None)
    return gpu


def store_kv(inputs, cache, metadata):
    """Padding repeats the first row."""
    rows = torch.arange(len(inputs.key))
    rows = rows * (rows < metadata.num_rows)
    positions = metadata.positions[rows]
    slots = metadata.block_tables[metadata.row_tables[rows], positions // 16] * 16 + positions % 16
    cache.keys[slots], cache.values[slots] = inputs.key[rows], inputs.value[rows]


def invent_times(monkeypatch, triton=1.0, reference=10.0, libraries=lambda library, has_prefills: 0.5):
    def seconds(work):
        if not isinstance(work, partial):
            return reference
        return libraries(type(work.func), work.args[2].has_prefills) if isinstance(work.func, Library) else triton

    monkeypatch.setattr(timing, "device_seconds", lambda works, device: [*map(seconds, works)])


@pytest.fixture
def unverified_triton(monkeypatch):
    verify = _Step.verify
    monkeypatch.setattr(_Step, "verify", lambda step, attend, *record: record and verify(step, attend, *record))


@on_the_stand_in
@pytest.mark.parametrize("library", LIBRARIES)
def test_a_library_matches_in_a_graph_on_every_kind_of_call_that_it_takes(hopper, monkeypatch, library):
    fake_libraries.install(monkeypatch, library.module_name)
    assert [name for name, options in KINDS.items() if library.supports(call(**options))] == SUPPORTED[library]
    attend = library(hopper.device)
    for name in SUPPORTED[library]:
        for prefills in {False, library.takes_prefills}:
            _Step.for_probe(call(**KINDS[name]), prefills, hopper).verify(attend, hopper.graph_recorder())


@on_the_stand_in
def test_the_clearly_fastest_serves_each_kind_of_step_and_is_logged(hopper, unverified_triton, monkeypatch):
    used, lines, slow_paths = [], [], SlowPaths(strict=True)
    for name in fake_libraries.FUNCTIONS:
        fake_libraries.install(monkeypatch, name, lambda f, name=name: lambda *a, **k: used.append(name) or f(*a, **k))
    prefill = {FlashAttention3: 0.5, VllmFlashAttention3: 0.45, VllmFlashAttention2: 2.0}
    invent_times(
        monkeypatch, libraries=lambda each, prefills: prefill[each] if prefills else 1 - (each is FlashInferXqa) / 2
    )
    sink = logger.add(lines.append, format="{message}")
    attend = choose_attention([call(), call(dtype=torch.float32)], hopper, slow_paths)
    logger.remove(sink)
    assert list(slow_paths) == []
    assert "FlashAttention 3 and Triton for steps with a prompt, FlashInfer's XQA and Triton for decodes" in lines[-1]
    used.clear()
    for like, ranges in ((call(), [(0, 9)]), (call(), [(0, 1)]), (call(dtype=torch.float32), [(0, 1)])):
        _Step(like, ranges, hopper).bind(attend)()
    assert used == ["flash_attn_interface", "flashinfer.decode"]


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
    for prefills in {False, library.takes_prefills}:
        _Step.for_probe(like, prefills, platform).verify(attend, platform.graph_recorder())
