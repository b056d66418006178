"""Which GGUF files a model's name means: one file, the parts of a split one, or the one that a tag picks."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from ..errors import ModelError
from .file_names import is_safe_path

_SUFFIX = ".gguf"
_PART = re.compile(r"(?P<stem>.+)-(?P<index>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
_TAG = re.compile(r"[-._]((?:UD-)?(?:[IT]?Q\d|B?FP?\d\d|(?:MX|NV)FP4)\w*)$", re.IGNORECASE)
# Published beside a model: vision encoders, importance matrices and heads for speculation.
_COMPANION = re.compile(r"mmproj|imatrix\.gguf$|^imatrix|^(mtp|dflash|eagle3|dspark)-", re.IGNORECASE)
_MAX_LISTED = 40


def is_gguf(name: str) -> bool:
    return name.lower().endswith(_SUFFIX)


def split_tag(model: str) -> tuple[str, str | None]:
    """`ORG/REPO:Q4_K_M` as the repository or folder, and the tag. A file's path in it may stand for the tag."""
    place, colon, tag = model.rpartition(":")
    if not colon:
        return model, None
    if not is_safe_path(tag):
        raise ModelError(f"{model!r} has no valid tag after its colon. Give one such as {place}:Q4_K_M.")
    return place, tag


def parts_of(file: str) -> list[str]:
    """All the parts of a split file, given any of them."""
    if not (match := _PART.fullmatch(file)) or not 0 < int(match["index"]) <= int(match["count"]):
        return [file]
    stem, count, suffix = match.group("stem", "count", "suffix")
    return [f"{stem}-{index + 1:05}-of-{count}{suffix}" for index in range(int(count))]


def list_folder(folder: Path) -> list[str]:
    """Large files are published one folder down."""
    paths = (path for pattern in ("*", "*/*") for path in folder.glob(pattern) if is_gguf(path.name))
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


def match_tag(files: Iterable[str], tag: str) -> list[str]:
    """The models whose paths have the tag as a whole word, in order. So F16 does not pick BF16."""
    if is_gguf(tag):
        return [file for file in files if file == parts_of(tag)[0]]
    models = _models(files)
    for before in ("[-./]", "_"):
        word = re.compile(f"(^|{before}){re.escape(tag)}[-.]", re.IGNORECASE)
        if found := list(filter(word.search, models)):
            return found
    return []


def find_in_folder(place: str, folder: Path, tag: str) -> str:
    """A folder, unlike a repository, often holds unrelated models, so the tag must pick only one."""
    files = list_folder(folder)
    if not (found := match_tag(files, tag)):
        raise unknown_tag_error(place, tag, files)
    if len(found) > 1:
        raise ModelError(f"{place} has several GGUF models for {tag}. Name one of its files: {_listed(found)}.")
    return found[0]


def usual_names(repository: str, tag: str) -> list[str]:
    """What publishers call the file, for a mirror that lists nothing."""
    if is_gguf(tag):
        return parts_of(tag)[:1]
    name = re.sub(r"[-_.]gguf$", "", repository.rpartition("/")[2], flags=re.IGNORECASE)
    stems = (name, tag.upper()), (name, tag.lower()), (name.lower(), tag.lower()), (name.lower(), tag.upper())
    return list(dict.fromkeys(f"{stem}{mark}{word}{_SUFFIX}" for stem, word in stems for mark in "-."))


def unknown_tag_error(place: str, tag: str, files: Iterable[str]) -> ModelError:
    if tags := _tags(files):
        return ModelError(f"{place} has no GGUF model for {tag}. After the colon, give one of: {_listed(tags)}.")
    return ModelError(f"{place} has no GGUF model. If it has safetensors weights, leave out :{tag}.")


def check_not_only_gguf(place: str, files: Iterable[str], by_tag: bool = True) -> None:
    """For a folder or repository that was named whole, and has no other weights."""
    files = list(files)
    if any(file.endswith(".safetensors") for file in files) or not (models := _models(files)):
        return
    choices = _tags(files) if by_tag else models
    example = next((choice for choice in choices if "Q4_K_M" in choice.upper()), choices[0])
    raise ModelError(
        f"{place} has only GGUF weights, so name one, as in {place.rstrip('/')}{':' if by_tag else '/'}{example}. "
        f"It has: {_listed(choices)}."
    )


def _models(files: Iterable[str]) -> list[str]:
    """Without later parts."""
    ggufs = (file for file in files if is_gguf(file) and is_safe_path(file))
    return sorted(file for file in ggufs if not _COMPANION.search(PurePosixPath(file).name) and _is_first(file))


def _is_first(file: str) -> bool:
    return not (match := _PART.fullmatch(file)) or int(match["index"]) == 1


def _tags(files: Iterable[str]) -> list[str]:
    """For each model its tag, or its path if no tag picks it alone."""
    models, tags = _models(files), []
    for file in models:
        part = _PART.fullmatch(file)
        found = _TAG.search(part["stem"] if part else file[: -len(_SUFFIX)])
        tags.append(found[1].upper() if found and match_tag(models, found[1]) == [file] else file)
    return sorted(tags)


def _listed(choices: list[str]) -> str:
    more = len(choices) - _MAX_LISTED
    return ", ".join(choices[:_MAX_LISTED]) + (f" and {more} more" if more > 0 else "")
