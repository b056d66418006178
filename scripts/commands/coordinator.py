from ...comm.http import DEFAULT_PORT
from ...comm.local import DEFAULT_STATE
from ...comm.messages import SILENCE_SECONDS
from ...comm.secrets import API_KEY, JOIN_TOKEN, read_secrets
from ...coordinator.access import Access
from ...coordinator.defaults import KEEP_DAYS, MAX_QUEUE, SWAP_WAIT_SECONDS
from ...coordinator.listener import ListenError
from ..console import CommandError, start_log
from ..flags.coordinator import (
    Database,
    Host,
    KeepDays,
    MaxQueue,
    MostReplicas,
    Port,
    SilenceTimeout,
    State,
    SwapWait,
)
from ..flags.options import ApiKeyFile, Insecure, JoinTokenFile, TlsCert, TlsKey


def coordinator(
    host: Host = "127.0.0.1",
    port: Port = DEFAULT_PORT,
    state: State = DEFAULT_STATE,
    database: Database = None,
    max_queue: MaxQueue = MAX_QUEUE,
    keep_days: KeepDays = KEEP_DAYS,
    silence_timeout: SilenceTimeout = SILENCE_SECONDS,
    swap_wait: SwapWait = SWAP_WAIT_SECONDS,
    replicas: MostReplicas = None,
    api_key_file: ApiKeyFile = None,
    join_token_file: JoinTokenFile = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    insecure: Insecure = False,
) -> None:
    """Run the coordinator, which keeps jobs and forms pipelines."""
    from ...coordinator.listener import load_tls
    from ...coordinator.server import Settings, run_coordinator
    from ...coordinator.store.errors import StoreError

    start_log()
    try:
        settings = Settings(
            host=host,
            port=port,
            access=Access(read_secrets(API_KEY, api_key_file), read_secrets(JOIN_TOKEN, join_token_file), insecure),
            tls=load_tls(tls_cert, tls_key),
            state=state.expanduser(),
            database=database,
            max_queue=max_queue,
            keep_days=keep_days,
            replicas=replicas,
            silence=silence_timeout,
            swap_wait=swap_wait,
        )
        run_coordinator(settings)
    except (ListenError, StoreError) as error:
        raise CommandError(str(error)) from error
