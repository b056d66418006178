"""The processes of `towline serve`: started in order, watched, and stopped together."""

from dataclasses import replace

from .command import Command
from .head import OwnHead, Secrets
from .supervisor import Supervisor


def run_cluster(own: OwnHead, secrets: Secrets, worker: Command, workers: int, model: str) -> None:
    with Supervisor() as supervisor:
        head, pids = own.start(secrets, [], supervisor), set()
        worker = replace(worker, flags={"coordinator": head.url, **worker.flags})
        for index in range(workers):
            supervisor.workers.append(child := worker.start(f"worker {index}", head.worker_env))
            pids.add(child.process.pid)

        def all_ready() -> bool:
            listed = head.connection.call("GET", "/cluster", timeout=5).json()["workers"]
            return pids <= {each["pid"] for each in listed if each["state"] == "ready"}

        supervisor.wait_until(all_ready)
        print(f"Towline is ready at {head.connection.url}, serving {model}", flush=True)
        supervisor.watch()
