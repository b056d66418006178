"""Chooses a worker's device and checks it. Unless asked to, a worker does not go on without its GPU or Triton."""

import errno
import os
import re
import subprocess
from importlib.metadata import version
from pathlib import Path

import torch
from loguru import logger

from ..pipeline.backends.base import Platform
from ..pipeline.backends.cpu.backend import verify_matmul, why_no_kernels
from ..pipeline.backends.cuda.toolchain import why_no_triton
from ..pipeline.backends.registry import DTYPES, create_platform
from ..pipeline.errors import is_out_of_memory, summary
from .options import WorkerError, WorkerOptions

_DEVICE_FILES = Path("/dev")
_LISTING_SECONDS = 30
_OR_THE_CPU = "To serve on the CPU, pass --device cpu."


def choose_platform(options: WorkerOptions, local_rank: int = 0) -> Platform:
    device = choose_device(options.device, local_rank, options.tensor_parallel)
    return create_platform(device, num_shards=options.tensor_parallel)


def choose_device(name: str, local_rank: int, num_devices: int = 1) -> torch.device:
    """The first of `num_devices` devices. Workers that name no GPU take the host's in turn, so many at a time."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)]
    if not gpus and (name == "auto" or name.startswith("cuda")):
        _refuse_unseen_gpu()
    if name == "cpu" or (name == "auto" and not gpus):
        return torch.device("cpu")
    if name in ("auto", "cuda") and gpus:
        name = gpus[local_rank % max(1, len(gpus) // num_devices) * num_devices]
    if name not in gpus:
        known, hint = ", ".join(["auto", "cpu", *gpus]), " --backend cuda needs a GPU too." * (name == "cuda")
        raise WorkerError(f"There is no device {name!r} here. --device can be: {known}.{hint}")
    if (found := len(gpus) - gpus.index(name)) < num_devices:
        raise WorkerError(
            f"--tensor-parallel {num_devices} needs {num_devices} GPUs from {name} upwards, and torch sees {found}. "
            "Lower it, or check --device and CUDA_VISIBLE_DEVICES."
        )
    return torch.device(name)


def check_device(platform: Platform, options: WorkerOptions) -> None:
    """Before a worker joins."""
    check_computes(platform)
    if why := check_triton(platform, options):
        logger.warning("{}", why)


def check_computes(platform: Platform) -> None:
    """torch also lists a GPU that it has no code for, and fails only at the first kernel."""
    if (gpu := platform.device).type != "cuda":
        return
    try:
        square = torch.ones(8, 8, device=gpu)
        (square @ square).cpu()
    except RuntimeError as error:
        if is_out_of_memory(error):
            remedy = "Its memory is full: see what holds it with nvidia-smi, or choose another --device."
        elif "no kernel image" in str(error) or "ARCH_MISMATCH" in str(error):
            major, minor = torch.cuda.get_device_capability(gpu)
            remedy = (
                f"It is an sm_{major}{minor} GPU, and torch {torch.__version__} was built for "
                f"{', '.join(torch.cuda.get_arch_list())}. Install a build of torch for this GPU."
            )
        else:
            remedy = "Check nvidia-smi, and install a build of torch that suits this GPU and its driver."
        raise WorkerError(f"torch cannot compute on {gpu} ({summary(error)}). {remedy} {_OR_THE_CPU}") from error


def check_triton(platform: Platform, options: WorkerOptions) -> str | None:
    """Returns why there will be no Triton kernels, if the user has allowed that."""
    why = why_no_triton(platform.device) if platform.device.type == "cuda" and options.backend != "reference" else None
    if why and not (options.allow_slow_gpu and options.backend == "auto"):
        raise WorkerError(f"{why} --backend reference, or auto with --allow-slow-gpu, serves in plain PyTorch instead.")
    return why


def check_kernels(platform: Platform, options: WorkerOptions) -> tuple[bool, str]:
    """Builds and runs one kernel. Says whether a worker would have its kernels, and raises if it could not serve."""
    if platform.device.type == "cuda":
        if why := check_triton(platform, options):
            return False, why
        return True, f"Triton {version('triton')} built a kernel, and its result on {platform.device} is right."
    remedy = "--backend reference does without the kernels."
    if why := why_no_kernels(DTYPES.get(options.dtype, torch.float32)):
        if options.backend != "auto":
            raise WorkerError(f"Cannot use --backend {options.backend}, because {why}. {remedy}")
        return False, f"Layers will run in plain PyTorch, which is slower, because {why}."
    try:
        target = verify_matmul()
    except Exception as error:
        raise WorkerError(f"llvmlite cannot build a right kernel for this CPU ({summary(error)}). {remedy}") from error
    return True, f"llvmlite built a kernel for this CPU ({target.vectors}), and its result is right."


def _refuse_unseen_gpu() -> None:
    """For when torch has no GPU. One that is hidden from this process, or that it was not given, is no fault."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and not re.match(r"\s*(\d|GPU-|MIG-)", visible):  # "", -1, or Slurm's NoDevFiles
        return
    if not (found := _listed_gpu() or _device_file() or torch.cuda.device_count()):
        return
    gpu = f"an NVIDIA GPU ({found})" if isinstance(found, str) else "a GPU"
    raise WorkerError(f"This machine has {gpu}, but torch cannot use it. {_why_unseen(visible)} {_OR_THE_CPU}")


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
        chosen = "" if visible is None else f"CUDA_VISIBLE_DEVICES={visible} names a GPU, "
        remedy = f"Check that {chosen}nvidia-smi works for this user, and that it shows this CUDA version or a newer."
    return f"torch {torch.__version__}, for CUDA {torch.version.cuda}, cannot start it ({cause}). {remedy}"


def _listed_gpu() -> str | None:
    """This also finds a GPU under WSL, and one whose device file the driver has not made yet."""
    try:
        listing = subprocess.run(
            ["nvidia-smi", "-L"], capture_output=True, text=True, errors="replace", timeout=_LISTING_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = re.search(r"^GPU \d+: (.+?)(?: \(UUID.*)?$", listing.stdout, re.MULTILINE)
    return found[1] if found else None


def _device_file() -> str | None:
    """This also finds a GPU whose driver's libraries are missing or mismatched."""
    for file in sorted(_DEVICE_FILES.glob("nvidia[0-9]*")):
        try:
            os.close(os.open(file, os.O_RDWR))
        except OSError as error:
            # A cgroup keeps a Slurm job from the GPUs of others, and a file can outlast its GPU.
            if error.errno not in (errno.EPERM, errno.ENXIO, errno.ENODEV):
                return f"{file}: {error.strerror}"
        else:
            return str(file)
    return None
