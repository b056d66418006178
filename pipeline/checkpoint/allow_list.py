"""`--allow-model`: the paths, URLs and private repositories that a worker's owner lets a coordinator name.

A glob is matched one part at a time, and allows all that lies below what it matches. Importing this loads no engine.
"""

# pathlib raises on what cannot be looked at, and such an error would tell what is there.
# ruff: noqa: PTH100, PTH111, PTH112, PTH118
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

FILE_URL = "file://"
_EVERYTHING = ("*", "**")
_ANY_DEPTH = "**"
_WILDCARD = re.compile(r"[*?\[]")
# Only what every driver reads alike: no user name, query, escape, glob or chain of file systems.
_URL = re.compile(r"([a-z][a-z0-9+]*)://([A-Za-z0-9._-]+(?::[0-9]+)?)((?:/[\w.+=,~ -]*)*)")
_URL_GLOB = re.compile(r"([a-z][a-z0-9+]*)://([\w.*?\[\]-]+(?::[0-9*]+)?)((?:/[\w.+=,~ *?\[\]!-]*)*)")
_REPOSITORY_GLOB = re.compile(r"[\w.*?\[\]!-]+(/[\w.*?\[\]!-]+)?")

_Parts = tuple[str, ...]


@dataclass(frozen=True)
class AllowList:
    """An empty one allows only what the Hub gives to anyone."""

    paths: tuple[_Parts, ...] = ()
    urls: tuple[tuple[str, str, _Parts], ...] = ()  # scheme, host and path
    repositories: tuple[_Parts, ...] = ()  # for which the owner's token is used
    everything: bool = False

    @classmethod
    def parse(cls, globs: Iterable[str]) -> "AllowList":
        """Raises `ValueError` for a glob that could match nothing."""
        paths, urls, repositories, everything = [], [], [], False
        for glob in globs:
            if glob in _EVERYTHING:
                everything = True
            elif glob.startswith(("/", "~", "./", "../", f"{FILE_URL}/")) or glob in (".", ".."):
                paths += _path_globs(glob.removeprefix(FILE_URL))
            elif (url := _URL_GLOB.fullmatch(glob)) and not _climbs(url[3]):
                urls.append((url[1], url[2].lower(), _parts(url[3])))
            elif _REPOSITORY_GLOB.fullmatch(glob):
                repositories.append(_parts(glob.lower()))
                paths += _path_globs(glob) if os.path.isdir(glob.partition("/")[0]) else []  # it may mean either
            else:
                raise ValueError(
                    f"{glob!r} names no path, URL or repository. Write one like '/models/*', './models/*', "
                    "'s3://bucket/models/*' or 'my-org/*'."
                )
        return cls(tuple(paths), tuple(urls), tuple(repositories), everything)

    def names_path(self, path: str) -> bool:
        """By its spelling alone, with no look at the disk."""
        is_plain = path.startswith("/") and path.isprintable() and not _climbs(path) and "://" not in path
        return is_plain and (self.everything or any(_starts(_parts(path), glob) for glob in self.paths))

    def allows_path(self, path: str) -> bool:
        """Both as it is spelled, and where its links lead."""
        return self.names_path(path) and self.names_path(os.path.realpath(path))

    def allows_url(self, url: str) -> bool:
        if not (found := _URL.fullmatch(url)) or _climbs(found[3]):
            return False
        return self.everything or any(
            found[1] == scheme and _is_host(found[2].lower(), host) and _starts(_parts(found[3]), path)
            for scheme, host, path in self.urls
        )

    def names_repository(self, repository: str) -> bool:
        return self.everything or any(_starts(_parts(repository.lower()), glob) for glob in self.repositories)


def _path_globs(glob: str) -> list[_Parts]:
    """As it was given, and with the links resolved that the owner named before any wildcard."""
    parts = _parts(os.path.expanduser(glob))
    fixed = next((index for index, part in enumerate(parts) if _WILDCARD.search(part)), len(parts))
    start = os.path.join("/" if os.path.expanduser(glob).startswith("/") else ".", *parts[:fixed])
    folders = dict.fromkeys([os.path.abspath(start), os.path.realpath(start)])
    if ".." in parts:  # after a link, the shorter spelling would be another folder
        folders = {os.path.realpath(start): None}
    return [(*_parts(_WILDCARD.sub(r"[\g<0>]", folder)), *parts[fixed:]) for folder in folders]


def _parts(path: str) -> _Parts:
    return tuple(part for part in path.split("/") if part not in ("", "."))


def _climbs(path: str) -> bool:
    return ".." in (part.strip() for part in path.split("/"))


def _is_host(host: str, glob: str) -> bool:
    """A wildcard stays within one label, so `https://models.example*` does not match `models.example.other.org`."""
    labels, wanted = (re.split("([.:])", each) for each in (host, glob))
    return glob in _EVERYTHING or (len(labels) == len(wanted) and all(map(fnmatchcase, labels, wanted)))


def _starts(parts: Sequence[str], glob: _Parts) -> bool:
    """Whether the glob matches these parts, or the first few of them."""
    reached = {0}  # the numbers of parts that the glob so far can match
    for pattern in glob:
        if pattern == _ANY_DEPTH and reached:
            reached = set(range(min(reached), len(parts) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(parts) and fnmatchcase(parts[at], pattern)}
    return bool(reached)
