"""The cluster behind the page."""

from dataclasses import dataclass, field
from pathlib import Path

from tests.support.cluster import Cluster, Process
from tests.support.traps import Trap

KEY = "key-8c1e42"
TIMEOUT = 20_000  # milliseconds
NAMES = ["plain", "<script>alert(1)</script><img src=x>"]


@dataclass
class Site:
    cluster: Cluster
    model: Path
    trap: Trap
    workers: dict[str, Process] = field(default_factory=dict)

    def make_whole(self):
        """Starts whichever workers are not running, and waits for their pipeline."""
        flags = ["--served-name", "tiny", "--auto-batch-size", 4, "--speculation", "off", "--step-timeout", 600]
        for name in NAMES:
            if name not in self.workers or self.workers[name].process.poll() is not None:
                self.workers[name] = self.cluster.start_worker(
                    self.model, 2, *flags, "--id", name, before=self.trap.install
                )
        self.cluster.ready(list(self.workers.values()))
