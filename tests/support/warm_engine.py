"""Imported by the server that workers are forked from: it compiles the tiny model's kernels, once for all of them.

Nothing here may leave a thread running, since a fork would inherit its locks without it.
"""

# ruff: noqa: E402
import atexit
import gc
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

gc.disable()  # imports make little garbage, and much to walk through
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # the usual way to ask for a GPU leaves forks unable to use it

import torch
import torch._dynamo
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import tests.support.warm_commands  # noqa: F401
import towline.worker.daemon  # noqa: F401
from tests.pipeline.model.driver import load
from tests.support.forking import BENCHMARK
from tests.support.models import tiny_config, tiny_tokenizer
from tests.support.timing import time_briefly
from towline.pipeline import profile_timing

time_fully = profile_timing.time_work
profile_timing.time_work = lambda work: (time_fully if BENCHMARK in os.environ else time_briefly)(work)

threads = torch.get_num_threads()
torch.set_num_threads(1)
for dtype in (torch.float32, torch.bfloat16):
    with TemporaryDirectory() as folder, mock.patch.dict(os.environ, TOKENIZERS_PARALLELISM="false"):
        config = tiny_config("llama", num_hidden_layers=1, dtype=dtype)
        config.save_pretrained(folder)
        tiny_tokenizer().save_pretrained(folder)
        save_file(AutoModelForCausalLM.from_config(config).to(dtype).state_dict(), Path(folder, "model.safetensors"))
        load(folder, (0, 1))
torch.set_num_threads(threads)

gc.collect()
gc.freeze()
gc.enable()
atexit.register(gc.unfreeze)  # or Triton's bindings report a leak
