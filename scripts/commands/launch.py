from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from ...comm.http import DEFAULT_PORT
from ...comm.messages import SILENCE_SECONDS
from ...comm.secrets import API_KEY, JOIN_TOKEN, read_secrets
from ...coordinator.cluster.turns import SWAP_WAIT_SECONDS
from ...coordinator.store.limits import KEEP_DAYS, MAX_QUEUE
from ..console import CommandError
from ..display.plain import one_line
from ..flags.coordinator import (
    DEFAULT_STATE,
    Database,
    KeepDays,
    MaxQueue,
    MostReplicas,
    Port,
    SilenceTimeout,
    State,
    SwapWait,
)
from ..flags.options import option
from ..flags.secrets import ApiKeyFile, CaFile, Insecure, JoinTokenFile, TlsCert, TlsKey


def launch(
    context: typer.Context,
    worker_options: Annotated[
        list[str] | None, typer.Argument(metavar="--model MODEL [WORKER OPTIONS]", hidden=True)
    ] = None,
    hostfile: Annotated[
        Path | None, option("hostfile", "Lines like `alpha slots=2`: a worker per slot, over SSH.", metavar="FILE")
    ] = None,
    ray: Annotated[bool, option("ray", "A worker per free GPU of the running Ray cluster.")] = False,
    workers: Annotated[int | None, option("workers", "How many to start here or on Ray.", min=1)] = None,
    env: Annotated[
        list[str] | None, option("env", "Pass this variable on to the workers. Can be repeated.", metavar="NAME")
    ] = None,
    ssh: Annotated[str, option("ssh", "The ssh command, with any options.", metavar="COMMAND")] = "ssh",
    remote_command: Annotated[
        str | None,
        option("remote-command", "How a host runs towline; by default as here, or from PATH.", metavar="COMMAND"),
    ] = None,
    coordinator: Annotated[
        str | None, option("coordinator", "Join this coordinator, and start none.", metavar="URL")
    ] = None,
    ca_file: CaFile = None,
    api_key_file: ApiKeyFile = None,
    join_token_file: JoinTokenFile = None,
    host: Annotated[
        str | None, option("host", "The address to listen on; by default loopback, unless workers are elsewhere.")
    ] = None,
    port: Port = DEFAULT_PORT,
    state: State = DEFAULT_STATE,
    database: Database = None,
    max_queue: MaxQueue = MAX_QUEUE,
    keep_days: KeepDays = KEEP_DAYS,
    silence_timeout: SilenceTimeout = SILENCE_SECONDS,
    swap_wait: SwapWait = SWAP_WAIT_SECONDS,
    replicas: MostReplicas = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    insecure: Insecure = False,
) -> None:
    """Run a coordinator and workers here, over SSH, or on Ray.

    Each GPU gets a worker. Any option of `towline worker` is passed on, such as --model, --stages and
    --tensor-parallel. Put the workers' --port after `--`. Everything stops when this command ends.
    """
    from ..launchers import starting
    from ..launchers.hostfile import read_hostfile
    from ..launchers.local import open_here
    from ..launchers.ray_cluster import open_actors
    from ..launchers.ssh import open_hosts
    from ..launchers.worker_options import plan_workers
    from ..processes.head import OwnHead, Secrets, find_head
    from ..processes.supervisor import Supervisor

    if hostfile and (ray or workers):
        raise CommandError(f"A hostfile says where the workers run. Leave out {'--ray' if ray else '--workers'}.")
    flags = {
        "state": state,
        "max_queue": max_queue,
        "keep_days": keep_days,
        "silence_timeout": silence_timeout,
        "swap_wait": swap_wait,
        "replicas": replicas,
    }
    if not hostfile and (flag := _typed(context, "ssh", "remote_command")):
        raise CommandError(f"{flag} is for the hosts of a hostfile. Give one with --hostfile.")
    if coordinator and (flag := _typed(context, "host", "port", "database", "tls_cert", "tls_key", "insecure", *flags)):
        raise CommandError(
            f"{flag} is for a coordinator that launch starts, and --coordinator or TOWLINE_COORDINATOR names one that "
            "runs. Leave one of them out."
        )
    plan = plan_workers(worker_options or [], env or [])
    hosts = hostfile and read_hostfile(hostfile, plan.tensor_parallel)
    secrets = Secrets(read_secrets(API_KEY, api_key_file), read_secrets(JOIN_TOKEN, join_token_file))
    head = find_head(coordinator, secrets, ca_file) if coordinator else None
    with ExitStack() as held, Supervisor() as supervisor:
        if hosts:
            nodes = open_hosts(hosts, ssh, remote_command, held)
        else:
            nodes = (open_actors if ray else open_here)(plan, workers, (plan.stages or 1) * (replicas or 1), held)
        if head is None:
            starting.check_stages(plan, sum(node.room for node in nodes))
        starting.check_nodes(nodes, supervisor)
        if head is None:
            own = OwnHead(host, port, tls_cert, tls_key, insecure, database, flags)
            head = own.start(secrets, [node.way_back for node in nodes], supervisor)
        started = starting.start_workers(nodes, plan, head, supervisor)
        models = starting.wait_for_answer(started, head, supervisor)
        print(f"Towline is ready at {head.connection.url}, serving {one_line(', '.join(models))}", flush=True)
        supervisor.watch()


def attend() -> None:
    """What `launch` runs on each host of a hostfile."""
    from ..launchers.ssh import attend_caller

    attend_caller()


def _typed(context: typer.Context, *names: str) -> str | None:
    """The first of these flags that is on the command line. Variables may be set for other commands."""
    for name in names:
        if (source := context.get_parameter_source(name)) and source.name == "COMMANDLINE":
            return f"--{name.replace('_', '-')}"
    return None
