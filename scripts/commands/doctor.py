"""`towline doctor`: the list of checks, and what each depends on."""

from functools import partial
from typing import Annotated

import typer

from ..console import start_log
from ..flags.worker import parse_flags


def doctor(
    worker_options: Annotated[list[str] | None, typer.Argument(metavar="WORKER OPTIONS", hidden=True)] = None,
    timeout: Annotated[float, typer.Option(help="The most seconds for each check.", min=1, max=86400)] = 120,
) -> None:
    """Check this node before it joins a cluster.

    Give it the options that its `towline worker` will have, such as --invite-file, --coordinator, --model,
    --device, --net-interface and --port. Without --model, the rest is still checked.
    """
    from ..checks import machine
    from ..checks.cluster import ClusterChecks
    from ..checks.model import ModelChecks
    from ..checks.report import Check, report

    flags = parse_flags("towline doctor", worker_options or [])
    options = flags.options
    start_log()
    cluster = ClusterChecks(flags)
    weights = ModelChecks(flags.models, options)
    driver, resolver = "Check the driver with nvidia-smi.", "Check this machine's DNS, or give IP addresses."
    checks = [
        Check("versions", machine.versions, "Check the disk that Python's packages are on."),
        Check("device", partial(machine.device, options), driver, ["versions"]),
        Check("kernel", partial(machine.kernel, options), "Check the disk that holds the compiler.", ["device"]),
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
