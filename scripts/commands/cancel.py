from typing import Annotated

import typer

from ...comm.http import DEFAULT_URL
from ..flags.options import Coordinator
from ..flags.secrets import ApiKeyFile, CaFile, read_api_key


def cancel(
    job: Annotated[str, typer.Argument(help="A job's id, as `towline status` shows it.")],
    coordinator: Coordinator = DEFAULT_URL,
    api_key_file: ApiKeyFile = None,
    ca_file: CaFile = None,
) -> None:
    """Cancel a job. One that has already ended stays as it is."""
    from ...client import Client

    found = Client(coordinator, api_key=read_api_key(api_key_file), ca_file=ca_file).cancel(job)
    print(f"{found.id} is cancelled." if found.status == "cancelled" else f"{found.id} had already {found.status}.")
