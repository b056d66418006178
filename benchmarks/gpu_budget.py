"""What a step on a GPU costs in syncs, launches, bytes and host time, counted on a stand-in for one.

The real CUDA backend and step loop run full-size models that have no weights. It needs Triton, but no GPU and no
network. It exits with 1 if a goal is missed. docs/performance.md explains each figure.
"""

import argparse
import gc
import json
import os
import sys
import time
from bisect import bisect
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from statistics import mean
from typing import Any
from unittest.mock import patch

import torch
from loguru import logger
from torch import Tensor

from tests.support.stand_in.interpreter import counting_bytes, use_interpreter
from tests.support.stand_in.serving import SAMPLING, Cycle, StandInWorker, config_of, stand_in_worker
from tests.support.stand_in.tensors import CUDA
from tests.support.stand_in.timeline import HOST_SECONDS, Launch, gpu_waits
from towline.comm.frames import BLOCK_SIZE
from towline.comm.messages import SamplingParams
from towline.pipeline.sampling.sampler import SampleRequest
from towline.worker.daemon import GC_THRESHOLDS

from .gpu import LLAMA_3_8B, QWEN3_30B_A3B
from .harness import print_goal

GOALS = {"syncs_per_step_moe": 1, "eager_launches_mixed_step": 40, "sampler_passes": 5, "host_ms_ratio_256_to_16": 4}
NUM_DECODES, CHUNK, SAMPLED_ROWS, CONTEXT = 32, 128, 64, 512
SM_86 = (8, 6)
LEAST_WAIT_MS = 0.1  # a shorter wait counts as this, so that the ratio of two that are zero is 1
MOST_IDLE = 0.1  # of a step of 256 sequences, since the ratio is low too if the GPU waits long at both sizes
_COUNTED_STEPS, _TIMED_STEPS, _RUNS = 4, 64, 5
_FILLING_STEPS = 2  # that come before those, while the GPU's queue fills
_SHORT_PROMPT = BLOCK_SIZE - 5  # for counts, so that the sequences take new blocks in the counted steps
_STEP = (
    "the GPU works {gpu_ms:.2f} ms and waits {gpu_waited_ms:.2f} ms. The host works {host_ms:.2f} ms,"
    " and the GPU starts to wait at {host_slowdown_before_gpu_waits:.2f} times that"
)

Figure = tuple[float, dict[str, Any]]  # with what is behind it


def syncs_per_step(worker: StandInWorker) -> Figure:
    _check_fast(worker)
    steps = _of_shape(worker.serve(NUM_DECODES, _SHORT_PROMPT, _COUNTED_STEPS), [1] * NUM_DECODES)
    worst = max(steps, key=lambda step: len(step.waits))
    return len(worst.waits), {
        "syncs": Counter(wait.name for wait in worst.waits),
        "eager_launches": len(worst.launches),
    }


def eager_launches(worker: StandInWorker) -> Figure:
    _check_fast(worker)
    steps = _of_shape(worker.serve(NUM_DECODES, _SHORT_PROMPT, _COUNTED_STEPS, CHUNK), [1] * NUM_DECODES + [CHUNK])
    worst = max(steps, key=lambda step: len(step.launches))
    return len(worst.launches), {
        "launches": Counter(f"{launch.kind}: {launch.name}" for launch in worst.launches),
        "launches_in_graphs": sum(len(launch.parts) for launch in worst.launches),
        "syncs": len(worst.waits),
    }


def sampler_passes(worker: StandInWorker, num_rows: int = SAMPLED_ROWS) -> Figure:
    """Operators' bytes are those of a real step. Its kernels' bytes depend on the logits, so they run again on some."""
    _check_fast(worker)
    with patch.object(worker.stage.sampler, "sample", wraps=worker.stage.sampler.sample) as sample:
        step = _of_shape(worker.serve(num_rows, _SHORT_PROMPT, _COUNTED_STEPS), [1] * num_rows)[-1]
    dtype = sample.call_args.args[0].dtype
    launches = [part for launch in step.launches for part in launch.parts or [launch]]
    matmuls = [index for index, launch in enumerate(launches) if launch.flops]
    if launches[matmuls[-1]].flops < 2 * num_rows * worker.vocab_size * worker.stage.model.trace.hidden_size:
        raise RuntimeError("The step's last matmul is not the whole head's, so some sampling would not be counted.")
    after_head = launches[matmuls[-1] + 1 :]
    one_pass = num_rows * worker.vocab_size * torch.float32.itemsize
    in_operators = sum(launch.nbytes for launch in after_head if launch.kind != "kernel")
    in_kernels = partial(_kernel_bytes, worker, _kernels(after_head))
    samples = {name: logits.to(dtype) for name, logits in distributions(num_rows, worker.vocab_size).items()}
    # A row's real tiles take the interpreter seconds. What they add is the same for any logits, so one row shows it.
    row = samples["peaked"][:1]
    at_real_tiles = in_kernels(row)
    with _whole_rows():
        of_tiling = num_rows * (at_real_tiles - in_kernels(row))
        passes = {name: (in_operators + of_tiling + in_kernels(each)) / one_pass for name, each in samples.items()}
    return max(passes.values()), {
        "passes": passes,
        "passes_outside_kernels": in_operators / one_pass,
        "passes_added_by_real_tiles": of_tiling / one_pass,
        "kernels": _kernels(after_head),
        "float32_logits_bytes": one_pass,
    }


def distributions(num_rows: int, vocab_size: int) -> dict[str, Tensor]:
    """Top-p keeps a token or two of the first, tens of the second, and nearly all of the third."""
    generator = torch.Generator().manual_seed(0)
    ranks = torch.stack([torch.randperm(vocab_size, generator=generator) for _ in range(num_rows)]) + 1.0
    flat = 0.1 * torch.randn(num_rows, vocab_size, generator=generator)
    return {"peaked": 20 - 4 * ranks.log(), "realistic": 20 - 1.3 * ranks.log(), "flat": flat}  # two by Zipf's law


def host_ratio(worker: StandInWorker) -> Figure:
    _check_fast(worker)
    gc.set_threshold(*GC_THRESHOLDS)  # as a worker does
    worker.gpu.use_clock(time.thread_time)  # other processes move it less than they would the wall clock
    sizes = {size: _time_steps(worker, size) for size in (16, 256)}
    few, many = (max(each["gpu_waited_ms"], LEAST_WAIT_MS) for each in sizes.values())
    return many / few, {
        **{f"at_{size}": each for size, each in sizes.items()},
        "steps": _TIMED_STEPS,
        "least_wait_ms": LEAST_WAIT_MS,
        "host_ms_charged": {kind: round(1000 * seconds, 6) for kind, seconds in HOST_SECONDS.items()},
    }


def _time_steps(worker: StandInWorker, num_sequences: int) -> dict[str, Any]:
    """The runs all do the same, and other processes only ever add to a step's time. So each step counts at its best."""
    runs = []
    for _ in range(_RUNS):
        gc.collect()
        gc.freeze()  # as a worker does. Collections then fall in the same steps of each run, and so are counted
        runs.append(worker.serve(num_sequences, CONTEXT, _FILLING_STEPS + _TIMED_STEPS))
    best = [min(each, key=attrgetter("host_seconds")) for each in zip(*runs, strict=True)]
    timed, waited = best[_FILLING_STEPS:], gpu_waited_ms(best)
    worked = 1000 * mean(step.gpu_seconds for step in timed)
    return {
        "gpu_waited_ms": round(waited, 3),
        "gpu_ms": round(worked, 3),
        "gpu_idle_share": round(waited / (waited + worked), 3),
        "host_ms": round(1000 * mean(step.host_seconds for step in timed), 3),
        "host_slowdown_before_gpu_waits": host_slowdown(best),
        "steps_queued_ahead": sum(map(is_queued_ahead, timed)),
        "gpu_waited_ms_in_each_run": [round(gpu_waited_ms(run), 3) for run in runs],
    }


def gpu_waited_ms(steps: list[Cycle], slowdown: float = 1.0) -> float:
    return 1000 * float(mean(gpu_waits([step.calls for step in steps], slowdown)[_FILLING_STEPS:]))


def host_slowdown(steps: list[Cycle]) -> float:
    """How many times as long the host could take, with no wait for the GPU. Under 1, the GPU waits already."""
    return bisect(range(1, 100_000), LEAST_WAIT_MS, key=lambda percent: gpu_waited_ms(steps, percent / 100)) / 100


def is_queued_ahead(step: Cycle) -> bool:
    """Whether the host, whenever it waited, had queued a graph behind what it waited for."""
    return all(any(launch.parts for launch in wait.behind) for wait in step.waits)


def _check_fast(worker: StandInWorker) -> None:
    if notes := worker.stage.slow_paths:
        raise RuntimeError(f"The stage has fallen back, so its counts would mislead: {' '.join(notes)}")


def _of_shape(steps: list[Cycle], lengths: list[int]) -> list[Cycle]:
    if not (found := [step for step in steps if sorted(step.lengths) == lengths]):
        raise RuntimeError(f"No step had the spans that are to be counted, but {[step.lengths for step in steps]}.")
    return found


def _kernels(launches: Iterable[Launch]) -> list[str]:
    return [launch.name for launch in launches if launch.kind == "kernel"]


def _kernel_bytes(worker: StandInWorker, kernels: list[str], logits: Tensor) -> int:
    """What the sampler's kernels load and store in Triton's interpreter. They must be those of the step."""
    if not kernels:
        return 0
    gpu, stage = worker.gpu, worker.stage
    requests = [SampleRequest(SamplingParams(seed=seed, **SAMPLING), 0, [1], 1) for seed in range(len(logits))]
    with patch.object(gpu, "holds_values", True), counting_bytes() as moved, torch.inference_mode():
        logits, first = logits.to(CUDA), len(gpu.launches)
        stage.sampler.sample(logits, requests, 0)
    if (interpreted := _kernels(gpu.launches[first:])) != kernels:
        raise RuntimeError(f"A step runs {kernels} after the head, but the sampler alone runs {interpreted}.")
    return sum(moved)


@contextmanager
def _whole_rows() -> Iterator[None]:
    """The kernels that read every logit get one program for each row. They then take far less time."""
    from towline.pipeline.backends.cuda import logprobs, sampling  # only once the interpreter is on

    with patch.object(sampling, "_DRAW_TILE", 1 << 10), patch.object(logprobs, "_TILE", 1 << 10):
        yield


def measure() -> dict[str, Figure]:
    with stand_in_worker(
        config_of("qwen3_moe", QWEN3_30B_A3B), SM_86, batch_size=NUM_DECODES, chunk_size=CHUNK
    ) as worker:
        figures = [syncs_per_step(worker)]
    with stand_in_worker(config_of("llama", LLAMA_3_8B)) as worker:
        figures += [eager_launches(worker), sampler_passes(worker), host_ratio(worker)]
    return dict(zip(GOALS, figures, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one object, with the figures behind the four")
    as_json = parser.parse_args().json
    logger.disable("towline")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # so that nothing can reach a real GPU past the stand-in
    use_interpreter()
    figures = measure()
    values = {key: round(value, 2) for key, (value, _) in figures.items()}
    times = figures["host_ms_ratio_256_to_16"][1]
    idle = times["at_256"]["gpu_idle_share"]
    if as_json:
        print(json.dumps(values | {"goals": GOALS, "details": {key: figures[key][1] for key in GOALS}}, indent=2))
    else:
        for key, value in values.items():
            print_goal(key, value, "", at_most=GOALS[key])
        for size in (16, 256):
            print(f"  a step of {size} sequences:", _STEP.format(**times[f"at_{size}"]))
        print_goal("the GPU's idle share at 256 sequences", idle, "", at_most=MOST_IDLE)
    sys.exit(idle > MOST_IDLE or any(values[key] > most for key, most in GOALS.items()))


if __name__ == "__main__":
    main()
