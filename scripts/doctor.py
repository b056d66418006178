from functools import partial
from typing import Annotated

import typer

from ..comm.http import DEFAULT_URL
from ..worker.options import WorkerOptions
from .console import start_log
from .model_flags import DraftModels, Revisions, ServedNames, pair_up, unsplit
from .options import (
    ActivationBits,
    Channel,
    Coordinator,
    Device,
    Dtype,
    Encrypt,
    Quantize,
    TensorParallel,
    TrustRemoteCode,
    option,
)
from .secrets import CaFile, JoinTokenFile
from .worker import Advertise, NetInterface, PinnedLayers, WorkerPort, WorkerStages, parse_address, parse_layers, worker

KEEP_OTHER_OPTIONS = {"ignore_unknown_options": True, "allow_extra_args": True}


def doctor(
    context: typer.Context,
    model: Annotated[
        list[str] | None, option("model", "A model that the worker will serve.", metavar="MODEL", callback=unsplit)
    ] = None,
    coordinator: Coordinator = DEFAULT_URL,
    join_token_file: JoinTokenFile = None,
    ca_file: CaFile = None,
    stages: WorkerStages = None,
    layers: PinnedLayers = None,
    served_name: ServedNames = None,
    revision: Revisions = None,
    trust_remote_code: TrustRemoteCode = False,
    draft_model: DraftModels = None,
    device: Device = "auto",
    tensor_parallel: TensorParallel = 1,
    dtype: Dtype = "auto",
    quantize: Quantize = None,
    channel: Channel = "auto",
    encrypt: Encrypt = False,
    activation_bits: ActivationBits = None,
    port: WorkerPort = 0,
    advertise: Advertise = None,
    net_interface: NetInterface = None,
    timeout: Annotated[float, typer.Option(help="The most seconds for each check.", min=1, max=86400)] = 120,
) -> None:
    """Check this node before it joins a cluster.

    Give it the options that its worker will have. Those that are not listed here are accepted, and change no check.
    """
    from .checks import machine
    from .checks.cluster import ClusterChecks
    from .checks.model import ModelChecks
    from .checks.report import Check, report

    _refuse_unknown(context.args)
    models = pair_up(model or [], served_name, revision, draft_model)
    options = WorkerOptions(
        model="",
        trust_remote_code=trust_remote_code,
        stages=stages,
        layers=None if layers is None else parse_layers(layers),
        device=device,
        tensor_parallel=tensor_parallel,
        dtype=dtype,
        quantize=quantize,
        channel=channel,
        encrypt=encrypt or activation_bits is not None,  # either keeps activations off NCCL
        port=port,
        advertise=None if advertise is None else parse_address(advertise),
        net_interface=net_interface,
    )
    start_log()
    cluster, weights = ClusterChecks(options, coordinator, join_token_file, ca_file), ModelChecks(models, options)
    driver, resolver = "Check the driver with nvidia-smi.", "Check this machine's DNS, or give IP addresses."
    checks = [
        Check("versions", machine.versions, "Check the disk that Python's packages are on."),
        Check("device", partial(machine.device, options), driver, ["versions"]),
        Check("coordinator", cluster.coordinator, "Check --coordinator, any firewall, and this machine's DNS."),
        Check("token", cluster.token, "Check that the token's file can be read.", ["coordinator"]),
        Check("protocol", cluster.protocol, "Run it again.", ["token"]),
        Check("interface", cluster.interface, resolver, ["versions"]),
        Check("port", cluster.port, resolver, ["interface"]),
        Check(
            "nccl", lambda: machine.nccl(options, cluster.info), f"{driver} Try NCCL_DEBUG=INFO.", ["device", "port"]
        ),
        Check("model", weights.model, "Check the connection to the Hub or the bucket.", ["versions"]),
        Check("disk", weights.disk, "Check the disk that HF_HOME is on.", ["versions", "model"]),
    ]
    if not report(checks, timeout):
        raise typer.Exit(1)


def _refuse_unknown(arguments: list[str]) -> None:
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command()(worker)
    typer.main.get_command(app).make_context("towline doctor", ["--model=any", *arguments])
