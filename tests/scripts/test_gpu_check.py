"""scripts/gpu_check.sh where there is no GPU, and its runner on tests that go wrong in every way."""

import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import psutil
import pytest

from tests.gpu_check.__main__ import check, read_options
from tests.gpu_check.report import Report
from tests.gpu_check.runs import Runner
from tests.support.cluster import running, wait_for

ROOT = Path(__file__).parents[2]
DEV_EXTRAS = ["accelerate", "flask", "hypothesis", "lm_eval", "moto", "openai", "pandas", "playwright", "psycopg"]
DEV_EXTRAS += ["pytest_timeout", "ray", "s3fs", "schemathesis", "xdist"]
SUITE = """
import os, signal, subprocess, sys, types
from pathlib import Path
import pytest

pytestmark = getattr(pytest.mark, "gpu")  # spelt so that this file is not taken for one with GPU tests

def test_fails():
    assert 1 + 1 == 3

def test_crashes():
    os.kill(os.getpid(), signal.SIGSEGV)

def test_hangs():
    child = subprocess.Popen(["sleep", "600"])
    Path("child").write_text(str(child.pid))
    Path("child").rename("hanging")
    child.wait()

def test_spoils_the_gpu():
    def synchronize():
        raise RuntimeError("an illegal memory access")
    cuda = types.SimpleNamespace(is_initialized=lambda: True, synchronize=synchronize)
    sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)
    synchronize()

def test_skips():
    pytest.skip("needs two cards")

@pytestmark(alone=True)
def test_passes():
    assert "torch" not in sys.modules
"""


@pytest.fixture
def run_suite(tmp_path):
    """The clock stands still, but for a jump of 100 s when a test hangs."""
    (tmp_path / "test_all.py").write_text(SUITE)
    (tmp_path / "test_broken.py").write_text("import absent_package")
    env = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    report, looks = Report(tmp_path / "report.md", rehearsal=False), []
    report.gpu = "a GPU"

    def clock():
        looks.append((tmp_path / "hanging").exists())
        return 100 * (sum(looks) > 20)  # by then the runner has heard that the test began

    def run(deadline):
        runner = Runner(tmp_path, tmp_path, env, report, lambda _: "kernels", 50, clock)
        tests = runner.collect(["test_broken.py", "test_all.py"], deadline)
        assert [test for test, is_alone in tests.items() if is_alone] == ["test_all.py::test_passes"]
        runner.tests(tests, deadline)
        report.finish()
        assert not report.passed()
        outcomes = {name.rpartition("test_")[2]: result.outcome for name, result in report.results.items()}
        return outcomes, (tmp_path / "report.md").read_text()

    return run


def test_it_goes_on_past_failures_crashes_and_hangs(run_suite, tmp_path):
    outcomes, text = run_suite(deadline=1000)
    assert outcomes == {
        "broken.py": "failed",
        "fails": "failed",
        "crashes": "crashed",
        "hangs": "timed out",
        "spoils_the_gpu": "failed",
        "skips": "skipped",
        "passes": "passed",
    }
    assert "NOT PASSED on a GPU: 1 passed, 3 failed, 1 crashed, 1 timed out, 1 skipped." in text
    for cause in ("absent_package", "(1 + 1) == 3", "Segmentation fault", "in test_hangs", "needs two cards"):
        assert cause in text
    child = int((tmp_path / "hanging").read_text())
    wait_for(lambda: not running(each for each in psutil.process_iter() if each.pid == child), "its child to end")


def test_when_time_runs_out_it_names_what_is_left(run_suite):
    outcomes, text = run_suite(deadline=70)
    assert (outcomes["hangs"], outcomes["passes"]) == ("unfinished", "not run")
    assert "run it again with these parts: kernels" in text


def test_tests_give_way_to_the_benchmark_and_those_that_need_the_whole_gpu_run_alone(tmp_path):
    alone, *shared = "tests/a.py::alone", "tests/a.py::one", "tests/a.py::two"
    tests, report, calls = {alone: True} | dict.fromkeys(shared, False), Report(tmp_path / "report.md", False), []
    report.expect(dict.fromkeys(tests, "cluster"))

    def command(part, name, arguments, deadline):
        calls.append((name, deadline))
        return "GPU: a GPU"

    def run_only_the_first(batch, deadline):
        calls.append((batch, deadline))
        report.record("cluster", batch[0], "passed", 0, "")

    runner = mock.Mock(command=command, collect=lambda *_: tests, tests=run_only_the_first)
    check(read_options(["cluster", "mixture", "benchmark", "--seconds", "100"]), tmp_path, runner, report)
    end = calls[0][1]
    assert calls[1:] == [
        (shared, end - 40),
        ([alone], end - 40),
        ("benchmark", end),
        (shared[1:], end),
        ("mixture", end),
    ]


def test_without_a_gpu_or_the_dev_extras_it_finds_every_test_and_claims_nothing(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({DEV_EXTRAS}))")
    (tmp_path / "tmp").mkdir()
    env = {"PYTHON": sys.executable, "PYTHONPATH": tmp_path, "OUT": tmp_path / "out.d", "TMPDIR": tmp_path / "tmp"}
    env = os.environ | env | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([ROOT / "scripts/gpu_check.sh"], cwd=tmp_path, env=env, capture_output=True, text=True)
    (report,) = (tmp_path / "out.d").iterdir()
    text = report.read_text()
    assert (done.returncode, "NO GPU" in done.stdout, "NO GPU" in text) == (1, True, True), done.stderr
    results = [line.strip() for line in text.partition("## Every result")[2].strip().splitlines()]
    assert [line.split()[::3] for line in results if not line.startswith("not run")] == [["passed", "machine"]], text
    for file in ROOT.glob("tests/**/test_*.py"):
        if re.search(r"pytest\.mark\.gpu", file.read_text()):
            assert f" {file.relative_to(ROOT)}::" in text
    assert "test_attention.py::test_a_prompt_of_several_tiles_matches" in text  # unmarked, but it uses any GPU
    assert not list((tmp_path / "tmp").iterdir())
