from pathlib import Path
from typing import Annotated

import typer

from ...comm.http import DEFAULT_PORT
from ...comm.local import DEFAULT_STATE
from ...comm.messages import SILENCE_SECONDS
from ...comm.secrets import API_KEY, JOIN_TOKEN, read_secrets
from ...coordinator.defaults import KEEP_DAYS, MAX_QUEUE, SWAP_WAIT_SECONDS, MadeSecret
from ...coordinator.listener import ListenError, Security
from ..console import CommandError, start_log
from ..flags.coordinator import (
    Database,
    Host,
    KeepDays,
    MaxQueue,
    MostReplicas,
    NoRelay,
    Port,
    PublicUrls,
    SilenceTimeout,
    State,
    SwapWait,
)
from ..flags.options import ApiKeyFile, Insecure, JoinTokenFile, NoTls, TlsCert, TlsKey


def coordinator(
    host: Host = "127.0.0.1",
    port: Port = DEFAULT_PORT,
    state: State = DEFAULT_STATE,
    database: Database = None,
    max_queue: MaxQueue = MAX_QUEUE,
    keep_days: KeepDays = KEEP_DAYS,
    silence_timeout: SilenceTimeout = SILENCE_SECONDS,
    swap_wait: SwapWait = SWAP_WAIT_SECONDS,
    no_relay: NoRelay = False,
    replicas: MostReplicas = None,
    api_key_file: ApiKeyFile = None,
    join_token_file: JoinTokenFile = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    no_tls: NoTls = False,
    public_url: PublicUrls = None,
    insecure: Insecure = False,
) -> None:
    """Run the coordinator, which keeps jobs and forms pipelines.

    With --host 0.0.0.0 it makes the operator key, join token and certificate that it was not given, and speaks TLS.
    """
    from ...coordinator.identity import Given
    from ...coordinator.server import Settings, run_coordinator
    from ...coordinator.store.errors import StoreError

    start_log()
    try:
        security = Security(tls_cert, tls_key, no_tls, insecure, public_url or [])
        security.load_tls()  # fails before the store is touched
        keys, tokens = read_secrets(API_KEY, api_key_file), read_secrets(JOIN_TOKEN, join_token_file)
        settings = Settings(
            host=host,
            port=port,
            given=Given(keys, tokens, security),
            state=_expanded(state),
            database=database,
            max_queue=max_queue,
            keep_days=keep_days,
            replicas=replicas,
            silence=silence_timeout,
            swap_wait=swap_wait,
            relay=not no_relay,
        )
        run_coordinator(settings)
    except (ListenError, StoreError) as error:
        raise CommandError(str(error)) from error


def forget(
    secret: Annotated[MadeSecret, typer.Argument(help="Which one.", show_default=False)],
    state: State = DEFAULT_STATE,
    database: Database = None,
) -> None:
    """Delete a secret that a stopped coordinator made, so that it makes a new one."""
    from ...coordinator import identity
    from ...coordinator.store.database import has_sqlite, open_database
    from ...coordinator.store.errors import StoreError

    state = _expanded(state)
    if not database and not has_sqlite(state):  # opening it would make one
        raise CommandError(f"No store can be read in {state}. Give the coordinator's --state and --database.")
    try:
        with open_database(state, database) as engine:
            if not identity.forget(secret, state, engine):
                raise CommandError(f"There is no {secret} to forget. Check --state and --database.")
    except StoreError as error:
        raise CommandError(str(error)) from error
    print(f"The {secret} is forgotten. The next start that needs one makes a new one.")


def _expanded(state: Path) -> Path:
    try:
        return state.expanduser()
    except RuntimeError:
        raise CommandError(f"There is no home folder for {state}. Set HOME, or choose another --state.") from None
