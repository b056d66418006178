"""A command on a terminal of its own."""

import os
import pty
import select
import signal
import subprocess
import sys


class Terminal:
    def __init__(self, cluster, *arguments):
        self._end, far = pty.openpty()
        command = [sys.executable, "-m", "towline.scripts", *map(str, arguments), "--coordinator", cluster.url]
        # A test run in the background would hand down its deafness to Ctrl-C.
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        self.process = subprocess.Popen(command, stdin=far, stdout=far, stderr=far, env=os.environ | {"TERM": "xterm"})
        signal.signal(signal.SIGINT, handler)
        os.close(far)
        self._unread = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._end)

    def shows(self, text):
        while text.encode() not in self._unread:
            assert select.select([self._end], [], [], 120)[0], f"{text!r} did not follow {self._unread}"
            self._unread += os.read(self._end, 4096)
        self._unread = self._unread.partition(text.encode())[2]

    def answer(self, prompt, keys):
        self.shows(prompt)
        os.write(self._end, keys.encode())
