"""Imported by both servers that commands are forked from: what any `towline` command does before its own work."""

import gc
from functools import cache

import typer.main

import tests.support.traps  # noqa: F401
from towline.scripts.app import app

# Typer builds every subcommand at each start, and an option's converter when it first reads one.
typer.main.get_command = cache(typer.main.get_command)
for name in ("coordinator", "worker"):
    typer.main.get_command(app).commands[name].make_context(name, [], resilient_parsing=True)

gc.freeze()  # or a fork's collections would copy all the pages that it shares
