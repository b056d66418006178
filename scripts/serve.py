from typing import Annotated

import typer

from ..comm.http import DEFAULT_PORT, Connection, pinned
from ..comm.messages import SILENCE_SECONDS
from ..comm.secrets import API_KEY, JOIN_TOKEN, read_secrets
from ..coordinator.listener import ListenError, listen, url_of
from ..coordinator.store.limits import KEEP_DAYS, MAX_QUEUE
from ..coordinator.turns import SWAP_WAIT_SECONDS
from .console import CommandError
from .coordinator import Database, KeepDays, MaxQueue, SilenceTimeout, SwapWait
from .cores import usable_cores
from .local_cluster import Command, run_cluster
from .model_flags import MODEL_HELP, DraftModels, Revisions, ServedNames, pair_up, unsplit
from .options import (
    DEFAULT_STATE,
    ActivationBits,
    BatchSize,
    CacheTokens,
    Channel,
    ChunkSize,
    Device,
    Dtype,
    Encrypt,
    Host,
    MaxMemory,
    Port,
    Quantize,
    Speculation,
    Stages,
    State,
    TensorParallel,
    Threads,
    TrustRemoteCode,
    option,
    parse_size,
)
from .secrets import ApiKeyFile, Insecure, JoinTokenFile, TlsCert, TlsKey
from .worker import require_engine

_DATABASE = "TOWLINE_DATABASE"
_FILES = (f"{API_KEY}_FILE", f"{JOIN_TOKEN}_FILE")  # read once, here, since they may be pipes
_NOT_FOR_WORKERS = (API_KEY, _DATABASE, "PGPASSWORD")


def serve(
    model: Annotated[list[str], typer.Argument(envvar="TOWLINE_MODEL", help=MODEL_HELP, callback=unsplit)],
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
    from secrets import token_hex

    from ..coordinator.tls import load_tls

    models = pair_up(model, served_name, revision, draft_model)
    require_engine()
    if max_memory is not None:
        parse_size(max_memory)  # so that a slip is told before anything starts
    keys, tokens = read_secrets(API_KEY, api_key_file), read_secrets(JOIN_TOKEN, join_token_file)
    if keys and not tokens:
        tokens = [token_hex(32)]
    try:
        tls = load_tls(tls_cert, tls_key)
        # Tried first, or the workers could join whatever already holds the port.
        with listen(host, port) as listener:
            url, port = url_of(listener, tls is not None), listener.getsockname()[1]
    except ListenError as error:
        raise CommandError(str(error)) from error
    if tls is not None:
        url = pinned(url, tls.fingerprint)  # a certificate seldom names loopback
    if threads is None and replicas > 1:
        threads = max(1, usable_cores() // (stages * replicas))
    coordinator_flags = {
        "host": host,
        "port": port,
        "state": state,
        "max_queue": max_queue,
        "keep_days": keep_days,
        "silence_timeout": silence_timeout,
        "swap_wait": swap_wait,
        "tls_cert": tls_cert,
        "tls_key": tls_key,
        "insecure": insecure,
    }
    worker_flags = {
        "coordinator": url,
        "model": model,
        "stages": stages,
        "served_name": served_name,
        "revision": revision,
        "trust_remote_code": trust_remote_code,
        "max_memory": max_memory,
        "device": device,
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
    env = dict.fromkeys(_FILES, "") | {JOIN_TOKEN: ",".join(tokens)}
    run_cluster(
        Command("coordinator", coordinator_flags, env | {API_KEY: ",".join(keys), _DATABASE: database or ""}),
        Command("worker", worker_flags, env | dict.fromkeys(_NOT_FOR_WORKERS, "")),
        stages * replicas,
        Connection(url, keys[0] if keys else None),
        ", ".join(each.name for each in models),
    )
