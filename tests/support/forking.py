"""Workers as forks of one process that has already imported the engine, which saves each of them ten seconds."""

import multiprocessing
import os
import subprocess
import sys

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["towline.scripts.main", "towline.worker.daemon", "transformers.models.llama.modeling_llama", "torch._dynamo"]
)


class Fork:
    """As much of `subprocess.Popen` as a `Child` uses."""

    def __init__(self, arguments, env):
        far_input, self.stdin = CONTEXT.Pipe(duplex=False)
        output, far_output = CONTEXT.Pipe(duplex=False)
        self._process = CONTEXT.Process(target=_run, args=(arguments, env, far_input, far_output), daemon=True)
        with far_input, far_output, output:
            self._process.start()
            self.stdout = os.fdopen(os.dup(output.fileno()), errors="replace")
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("towline", timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()


def _run(arguments, env, input, output):
    from towline.scripts.main import main

    for end, descriptor in ((input, 0), (output, 1), (output, 2)):
        os.dup2(end.fileno(), descriptor)
    os.environ.update(env)
    sys.argv = ["towline", *arguments]
    main()
