"""Runs `towline doctor`'s checks in turn, each against the clock, and prints a line for each."""

import faulthandler
import os
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Literal

from ..display.plain import one_line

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
    if_stuck: str  # the remedy
    needs: Sequence[str] = ()  # earlier checks


def report(checks: Sequence[Check], seconds: float) -> bool:
    """Whether none failed. If one is stuck, the process ends here."""
    width = max(len(check.name) for check in checks)
    blame: dict[str, str] = {}  # for each check that did not pass, the one that failed
    stuck = False
    for check in checks:
        if cause := next((blame[name] for name in check.needs if name in blame), None):
            blame[check.name] = cause
            finding = Finding("skip", f'Not checked, because "{cause}" failed.')
        elif (found := _within(seconds, check.run)) is None:
            stuck = True
            finding = Finding("FAIL", f"It did not finish in {seconds:g} s. {check.if_stuck} Or raise --timeout.")
        else:
            finding = found
        if finding.verdict == "FAIL":
            blame[check.name] = check.name
        print(f"{finding.verdict:4}  {check.name:{width}}  {one_line(finding.text)}", flush=True)
    failed = ", ".join(dict.fromkeys(blame.values()))
    print(f"\nThis node is not ready. Failed: {failed}." if failed else "\nNo check failed.", flush=True)
    if stuck:
        sys.stderr.flush()
        os._exit(1)  # a normal exit would wait for the threads that it has started
    return not failed


def _within(seconds: float, run: Callable[[], Finding]) -> Finding | None:
    findings: SimpleQueue[Finding] = SimpleQueue()

    def work() -> None:
        try:
            findings.put(run())
        except Exception as error:
            findings.put(_failure(error))

    # A driver can hang while it holds the GIL. Then only this can end the process, and it shows where.
    faulthandler.dump_traceback_later(seconds + _GRACE_SECONDS, file=_STDERR, exit=True)
    try:
        threading.Thread(target=work, name="check", daemon=True).start()
        return findings.get(timeout=seconds)
    except Empty:
        return None
    finally:
        faulthandler.cancel_dump_traceback_later()


def _failure(error: Exception) -> Finding:
    """Towline's own errors say what to do, and their classes cannot all be imported without the engine."""
    if type(error).__module__.startswith("towline."):
        return Finding("FAIL", str(error))
    return Finding("FAIL", f"{type(error).__name__}: {error}. A worker would meet the same error, so mend its cause.")
