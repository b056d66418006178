"""Whether this machine has the packages that workers need."""

from importlib.util import find_spec

from ..console import CommandError


def require_engine() -> None:
    if not all(map(find_spec, ("torch", "transformers", "zmq", "netifaces"))):
        install = 'pip install --constraint constraints.txt ".[worker]"'
        raise CommandError(f"This needs the engine's packages. In Towline's folder, run: {install}")
