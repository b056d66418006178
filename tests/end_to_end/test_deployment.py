"""The recipes in docs/deployment.md, as they are printed."""

import os
import re
import subprocess
from pathlib import Path

import requests

from tests.support.nginx import Nginx

PAGE = (Path(__file__).parents[2] / "docs/deployment.md").read_text()


def test_the_nginx_recipe_passes_a_large_file_and_the_page(served):
    prefix, directives = re.search(r"```nginx\nlocation (\S+)/ \{\n *proxy_pass \S+/;(.*?)\}", PAGE, re.DOTALL).groups()
    with Nginx(served.port, directives, prefix) as nginx:
        file = {"file": ("a.jsonl", b"{}\n" * 1_000_000)}
        stored = requests.post(f"{nginx.url}/v1/files", data={"purpose": "batch"}, files=file, timeout=120).json()
        assert stored["bytes"] == 3_000_000
        assert requests.delete(f"{nginx.url}/v1/files/{stored['id']}", timeout=120).ok
        script = re.search(r'<script [^>]*src="(.+?)"', requests.get(f"{nginx.url}/", timeout=120).text)[1]
        assert requests.get(requests.compat.urljoin(f"{nginx.url}/", script), timeout=120).ok


def test_the_slurm_job_gives_srun_the_cpus_of_a_task(tmp_path):
    """With stand-ins for its programs."""
    script = re.search(r"```sh\n(#!/bin/bash\n#SBATCH.*?)```", PAGE, re.DOTALL)[1]
    (activate := tmp_path / "towline/.venv/bin/activate").parent.mkdir(parents=True)
    activate.write_text("""
        wait() { builtin wait; }
        mktemp() { :; }; towline() { :; }; srun() { printf '%s\\n' "$@"; }
    """)
    env = os.environ | {"HOME": str(tmp_path), "SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "4"}
    arguments = subprocess.check_output(["bash", "-c", script], env=env, text=True).splitlines()
    assert "--cpus-per-task=4" in arguments[: arguments.index("towline")]
