"""Workers on the launcher's own machine."""

import subprocess
import sys
from contextlib import ExitStack, closing

from ..console import CommandError
from ..processes.host import require_engine
from .attendant import Attendant
from .node import Node
from .worker_options import WorkerPlan


def open_here(plan: WorkerPlan, workers: int | None, without_gpus: int, held: ExitStack) -> list[Node]:
    """By default a worker for each GPU, or for each --tensor-parallel of them."""
    require_engine()
    if workers is None:
        gpus = _count_gpus() if plan.device in ("auto", "cuda") else 0
        if 0 < gpus < plan.tensor_parallel:
            raise CommandError(f"--tensor-parallel is {plan.tensor_parallel}, and this machine's GPUs are only {gpus}.")
        workers = gpus // plan.tensor_parallel or without_gpus
    return [held.enter_context(closing(Node("this machine", Attendant().answer, workers, "127.0.0.1")))]


def _count_gpus() -> int:
    """As workers will see them. In another process, so that the launcher does not hold torch for as long as it runs."""
    script = "import torch; print(torch.cuda.device_count())"
    done = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise CommandError(f"torch cannot count this machine's GPUs:\n{done.stderr.strip()}")
    return int(done.stdout.split()[-1])
