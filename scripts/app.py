"""The list of subcommands, and how their errors are shown."""

from importlib import metadata
from typing import Annotated

import typer

from ..comm.http import TowlineError
from .commands import client, coordinator, doctor, invite, keys, launch, models, plan, relay, serve, worker
from .console import CommandError, escape_text, fail
from .flags.options import drop_service_links
from .joining import refuse_misplaced_invite
from .processes.children import follow_parent

_PASS_ON = {"ignore_unknown_options": True}  # unknown options go to the worker's parser

app = typer.Typer(
    help="Serve one language model from several machines, none of which holds it whole.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(serve.serve)
app.command(context_settings=_PASS_ON)(launch.launch)
app.command("attend", hidden=True)(launch.node_agent)
app.command()(coordinator.coordinator)
app.command()(coordinator.forget)
app.command()(invite.invite)
app.command()(worker.worker)
app.command()(relay.relay)
app.command(context_settings=_PASS_ON)(doctor.doctor)
app.command()(plan.plan)
app.add_typer(models.app, name="models")
app.add_typer(keys.app, name="keys")
app.command()(client.submit)
app.command()(client.chat)
app.command()(client.status)
app.command()(client.cancel)
app.command()(client.drain)
app.command()(client.stop)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"towline {metadata.version('towline')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version and exit.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


def run() -> None:
    follow_parent()
    drop_service_links()
    try:
        refuse_misplaced_invite()
        app(prog_name="towline")
    except (CommandError, TowlineError) as error:
        fail(escape_text(str(error)))
