"""Runs `towline doctor`'s checks in order, each with a timeout, and prints a line for each."""

import faulthandler
import os
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Literal

from ..console import escape_line

_STDERR = 2
_GRACE_SECONDS = 30


@dataclass(frozen=True)
class Finding:
    """The text of a warning or a failure ends with its remedy."""

    verdict: Literal["ok", "warn", "FAIL", "skip"]
    text: str


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[], Finding]
    timeout_remedy: str
    needs: Sequence[str] = ()  # earlier checks


def report(checks: Sequence[Check], seconds: float) -> bool:
    """Returns whether none failed. If one timed out, the process exits here."""
    width = max(len(check.name) for check in checks)
    root_cause: dict[str, str] = {}  # for each failed or skipped check, the failed check at the root
    stuck = False
    for check in checks:
        if cause := next((root_cause[name] for name in check.needs if name in root_cause), None):
            root_cause[check.name] = cause
            finding = Finding("skip", f'Not checked, because "{cause}" failed.')
        elif (found := _run_with_timeout(seconds, check.run)) is None:
            stuck = True
            finding = Finding("FAIL", f"It did not finish in {seconds:g} s. {check.timeout_remedy} Or raise --timeout.")
        else:
            finding = found
        if finding.verdict == "FAIL":
            root_cause[check.name] = check.name
        print(f"{finding.verdict:4}  {check.name:{width}}  {escape_line(finding.text)}", flush=True)
    failed = ", ".join(dict.fromkeys(root_cause.values()))
    print(f"\nThis node is not ready. Failed: {failed}." if failed else "\nNo check failed.", flush=True)
    if stuck:
        sys.stderr.flush()
        os._exit(1)  # a normal exit would wait for any threads that the check started
    return not failed


def _run_with_timeout(seconds: float, run: Callable[[], Finding]) -> Finding | None:
    findings: SimpleQueue[Finding] = SimpleQueue()

    def work() -> None:
        try:
            findings.put(run())
        except Exception as error:
            findings.put(_failure(error))

    # A driver can hang while it holds the GIL. Only faulthandler can then end the process, with a traceback.
    faulthandler.dump_traceback_later(seconds + _GRACE_SECONDS, file=_STDERR, exit=True)
    try:
        threading.Thread(target=work, name="check", daemon=True).start()
        return findings.get(timeout=seconds)
    except Empty:
        return None
    finally:
        faulthandler.cancel_dump_traceback_later()


def _failure(error: Exception) -> Finding:
    """Towline's errors include a remedy. They are matched by module, since some classes need the engine to import."""
    if type(error).__module__.startswith("towline."):
        return Finding("FAIL", str(error))
    return Finding("FAIL", f"{type(error).__name__}: {error}. A worker would meet the same error, so mend its cause.")
