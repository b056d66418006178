"""Files of `host slots=N` lines, as DeepSpeed and Open MPI have them."""

import re
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path

from ..console import CommandError

# Neither part may start with a dash, which ssh would take for an option.
_USER = re.compile(r"\w[\w.@-]*", re.ASCII)
_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_SLOTS = re.compile(r"slots\s*=\s*([0-9]{1,4})", re.IGNORECASE)


@dataclass(frozen=True)
class Host:
    name: str  # as ssh takes it, perhaps with `user@`
    workers: int
    source: str  # its file and line


def read_hostfile(file: Path, slots_to_a_worker: int) -> list[Host]:
    try:
        text = file.expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise CommandError(f"Cannot read {file}: {error.strerror}.") from None
    except UnicodeError:
        raise CommandError(f"{file} is not UTF-8. Save it as UTF-8.") from None
    hosts: dict[str, Host] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if entry := line.partition("#")[0].strip():
            host = _parse(entry, slots_to_a_worker, f"{file}, line {number}")
            first = hosts.setdefault(host.name.lower(), host)
            if first is not host:
                raise CommandError(f"{host.source}: {host.name} is also in {first.source}. Give it one line.")
    if not hosts:
        raise CommandError(f"{file} names no host. Write a line for each, like: alpha slots=2")
    return list(hosts.values())


def _parse(entry: str, slots_to_a_worker: int, source: str) -> Host:
    name, *rest = entry.split(maxsplit=1)
    if not _is_destination(name):
        hint = " Give a port in ssh's config, or with --ssh 'ssh -p PORT'." if re.search(r":\d+$", name) else ""
        raise CommandError(f"{source}: {name!r} is not a host. Write HOST slots=N or USER@HOST slots=N.{hint}")
    found = _SLOTS.fullmatch(rest[0] if rest else "slots=1")
    if not found or not (slots := int(found[1])):
        raise CommandError(f"{source}: after the host comes only slots=N, with N from 1 to 9999, not {rest[0]!r}.")
    if slots % slots_to_a_worker:
        raise CommandError(
            f"{source}: {name} has slots={slots}, and with --tensor-parallel each worker takes {slots_to_a_worker}. "
            "Give it a multiple of that."
        )
    return Host(name, slots // slots_to_a_worker, source)


def _is_destination(name: str) -> bool:
    user, at, host = name.rpartition("@")
    if at and not _USER.fullmatch(user):
        return False
    if ":" not in host:
        return bool(_NAME.fullmatch(host))
    try:
        ip_address(host)
    except ValueError:
        return False
    return "%" not in host  # a zone may be any text
