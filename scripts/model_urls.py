"""A model's URL becomes its served name, and shows in logs and process lists, so it may hold no secret."""

import re

from .console import CommandError

# A password, which may hold slashes; a query, as a signed URL has; or a token in the place of a user's name.
_SECRET = re.compile(r"://([^/]*:.*@|.*\?)|\b(https?|s3a?|gc?s)://[^/]*@", re.IGNORECASE | re.DOTALL)


def refuse_secrets(*models: str | None) -> None:
    """Call it before a model's name is shown or passed on."""
    if any(_SECRET.search(model or "") for model in models):
        raise CommandError(
            "A model's URL cannot hold a password, a token or a query, which would show in process lists, logs and "
            "status. Leave it out, and set the storage's own variables, such as AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or FSSPEC_SFTP_PASSWORD."
        )
