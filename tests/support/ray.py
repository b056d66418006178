"""A Ray cluster of the tests' own, on loopback. Its two GPUs are only numbers that Ray hands out."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest

from tests.support.sshd import python_path

# It ends when its input closes, and its processes with it.
_HEAD = """
import ray, sys
context = ray.init(
    "local",
    num_cpus=4,
    num_gpus=2,
    resources={"TPU": 0},  # or, on finding one, it would ask Google's metadata address about it
    object_store_memory=80 * 2**20,
    include_dashboard=False,
    _temp_dir=sys.argv[1],
)
print(context.address_info["gcs_address"], flush=True)
sys.stdin.read()
"""


class Ray:
    """Use as a context manager. A process joins it by having `env`."""

    def __enter__(self):
        if not find_spec("ray"):
            (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Ray")
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)  # pytest's own are too long for a socket
        home = self._folder.name
        # Without this file in its home, Ray asks the clouds' metadata addresses where it is, even with reports off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        self.env = {
            "HOME": home,
            "PYTHONPATH": python_path(),
            "RAY_USAGE_STATS_ENABLED": "0",
            # On any system this means loopback, and no look-up of the route to a public DNS server.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "disabled",
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
            "RAY_NUM_REDIS_GET_RETRIES": "20",
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            # A crowded machine is no fault of the node.
            "RAY_memory_monitor_refresh_ms": "0",
            "RAY_health_check_failure_threshold": "1000",
            "RAY_worker_register_timeout_seconds": "300",
        }
        env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"} | self.env
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        for _ in range(3):  # it allows itself a fixed time to start, which a crowded machine can miss
            self._head = subprocess.Popen([sys.executable, "-P", "-c", _HEAD, home], env=env, text=True, **pipes)
            self.address = self.env["RAY_ADDRESS"] = self._head.stdout.readline().strip()
            if self.address:
                break
            self._head.communicate()
        assert self.address.startswith("127.0.0.1:"), "Ray did not start"
        return self

    def __exit__(self, *_):
        self._head.communicate()
        self._folder.cleanup()

    @contextmanager
    def connected(self):
        """This process as a driver."""
        loopback = mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)  # it may be imported already
        with mock.patch.dict(os.environ, self.env), loopback:
            import ray

            ray.init(self.address)
            try:
                yield ray
            finally:
                ray.shutdown()
