"""Towline as pip installs it, away from the checkout."""

import shutil
import subprocess
import sys
import venv
from configparser import ConfigParser
from importlib.metadata import Distribution, distribution
from itertools import product
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
PACKAGES = ["client", "comm", "coordinator", "pipeline", "scripts", "worker"]


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def dependencies(requirements):
    """The installed distributions that meet these requirements, and those that they need in turn."""
    found, pending = {}, [(line, "") for line in requirements]
    while pending:
        line, extra = pending.pop()
        wanted = Requirement(line)
        key = wanted.name, *wanted.extras
        if key in found or (wanted.marker and not wanted.marker.evaluate({"extra": extra})):
            continue
        found[key] = installed = distribution(wanted.name)
        pending += product(installed.requires or [], ["", *wanted.extras])
    return found.values()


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


@pytest.fixture(scope="module")
def environment(repository, tmp_path_factory):
    """What Towline declares that it needs is linked in from this environment, so pip finds only Towline to install."""
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder)
    (packages,) = folder.glob("lib/*/site-packages")
    (setup := ConfigParser()).read(repository / "setup.cfg")
    for dependency in dependencies(setup["options"]["install_requires"].strip().splitlines()):
        for name in {file.parts[0] for file in dependency.files} - {"..", "__pycache__"}:
            if not (packages / name).exists():
                (packages / name).symlink_to(dependency.locate_file(name))
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    run(*pip, "install", "--no-compile", f"git+{repository.as_uri()}")
    return folder


def test_the_package_holds_every_module_and_the_page_and_nothing_outside_towline(repository, environment):
    sources = {f"towline/{path}" for path in run("git", "ls-files", *PACKAGES, ":!*.sh", cwd=repository).splitlines()}
    (metadata,) = environment.glob("lib/*/site-packages/towline-*.dist-info")
    files = Distribution.at(metadata).files
    assert {str(file) for file in files if file.parts[0] not in ("..", metadata.name)} == sources


def test_a_coordinator_installed_from_git_without_torch_serves_a_worker(environment, tmp_path, cluster, tiny_model):
    python, towline = environment / "bin/python", environment / "bin/towline"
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
