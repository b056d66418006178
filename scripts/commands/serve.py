"""`towline serve`: a coordinator and its workers as child processes on this machine."""

from typing import Annotated

import typer

from ...comm.http import DEFAULT_PORT
from ...comm.local import DEFAULT_STATE
from ...comm.messages import SILENCE_SECONDS
from ...comm.secrets import API_KEY, JOIN_TOKEN, read_secrets
from ...coordinator.defaults import KEEP_DAYS, MAX_QUEUE, SWAP_WAIT_SECONDS
from ...pipeline.cgroups import usable_cores
from ..console import require_engine
from ..flags import worker
from ..flags.coordinator import (
    Database,
    Host,
    KeepDays,
    MaxQueue,
    NoRelay,
    Port,
    PublicUrls,
    SilenceTimeout,
    State,
    SwapWait,
)
from ..flags.options import ApiKeyFile, Insecure, JoinTokenFile, NoTls, TlsCert, TlsKey, option
from ..processes.children import Command


def serve(
    model: Annotated[
        list[str],
        typer.Argument(metavar="MODEL", envvar="TOWLINE_MODEL", help=worker.MODEL_HELP, callback=worker.no_env_split),
    ],
    stages: worker.Stages = 1,
    replicas: Annotated[int, option("replicas", "How many pipelines to run.", min=1)] = 1,
    host: Host = "127.0.0.1",
    port: Port = DEFAULT_PORT,
    state: State = DEFAULT_STATE,
    database: Database = None,
    max_queue: MaxQueue = MAX_QUEUE,
    keep_days: KeepDays = KEEP_DAYS,
    silence_timeout: SilenceTimeout = SILENCE_SECONDS,
    swap_wait: SwapWait = SWAP_WAIT_SECONDS,
    no_relay: NoRelay = False,
    served_name: worker.ServedNames = None,
    revision: worker.Revisions = None,
    max_model_len: worker.MaxModelLens = None,
    adapter: worker.Adapters = None,
    tool_parser: worker.ToolParsers = None,
    generation_config: worker.GenerationConfig = "api",
    trust_remote_code: worker.TrustRemoteCode = False,
    max_memory: worker.MaxMemory = None,
    device: worker.Device = "auto",
    backend: worker.Backend = "auto",
    allow_slow_gpu: worker.AllowSlowGpu = False,
    tensor_parallel: worker.TensorParallel = 1,
    dtype: worker.Dtype = "auto",
    quantize: worker.Quantize = None,
    threads: worker.Threads = None,
    batch_size: worker.BatchSize = None,
    chunk_size: worker.ChunkSize = None,
    cache_tokens: worker.CacheTokens = None,
    speculation: worker.Speculation = "on",
    draft_model: worker.DraftModels = None,
    channel: worker.Channel = "auto",
    encrypt: worker.Encrypt = False,
    activation_bits: worker.ActivationBits = None,
    api_key_file: ApiKeyFile = None,
    join_token_file: JoinTokenFile = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    no_tls: NoTls = False,
    public_url: PublicUrls = None,
    insecure: Insecure = False,
) -> None:
    """Run a coordinator and its workers on this machine."""
    from ...coordinator.listener import Security
    from ..processes.cluster import CoordinatorSpec, Secrets, run_cluster

    if threads is None and replicas > 1:
        threads = max(1, usable_cores() // (stages * replicas))
    coordinator_flags = {
        "max_queue": max_queue,
        "keep_days": keep_days,
        "silence_timeout": silence_timeout,
        "swap_wait": swap_wait,
        "no_relay": no_relay,
    }
    worker_flags = {
        "model": model,
        "stages": stages,
        "served_name": served_name,
        "revision": revision,
        "max_model_len": max_model_len,
        "adapter": adapter,
        "tool_parser": tool_parser,
        "generation_config": generation_config,
        "trust_remote_code": trust_remote_code,
        "max_memory": max_memory,
        "device": device,
        "backend": backend,
        "allow_slow_gpu": allow_slow_gpu,
        "tensor_parallel": tensor_parallel,
        "dtype": dtype,
        "quantize": quantize,
        "threads": threads,
        "auto_batch_size": batch_size,
        "chunk_size": chunk_size,
        "cache_tokens": cache_tokens,
        "speculation": speculation,
        "draft_model": draft_model,
        "channel": channel,
        "encrypt": encrypt,
        "activation_bits": activation_bits,
    }
    command = Command("worker", worker_flags)
    models = worker.parse_flags("towline serve", command.options).models  # fails before anything starts
    require_engine()
    secrets = Secrets(read_secrets(API_KEY, api_key_file), read_secrets(JOIN_TOKEN, join_token_file))
    security = Security(tls_cert, tls_key, no_tls, insecure, public_url or [])
    coordinator = CoordinatorSpec(host, port, state, security, database, coordinator_flags)
    run_cluster(coordinator, secrets, command, stages * replicas, ", ".join(each.name for each in models))
