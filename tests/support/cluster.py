"""Real coordinators and workers, as processes on this machine."""

import signal
import socket
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import requests

from tests.support.forking import BENCHMARK, Fork
from towline.scripts.processes.children import Child

_held_ports = []


def wait_for(condition, what="a condition", seconds=120, pause=0.02):
    """Returns the first true value of `condition`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause)
    return value


def free_port():
    """A port on which nothing listens, and that the kernel gives to nobody else for as long as this process lives.

    A server can listen on it, again and again, if it sets SO_REUSEADDR, as nearly all do.
    """
    _held_ports.append(holder := socket.socket())
    holder.bind(("", 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return holder.getsockname()[1]


def running(processes):
    """Those of psutil's processes that have not ended."""

    def is_running(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if is_running(process)]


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
            # Past `sys.stdout`, which a test may have redirected to read a command's own output.
            print(f"[{self.name} {self.process.pid}] {line}", file=sys.__stdout__, flush=True)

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

    def kill(self):
        """Returns once it has gone, and with it its port and its locks."""
        self.process.kill()
        self.exit_code()

    @contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


class ForkedProcess(Process):
    def __init__(self, *arguments, before=None, **options):
        self._before = before
        super().__init__(*arguments, **options)

    def _spawn(self, arguments, env):
        return Fork(arguments, env, self._before)


class Cluster:
    """Use as a context manager. Nothing runs until it is started.

    The coordinator listens on `host`. Every process gets `env`, and every request gets `headers`.
    Processes are forked unless they are started `cold`, as a user does it. A benchmark's are all cold, and quiet.
    """

    def __init__(self, state, benchmark=False, *, host="127.0.0.1", env=None, headers=None):
        self._benchmark = benchmark
        self.state = state
        self.host = host
        self.port = free_port()
        self.url = f"http://{host}:{self.port}"
        self.env = dict(env or {}) | ({BENCHMARK: "1"} if benchmark else {})
        self.headers = dict(headers or {})
        self.coordinator = None
        self.workers = []
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        # No gentler signal will do: a frozen process would not answer it, and a busy worker would drain first.
        for each in self._started:
            each.process.kill()
        for each in self._started:
            each.process.wait()
            each.process.stdin.close()

    def start(self, model, stages, *flags):
        """A coordinator and one whole pipeline, ready."""
        self.start_coordinator()
        self.start_pipeline(model, stages, *flags)
        return self

    def start_command(self, *arguments, env=None, before=None, cold=False):
        """Any `towline` command, which ends with the cluster. One that has a `before` is always forked."""
        options = {"env": self.env | (env or {}), "quiet": self._benchmark}
        if before is None and (cold or self._benchmark):
            self._started.append(Process(*arguments, **options))
        else:
            self._started.append(ForkedProcess(*arguments, before=before, **options))
        return self._started[-1]

    def start_coordinator(self, *flags, **how):
        options = ["--host", self.host, "--port", self.port, "--state", self.state]
        self.coordinator = self.start_command("coordinator", *options, *flags, **how)
        self.coordinator.says("Coordinator at")
        self.get("/health").raise_for_status()
        return self

    def start_worker(self, model, stages, *flags, **how):
        """With `stages` None, the coordinator chooses how many there are."""
        options = ["--coordinator", self.url, "--model", model, "--threads", 1, "--device", "cpu"]
        options += ["--stages", stages] if stages is not None else []
        worker = self.start_command("worker", *options, *flags, **how)
        worker.stages = stages
        self.workers.append(worker)
        return worker

    def start_pipeline(self, model, stages, *flags, **how):
        """Returns its workers, ready, in rank order."""
        return self.ready([self.start_worker(model, stages, *flags, **how) for _ in range(stages)])

    def ready(self, workers, spares=None):
        """Waits until `spares` of them are spare and the rest are ready. Returns them by rank, with the spares last.

        By default the spares are those left over when they have made whole pipelines of their `--stages`.
        """
        if spares is None:
            stages = workers[0].stages
            spares = len(workers) % stages if stages and len(workers) > stages else 0
        wanted = ["ready"] * (len(workers) - spares) + ["spare"] * spares

        def settled():
            for worker in workers:
                assert worker.process.poll() is None, worker.exit_report()
            with suppress(requests.ConnectionError):
                shown = {each["pid"]: each for each in self.view()["workers"]}
                found = {worker: shown[worker.process.pid] for worker in workers if worker.process.pid in shown}
                return sorted(each["state"] for each in found.values()) == wanted and found

        found = wait_for(settled, "the workers to be ready", 900 if self._benchmark else 240, pause=0.15)
        return sorted(workers, key=lambda worker: (found[worker]["state"], found[worker]["rank"] or 0))

    def pipeline(self, stages):
        """Waits until the one pipeline is ready on so many stages."""

        def formed():
            pipelines = self.view()["pipelines"]
            return [(each["state"], len(each["workers"])) for each in pipelines] == [("ready", stages)] and pipelines[0]

        return wait_for(formed, f"a pipeline of {stages} stages", pause=0.05)

    def request(self, method, path, headers=None, timeout=120, **options):
        headers = self.headers | (headers or {})
        return requests.request(method, self.url + path, headers=headers, timeout=timeout, **options)

    def get(self, path, **options):
        return self.request("GET", path, **options)

    def post(self, path, body=None, **options):
        return self.request("POST", path, json=body, **options)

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
