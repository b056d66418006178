"""An SSH server of the tests' own, with its own keys and settings for both ends. Nothing of the user's is read."""

import os
import shlex
import shutil
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.cluster import free_port, wait_for
from tests.support.tools import missing

ROOT = Path(__file__).parents[2]


def python_path():
    """With which another process imports the same Towline, and the tests' own modules."""
    return os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))


class Sshd:
    """Use as a context manager. The command in `ssh` reaches it by any name but `gone`, which is a closed port."""

    def __init__(self, folder, address="127.0.0.1"):
        self._folder, self._address, self._port = folder, address, free_port()
        self._program = shutil.which("sshd", path=f"{os.defpath}:/usr/sbin")
        self.ssh = shlex.join(["ssh", "-F", str(folder / "ssh_config"), "-oConnectTimeout=120"])

    def __enter__(self):
        if not self._program or not shutil.which("ssh"):
            missing("needs OpenSSH's server and client")
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)  # as its service would
        self._closed = socket.socket()  # held without listening, so that nothing else can take its port
        self._closed.bind((self._address, 0))
        self._write_settings()
        log = self._folder / "log"
        log.touch()
        self._server = subprocess.Popen([self._program, "-D", "-f", self._folder / "sshd_config", "-E", log])

        def listening():
            assert self._server.poll() is None, log.read_text()
            return "Server listening" in log.read_text()

        wait_for(listening, "sshd to start")
        return self

    def __exit__(self, *_):
        for process in self.sessions():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._server.kill()
        self._server.wait()
        self._closed.close()

    def sessions(self):
        """Every process of its connections."""
        return psutil.Process(self._server.pid).children(recursive=True)

    def _write_settings(self):
        folder = self._folder
        for key in ("host_key", "user_key"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
        (folder / "known_hosts").write_text(f"tests {(folder / 'host_key.pub').read_text()}")
        # As on many real hosts, the shell has something to say before the command runs.
        (folder / ".bashrc").write_text("printf 'Welcome.\\nLoading modules... '")
        (folder / "sshd_config").write_text(f"""
            ListenAddress {self._address}:{self._port}
            HostKey {folder}/host_key
            AuthorizedKeysFile {folder}/user_key.pub
            AuthenticationMethods publickey
            PidFile none
            StrictModes no
            PermitUserRC no
            SetEnv HOME={folder} "PYTHONPATH={python_path()}" OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1
        """)
        (folder / "ssh_config").write_text(f"""
            Host gone
                Port {self._closed.getsockname()[1]}
            Host *
                HostName {self._address}
                Port {self._port}
                HostKeyAlias tests
                UserKnownHostsFile {folder}/known_hosts
                GlobalKnownHostsFile /dev/null
                IdentityFile {folder}/user_key
                IdentitiesOnly yes
                IdentityAgent none
                KexAlgorithms curve25519-sha256
        """)
