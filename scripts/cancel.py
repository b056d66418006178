from typing import Annotated

import typer

from ..comm.http import DEFAULT_URL
from .options import Coordinator


def cancel(
    job: Annotated[str, typer.Argument(help="A job's id, as `towline status` shows it.")],
    coordinator: Coordinator = DEFAULT_URL,
) -> None:
    """Cancel a job. One that has already ended stays as it is."""
    from ..client import Client

    found = Client(coordinator).cancel(job)
    print(f"{found.id} is cancelled." if found.status == "cancelled" else f"{found.id} had already {found.status}.")
