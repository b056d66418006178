"""Options for keys and TLS. None takes a secret itself, which would show in process lists."""

from pathlib import Path
from typing import Annotated

from ...comm.secrets import API_KEY, JOIN_TOKEN, first_secret
from .options import option

ApiKeyFile = Annotated[
    Path | None, option("api-key-file", f"A file of API keys, one to a line. Or set {API_KEY}.", metavar="FILE")
]
JoinTokenFile = Annotated[
    Path | None, option("join-token-file", f"A file with the workers' token. Or set {JOIN_TOKEN}.", metavar="FILE")
]
CaFile = Annotated[
    Path | None, option("ca-file", "The authority that signed the coordinator's certificate, as PEM.", metavar="FILE")
]

TlsCert = Annotated[Path | None, option("tls-cert", "Serve HTTPS with this PEM certificate chain.", metavar="FILE")]
TlsKey = Annotated[Path | None, option("tls-key", "Its private key, unless --tls-cert holds it.", metavar="FILE")]
Insecure = Annotated[bool, option("insecure", "Listen beyond loopback even without an API key and a join token.")]


def read_api_key(file: Path | None) -> str | None:
    return first_secret(API_KEY, file)


def read_join_token(file: Path | None) -> str | None:
    return first_secret(JOIN_TOKEN, file)
