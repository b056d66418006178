"""A PostgreSQL server of the tests' own, on loopback, in a temporary folder."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psycopg

from .cluster import free_port, wait_for

PASSWORD = "tow-secret"


def find_programs():
    """The folder that holds the server, or None. Debian keeps it off the PATH."""
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return found and Path(found).resolve().parent


class Postgres:
    """Use as a context manager."""

    def __init__(self):
        self.port = free_port()
        self.url = f"postgresql://towline:{PASSWORD}@127.0.0.1:{self.port}/postgres"
        self._programs = find_programs()
        self._user = "nobody" if os.geteuid() == 0 else None  # the server refuses root
        self._folder = Path(tempfile.mkdtemp(prefix="towline-postgres-"))  # pytest's own is closed to other users
        self._server = None

    def __enter__(self):
        (self._folder / "password").write_text(PASSWORD)
        for path in (self._folder, self._folder / "password") if self._user else ():
            shutil.chown(path, self._user)
        # A language's order of text, as on most real servers.
        locale = ["--encoding=UTF8", "--locale=C", "--locale-provider=icu", "--icu-locale=en"]
        access = ["--username=towline", "--pwfile=password", "--auth=scram-sha-256"]
        assert self._run("initdb", "--no-sync", *locale, *access).wait() == 0, self._log()
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)

    def start(self):
        settings = ["listen_addresses=127.0.0.1", f"port={self.port}", "unix_socket_directories=", "fsync=off"]
        self._server = self._run("postgres", *(f"--{setting}" for setting in settings))
        wait_for(self._answers, "PostgreSQL to start")

    def stop(self):
        self._server.send_signal(signal.SIGINT)  # without waiting for its clients
        self._server.wait(60)

    def execute(self, statement):
        with psycopg.connect(self.url, autocommit=True) as db:
            cursor = db.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def cut_connections(self):
        others = "backend_type = 'client backend' AND pid <> pg_backend_pid()"
        self.execute(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {others}")
        wait_for(lambda: not self.execute("SELECT 1 FROM pg_locks WHERE locktype = 'advisory'"), "the locks to go")

    def empty(self):
        self.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")

    def _answers(self):
        assert self._server.poll() is None, self._log()
        with suppress(psycopg.OperationalError):
            return self.execute("SELECT 1")

    def _run(self, program, *arguments):
        command = [self._programs / program, "-D", "data", *arguments]
        with (self._folder / "log").open("a") as log:
            return subprocess.Popen(command, cwd=self._folder, user=self._user, stdout=log, stderr=log)

    def _log(self):
        return (self._folder / "log").read_text()
