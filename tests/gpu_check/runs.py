"""Runs commands and tests in processes of their own, so that a hang or a crash costs only the one."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

_LOOK_SECONDS = 0.1
_PYTEST = ["pytest", "-p", "tests.gpu_check.plugin", "-p", "no:cacheprovider", "-q", "--tb=short", "--color=no"]


class Runner:
    def __init__(self, folder, scratch, env, report, part_of, test_seconds, clock=time.monotonic):
        self._folder, self._scratch, self._env = folder, scratch, env
        self._report, self._part_of = report, part_of
        self._test_seconds, self._clock = test_seconds, clock
        self._stopped = False

    def stop(self):
        self._stopped = True

    def command(self, part, name, arguments, deadline):
        """Returns its output."""
        if self._is_past(deadline):
            return ""
        start = self._clock()
        code, output = self._run(arguments, {}, lambda: self._is_past(deadline))
        outcome = "passed" if code == 0 else "unfinished" if code is None else "failed"
        self._report.record(part, name, outcome, self._clock() - start, output)
        return output

    def collect(self, files, deadline):
        """The GPU tests in these files, and whether each must run alone. A file that cannot be imported fails."""
        arguments = ["--collect-only", "--continue-on-collection-errors", *files]
        events = []
        code, output = self._pytest(arguments, events.append, lambda: self._is_past(deadline))
        tests = {event["test"]: event["detail"] == "alone" for event in events if event["outcome"] == "collected"}
        self._report.expect({test: self._part_of(test) for test in tests})
        for event in events:
            if event["outcome"] != "collected":
                self._record(**event)
        if not tests or code is None:
            if "No module named pytest" in output:
                output += "\nThe tests need pytest. Put its wheel in --wheels, with pluggy, iniconfig and pygments."
            self._report.record("setup", "collecting the tests", "failed", 0, output)
        return tests

    def tests(self, tests, deadline):
        """After a test that hangs, crashes or spoils the GPU, the rest go on in a new process."""
        left = list(tests)
        while left and not self._is_past(deadline):
            self._until_trouble(left, deadline)

    def _until_trouble(self, left, deadline):
        """Takes at least one test from `left`, unless time runs out first."""
        count, current, since = len(left), None, self._clock()

        def hear(event):
            nonlocal current, since
            current, since = event["test"] if event["outcome"] == "started" else None, self._clock()
            if current is None:
                self._record(**event)
                with suppress(ValueError):  # it is a file, which could not be imported this time
                    left.remove(event["test"])

        def is_late():
            return self._is_past(deadline) or self._clock() > since + self._test_seconds

        code, output = self._pytest(list(left), hear, is_late)
        if current is None and (len(left) < count or self._is_past(deadline)):
            return
        outcome = "crashed" if code is not None else "unfinished" if self._is_past(deadline) else "timed out"
        left.remove(blamed := current or left[0])
        ending = "" if code is None else f"\nThe process ended with status {code}."
        self._record(blamed, outcome, self._clock() - since, output + ending)

    def _record(self, test, outcome, seconds, detail):
        self._report.record(self._part_of(test), test, outcome, seconds, detail)

    def _is_past(self, deadline):
        return self._stopped or self._clock() > deadline

    def _pytest(self, arguments, hear, is_late):
        with (
            tempfile.NamedTemporaryFile(dir=self._scratch) as events,
            tempfile.TemporaryDirectory(dir=self._scratch, ignore_cleanup_errors=True) as own,
        ):
            unread = b""

            def listen():
                nonlocal unread
                *lines, unread = (unread + events.read()).split(b"\n")
                for line in lines:
                    hear(json.loads(line))

            # With --capture=tee-sys, what a test printed is still there after its process has been killed.
            command = [*_PYTEST, "--capture=tee-sys", f"--basetemp={own}/t", *arguments]
            ending = self._run(command, {"GPU_CHECK_EVENTS": events.name}, lambda: listen() or is_late())
            listen()
            return ending

    def _run(self, arguments, env, is_late):
        """Its exit status, which is None if it was late, and its output."""
        with tempfile.TemporaryFile(dir=self._scratch) as output:
            process = subprocess.Popen(
                [sys.executable, "-P", "-X", "faulthandler", "-m", *arguments],
                cwd=self._folder,
                env=self._env | env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            try:
                while (code := process.poll()) is None and not is_late():
                    time.sleep(_LOOK_SECONDS)
            finally:
                _end(process)
            output.seek(0)
            return code, output.read().decode(errors="replace")


def _end(process):
    """With all that it started. SIGABRT first makes it print where each of its threads is."""
    process.send_signal(signal.SIGABRT)
    with suppress(subprocess.TimeoutExpired):
        process.wait(2)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    with suppress(subprocess.TimeoutExpired):  # a process that is stuck in the driver cannot be killed
        process.wait(3)
