"""Paths as users type them."""

import os
from pathlib import Path


def expand_home(path: str | Path) -> Path:
    """Leaves a `~` that names no home folder as it is, like a shell. `Path.expanduser` raises instead."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
