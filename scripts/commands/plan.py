from typing import Annotated

import typer

from ...comm.http import DEFAULT_URL, Unavailable
from ..flags.models import refuse_secrets
from ..flags.options import (
    AsJson,
    CacheTokens,
    Coordinator,
    Dtype,
    Quantize,
    Revision,
    TensorParallel,
    TrustRemoteCode,
    option,
    parse_size,
)
from ..flags.secrets import ApiKeyFile, CaFile, read_api_key


def plan(
    model: Annotated[
        str, typer.Argument(help="A Hugging Face id, a folder, a URL, or the name that workers serve it as.")
    ],
    memory: Annotated[
        str | None, typer.Option(help="Plan for invented machines, such as 12GB,24GB,24GB.", metavar="SIZES")
    ] = None,
    stages: Annotated[int | None, option("stages", "How many workers share the model's layers.", min=1)] = None,
    device: Annotated[str, option("device", "cpu or cuda. With auto, what this machine has.")] = "auto",
    tensor_parallel: TensorParallel = 1,
    dtype: Dtype = "auto",
    quantize: Quantize = None,
    cache_tokens: CacheTokens = None,
    revision: Revision = None,
    trust_remote_code: TrustRemoteCode = False,
    as_json: AsJson = False,
    coordinator: Coordinator = DEFAULT_URL,
    api_key_file: ApiKeyFile = None,
    ca_file: CaFile = None,
) -> None:
    """Show how a model would be split. It plans for the workers that have joined, or for --memory."""
    import json

    from ...client.routes import Routes
    from ...worker.options import WorkerOptions
    from ..display.plain import note
    from ..display.tables import show
    from ..planning.machines import invented_machines, joined_workers
    from ..planning.report import PlanReport

    refuse_secrets(model)
    sizes = None if memory is None else [parse_size(size) for size in memory.split(",")]
    machines = None
    if sizes is None:
        routes = Routes(coordinator, patience=0, api_key=read_api_key(api_key_file), ca_file=ca_file)
        try:
            machines = joined_workers(routes, model)
            reason = f"No worker of {model} is ready at {routes.connection.url}"
        except Unavailable:
            reason = f"No coordinator answers at {routes.connection.url}"
        if machines is None:
            note(f"{reason}, so this plan is for this machine. Use --memory for others.")
        elif (device, tensor_parallel, dtype, quantize, cache_tokens) != ("auto", 1, "auto", None, None):
            note("The workers have measured the model with their own options. Use --memory to try others.")
    if machines is None:
        options = WorkerOptions(
            model=model,
            revision=revision,
            trust_remote_code=trust_remote_code,
            device=device,
            tensor_parallel=tensor_parallel,
            dtype=dtype,
            quantize=quantize,
            cache_tokens=cache_tokens,
        )
        machines = invented_machines(options, sizes, stages)
    report = PlanReport.of(model, machines, stages)
    if as_json:
        print(json.dumps(report.data(), indent=2))
    else:
        show(report.view())
    if not report.pipelines:
        raise typer.Exit(1)
