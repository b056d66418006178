"""An nginx of the tests' own, on loopback, as a reverse proxy with stock settings."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from tests.support.cluster import free_port, wait_for
from tests.support.tools import missing


class Nginx:
    """Passes requests under `prefix` on to `target_port`. Use as a context manager.

    `directives` go into the `location` block, such as "proxy_read_timeout 2s;". Without any, nginx's defaults hold:
    bodies of 1 MB, timeouts of 60 s, buffered replies, and HTTP/1.0 with the target's address as the Host header.
    """

    def __init__(self, target_port, directives="", prefix=""):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}{prefix}"
        self._target_port, self._directives, self._prefix = target_port, directives, prefix
        self._program = shutil.which("nginx", path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin")

    def __enter__(self):
        if not self._program:
            missing("needs nginx")
        self._folder = Path(tempfile.mkdtemp(prefix="towline-nginx-"))
        self._start()
        return self

    def __exit__(self, *_):
        self._stop()
        shutil.rmtree(self._folder)

    def restart(self, directives=""):
        """On the same port, with these directives in place of the old ones."""
        self._stop()
        self._directives = directives
        self._start()

    def requests(self):
        """Each that has been answered so far: its status, path and size in bytes."""
        lines = (self._folder / "access.log").read_text().splitlines()
        return [(int(status), path, int(size)) for status, size, path in (line.split(" ", 2) for line in lines)]

    def _start(self):
        spools = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        (self._folder / "nginx.conf").write_text(f"""
            daemon off;
            master_process off;
            pid nginx.pid;
            {"user root;" if os.geteuid() == 0 else ""}
            events {{}}
            http {{
                log_format short '$status $request_length $uri';
                access_log access.log short;
                {" ".join(f"{name}_temp_path {name};" for name in spools)}
                server {{
                    listen 127.0.0.1:{self.port};
                    location {self._prefix}/ {{
                        proxy_pass http://127.0.0.1:{self._target_port}/;
                        {self._directives}
                    }}
                }}
            }}
        """)
        log = self._folder / "error.log"
        self._server = subprocess.Popen([self._program, "-p", self._folder, "-c", "nginx.conf", "-e", log])

        def listening():
            assert self._server.poll() is None, log.read_text()
            with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", self.port)):
                return True

        wait_for(listening, "nginx to start")

    def _stop(self):
        self._server.kill()
        self._server.wait()
