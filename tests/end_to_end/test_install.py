"""Towline as pip installs it, away from the checkout."""

import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = ["client", "comm", "coordinator", "pipeline", "scripts", "worker"]


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's source as a repository of its own, so that no stale build can get into a wheel."""
    folder = tmp_path_factory.mktemp("repository")
    for name in PACKAGES:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    for command in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", *command, cwd=folder)
    return folder


def test_a_wheel_holds_every_module_and_nothing_outside_towline(repository, tmp_path):
    sources = {
        f"towline/{path.relative_to(repository)}" for name in PACKAGES for path in (repository / name).rglob("*.py")
    }
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, repository)
    with zipfile.ZipFile(next(tmp_path.glob("towline-*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if name.endswith(".py")} == sources


def test_a_coordinator_installed_from_git_without_torch_serves_a_worker(repository, tmp_path, cluster, tiny_model):
    venv.create(tmp_path / "env")
    python, towline = tmp_path / "env/bin/python", tmp_path / "env/bin/towline"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", f"git+{repository.as_uri()}")
    assert run(python, "-c", "import importlib.util as u; print(u.find_spec('torch'))", cwd=tmp_path) == "None\n"
    refusal = subprocess.run([towline, "worker", "--model", "m"], capture_output=True, text=True, cwd=tmp_path)
    assert (refusal.returncode, "[worker]" in refusal.stderr) == (1, True)

    command = [towline, "coordinator", "--port", str(cluster.port), "--state", cluster.state]
    with subprocess.Popen(command, cwd=tmp_path) as coordinator:
        try:
            cluster.start_pipeline(tiny_model, 1)
            reply = run(
                towline,
                "submit",
                "Hi",
                "--chat",
                "--json",
                "--max-tokens=3",
                f"--coordinator={cluster.url}",
                cwd=tmp_path,
            )
            assert '"chat.completion"' in reply
        finally:
            coordinator.terminate()
    assert coordinator.returncode == 0
