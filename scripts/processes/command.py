"""A `towline` command to start, given as values."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass

from .children import Child


@dataclass(frozen=True)
class Command:
    """A flag that is None or False is left out, and one whose value is a list is repeated."""

    name: str
    flags: Mapping[str, object]

    @property
    def options(self) -> list[str]:
        return [
            f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
            for name, values in self.flags.items()
            for value in (values if isinstance(values, list) else [values])
            if value is not None and value is not False
        ]

    def start(self, label: str, env: Mapping[str, str]) -> Child:
        """Secrets go in `env`, since anyone on the machine can read the flags."""

        def show(line: str) -> None:
            print(f"[{label}] {line}\n", end="", file=sys.stderr, flush=True)

        return Child(label, [self.name, *self.options], show, env)
