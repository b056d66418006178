"""A pytest plugin that keeps the tests which use a GPU, and writes a line of JSON as each starts and ends."""

import json
import os
import sys
from pathlib import Path

import pytest

_reports = []


def pytest_collection_modifyitems(items):
    """In tests/pipeline/cuda, `device` is the GPU if there is one."""

    def uses_a_gpu(item):
        return item.get_closest_marker("gpu") or (item.path.parent.name == "cuda" and "device" in item.fixturenames)

    items[:] = filter(uses_a_gpu, items)


def pytest_collectreport(report):
    if report.failed:
        _tell(report.nodeid, "failed", 0, report.longreprtext)


def pytest_collection_finish(session):
    for item in session.items if session.config.option.collectonly else ():
        marker = item.get_closest_marker("gpu")
        _tell(item.nodeid, "collected", detail="alone" if marker and marker.kwargs.get("alone") else "")


def pytest_runtest_logstart(nodeid):
    _reports.clear()
    _tell(nodeid, "started")


def pytest_runtest_logreport(report):
    _reports.append(report)


def pytest_runtest_logfinish(nodeid):
    seconds, last = sum(report.duration for report in _reports), _reports[-1]
    if failures := [report.longreprtext for report in _reports if report.failed]:
        _tell(nodeid, "failed", seconds, "\n".join([last.capstdout + last.capstderr, *failures]))
        _require_a_working_gpu()
    elif skip := next((report for report in _reports if report.skipped), None):
        _tell(nodeid, "skipped", seconds, getattr(skip, "wasxfail", None) or skip.longrepr[2].removeprefix("Skipped: "))
    else:
        _tell(nodeid, "passed", seconds)


def _require_a_working_gpu():
    """After an illegal access, CUDA fails every later call in the process."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            pytest.exit("the GPU is unusable in this process")


def _tell(test, outcome, seconds=0, detail=""):
    with Path(os.environ["GPU_CHECK_EVENTS"]).open("a") as events:
        events.write(json.dumps({"test": test, "outcome": outcome, "seconds": seconds, "detail": detail}) + "\n")
