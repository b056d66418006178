"""Every causal-LM and multimodal architecture in transformers, tiny and random, on two stages against the oracle.

    python -m benchmarks.architectures [NAME ...] [--backend reference]

It exits with 1 if any gives wrong results, or crashes where it should have been refused.
"""

import argparse
import io
import multiprocessing
import re
import resource
import sys
import tempfile
import warnings
from collections import defaultdict
from contextlib import redirect_stderr
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Literal, get_args

import torch
import transformers
from loguru import logger
from transformers.models.auto import modeling_auto

from tests.pipeline.model.architectures import ARCHITECTURES
from tests.pipeline.model.driver import load_pipeline, random_sequences, worst_error
from tests.support.configs import short_attention, tiny_config
from tests.support.models import VOCAB_SIZE, Oracle, auto_class, save_tiny_model
from towline.pipeline.errors import ModelError, summary
from towline.scripts.console import CommandError
from towline.scripts.planning import PlanReport, invented_machines
from towline.worker.options import WorkerOptions

TOLERANCE = 2e-3  # in logprobs
MAX_PARAMETERS = 60_000_000
MAX_BYTES = 8 << 30  # of each child's address space
MAX_SECONDS = 180

Verdict = Literal["match", "refused", "not built", "crashed", "wrong"]


@dataclass(frozen=True)
class Result:
    verdict: Verdict
    detail: str


def main() -> None:
    known = sorted(
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
    )
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="a model_type; by default all")
    parser.add_argument("--backend", choices=("auto", "reference", "cpu"), default="auto")
    given = parser.parse_args()
    if unknown := set(given.names) - set(known):
        parser.error(f"transformers has no such causal or multimodal model: {', '.join(sorted(unknown))}")
    logger.remove()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    judge("llama", given.backend)  # so that the children inherit the imports and the compiled kernels
    results = {}
    for name in given.names or known:
        results[name] = result = judge_in_child(name, given.backend)
        print(f"{result.verdict:<10}{name:<28}{result.detail}", flush=True)
    print_counts(results)
    sys.exit(any(result.verdict in ("crashed", "wrong") for result in results.values()))


def judge(name: str, backend: str) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        try:
            save(folder, name)
        except Exception as error:
            return Result("not built", summary(error))
        try:
            num_layers = plan(folder)
            stages = load_pipeline(folder, sorted({0, num_layers // 2, num_layers}), backend=backend)
        except (CommandError, ModelError) as error:
            return Result("refused", reason(str(error).replace(folder, "it")))
        # The last ids stand for images and sounds, which some wrappers treat apart even in plain text.
        sequences = [*random_sequences((45, 23, 3)), list(range(VOCAB_SIZE - 12, VOCAB_SIZE))]
        try:
            oracle = Oracle(folder)
            is_finite = all(oracle.logprobs(ids).isfinite().all() for ids in sequences)
        except Exception as error:
            return Result("not built", f"the unsplit model fails with {summary(error)}")
        if not is_finite:
            return Result("not built", "the unsplit model's logprobs are not finite")
        gap = worst_error(stages, oracle, sequences)
        return Result("match" if gap < TOLERANCE else "wrong", f"{gap:.0e}")


def save(folder: str, name: str) -> None:
    settings = short_attention(name) | ARCHITECTURES.get(name, {})
    config = tiny_config(name, **settings)
    with torch.device("meta"):
        size = auto_class(config).from_config(config).num_parameters()
    if size > MAX_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    save_tiny_model(folder, name, **settings)


def plan(folder: str) -> int:
    """Does what `towline plan` does, and returns the number of layers."""
    with redirect_stderr(io.StringIO()):
        machines = invented_machines(WorkerOptions(model=folder, device="cpu"), [MAX_BYTES], 1)
    ((stage,),) = PlanReport.of(folder, machines, 1).pipelines
    return stage.layers[1]


def reason(message: str) -> str:
    """Without the advice, and without what differs among models that are refused for the same cause."""
    cause = re.split(r", because |: ", message, maxsplit=1 if ", because " not in message else 2)[-1]
    return re.sub(r"layer \d+", "a layer", re.split(r"\. [A-Z]", cause)[0])


def judge_in_child(name: str, backend: str) -> Result:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_run_child, args=(name, backend, sender))
    child.start()
    sender.close()
    try:
        if not receiver.poll(MAX_SECONDS):
            return Result("crashed", f"it took over {MAX_SECONDS} s")
        result: Result = receiver.recv()
        return result
    except EOFError:
        child.join()
        return Result("crashed", f"its process ended with status {child.exitcode}")
    finally:
        child.kill()
        child.join()


def _run_child(name: str, backend: str, sender: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_AS, (MAX_BYTES, MAX_BYTES))
    try:
        sender.send(judge(name, backend))
    except Exception as error:
        sender.send(Result("crashed", summary(error)))


def print_counts(results: dict[str, Result]) -> None:
    print(f"\n{len(results)} architectures in transformers {transformers.__version__}")
    for verdict in get_args(Verdict):
        names = [name for name, result in results.items() if result.verdict == verdict]
        print(f"{len(names):>4} {verdict}" + (f": {', '.join(names)}" if names and verdict != "refused" else ""))
        by_reason = defaultdict(list)
        for name in names if verdict == "refused" else ():
            by_reason[results[name].detail].append(name)
        for cause, group in sorted(by_reason.items(), key=lambda item: -len(item[1])):
            print(f"{len(group):>9} {cause}: {', '.join(group)}")


if __name__ == "__main__":
    main()
