"""Starts llama.cpp and vLLM on loopback. They are only measured, and each lives in an environment of its own."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from ctypes.util import find_library
from dataclasses import dataclass
from pathlib import Path

import psutil
import requests

from tests.support.cluster import free_port, wait_for

VLLM_DTYPES = ["bfloat16", "float32"]  # the first is its default, and is slow on a CPU with no instructions for it
# By weights: one KV cache for all sequences, or one for each. Every setting costs a run, so those that were no faster
# on AVX2 are left out: no flash attention, a float32 cache, and a smaller batch.
LLAMA_CPP_SETTINGS = {
    "F16": ["-kvu -fa on", "-no-kvu -fa on"],
    "Q8_0": ["-kvu -fa on", "-no-kvu -fa on -ctk q8_0 -ctv q8_0"],
}
# For the larger models, by workload, where a trial picks among them. Each has only the slots and cache that it needs.
LLAMA_CPP_TRIALS = {
    "single": [f"-np 1 -c 512 -fa {attention}" for attention in ("on", "off")],
    "short": [f"-np 8 -c 4096 {cache} -fa {attention}" for cache in ("-kvu", "-no-kvu") for attention in ("on", "off")],
}
# RPC servers may also leave a tied head to the front end.
LLAMA_CPP_RPC_TRIALS = [*LLAMA_CPP_TRIALS["single"], "-np 1 -c 512 -ot token_embd=CPU"]
# Or they may split each matrix, and so work at the same time.
LLAMA_CPP_BY_TENSOR = "-np 1 -c 512 -sm tensor"


@dataclass(frozen=True)
class Server:
    url: str
    pids: list[int]


@contextmanager
def llama_cpp(folder: Path, weights: Path, flags: str, *, split: bool = False) -> Iterator[Server]:
    """Two threads, or with `split` two RPC servers of one thread each."""
    port = free_port()
    command = [folder / "llama-server", "-m", weights, "--host", "127.0.0.1", "--port", port]
    # Each slot keeps its prefix cache. `-cram 0` only stops the copying of finished prompts, which none here reuses.
    command += ["-cram", 0, "--offline", "--no-ui", "-t", 1 if split else 2, *flags.split()]
    command += [] if "-np" in command else ["-np", 16, "-c", 8192]
    with ExitStack() as running:
        pids = []
        if split:
            stages = [free_port(), free_port()]
            for stage, core in zip(stages, sorted(os.sched_getaffinity(0)), strict=False):
                rpc_server = [folder / "ggml-rpc-server", "-H", "127.0.0.1", "-p", stage, "-t", 1]
                if flags == LLAMA_CPP_BY_TENSOR:  # or the kernel often wakes both on one core
                    rpc_server = ["taskset", "--cpu-list", core, *rpc_server]
                pids.append(running.enter_context(_server(rpc_server, stage)))
            command += ["--rpc", ",".join(f"127.0.0.1:{stage}" for stage in stages), "-ngl", 99]
        pids.append(running.enter_context(_server(command, port)))
        yield Server(_once_healthy(port), pids)


@contextmanager
def vllm(python: Path, model: str, dtype: str) -> Iterator[Server]:
    """Its CPU build, unsplit, on two threads, with the allocator and OpenMP that its documentation asks for."""
    port = free_port()
    command = [python, "-m", "vllm.entrypoints.openai.api_server", "--model", model, "--host", "127.0.0.1"]
    command += ["--port", port, "--dtype", dtype, "--max-model-len", 1024, "--max-num-seqs", 16]
    preload = [find_library("tcmalloc_minimal"), *map(str, python.parents[1].glob("lib/libiomp5.so"))]
    env = {
        "LD_PRELOAD": ":".join(filter(None, preload)),
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "0-1",
    }
    with _server(command, port, env) as pid:
        yield Server(_once_healthy(port), [pid])


@contextmanager
def _server(command: list, port: int, env: dict[str, str] | None = None) -> Iterator[int]:
    """Gives its process id."""
    with tempfile.TemporaryFile() as log:
        process = psutil.Popen(
            list(map(str, command)), stdout=log, stderr=subprocess.STDOUT, env=os.environ | (env or {})
        )

        def listening() -> bool:
            if process.poll() is not None:
                log.seek(0)
                raise RuntimeError(f"{command[0]} has exited:\n{log.read().decode(errors='replace')[-3000:]}")
            return any(each.laddr.port == port and each.status == "LISTEN" for each in process.net_connections())

        try:
            wait_for(listening, f"{command[0]} to listen", 900, pause=0.5)
            yield process.pid
        finally:
            with suppress(psutil.NoSuchProcess):
                family = [*process.children(recursive=True), process]
                process.terminate()
                for survivor in psutil.wait_procs(family, timeout=20)[1]:
                    survivor.kill()


def _once_healthy(port: int) -> str:
    url = f"http://127.0.0.1:{port}"
    wait_for(lambda: requests.get(f"{url}/health", timeout=900).ok, "the peer to load its model", 900, pause=0.5)
    return url
