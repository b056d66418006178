"""Why a model, or one sequence, cannot be served."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

# Only PyTorch's own CUDA allocator has a class of error. Its CPU allocator, the driver and cuBLAS have just words.
_NO_MEMORY = ("can't allocate memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "std::bad_alloc")


class ModelError(Exception):
    """A model, or a way of loading it, is refused. The message is for the user."""


class ModelTooLarge(ModelError):
    """The weights or the KV cache do not fit in memory. Fewer layers might."""


class ModelUnavailable(ModelError):
    """Its files cannot be fetched or stored for now. A later attempt may work."""


class FilesChanged(ModelError):
    """Its files are no longer those that were opened. The remedy is for a worker that has `--model`."""

    def __init__(self, problem: str, remedy: str) -> None:
        super().__init__(problem, remedy)
        self.problem = problem

    def __str__(self) -> str:
        return " ".join(self.args)


class ShardLost(ModelError):
    """A shard process of the stage has died, hung or failed. Loading the stage anew may mend it."""


class UnsupportedError(Exception):
    """The reason that an architecture is refused, raised where the model's name is not known."""


class SequenceError(Exception):
    """One sequence cannot go on. Its job fails, and the rest of its batch is not affected."""


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, ModelTooLarge | MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _NO_MEMORY)


@contextmanager
def as_unsupported(model: str, architecture: str) -> Iterator[None]:
    """Turns whatever goes wrong in a trial of the model's code into a refusal by name."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ModelError) or is_out_of_memory(error):
            raise
        reason = str(error) if isinstance(error, UnsupportedError) else f"a trial run failed with {summary(error)}"
        raise ModelError(
            f"Cannot serve {model}: its architecture, {architecture}, is not supported, because {reason}. "
            "Choose another, such as a Llama, Qwen, Gemma or Mistral. `towline plan MODEL` checks one in seconds."
        ) from error


@contextmanager
def as_too_large(problem: str, remedy: str, reword: bool = False) -> Iterator[None]:
    """Turns running out of memory into `ModelTooLarge`. One that is so already keeps its advice, unless `reword`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ModelTooLarge) and reword:
            raise ModelTooLarge(f"{problem}. {remedy}") from error
        if isinstance(error, ModelTooLarge) or not is_out_of_memory(error):
            raise
        raise ModelTooLarge(f"{problem} ({summary(error)}). {remedy}") from error


def summary(error: BaseException) -> str:
    """One line of another library's error."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}".rstrip(".: ")
