"""Options that several commands share. Each can also come from its TOWLINE_ variable.

No option takes a secret itself, because it would show in process lists.
"""

import os
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from ...comm.http import Connection
from ...comm.invite import INVITE
from ...comm.local import STATE, connect
from ...comm.secrets import API_KEY, JOIN_TOKEN, first_secret


def option(name: str, help: str, **settings: Any) -> Any:
    settings.setdefault("envvar", f"TOWLINE_{name.upper().replace('-', '_')}")
    return typer.Option(f"--{name}", help=help, **settings)


def drop_service_links() -> None:
    """For a service named towline or towline-worker, Kubernetes sets our port's variable to tcp://ADDRESS:PORT."""
    for name, value in list(os.environ.items()):
        if re.fullmatch(r"TOWLINE_(\w+_)?PORT", name) and value.startswith(("tcp://", "udp://", "sctp://")):
            del os.environ[name]


def parse_size(text: str) -> int:
    """Returns bytes. GB is 10^9 and GiB 2^30. A bare number is refused, since 12 would mean gigabytes to most."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:b|([kmgt])(i?)b?)", text.strip().lower())
    size = found and float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ")
    if not size or size >= 2**63:
        raise typer.BadParameter(f"{text!r} is not a size. Write it like 12GB, 1.5GiB or 800MB.")
    return int(size)


Coordinator = Annotated[
    str | None, option("coordinator", "The coordinator's URL; by default the one on this machine.", metavar="URL")
]
# `connect` reads the variable itself: it may be set for a coordinator that does not run.
LocalState = Annotated[
    Path | None,
    option("state", f"The state folder of a coordinator on this machine. Or set {STATE}.", envvar=None, metavar="DIR"),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


ApiKeyFile = Annotated[
    Path | None, option("api-key-file", f"A file of API keys, one to a line. Or set {API_KEY}.", metavar="FILE")
]
JoinTokenFile = Annotated[
    Path | None, option("join-token-file", f"A file with the workers' token. Or set {JOIN_TOKEN}.", metavar="FILE")
]
InviteFile = Annotated[
    Path | None, option("invite-file", f"A file with an invite, or - for stdin. Or set {INVITE}.", metavar="FILE")
]
CaFile = Annotated[
    Path | None, option("ca-file", "The coordinator's certificate, or its authority's, as PEM.", metavar="FILE")
]

TlsCert = Annotated[Path | None, option("tls-cert", "A PEM certificate chain, in place of its own.", metavar="FILE")]
TlsKey = Annotated[Path | None, option("tls-key", "Its private key, unless --tls-cert holds it.", metavar="FILE")]
NoTls = Annotated[bool, option("no-tls", "Speak plain HTTP: behind a reverse proxy, or on a network that you trust.")]
Insecure = Annotated[bool, option("insecure", "Listen beyond loopback, but make no key, token or certificate.")]


def read_api_key(file: Path | None) -> str | None:
    return first_secret(API_KEY, file)


def read_join_token(file: Path | None) -> str | None:
    return first_secret(JOIN_TOKEN, file)


def connect_operator(
    coordinator: str | None, state: Path | None, api_key_file: Path | None, ca_file: Path | None
) -> Connection:
    """For a command with the options `Coordinator`, `LocalState`, `ApiKeyFile` and `CaFile`, each None by default."""
    return connect(coordinator, read_api_key(api_key_file), ca_file, state)


def connect_worker(
    coordinator: str | None, state: Path | None, join_token_file: Path | None, ca_file: Path | None
) -> Connection:
    return connect(coordinator, read_join_token(join_token_file), ca_file, state, JOIN_TOKEN)
