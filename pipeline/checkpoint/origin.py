"""Where a model that a coordinator named may be read from. Its name alone decides that, never what is on the disk."""

# pathlib raises on what cannot be looked at, and such an error would tell what is there.
# ruff: noqa: PTH112, PTH118
import os
import re
from enum import Enum, auto
from pathlib import Path

from ..errors import ModelError
from . import gguf_names
from .allow_list import FILE_URL, AllowList
from .file_names import is_safe_path

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_MAX_NAME = 1024
_MAX_ENTRIES = 50_000  # below a model's folder, whose links are all checked


class Origin(Enum):
    ANY = auto()  # the worker's owner named it, so a folder of that name goes ahead of the Hub
    DISK = auto()
    URL = auto()
    HUB = auto()  # with the owner's token
    PUBLIC_HUB = auto()  # without it, and from the cache only what the Hub has given to anyone

    @property
    def may_be_local(self) -> bool:
        return self in (Origin.ANY, Origin.DISK)


def find_origin(name: str, allowed: AllowList | None, is_adapter: bool = False) -> Origin:
    """Raises unless it is allowed, in the same words whether or not there is anything by that name."""
    if allowed is None:
        return Origin.ANY
    if len(name) > _MAX_NAME:
        raise ModelError(f"A model's name has at most {_MAX_NAME:,} characters.")
    if name.startswith("/"):
        if _allows_on_disk(name, allowed, may_have_tag=not is_adapter):
            return Origin.DISK
    elif name.startswith(FILE_URL):
        path = name.removeprefix(FILE_URL)
        if not re.search(r"[:*?\[\\%]", path) and _allows_on_disk(path, allowed, may_have_tag=False):
            return Origin.URL
    elif "://" in name:
        if allowed.allows_url(name):
            return Origin.URL
    elif _HUB_ID.fullmatch(repository := name.partition("@" if is_adapter else ":")[0]):
        return Origin.HUB if allowed.names_repository(repository) else Origin.PUBLIC_HUB
    raise ModelError(
        f"This worker may not read {name}. Name a Hugging Face id, or an absolute path or a URL that the worker's "
        "--allow-model covers. That must also cover the targets of any symbolic links in the path."
    )


def _allows_on_disk(name: str, allowed: AllowList, may_have_tag: bool) -> bool:
    place, _, tag = name.rpartition(":")
    place = place if may_have_tag and is_safe_path(tag) else ""
    if not allowed.names_path(name) and not allowed.names_path(place):
        return False
    # All that a checkpoint may open. In FOLDER:TAG the tag picks a file, unless a folder has that whole name.
    has_tag = bool(place) and not os.path.isdir(name) and (os.path.lexists(place) or not os.path.lexists(name))
    reached = [place] if has_tag else []
    if os.path.lexists(name) or not has_tag:
        folder, file = os.path.split(name)
        reached += [name, *(os.path.join(folder, part) for part in gguf_names.parts_of(file))]
    return all(allowed.allows_path(each) and _links_stay_inside(each, allowed) for each in set(reached))


def _links_stay_inside(folder: str, allowed: AllowList) -> bool:
    """transformers opens a folder's files by itself, so they are checked beforehand."""
    pending, seen, count = [os.path.realpath(folder)], set(), 0
    while pending:
        if (current := pending.pop()) in seen or not os.path.isdir(current):
            continue
        seen.add(current)
        try:
            entries = list(Path(current).iterdir())
        except OSError as error:  # its files might still be opened by name
            raise ModelError(f"Cannot list {current} ({error.strerror}). Check its permissions.") from error
        if (count := count + len(entries)) > _MAX_ENTRIES:
            raise ModelError(f"{folder} holds over {_MAX_ENTRIES:,} files. Name the folder of one model.")
        targets = [os.path.realpath(entry) if entry.is_symlink() else str(entry) for entry in entries]
        if not all(target.startswith(f"{current}/") or allowed.names_path(target) for target in targets):
            return False
        pending += targets
    return True
