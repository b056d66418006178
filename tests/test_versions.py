"""What the package says that it needs. scripts/check_floors.sh runs the tests at those floors."""

import ast
import re
import sys
from configparser import ConfigParser
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
(SETUP := ConfigParser()).read(ROOT / "setup.cfg")
LISTS = {"": SETUP["options"]["install_requires"], **SETUP["options.extras_require"]}
REQUIRED = {
    canonicalize_name(requirement.name): requirement.specifier
    for extra, lines in LISTS.items()
    if extra != "dev"
    for requirement in map(Requirement, lines.strip().splitlines())
}


def test_every_requirement_has_a_floor():
    assert [name for name, allowed in REQUIRED.items() if ">=" not in str(allowed)] == []


@pytest.mark.parametrize(
    ("name", "version"),
    [
        ("typer", "0.16"),  # has no Literal options
        ("huggingface-hub", "1.28"),  # does not export its HTTP library
        ("transformers", "5.23"),  # gptj does not use the attention interface
        ("llguidance", "1.6.1"),  # takes only one end token
        ("msgspec", "0.20"),  # its DecodeError is no ValueError
        ("pydantic", "2.11.0"),  # gives one field's default to others of its type
        ("ray", "2.55"),  # forgets the type of a pandas column that holds only nulls
        ("tiktoken", "0.11"),  # needs blobfile to read a local file
    ],
)
def test_a_version_that_is_known_to_fail_is_ruled_out(name, version):
    assert version not in REQUIRED[name]


def test_the_pinned_torch_and_that_of_the_stock_pytorch_image_are_allowed():
    pinned = re.search(r"^torch==(.+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[1]
    assert list(REQUIRED["torch"].filter([pinned, "2.11.0"])) == [pinned, "2.11.0"]


def test_every_package_that_the_source_imports_is_required():
    imported = set()
    for folder in ("client", "comm", "coordinator", "pipeline", "scripts", "worker"):
        for path in (ROOT / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.Import):
                    imported |= {alias.name.split(".")[0] for alias in node.names}
                elif isinstance(node, ast.ImportFrom) and not node.level:
                    imported.add(node.module.split(".")[0])
    brought = {"triton", "aiobotocore", "botocore", "pyarrow", "pydantic_core"}  # by torch, s3fs, ray and pydantic
    owners = packages_distributions()
    assert {
        module
        for module in imported - sys.stdlib_module_names - brought - {"towline"}
        if REQUIRED.keys().isdisjoint(map(canonicalize_name, owners.get(module, [module])))
    } == set()


@pytest.mark.parametrize("files", ["README.md", "Dockerfile", "docs/*.md", "scripts/**/*.py"])
def test_an_install_of_the_worker_takes_the_tested_torch(files):
    installs = [line for file in ROOT.glob(files) for line in re.findall(r"pip install .*\[worker.*", file.read_text())]
    assert installs
    assert [line for line in installs if "constraints.txt" not in line] == []
