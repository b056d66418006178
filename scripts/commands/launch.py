"""`towline launch`: a coordinator, and workers on this machine, over SSH or on Ray."""

from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from ...comm.http import DEFAULT_PORT
from ...comm.local import DEFAULT_STATE
from ...comm.messages import SILENCE_SECONDS
from ...comm.secrets import API_KEY, JOIN_TOKEN, read_secrets
from ...coordinator.defaults import KEEP_DAYS, MAX_QUEUE, SWAP_WAIT_SECONDS
from ..console import CommandError, escape_line
from ..flags import coordinator as server
from ..flags.options import ApiKeyFile, CaFile, Insecure, JoinTokenFile, NoTls, TlsCert, TlsKey, option


def launch(
    context: typer.Context,
    worker_options: Annotated[list[str] | None, typer.Argument(metavar="[WORKER OPTIONS]", hidden=True)] = None,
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
    port: server.Port = DEFAULT_PORT,
    state: server.State = DEFAULT_STATE,
    database: server.Database = None,
    max_queue: server.MaxQueue = MAX_QUEUE,
    keep_days: server.KeepDays = KEEP_DAYS,
    silence_timeout: server.SilenceTimeout = SILENCE_SECONDS,
    swap_wait: server.SwapWait = SWAP_WAIT_SECONDS,
    no_relay: server.NoRelay = False,
    replicas: server.MostReplicas = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    no_tls: NoTls = False,
    public_url: server.PublicUrls = None,
    insecure: Insecure = False,
) -> None:
    """Run a coordinator and workers here, over SSH, or on Ray.

    Each GPU gets a worker. Any option of `towline worker` is passed on, such as --model, --stages and
    --tensor-parallel. Put the workers' --port after `--`. Everything stops when this command ends.
    """
    from ...coordinator.listener import Security
    from ..launchers import startup
    from ..launchers.ray_cluster import open_actors
    from ..launchers.ssh import open_hosts, read_hostfile
    from ..processes.children import Supervisor
    from ..processes.cluster import CoordinatorSpec, Secrets, connect_coordinator

    if hostfile and (ray or workers):
        raise CommandError(f"A hostfile says where the workers run. Leave out {'--ray' if ray else '--workers'}.")
    flags = {
        "max_queue": max_queue,
        "keep_days": keep_days,
        "silence_timeout": silence_timeout,
        "swap_wait": swap_wait,
        "no_relay": no_relay,
        "replicas": replicas,
    }
    if not hostfile and (flag := _first_given(context, "ssh", "remote_command")):
        raise CommandError(f"{flag} is for the hosts of a hostfile. Give one with --hostfile.")
    security = Security(tls_cert, tls_key, no_tls, insecure, public_url or [])
    coordinator_only = ("host", "port", "state", "database", *asdict(security), *flags)
    if coordinator and (flag := _first_given(context, *coordinator_only)):
        raise CommandError(
            f"{flag} is for a coordinator that launch starts, and --coordinator or TOWLINE_COORDINATOR names one that "
            "runs. Leave one of them out."
        )
    spec = startup.read_worker_spec(worker_options or [], env or [])
    hosts = hostfile and read_hostfile(hostfile, spec.options.tensor_parallel)
    secrets = Secrets(read_secrets(API_KEY, api_key_file), read_secrets(JOIN_TOKEN, join_token_file))
    handle = connect_coordinator(coordinator, secrets, ca_file) if coordinator else None
    with ExitStack() as stack, Supervisor() as supervisor:
        if hosts:
            nodes = open_hosts(hosts, ssh, remote_command, stack)
        else:
            open_nodes = open_actors if ray else startup.open_local
            nodes = open_nodes(spec, workers, (spec.options.stages or 1) * (replicas or 1), stack)
        if handle is None:
            startup.check_stages(spec, sum(node.num_workers for node in nodes))
        startup.check_nodes(nodes, supervisor)
        if handle is None:
            child = CoordinatorSpec(host, port, state, security, database, flags)
            handle = child.start(secrets, [node.launcher_address for node in nodes], supervisor)
        started = startup.start_workers(nodes, spec, handle, supervisor)
        if spec.options.model:
            outcome = f"serving {escape_line(', '.join(startup.wait_for_answer(started, handle, supervisor)))}"
        else:
            startup.wait_for_workers(started, handle, supervisor)
            outcome = "for the models that `towline models add` names"
        print(f"Towline is ready at {handle.connection.url}, {outcome}", flush=True)
        supervisor.watch()


def node_agent() -> None:
    """What `launch` runs on each host of a hostfile."""
    from ..launchers.ssh import run_agent

    run_agent()


def _first_given(context: typer.Context, *names: str) -> str | None:
    """The first of these flags on the command line. Variables do not count: they may be set for other commands."""
    for name in names:
        if (source := context.get_parameter_source(name)) and source.name == "COMMANDLINE":
            return f"--{name.replace('_', '-')}"
    return None
