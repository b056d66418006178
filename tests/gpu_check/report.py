"""The report, in Markdown. It is written anew after each result, so a run that is killed still leaves one."""

import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

_FAILURES = ("failed", "crashed", "timed out")
_UNDONE = ("unfinished", "not run")
_OUTCOMES = ("passed", *_FAILURES, "skipped", *_UNDONE)
_DETAIL = 12_000  # characters from the end of an output


@dataclass(frozen=True)
class Result:
    part: str
    outcome: str = "not run"
    seconds: float = 0
    detail: str = ""


class Report:
    def __init__(self, file, rehearsal):
        self.gpu = None
        self.results = {}
        self._file, self._rehearsal = file, rehearsal
        self._start, self._finished = time.monotonic(), False
        self._lock = threading.Lock()

    def expect(self, parts):
        """`parts` has the part of each test or command that is to come."""
        self._update({name: Result(part) for name, part in parts.items()})

    def record(self, part, name, outcome, seconds, detail):
        self._update({name: Result(part, outcome, seconds, detail.strip()[-_DETAIL:])})
        with suppress(OSError):  # the terminal may have gone
            print(f"{outcome:10} {seconds:6.1f} s  {name}", flush=True)

    def finish(self):
        self._finished = True
        self._update({})

    def undone(self):
        return {name for name, result in self.results.items() if result.outcome in _UNDONE}

    def passed(self):
        return bool(self.gpu or self._rehearsal) and not self._parts_with(*_FAILURES, *_UNDONE)

    def verdict(self):
        counts = Counter(result.outcome for result in self.results.values() if result.part != "setup")
        tally = ", ".join(f"{counts[outcome]} {outcome}" for outcome in _OUTCOMES if counts[outcome]) or "nothing ran"
        if self._rehearsal:
            lines = [f"A rehearsal on the CPU, which says nothing about any GPU: {tally}."]
        elif self.gpu:
            lines = [f"{'PASSED' if self.passed() else 'NOT PASSED'} on {self.gpu}: {tally}."]
        elif self.results.get("machine", Result("setup")).outcome not in _UNDONE:
            lines = ["NO GPU: torch can use no CUDA device here, so no GPU test or benchmark ran. See `machine`."]
        else:
            lines = ["No GPU test or benchmark has run."]
        if not self._finished:
            lines.append("The run had not finished when this was written.")
        if failed := self._parts_with(*_FAILURES):
            lines.append(f"There are failures in: {', '.join(failed)}.")
        undone = [part for part in self._parts_with(*_UNDONE) if part != "setup"]
        if undone and (self.gpu or self._rehearsal):
            lines.append(f"For what is left, run it again with these parts: {' '.join(undone)}")
        return "\n".join(lines)

    def _parts_with(self, *outcomes):
        return list(dict.fromkeys(result.part for result in self.results.values() if result.outcome in outcomes))

    def _update(self, results):
        with self._lock:
            self.results |= results
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._file.write_text(self._text(), encoding="utf-8", errors="replace")

    def _text(self):
        lines = ["# GPU check", "", self.verdict(), "", f"It took {time.monotonic() - self._start:.0f} s.", ""]
        lines += [f"| part | {' | '.join(_OUTCOMES)} |", "|---" * (1 + len(_OUTCOMES)) + "|"]
        for part in self._parts_with(*_OUTCOMES):
            counts = Counter(result.outcome for result in self.results.values() if result.part == part)
            lines.append(f"| {part} | {' | '.join(str(counts[outcome]) for outcome in _OUTCOMES)} |")
        for name, result in sorted(self.results.items(), key=lambda item: "::" in item[0]):
            if result.detail and result.outcome != "skipped":
                lines += [
                    "",
                    f"## {name}: {result.outcome}",
                    "",
                    *(f"    {line}" for line in result.detail.splitlines()),
                ]
        lines += ["", "## Every result", ""]
        for name, result in self.results.items():
            reason = f" ({result.detail})" if result.outcome == "skipped" else ""
            lines.append(f"    {result.outcome:10} {result.seconds:6.1f} s  {name}{reason}")
        return "\n".join(lines) + "\n"
