"""`towline models`: names the models that workers with no `--model` serve, and lists and removes them."""

import json
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from ...worker.options import Quantization
from ..console import INTERRUPTED, CommandError, escape_line, note
from ..flags.options import ApiKeyFile, AsJson, CaFile, Coordinator, LocalState, read_api_key
from ..flags.worker import refuse_secrets

if TYPE_CHECKING:
    from ...client.routes import Routes
    from ..display.model_report import ModelEntry

app = typer.Typer(
    help="Add, list and remove the models that workers with no --model serve.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

_POLL_SECONDS = 0.25
_MODEL_HELP = "A Hugging Face id, ORG/REPO:Q4_K_M, or a path or URL that the workers' --allow-model covers."


# These options have no variables: TOWLINE_STAGES and its kin may be set for a worker on the same machine.
@app.command()
def add(
    model: Annotated[str, typer.Argument(help=_MODEL_HELP)],
    served_name: Annotated[
        str | None, typer.Option(help="The name that requests use, if not MODEL.", metavar="NAME")
    ] = None,
    stages: Annotated[
        int | None, typer.Option(help="How many workers share it; by default as few as hold it well.", min=1)
    ] = None,
    replicas: Annotated[int | None, typer.Option(help="The most pipelines that it gets; by default 1.", min=1)] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Move a name that is served to these weights, once they are ready.")
    ] = False,
    no_wait: Annotated[bool, typer.Option("--no-wait", help="Return once the coordinator has the request.")] = False,
    revision: Annotated[str | None, typer.Option(help="The Hub's branch, tag or commit.")] = None,
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16", "int8"], typer.Option(help="The arithmetic.")
    ] = "auto",
    quantize: Annotated[Quantization | None, typer.Option(help="Round 16-bit weights as they load.")] = None,
    max_model_len: Annotated[
        int | None, typer.Option(help="The most tokens in a prompt and its reply.", min=16, metavar="N")
    ] = None,
    adapter: Annotated[
        str | None, typer.Option(help="A PEFT LoRA to merge in: a folder, or a Hugging Face id.", metavar="PATH")
    ] = None,
    tool_parser: Annotated[
        str | None, typer.Option(help="The dialect of tool calls; by default the template's.", metavar="NAME")
    ] = None,
    coordinator: Coordinator = None,
    state: LocalState = None,
    api_key_file: ApiKeyFile = None,
    ca_file: CaFile = None,
) -> None:
    """Have workers serve a model, and wait until it is ready. It goes on loading if you stop waiting."""
    from ..display.model_report import ModelEntry

    refuse_secrets(model, adapter)
    if not model:
        raise CommandError(f"The model's name is empty. Give {_MODEL_HELP[0].lower()}{_MODEL_HELP[1:]}")
    source = _absolute(model)
    if source != model and served_name is None and model.strip("./"):
        served_name = model  # as a worker's --model would name it
    body = {
        "model": source,
        "served_name": served_name,
        "stages": stages,
        "replicas": replicas,
        "replace": replace,
        "revision": revision,
        "dtype": dtype,
        "quantize": quantize,
        "max_model_len": max_model_len,
        "adapter": adapter and _absolute(adapter),
        "tool_parser": tool_parser,
    }
    routes = _connect(coordinator, state, api_key_file, ca_file)
    entry = ModelEntry.read(routes.add_model({name: value for name, value in body.items() if value is not None}))
    if no_wait:
        print(escape_line(f"{entry.name} is requested. `towline models list` shows how far it has come."))
        return
    try:
        entry = _wait_until_ready(routes, entry, source, replace)
    except KeyboardInterrupt:
        note(f"{entry.name} is still requested. `towline models list` shows how far it has come.")
        raise typer.Exit(INTERRUPTED) from None
    workers = ", ".join(worker.id for worker in entry.workers)
    print(escape_line(f"{entry.name} is ready on {workers}, as {entry.system_fingerprint}."))


@app.command("list")
def list_models(
    as_json: AsJson = False,
    coordinator: Coordinator = None,
    state: LocalState = None,
    api_key_file: ApiKeyFile = None,
    ca_file: CaFile = None,
) -> None:
    """Show each model, and what it waits for."""
    from ..display.model_report import ModelEntry, models_table
    from ..display.tables import show

    entries = _connect(coordinator, state, api_key_file, ca_file).cluster_models()
    if as_json:
        print(json.dumps(entries, indent=2))
    elif entries:
        show(models_table([ModelEntry.read(entry) for entry in entries]))
    else:
        print("There are no models. Name one with: towline models add MODEL")


@app.command()
def remove(
    name: Annotated[str, typer.Argument(help="As `towline models list` shows it.")],
    coordinator: Coordinator = None,
    state: LocalState = None,
    api_key_file: ApiKeyFile = None,
    ca_file: CaFile = None,
) -> None:
    """Retire a name. Running jobs finish, and queued ones and new calls get a 404."""
    _connect(coordinator, state, api_key_file, ca_file).remove_model(name)
    print(escape_line(f"Removed {name}."))


def _connect(coordinator: str | None, state: Path | None, api_key_file: Path | None, ca_file: Path | None) -> "Routes":
    from ...client.routes import Routes

    return Routes(
        coordinator,
        on_outage=lambda error: note(f"{error} Trying again."),
        api_key=read_api_key(api_key_file),
        ca_file=ca_file,
        state=state,
    )


def _absolute(name: str) -> str:
    """A worker reads no relative path. As with `--model`, what is here by that name goes ahead of the Hub."""
    place = name.rpartition(":")[0]  # of FOLDER:TAG
    is_here = os.path.lexists(name) or (place and os.path.lexists(place))
    if name.startswith("/") or "://" in name or not (is_here or name.startswith((".", "~"))):
        return name
    try:
        path = Path(name).expanduser()
        absolute = str(path.resolve() if ".." in path.parts else path.absolute())
    except (OSError, RuntimeError) as error:
        raise CommandError(f"Cannot tell where {name} is ({error}). Give an absolute path.") from None
    note(f"The workers will read {name} from {absolute}, each on its own machine.")
    return absolute


def _wait_until_ready(routes: "Routes", entry: "ModelEntry", source: str, replaces: bool) -> "ModelEntry":
    from ..display.model_report import ModelEntry, showing_progress

    name = entry.name
    with showing_progress() as show:
        while True:
            is_replacing = entry.replacement is not None and (replaces or entry.model != source)
            ours = entry.replacement if entry.replacement and is_replacing else entry
            if ours.model != source:
                raise CommandError(f"{name} has since been requested from {ours.model}.")
            if ours.state == "failed":
                outcome = "keeps its weights, because the new ones failed" if is_replacing else "failed"
                raise CommandError(f"{name} {outcome}. {ours.detail}")
            if ours.state == "ready" and not is_replacing:
                return ours
            show(ours)
            time.sleep(_POLL_SECONDS)
            listed = [each for each in routes.cluster_models(outlasts_outages=True) if each["name"] == name]
            if not listed:
                raise CommandError(f"{name} has been removed.")
            entry = ModelEntry.read(listed[0])
