"""Real coordinators and workers, as processes on loopback."""

import socket
import time
from contextlib import suppress

import requests

from tests.support.forking import Fork
from towline.scripts.children import Child, stop_all


def wait_for(condition, what="a condition", seconds=120):
    """Returns the first true value of `condition`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Process(Child):
    """A `towline` command whose output is kept, and shown with a failing test."""

    def __init__(self, *arguments, env=None, quiet=False):
        self.lines = []
        self.heard = []  # when each line came
        self._quiet = quiet
        super().__init__(str(arguments[0]), [str(argument) for argument in arguments], self._keep, env)

    def _keep(self, line):
        self.heard.append(time.monotonic())
        self.lines.append(line)
        if not self._quiet:
            print(f"[{self.name} {self.process.pid}] {line}")

    def says(self, text):
        """Waits for a line that holds `text`, and returns it."""

        def line():
            ended = not self._reader.is_alive()
            found = next((line for line in self.lines if text in line), None)
            assert found or not ended, f"{self.name} ended without saying {text!r}: {self.lines}"
            return found

        return wait_for(line, f"{self.name} to say {text!r}")

    def exit_code(self):
        return self.process.wait(60)


class ForkedProcess(Process):
    def _spawn(self, arguments, env):
        return Fork(arguments, env)


class Cluster:
    """Use as a context manager. Nothing runs until it is started.

    A benchmark's cluster is quiet, and starts its workers from nothing, as a user does.
    """

    def __init__(self, state, benchmark=False):
        self._quiet = benchmark
        self._worker = Process if benchmark else ForkedProcess
        self.state = state
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.coordinator = None
        self.workers = []
        self._stopped = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        stop_all(self.workers)
        stop_all([*self._stopped, *filter(None, [self.coordinator])])

    def start(self, model, stages, *flags):
        """A coordinator and one whole pipeline, ready."""
        self.start_coordinator()
        self.start_pipeline(model, stages, *flags)
        return self

    def start_coordinator(self, *flags):
        self._stopped += filter(None, [self.coordinator])
        self.coordinator = Process("coordinator", "--port", self.port, "--state", self.state, *flags, quiet=self._quiet)
        self.coordinator.says("Coordinator at")
        self.get("/health").raise_for_status()
        return self

    def start_worker(self, model, stages, *flags, env=None):
        options = ["--coordinator", self.url, "--model", model, "--stages", stages, "--threads", 1, "--device", "cpu"]
        self.workers.append(self._worker("worker", *options, *flags, env=env, quiet=self._quiet))
        return self.workers[-1]

    def start_pipeline(self, model, stages, *flags):
        """Returns its workers, ready, in rank order."""
        return self.ready([self.start_worker(model, stages, *flags) for _ in range(stages)])

    def ready(self, workers):
        def ranks():
            for worker in workers:
                assert worker.process.poll() is None, worker.epitaph()
            with suppress(requests.ConnectionError):
                found = {w["pid"]: w["rank"] for w in self.view()["workers"] if w["state"] == "ready"}
                return all(worker.process.pid in found for worker in workers) and found

        found = wait_for(ranks, "the workers to be ready", 240)
        return sorted(workers, key=lambda worker: found[worker.process.pid])

    def get(self, path, **options):
        return requests.get(self.url + path, timeout=120, **options)

    def post(self, path, body=None, **options):
        return requests.post(self.url + path, json=body, timeout=120, **options)

    def view(self):
        return self.get("/cluster").json()

    def complete(self, **body):
        response = self.post("/v1/completions", body)
        assert response.ok, response.text
        return response.json()

    def submit(self, **body):
        response = self.post("/jobs", body)
        assert response.status_code == 202, response.text
        return response.json()["id"]

    def job(self, id, wait=0):
        return self.get(f"/jobs/{id}", params={"wait": wait}).json()

    def result(self, id):
        job = self.job(id, wait=100)
        assert job["status"] == "finished", job
        return job["result"]
