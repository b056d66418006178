"""Faults that land in a chosen step. A worker's `LocalStage.forward` is wrapped, and told what to do through a file."""

import time
from dataclasses import dataclass
from pathlib import Path

from tests.support.cluster import wait_for


@dataclass(frozen=True)
class Trap:
    """It springs in a step that computes a given position of any sequence."""

    file: Path

    def hold(self, position):
        """The step waits until `release`, so a test can strike at leisure."""
        self._set("hold", position)

    def fail(self, position):
        """Every such step raises."""
        self._set("fail", position)

    def exhaust_memory(self, position):
        """One such step asks for more memory than there is."""
        self._set("exhaust", position)

    def wait_until_sprung(self):
        wait_for(self._sprung.exists, "a step to reach the trap")

    def release(self):
        self.file.unlink(missing_ok=True)
        self._sprung.unlink(missing_ok=True)

    def install(self):
        """Runs in the worker, before its command."""
        from towline.pipeline.stage import LocalStage

        forward = LocalStage.forward

        def trapped(stage, spans, *arguments, **options):
            self._spring(spans)
            return forward(stage, spans, *arguments, **options)

        LocalStage.forward = trapped

    @property
    def _sprung(self):
        return self.file.with_suffix(".sprung")

    def _set(self, action, position):
        self.release()
        draft = self.file.with_suffix(".draft")
        draft.write_text(f"{action} {position}")
        draft.replace(self.file)

    def _spring(self, spans):
        import torch

        try:
            action, position = self.file.read_text().split()
        except FileNotFoundError:
            return
        if not any(span.start <= int(position) < span.end for span in spans):
            return
        if action == "fail":
            self._sprung.touch()
            raise IndexError("this step is poison")
        self.file.replace(self._sprung)
        if action == "exhaust":
            torch.empty(2**60, dtype=torch.uint8)
        while self._sprung.exists():
            time.sleep(0.02)
