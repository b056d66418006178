"""Runs every GPU test and benchmark, goes on past failures, and writes one report.

The exit status is 0 only if every part that was asked for ran, and nothing failed. Tests that need more GPUs skip.
"""

# This file, `runs` and `report` import no installed package, so that they can report whichever is missing.
import argparse
import os
import resource
import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from towline.pipeline.cgroups import usable_cores

from .report import Report
from .runs import Runner

CHECKOUT = Path(__file__).parents[2]
# A test belongs to the first part that has the start of its path.
TEST_PARTS = {
    "models": "tests/pipeline/model/",
    "shards": "tests/pipeline/tensor_parallel/",
    "kernels": "tests/pipeline/",
    "cluster": "tests/",
}
BENCHMARK_PARTS = {"benchmark": ["bfloat16", "nccl"], "4-bit": ["int4"], "mixture": ["mixture", "mixture-int4"]}
PARTS = ["doctor", *TEST_PARTS, *BENCHMARK_PARTS]
BENCHMARK_SHARE = 0.4  # of the time, which the tests leave to the first. They go on in what it does not use
BATCH = 10  # tests to a process, so that a long file does not finish alone


def read_options(arguments):
    parser = argparse.ArgumentParser(prog="scripts/gpu_check.sh", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default all")
    add("--report", type=Path, metavar="FILE", help="by default gpu-check.md in $OUT, or else in the checkout's build/")
    add("--wheels", type=Path, metavar="DIR", help="wheels of the packages that this Python lacks, for this run only")
    add("--seconds", type=float, default=560, help="the limit for the whole run (default: %(default)s)")
    add("--test-seconds", type=float, default=150, help="the limit for one test (default: %(default)s)")
    add("--jobs", type=int, default=min(6, max(1, usable_cores() // 2)), help="test processes (default: %(default)s)")
    add("--rehearse", action="store_true", help="try the check itself on the CPU, with a tiny benchmark")
    options = parser.parse_intermixed_args(arguments)
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"{unknown[0]!r} is no part. They are: {', '.join(PARTS)}")
    if options.wheels and not any(options.wheels.glob("*.whl")):
        parser.error(f"{options.wheels} holds no .whl file")
    if not (options.jobs > 0 and options.seconds > 0 and options.test_seconds > 0):
        parser.error("--jobs, --seconds and --test-seconds must be above 0")
    options.parts = [part for part in PARTS if part in options.parts or not options.parts]
    options.report = options.report or Path(os.environ.get("OUT") or CHECKOUT / "build", "gpu-check.md")
    return options


def environment(scratch, rehearse):
    """The user's own TOWLINE_ variables could lead a test to a real coordinator or database."""
    env = {
        name: value for name, value in os.environ.items() if not name.startswith(("TOWLINE_", "PYTEST_", "TRITON_I"))
    }
    env |= dict.fromkeys(["HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "PYTHONUNBUFFERED", "OMP_NUM_THREADS"], "1")
    env |= {"TMPDIR": str(scratch), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "no_proxy": "127.0.0.1,localhost,::1"}
    # Without Triton the kernels' tests fail, and the rest should still run.
    env["TOWLINE_ALLOW_SLOW_GPU"] = "1"
    return env | ({"CUDA_VISIBLE_DEVICES": ""} if rehearse else {})


def part_of(path):
    return next(part for part, start in TEST_PARTS.items() if path.startswith(start))


def gpu_test_files(parts):
    """Other files are never imported, since some need the dev extras."""
    files = {str(file.relative_to(CHECKOUT)): file for file in sorted(CHECKOUT.glob("tests/**/test_*.py"))}
    found = [name for name, file in files.items() if file.parent.name == "cuda" or b"mark.gpu" in file.read_bytes()]
    return [name for name in found if part_of(name) in parts]


def batches(tests, undone):
    """The parts with the slowest tests first."""
    by_file = {}
    for test in sorted(tests, key=lambda test: ["cluster", "shards", "models", "kernels"].index(part_of(test))):
        if test in undone:
            by_file.setdefault(test.partition("::")[0], []).append(test)
    return [each[start : start + BATCH] for each in by_file.values() for start in range(0, len(each), BATCH)]


def check(options, scratch, runner, report):
    deadline = time.monotonic() + options.seconds
    if options.wheels:
        pip = ["pip", "install", "--quiet", "--no-index", "--no-deps", "--no-compile", "--no-cache-dir"]
        wheels = sorted(options.wheels.resolve().glob("*.whl"))
        runner.command("setup", "wheels", [*pip, "--target", scratch / "wheels", *wheels], deadline)
    described = runner.command("setup", "machine", ["tests.gpu_check.machine"], deadline)
    report.gpu = next((line[5:] for line in described.splitlines() if line.startswith("GPU: ")), None)
    files = gpu_test_files(options.parts)
    tests = runner.collect(files, deadline) if files else {}
    if not (report.gpu or options.rehearse):
        return
    device = "cpu" if options.rehearse else "cuda:0"

    def test_until(end):
        undone, work = report.undone(), []
        alone = [test for test in tests if tests[test] and test in undone]
        with ThreadPoolExecutor(options.jobs) as pool:
            if "doctor" in undone:
                work.append(pool.submit(runner.command, "doctor", "doctor", ["tests.gpu_check.doctor", device], end))
            work += [pool.submit(runner.tests, batch, end) for batch in batches(tests, undone - {*alone})]
        for each in work:
            each.result()
        if alone:  # last, when the kernels are compiled
            runner.tests(alone, end)

    def measure(part):
        """Alone, since it is timed."""
        arguments = ["benchmarks.gpu", "--device", device, "--cases", *BENCHMARK_PARTS[part]]
        runner.command(part, part, arguments + ["--tiny", "--runs", "1"] * options.rehearse, deadline)

    benchmarks = [part for part in BENCHMARK_PARTS if part in options.parts]
    if benchmarks:
        test_until(deadline - BENCHMARK_SHARE * options.seconds)
        measure(benchmarks[0])
    test_until(deadline)
    for part in benchmarks[1:]:
        measure(part)


def main(scratch, arguments):
    options = read_options(arguments)
    report = Report(options.report, options.rehearse)
    try:
        report.expect({part: part for part in ("doctor", *BENCHMARK_PARTS) if part in options.parts})
    except OSError as error:
        sys.exit(f"Cannot write {options.report}: {error.strerror}. Name another file with --report.")
    runner = Runner(CHECKOUT, scratch, environment(scratch, options.rehearse), report, part_of, options.test_seconds)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # what hangs is aborted, and inherits this
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: runner.stop())
    check(options, scratch, runner, report)
    report.finish()
    print(f"\n{report.verdict()}\nThe report is {options.report}")
    return 0 if report.passed() else 1


if __name__ == "__main__":
    try:
        sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
    finally:
        for folder in Path(sys.argv[1]).glob("towline.dist-info"):  # only a folder that gpu_check.sh made
            shutil.rmtree(folder.parent, ignore_errors=True)
