"""Why a model cannot be served."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


class ModelError(Exception):
    """A model, or a way of loading it, is refused. The message is for the user."""


class UnsupportedError(Exception):
    """The reason that an architecture is refused, raised where the model's name is not known."""


@contextmanager
def refusing(model: str, architecture: str) -> Iterator[None]:
    """Turns whatever goes wrong in a trial of the model's code into a refusal by name."""
    try:
        yield
    except (ModelError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        reason = str(error) if isinstance(error, UnsupportedError) else f"a trial run failed with {summary(error)}"
        raise ModelError(
            f"Cannot serve {model}: its architecture, {architecture}, is not supported, because {reason}. "
            "Choose a decoder with plain causal attention, such as Llama, Qwen3, Gemma 3 or Mixtral."
        ) from error


def summary(error: Exception) -> str:
    """One line of another library's error."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}".rstrip(".: ")
