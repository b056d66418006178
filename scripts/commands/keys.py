"""`towline keys`: adds, lists and revokes users' keys on a running coordinator."""

import json
from typing import Annotated
from urllib.parse import quote

import typer

from ..console import CommandError, escape_line, note
from ..flags.options import ApiKeyFile, AsJson, CaFile, Coordinator, LocalState, connect_operator

app = typer.Typer(help="Add, list and revoke users' keys.", no_args_is_help=True, rich_markup_mode=None)

_LONGEST_NAME = 64

Name = Annotated[str, typer.Argument(help="The user's name, such as ann or ann@example.org.")]


@app.command()
def add(
    name: Name,
    operator: Annotated[bool, typer.Option("--operator", help="Make an operator's key, which opens all.")] = False,
    coordinator: Coordinator = None,
    state: LocalState = None,
    api_key_file: ApiKeyFile = None,
    ca_file: CaFile = None,
) -> None:
    """Make a key and print it, this once.

    A user is their name: a new key for a name that had one before opens what that user has stored.
    """
    body = {"name": name, "role": "operator" if operator else "user"}
    made = connect_operator(coordinator, state, api_key_file, ca_file).call("POST", "/keys", json=body).json()
    print(escape_line(made["key"]), flush=True)
    note(f"That is the {made['role']} key of {name}, for TOWLINE_API_KEY or a client's API key. It is not shown again.")


@app.command("list")
def list_keys(
    as_json: AsJson = False,
    coordinator: Coordinator = None,
    state: LocalState = None,
    api_key_file: ApiKeyFile = None,
    ca_file: CaFile = None,
) -> None:
    """Show who has a key."""
    from ..display.job_report import clock
    from ..display.tables import show, table

    keys = connect_operator(coordinator, state, api_key_file, ca_file).call("GET", "/keys").json()["data"]
    if as_json:
        print(json.dumps(keys, indent=2))
    elif keys:
        show(table(("NAME", "ROLE", "ADDED"), [(key["name"], key["role"], clock(key["created"])) for key in keys]))
    else:
        print("There are no stored keys. Make one with: towline keys add NAME")


@app.command()
def revoke(
    name: Name,
    coordinator: Coordinator = None,
    state: LocalState = None,
    api_key_file: ApiKeyFile = None,
    ca_file: CaFile = None,
) -> None:
    """Revoke a key, and end its open calls and streams. The user's data stays, and queued jobs and batches go on."""
    if len(name) > _LONGEST_NAME:  # it may be the key itself, which must not get into a URL
        raise CommandError("That is too long for a name. Give the user's name, not their key.")
    if not name.strip(".") or "/" in name:  # even quoted, these would be taken for another route
        raise CommandError(f"There is no key called {name!r}. `towline keys list` shows them.")
    connection = connect_operator(coordinator, state, api_key_file, ca_file)
    revoked = connection.call("DELETE", f"/keys/{quote(name, safe='', errors='replace')}").json()
    rest = f" Queued jobs and batches go on. To stop them: towline cancel --user {name}"
    print(escape_line(f"Revoked the key of {name}.{rest if revoked['role'] == 'user' else ''}"))
