"""The resident memory of each stage on the CPU, over the bytes of its tensors in the checkpoint's files.

    python -m benchmarks.memory MODEL [--stages 2] [--quantize int4] [--dtype auto]

Each stage is loaded in a fresh process, as a worker loads it, profile run included. Neither its KV cache counts, nor
what an empty process takes: one that has imported the same modules, and has no model. Each figure is given for the
stage's own memory, and again with the pages of library code that it has touched, which processes share.
"""

import argparse
import gc
import importlib
import multiprocessing
import os
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar, get_args

import psutil
import torch

from towline.comm.frames import Span
from towline.comm.messages import Layers
from towline.pipeline.backends.registry import create_platform
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.model.metadata import load_metadata
from towline.pipeline.model.sources import open_weights
from towline.pipeline.scheduler.block_pool import num_blocks_for
from towline.pipeline.stage import LocalStage
from towline.worker.model_manager import ModelManager
from towline.worker.options import Quantization, WorkerOptions

from .harness import peak_bytes

NUM_SEQUENCES, NUM_PREFILLS, NUM_DECODES = 8, 2, 4  # the last two are steps
CACHE_TOKENS = 1024
Result = TypeVar("Result")


@dataclass(frozen=True)
class Usage:
    """In bytes. The resident sizes leave out the KV cache."""

    in_files: int
    held: int  # the weights, by the worker's own count
    before_weights: int  # resident once the model has been opened and profiled
    peak: int  # up to the end of the load
    steady: int  # after some steps
    code: int  # of those, the pages of libraries
    modules: list[str]


def measure_stage(options: WorkerOptions, layers: Layers) -> Usage:
    torch.set_num_threads(options.threads or 1)
    platform = create_platform(torch.device("cpu"))
    manager = ModelManager([options], platform, lambda _: None)
    gc.collect()
    before_weights = resident_bytes()
    stage = manager.activate(options.name, layers, 1, lambda *_: None)
    assert isinstance(stage, LocalStage)
    peak = peak_bytes(os.getpid())  # the cache is still untouched
    for cache in stage.cache:  # all of it, so that it is known how much is resident
        cache.fill(0)
    run_steps(stage, platform.chunk_size)
    steady, code, modules = resident_bytes() - stage.cache_bytes, code_bytes(), list(sys.modules)

    checkpoint = Checkpoint(options.model)
    names = open_weights(checkpoint, stage.model).tensor_names(stage.model.stage_weights(layers))
    in_files = sum(checkpoint.stored(name).nbytes for name in names)
    held = manager[options.name].status.profile.weight_bytes(layers)
    return Usage(in_files, held, before_weights, peak, steady, code, modules)


def run_steps(stage: LocalStage, chunk_size: int) -> None:
    """Whole chunks of prompts, and then decodes."""
    lengths = [chunk_size // NUM_SEQUENCES] * NUM_PREFILLS + [1] * NUM_DECODES
    start, num_blocks = 0, num_blocks_for(sum(lengths))
    for length in lengths:
        end, num_rows = start + length, NUM_SEQUENCES * length
        tables = [range(at * num_blocks, at * num_blocks + num_blocks_for(end)) for at in range(NUM_SEQUENCES)]
        spans = [Span(at, start, end, list(table)) for at, table in enumerate(tables)]
        if stage.model.has_embedding(stage.layers):
            hidden = stage.forward(spans, torch.randint(stage.model.trace.vocab_size, (num_rows,)))
        else:
            hidden = stage.forward(spans, torch.randn(num_rows, stage.input_width))
        if stage.model.has_head(stage.layers):
            stage.logits(hidden[length - 1 :: length])
        start = end


def measure_empty(modules: list[str]) -> tuple[int, int]:
    warnings.simplefilter("ignore")
    for name in modules:
        with suppress(ImportError):  # some are made as the program runs
            importlib.import_module(name)
    gc.collect()
    return resident_bytes(), code_bytes()


def code_bytes() -> int:
    """No weight file is mapped, so all that is backed by a file is a library."""
    return int(psutil.Process().memory_info().shared)


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def in_fresh_process(function: Callable[..., Result], *arguments: object) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", metavar="MODEL", help="as a worker's --model")
    parser.add_argument("--stages", type=int, default=2, help="with equal numbers of layers")
    parser.add_argument("--quantize", choices=get_args(Quantization))
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--threads", type=int, default=1)
    given = parser.parse_args()
    num_layers = load_metadata(Checkpoint(given.model)).num_layers
    if not 1 <= given.stages <= num_layers:
        parser.error(f"--stages must be from 1 to {num_layers}")
    options = WorkerOptions(
        model=given.model, quantize=given.quantize, dtype=given.dtype, threads=given.threads, cache_tokens=CACHE_TOKENS
    )

    empty = empty_code = 0
    for rank in range(given.stages):
        layers = num_layers * rank // given.stages, num_layers * (rank + 1) // given.stages
        usage = in_fresh_process(measure_stage, options, layers)
        if not empty:
            empty, empty_code = in_fresh_process(measure_empty, usage.modules)
            print(f"an empty process: {empty / 1e6:,.0f} MB")
        steady, peak, code, size = usage.steady - empty, usage.peak - empty, usage.code - empty_code, usage.in_files
        print(
            f"layers {layers[0]} to {layers[1] - 1}, {size / 1e6:,.0f} MB in the files: "
            f"{(steady - code) / size:.2f}x steady, {(peak - code) / size:.2f}x at the peak of the load; "
            f"with {code / 1e6:,.0f} MB of library code, {steady / size:.2f}x and {peak / size:.2f}x\n"
            f"    {steady / 1e6:,.0f} MB steady, of which {usage.held / 1e6:,.0f} MB are weights; "
            f"{(usage.before_weights - empty) / 1e6:,.0f} MB before they were loaded",
            flush=True,
        )


if __name__ == "__main__":
    main()
