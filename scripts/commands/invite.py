"""`towline invite`: makes, lists and revokes the invites that workers join by."""

import json
import re
from datetime import datetime
from typing import Annotated, Any
from urllib.parse import urlsplit

import typer

from ...comm.http import Connection
from ...comm.invite import INVITE
from ...coordinator.defaults import MAX_INVITE_SECONDS
from ..console import CommandError, escape_line, note
from ..flags.options import ApiKeyFile, AsJson, CaFile, Coordinator, LocalState, connect_operator

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_PART = r"([0-9]+(?:\.[0-9]+)?) ?(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:ours?)?|d(?:ays?)?|w(?:eeks?)?) ?"
_EXPIRES_HELP = "For how long new workers can join, like 30m, 12h or 7d, or never; by default 24h."
_URL_HELP = "Where workers reach the coordinator; by default its address, or the URL that this command calls."
_PIN_HELP = "Pin the coordinator's key; by default unless its certificate is a public one, or a proxy's."


def invite(
    expires: Annotated[str | None, typer.Option(help=_EXPIRES_HELP, metavar="DURATION")] = None,
    url: Annotated[str | None, typer.Option("--url", help=_URL_HELP, metavar="URL")] = None,
    pin: Annotated[bool | None, typer.Option("--pin/--no-pin", help=_PIN_HELP, show_default=False)] = None,
    listing: Annotated[bool, typer.Option("--list", help="List the invites and their workers.")] = False,
    revoke: Annotated[str | None, typer.Option(help="Revoke an invite, and remove its workers.", metavar="ID")] = None,
    as_json: AsJson = False,
    coordinator: Coordinator = None,
    state: LocalState = None,
    api_key_file: ApiKeyFile = None,
    ca_file: CaFile = None,
) -> None:
    """Print an invite, which is all that a worker on another machine needs to join."""
    if listing + (revoke is not None) + any(each is not None for each in (expires, url, pin)) > 1:
        raise CommandError("--list, --revoke and the options of a new invite do not go together. Give one at a time.")
    body = {"url": url, "pin": pin} | ({} if expires is None else {"expires_in": _parse_expiry(expires)})
    connection = connect_operator(coordinator, state, api_key_file, ca_file)
    if listing:
        answer, show = connection.call("GET", "/invites").json(), _show_list
    elif revoke is not None:
        answer, show = _revoke(connection, revoke.strip()), _show_revoked
    else:
        answer, show = _create(connection, body), _show_new
    if as_json:
        print(json.dumps(answer))
    else:
        show(answer)


def _parse_expiry(text: str) -> float | None:
    """Seconds. A bare number is refused, since people differ on its unit."""
    text = text.strip().lower()
    if text == "never":
        return None
    parts = re.findall(_PART, text) if re.fullmatch(f"({_PART})+", text) else []
    seconds = sum(float(number) * _UNIT_SECONDS[unit[0]] for number, unit in parts)
    if not 0 < seconds <= MAX_INVITE_SECONDS:
        problem = f"{text!r} is no duration of up to ten years. Write it like 30m, 12h or 7d, or never."
        raise typer.BadParameter(problem, param_hint="--expires")
    return seconds


def _create(connection: Connection, body: dict[str, Any]) -> Any:
    parts = urlsplit(connection.url)
    called = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()  # without a proxy's password
    return connection.call(
        "POST", "/invites", json=body, headers={"Referer": called} if called.isascii() else {}
    ).json()


def _revoke(connection: Connection, id: str) -> Any:
    if not re.fullmatch(r"[\w-]+", id, re.ASCII):
        raise CommandError("--revoke takes an invite's id, as `towline invite --list` shows it.")
    return connection.call("DELETE", f"/invites/{id}").json()


def _show_new(answer: dict[str, Any]) -> None:
    until = "It never expires." if answer["expires"] is None else f"Workers can join until {_when(answer['expires'])}."
    note(f"Invite {answer['id']}, to {answer['url']}. {until}")
    for line in answer["notes"]:
        note(line)
    note(f"On each machine, run `towline worker` and paste it, or give it in {INVITE} or --invite-file.")
    note(f"Its workers can read prompts, so keep it secret. To remove them: towline invite --revoke {answer['id']}")
    print(escape_line(answer["invite"]), flush=True)


def _show_revoked(answer: dict[str, Any]) -> None:
    removed = f"Removed {', '.join(answer['workers'])}." if answer["workers"] else "It had no workers."
    print(escape_line(f"Invite {answer['id']} is revoked. {removed}"))


def _show_list(answer: dict[str, Any]) -> None:
    from ..display.tables import show, table

    if not answer["data"]:
        print("There are no invites. `towline invite` makes one.")
        return
    rows = [
        (
            each["id"],
            "revoked" if each["revoked"] else "expired" if each["expired"] else "open",
            _when(each["created"]),
            "never" if each["expires"] is None else _when(each["expires"]),
            each["url"],
            ", ".join([*each["workers"], *(f"relay {id}" for id in each["relays"])]),
        )
        for each in answer["data"]
    ]
    show(table(("ID", "STATE", "CREATED", "EXPIRES", "URL", "WORKERS"), rows))


def _when(time: float) -> str:
    return datetime.fromtimestamp(time).astimezone().strftime("%Y-%m-%d %H:%M %Z")
