"""A Ray cluster of the tests' own, on loopback. Its two GPUs are only numbers that Ray hands out."""

import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec

from tests.support.cluster import wait_for
from tests.support.sshd import python_path
from tests.support.tools import missing

# It answers each line with what is free. It ends when its input closes, and its processes with it.
_HEAD = """
import ray, sys
from ray._private.node import Node
from unittest import mock

# The API server asks the clouds' metadata addresses where it is, even with the dashboard and usage reports off.
# The other two would only cost time. If Ray renames any, this fails before anything starts.
for name in ("start_api_server", "start_monitor", "start_log_monitor"):
    mock.patch.object(Node, name).start()
context = ray.init(
    "local",
    num_cpus=4,
    num_gpus=2,
    resources={"TPU": 0},  # or, on finding one, it would ask Google's metadata address about it
    object_store_memory=80 * 2**20,
    include_dashboard=False,
    log_to_driver=False,
    _temp_dir=sys.argv[1],
)
print(context.address_info["gcs_address"], flush=True)
for _ in sys.stdin:
    print(*(int(ray.available_resources().get(kind, 0)) for kind in ("CPU", "GPU")), flush=True)
"""


class Ray:
    """Use as a context manager. A process joins it by having `env`."""

    def __enter__(self):
        if not find_spec("ray"):
            missing("needs Ray")
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)  # pytest's own are too long for a socket
        home = self._folder.name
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
            "RAY_agent_register_timeout_ms": "300000",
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

    def wait_until_idle(self):
        """Ray frees what a driver held only some time after its end."""

        def idle():
            print(file=self._head.stdin, flush=True)
            return self._head.stdout.readline().split() == ["4", "2"]

        wait_for(idle, "Ray's CPUs and GPUs to be free", pause=0.1)
