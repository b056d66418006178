"""`towline plan`: shows how a model would be placed."""

import json
from typing import Annotated

import typer

from ...comm.http import Refused, Unavailable
from ...worker.options import WorkerOptions
from ..console import note
from ..flags import worker
from ..flags.options import ApiKeyFile, AsJson, CaFile, Coordinator, LocalState, option, parse_size, read_api_key


def plan(
    model: Annotated[str, typer.Argument(help="A model as `serve` takes it, or the name that workers serve it as.")],
    memory: Annotated[
        str | None, typer.Option(help="Plan for invented machines, such as 12GB,24GB,24GB.", metavar="SIZES")
    ] = None,
    stages: Annotated[int | None, option("stages", "How many workers share the model's layers.", min=1)] = None,
    device: Annotated[str, option("device", "cpu or cuda. With auto, what this machine has.")] = "auto",
    backend: worker.Backend = "auto",
    tensor_parallel: worker.TensorParallel = 1,
    dtype: worker.Dtype = "auto",
    quantize: worker.Quantize = None,
    cache_tokens: worker.CacheTokens = None,
    max_model_len: worker.MaxModelLen = None,
    adapter: worker.Adapter = None,
    revision: worker.Revision = None,
    trust_remote_code: worker.TrustRemoteCode = False,
    as_json: AsJson = False,
    coordinator: Coordinator = None,
    state: LocalState = None,
    api_key_file: ApiKeyFile = None,
    ca_file: CaFile = None,
) -> None:
    """Say whether a model can be served, and how it would be split. It downloads no weights.

    It plans for the workers that have joined, or else for this machine, or for --memory.
    """
    from ...client.routes import OPERATOR_ONLY, Routes
    from ..display.tables import show
    from ..planning import PlanReport, invented_machines, joined_workers

    worker.refuse_secrets(model, adapter)
    device = worker.resolve_device(device, backend)
    sizes = None if memory is None else [parse_size(size) for size in memory.split(",")]
    machines = None
    if sizes is None:
        routes = Routes(coordinator, patience=0, api_key=read_api_key(api_key_file), ca_file=ca_file, state=state)
        try:
            machines = joined_workers(routes, model)
            reason = f"No worker of {model} is ready at {routes.connection.url}"
        except Unavailable:
            reason = f"No coordinator answers at {routes.connection.url}"
        except Refused as error:
            if error.code != OPERATOR_ONLY:
                raise
            reason = f"Only an operator's key shows the workers of {routes.connection.url}"
        if machines is None:
            note(f"{reason}, so this plan is for this machine. Use --memory for others.")
        elif (
            {device, backend, dtype} != {"auto"}
            or tensor_parallel > 1
            or any((quantize, cache_tokens, max_model_len, adapter))
        ):
            note("The workers have measured the model with their own options. Use --memory to try others.")
    if machines is None:
        options = WorkerOptions(
            model=model,
            revision=revision,
            trust_remote_code=trust_remote_code,
            device=device,
            backend=backend,
            tensor_parallel=tensor_parallel,
            dtype=dtype,
            quantize=quantize,
            cache_tokens=cache_tokens,
            max_model_len=max_model_len,
            adapter=adapter,
        )
        machines = invented_machines(options, sizes, stages)
    report = PlanReport.of(model, machines, stages)
    if as_json:
        print(json.dumps(report.data(), indent=2))
    else:
        show(report.view())
    if not report.pipelines:
        raise typer.Exit(1)
