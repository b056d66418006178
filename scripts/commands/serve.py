from typing import Annotated

import typer

from ...comm.http import DEFAULT_PORT
from ...comm.messages import SILENCE_SECONDS
from ...comm.secrets import API_KEY, JOIN_TOKEN, read_secrets
from ...coordinator.cluster.turns import SWAP_WAIT_SECONDS
from ...coordinator.store.limits import KEEP_DAYS, MAX_QUEUE
from ...pipeline.cgroups import usable_cores
from ..flags.coordinator import DEFAULT_STATE, Database, Host, KeepDays, MaxQueue, Port, SilenceTimeout, State, SwapWait
from ..flags.models import MODEL_HELP, DraftModels, Revisions, ServedNames, unsplit
from ..flags.options import (
    ActivationBits,
    AllowSlowGpu,
    BatchSize,
    CacheTokens,
    Channel,
    ChunkSize,
    Device,
    Dtype,
    Encrypt,
    MaxMemory,
    Quantize,
    Speculation,
    Stages,
    TensorParallel,
    Threads,
    TrustRemoteCode,
    option,
)
from ..flags.secrets import ApiKeyFile, Insecure, JoinTokenFile, TlsCert, TlsKey
from ..flags.worker import parse_flags
from ..processes.command import Command
from ..processes.host import require_engine


def serve(
    model: Annotated[
        list[str], typer.Argument(metavar="MODEL", envvar="TOWLINE_MODEL", help=MODEL_HELP, callback=unsplit)
    ],
    stages: Stages = 1,
    replicas: Annotated[int, option("replicas", "How many pipelines to run.", min=1)] = 1,
    host: Host = "127.0.0.1",
    port: Port = DEFAULT_PORT,
    state: State = DEFAULT_STATE,
    database: Database = None,
    max_queue: MaxQueue = MAX_QUEUE,
    keep_days: KeepDays = KEEP_DAYS,
    silence_timeout: SilenceTimeout = SILENCE_SECONDS,
    swap_wait: SwapWait = SWAP_WAIT_SECONDS,
    served_name: ServedNames = None,
    revision: Revisions = None,
    trust_remote_code: TrustRemoteCode = False,
    max_memory: MaxMemory = None,
    device: Device = "auto",
    allow_slow_gpu: AllowSlowGpu = False,
    tensor_parallel: TensorParallel = 1,
    dtype: Dtype = "auto",
    quantize: Quantize = None,
    threads: Threads = None,
    batch_size: BatchSize = None,
    chunk_size: ChunkSize = None,
    cache_tokens: CacheTokens = None,
    speculation: Speculation = "on",
    draft_model: DraftModels = None,
    channel: Channel = "auto",
    encrypt: Encrypt = False,
    activation_bits: ActivationBits = None,
    api_key_file: ApiKeyFile = None,
    join_token_file: JoinTokenFile = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    insecure: Insecure = False,
) -> None:
    """Run a coordinator and its workers on this machine."""
    from ..processes.head import OwnHead, Secrets
    from ..processes.local_cluster import run_cluster

    if threads is None and replicas > 1:
        threads = max(1, usable_cores() // (stages * replicas))
    coordinator_flags = {
        "state": state,
        "max_queue": max_queue,
        "keep_days": keep_days,
        "silence_timeout": silence_timeout,
        "swap_wait": swap_wait,
    }
    worker_flags = {
        "model": model,
        "stages": stages,
        "served_name": served_name,
        "revision": revision,
        "trust_remote_code": trust_remote_code,
        "max_memory": max_memory,
        "device": device,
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
    worker = Command("worker", worker_flags)
    models = parse_flags("towline serve", worker.options).models  # so that a slip is told before anything starts
    require_engine()
    secrets = Secrets(read_secrets(API_KEY, api_key_file), read_secrets(JOIN_TOKEN, join_token_file))
    own = OwnHead(host, port, tls_cert, tls_key, insecure, database, coordinator_flags)
    run_cluster(own, secrets, worker, stages * replicas, ", ".join(each.name for each in models))
