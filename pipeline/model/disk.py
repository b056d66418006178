"""The folder that downloads are kept in, and what the user is told when it cannot take them."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import constants
from rich.filesize import decimal

from .errors import ModelError


def cache_root() -> Path:
    """Not in the Hub's own cache, whose tools would take a part for a damaged file."""
    return Path(constants.HF_ASSETS_CACHE) / "towline"


def check_room(folder: Path, needed: int) -> None:
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    if needed > (free := shutil.disk_usage(folder).free):
        raise ModelError(
            f"The weights need {decimal(needed)} more in {folder}, and its disk has {decimal(free)} free. "
            "Make room, or set HF_HOME to a folder on another disk."
        )


def write_whole(path: Path, content: bytes) -> None:
    """No other worker sees a part of it."""
    with writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(uuid.uuid4().hex)
        draft.write_bytes(content)
        draft.replace(path)


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(
            f"Cannot write the download to {folder} ({error.strerror or error}). Mend that, or set HF_HOME to a "
            "folder on another disk. What has arrived is kept."
        ) from error
