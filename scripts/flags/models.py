"""The flags that are given once for each model."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import typer

from ..console import CommandError
from .options import option

MODEL_HELP = "A Hugging Face id, a folder, or a URL such as s3://bucket/model. Several take turns on the device."
# A password, which may hold slashes; a query, as a signed URL has; or a token in the place of a user's name.
_SECRET = re.compile(r"://([^/]*:.*@|.*\?)|\b(https?|s3a?|gc?s)://[^/]*@", re.IGNORECASE | re.DOTALL)


def unsplit(context: typer.Context, param: typer.CallbackParam, values: list[str] | None) -> list[str] | None:
    """A variable holds one value. Typer would split it at the spaces in a folder's name."""
    source = context.get_parameter_source(str(param.name))
    return [os.environ[str(param.envvar)]] if source is not None and source.name == "ENVIRONMENT" else values


Models = Annotated[list[str], option("model", MODEL_HELP, metavar="MODEL", callback=unsplit)]
ServedNames = Annotated[
    list[str] | None,
    option(
        "served-name", "The name that requests use, if not MODEL. One for each model.", metavar="NAME", callback=unsplit
    ),
]
Revisions = Annotated[
    list[str] | None,
    option(
        "revision",
        "The Hub's branch, tag or commit; by default the other workers'. One for each model.",
        metavar="REVISION",
        callback=unsplit,
    ),
]
DraftModels = Annotated[
    list[str] | None,
    option(
        "draft-model",
        "A small model with the same tokenizer, to guess with. One for each model.",
        metavar="MODEL",
        callback=unsplit,
    ),
]


@dataclass(frozen=True)
class ModelFlags:
    model: str
    served_name: str | None
    revision: str | None
    draft_model: str | None

    @property
    def name(self) -> str:
        return self.served_name or self.model


def pair_up(
    models: Sequence[str], names: Sequence[str] | None, revisions: Sequence[str] | None, drafts: Sequence[str] | None
) -> list[ModelFlags]:
    refuse_secrets(*models, *drafts or ())
    if not all(models):
        raise CommandError("A model's name is empty. Give a Hugging Face id, a folder or a URL.")
    flags = {"served-name": names, "revision": revisions, "draft-model": drafts}
    columns = [_one_each(flag, values, len(models)) for flag, values in flags.items()]
    paired = [ModelFlags(model, *row) for model, row in zip(models, zip(*columns, strict=True), strict=True)]
    served = [each.name for each in paired]
    if twice := next((name for name in served if served.count(name) > 1), None):
        raise CommandError(f"Two models would be served as {twice}. List it once, or give each its own --served-name.")
    return paired


def _one_each(flag: str, values: Sequence[str] | None, count: int) -> list[str | None]:
    if values and len(values) != count:
        raise CommandError(
            f"--{flag} has {len(values)} value{'s' * (len(values) > 1)} for {count} model{'s' * (count > 1)}. "
            f"Give it once for each model, in their order, or not at all. --{flag} '' skips a model."
        )
    return [value or None for value in values or [""] * count]


def refuse_secrets(*models: str | None) -> None:
    """A model's URL becomes its served name, so call this before one is shown or passed on."""
    if any(_SECRET.search(model or "") for model in models):
        raise CommandError(
            "A model's URL cannot hold a password, a token or a query, which would show in process lists, logs and "
            "status. Leave it out, and set the storage's own variables, such as AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or FSSPEC_SFTP_PASSWORD."
        )
