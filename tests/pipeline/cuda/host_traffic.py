"""Finds what would keep a step out of a graph. The meta device stands for the GPU, so it needs no weights.

Usage, for every architecture or for some: python -m tests.pipeline.cuda.host_traffic [NAME ...]
"""

import sys
import tempfile
import traceback
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path

import torch
import transformers
from loguru import logger
from safetensors.torch import save_file
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.models.auto import modeling_auto

from tests.pipeline.model.architectures import ARCHITECTURES, SPECIAL_CACHES
from tests.support.configs import short_attention, tiny_config
from tests.support.models import tiny_tokenizer
from towline.pipeline.backends.reference.backend import ReferenceRunner
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.model.hf_recurrences import Recurrences, run_mixer
from towline.pipeline.model.host_free import keep_off_host
from towline.pipeline.model.meta_model import build_meta_model
from towline.pipeline.slow_paths import NoFastPath

ROWS = 3
WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Found(BaseException):
    """No model's code can catch it."""


def found(what):
    frames = [frame for frame in traceback.extract_stack() if "/torch/" not in frame.filename]
    frame = [frame for frame in frames if frame.filename != __file__][-1]
    raise Found(f"{what} at {Path(frame.filename).name}:{frame.lineno}: {frame.line}")


class Operators(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        on_device, target = any(each.is_meta for each in tensors), kwargs.get("device")
        if func is torch.ops.aten.index.Tensor or "index_put" in func.__name__:
            is_masked = any(index is not None and index.dtype == torch.bool for index in args[1])
            waits = is_masked and (len(args) == 2 or args[2].numel() > 1)  # a number becomes a `masked_fill`
        else:
            waits = WAITS & set(func.tags) and not kwargs.get("output_size")
        if on_device and (waits or target == torch.device("cpu")):
            found("a sync")
        # A kernel takes a host tensor of no axes as a number. One that no step changes is as good as any constant.
        is_copy = func in (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default)
        if (on_device or target == torch.device("meta")) and any(t.is_cpu and (t.ndim or is_copy) for t in tensors):
            found("a copy from the host")
        return func(*args, **kwargs)


class Functions(TorchFunctionMode):
    """These reach no dispatch mode."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        if name in ("tolist", "numpy") and args[0].is_meta:
            found("a sync")
        indices = tree_leaves(args[1], lambda each: isinstance(each, list)) if name.endswith("etitem__") else ()
        is_scattered = any(isinstance(each, torch.Tensor) and each.dtype != torch.bool for each in indices)
        if name == "__setitem__" and is_scattered and args[0].is_meta and not isinstance(args[2], torch.Tensor):
            found("a copy from the host")
        result = func(*args, **kwargs or {})
        makes = name in ("tensor", "as_tensor", "new_tensor") and not isinstance(
            args[name == "new_tensor"], torch.Tensor
        )
        if (makes and result.is_meta) or (any(isinstance(each, list) for each in indices) and args[0].is_meta):
            found("a copy from the host")
        return result


class Shapes(Recurrences):
    def convolve(self, state, conv1d, inputs, activation):
        return inputs.new_empty(inputs.shape)

    def delta_rule(self, state, query, key, value, *_):
        return query.new_empty(value.shape)

    def scan(self, state, module, inputs, *_):
        return inputs.new_empty(inputs.shape, dtype=torch.float32)


def weightless(folder, architecture, device="meta", dtype=torch.bfloat16, **config):
    settings = short_attention(architecture) | (ARCHITECTURES | SPECIAL_CACHES).get(architecture, {}) | config
    tiny_config(architecture, **settings).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    save_file({"unused": torch.zeros(1)}, Path(folder) / "model.safetensors")
    model = build_meta_model(Checkpoint(str(folder)), dtype, device)
    for layer in model.layers:
        layer.to("meta")
    return model


@torch.no_grad()  # in inference mode, operators such as `to` would arrive whole
def host_traffic(model):
    """The first use of the host in a step, from its ids to its logits, or None."""
    ids, runner = torch.zeros(ROWS, dtype=torch.int64, device="meta"), ReferenceRunner(model, 0, model.layers)

    def step():
        hidden = runner.forward_with(ids, ids, lambda call: call.new_output(), lambda call: run_mixer(call, Shapes()))
        model.outer.logits(hidden[:, : model.trace.hidden_size])

    with suppress(Exception):
        step()  # what a model makes once and keeps is there before a graph is captured
    try:
        with Functions(), Operators():
            step()
    except (Found, NoFastPath) as error:
        return str(error)
    return None


def main(names):
    logger.remove()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    known = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
    counts = Counter()
    for name in names or sorted(known):
        with tempfile.TemporaryDirectory() as folder:
            try:
                model = weightless(folder, name)
            except Exception:
                counts["refused or not built"] += 1
                continue
            try:
                keep_off_host(model)
                verdict, detail = ("use the host", traffic) if (traffic := host_traffic(model)) else ("clean", "")
            except Exception as error:
                verdict, detail = "fail", repr(error)[:200]
        counts[verdict] += 1
        print(f"{verdict:<14}{name:<28}{detail}", flush=True)
    print(dict(counts))


if __name__ == "__main__":
    main(sys.argv[1:])
