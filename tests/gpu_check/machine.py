"""Prints what the check runs on, with a `GPU:` line if torch has a GPU. It fails if a worker could not start."""

import platform
import shutil
import subprocess
import sys
import tempfile
from configparser import ConfigParser
from importlib import import_module, metadata

from towline.pipeline.cgroups import usable_cores


def version_of(package):
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def print_packages():
    from packaging.requirements import Requirement

    (setup := ConfigParser()).read("setup.cfg")
    lines = [setup["options"]["install_requires"], setup["options.extras_require"]["worker"], "triton", "pytest"]
    wanted = [Requirement(line) for line in "\n".join(lines).splitlines() if line]
    found = {each: version_of(each.name) for each in wanted if not each.marker or each.marker.evaluate()}
    print("Packages:", ", ".join(f"{each.name} {version}" for each, version in found.items() if version))
    for each, version in found.items():
        if version is None or not each.specifier.contains(version, prereleases=True):
            print(f"Needs {each.name}{each.specifier}, and has {version or 'none'}. Put its wheel in --wheels.")


def print_gpu():
    import torch

    if torch.cuda.is_available():
        gpu = torch.cuda.get_device_properties(0)
        print(f"GPU: {gpu.name}")
        print(f"{torch.cuda.device_count()} of them, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 1e9:.0f} GB")
    else:
        print(f"torch {torch.__version__} sees no CUDA device.")


def main():
    free = shutil.disk_usage(tempfile.gettempdir()).free / 1e9
    print(f"Python {platform.python_version()} on {platform.platform()}, {usable_cores()} cores, {free:.0f} GB of disk")
    for command in (["git", "describe", "--always", "--dirty"], ["nvidia-smi"]):
        if shutil.which(command[0]):
            print(subprocess.run(command, capture_output=True, text=True, errors="replace").stdout, end="")
    print_packages()
    print_gpu()
    for module in ("worker.daemon", "coordinator.server", "scripts.app"):
        import_module(f"towline.{module}")
    from towline.worker.devices import choose_device
    from towline.worker.options import WorkerError

    try:
        choose_device("auto", 0)
    except WorkerError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
