"""The `towline` command. Each subcommand imports what it needs when it runs, so that `--help` is quick."""

import typer

from ..comm.http import TowlineError
from . import cancel, chat, coordinator, doctor, drain, launch, plan, serve, status, stop, submit, worker
from .children import follow_parent
from .console import CommandError, fail
from .display.plain import many_lines

app = typer.Typer(
    help="Serve one language model from several machines, none of which holds it whole.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(serve.serve)
app.command(context_settings=launch.PASS_UNKNOWN_OPTIONS)(launch.launch)
app.command(hidden=True)(launch.attend)
app.command()(coordinator.coordinator)
app.command()(worker.worker)
app.command(context_settings=doctor.KEEP_OTHER_OPTIONS)(doctor.doctor)
app.command()(plan.plan)
app.command()(submit.submit)
app.command()(chat.chat)
app.command()(status.status)
app.command()(cancel.cancel)
app.command()(drain.drain)
app.command()(stop.stop)


def main() -> None:
    follow_parent()
    try:
        app(prog_name="towline")
    except (CommandError, TowlineError) as error:
        fail(many_lines(str(error)))
