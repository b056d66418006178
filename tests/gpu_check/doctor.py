"""`towline doctor` on the device that is named, with a coordinator and a tiny model of its own."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.cluster import Cluster
from tests.support.models import save_tiny_model


def main(device):
    os.environ.pop("TOWLINE_ALLOW_SLOW_GPU", None)
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder, "state"), benchmark=True) as cluster:
        cluster.start_coordinator()
        flags = ["--coordinator", cluster.url, "--device", device, "--model", save_tiny_model(Path(folder, "model"))]
        return subprocess.run([sys.executable, "-P", "-m", "towline.scripts", "doctor", *flags]).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
