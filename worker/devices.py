"""Whether the machine's GPUs can be used. Unless asked to, a worker does not go on without its GPU or Triton."""

import errno
import os
import re
import subprocess
from pathlib import Path

import torch
from loguru import logger

from ..pipeline.backends.cuda.toolchain import triton_fault
from ..pipeline.errors import is_out_of_memory, summary
from .options import WorkerError, WorkerOptions

_DEVICE_FILES = Path("/dev")
_LISTING_SECONDS = 30
_OR_THE_CPU = "To serve on the CPU, pass --device cpu."
SLOW_GPU = "--allow-slow-gpu serves with plain PyTorch instead, without fused layers or CUDA graphs."


def refuse_unseen_gpu() -> None:
    """For when torch has no card. One that is hidden from this process, or that it was not given, is no fault."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and not re.match(r"\s*(\d|GPU-|MIG-)", visible):  # "", -1, or Slurm's NoDevFiles
        return
    if not (found := _listed_gpu() or _device_file() or torch.cuda.device_count()):
        return
    gpu = f"an NVIDIA GPU ({found})" if isinstance(found, str) else "a GPU"
    raise WorkerError(f"This machine has {gpu}, but torch cannot use it. {_why_unseen(visible)} {_OR_THE_CPU}")


def check_device(device: torch.device, options: WorkerOptions) -> None:
    """Before a worker joins."""
    if device.type != "cuda":
        return
    check_computes(device)
    if fault := triton_fault(device):
        if not options.allow_slow_gpu:
            raise WorkerError(f"{fault} {SLOW_GPU}")
        logger.warning("{}", fault)


def check_computes(card: torch.device) -> None:
    """torch also lists a card that it has no code for, and fails only at the first kernel."""
    try:
        square = torch.ones(8, 8, device=card)
        (square @ square).cpu()
    except RuntimeError as error:
        if is_out_of_memory(error):
            remedy = "Its memory is full: see what holds it with nvidia-smi, or choose another --device."
        elif "no kernel image" in str(error) or "ARCH_MISMATCH" in str(error):
            major, minor = torch.cuda.get_device_capability(card)
            remedy = (
                f"It is an sm_{major}{minor} card, and torch {torch.__version__} was built for "
                f"{', '.join(torch.cuda.get_arch_list())}. Install a build of torch for this card."
            )
        else:
            remedy = "Check nvidia-smi, and install a build of torch that suits this card and its driver."
        raise WorkerError(f"torch cannot compute on {card} ({summary(error)}). {remedy} {_OR_THE_CPU}") from error


def _why_unseen(visible: str | None) -> str:
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is a build without CUDA. Install a CUDA build."
    cause = "it finds no device"
    try:
        torch.cuda.init()  # raises the cause that `is_available` keeps to itself
    except (AssertionError, RuntimeError) as error:
        cause = summary(error).partition(". Please ")[0]  # torch's own advice is long, and ours follows
    remedy = "Update the driver, or install a build of torch for the CUDA version that nvidia-smi shows."
    if "too old" not in cause:
        chosen = "" if visible is None else f"CUDA_VISIBLE_DEVICES={visible} names a card, "
        remedy = f"Check that {chosen}nvidia-smi works for this user, and that it shows this CUDA version or a newer."
    return f"torch {torch.__version__}, for CUDA {torch.version.cuda}, cannot start it ({cause}). {remedy}"


def _listed_gpu() -> str | None:
    """This also finds a card under WSL, and one whose device file the driver has not made yet."""
    try:
        listing = subprocess.run(
            ["nvidia-smi", "-L"], capture_output=True, text=True, errors="replace", timeout=_LISTING_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = re.search(r"^GPU \d+: (.+?)(?: \(UUID.*)?$", listing.stdout, re.MULTILINE)
    return found[1] if found else None


def _device_file() -> str | None:
    """This also finds a card whose driver's libraries are missing or mismatched."""
    for file in sorted(_DEVICE_FILES.glob("nvidia[0-9]*")):
        try:
            os.close(os.open(file, os.O_RDWR))
        except OSError as error:
            # A cgroup keeps a Slurm job from the cards of others, and a file can outlast its card.
            if error.errno not in (errno.EPERM, errno.ENXIO, errno.ENODEV):
                return f"{file}: {error.strerror}"
        else:
            return str(file)
    return None
