"""A coordinator with default settings on a host of its own, and workers that join it by an invite."""

import re
from contextlib import suppress

import psutil

from tests.support.cluster import Cluster
from tests.support.forking import as_a_fork
from tests.support.users import bearer


class ExposedCluster(Cluster):
    """This process calls it across the network's switch, as an operator on another machine does."""

    def __init__(self, network, state, **options):
        super().__init__(state, host="0.0.0.0", **options)
        self.hub = network.add_host()
        self.url = f"https://{self.hub.address}:{self.port}"
        self.certificate = self.state / "certificate.pem"
        self._relays = []

    def __exit__(self, *error):
        if self.coordinator is not None:
            self._note_relays()
        super().__exit__(*error)
        for relay in self._relays:  # they outlive their coordinator
            with suppress(psutil.NoSuchProcess):
                relay.kill()

    def start_coordinator(self, *flags):
        options = ["--host", self.host, "--port", self.port, "--state", self.state]
        self.coordinator = self.start_command("coordinator", *options, *flags, env=self.hub.env, before=as_a_fork)
        self.coordinator.says("towline keys add")
        self.key = (self.state / "operator-key").read_text().strip()
        self.headers = bearer(self.key)
        return self

    def kill_coordinator(self):
        self._note_relays()
        self.coordinator.kill()

    def on_hub(self, *arguments):
        """Runs a command on the coordinator's machine, which gets no URL or secret. Returns what it printed."""
        command = self.start_command(*arguments, "--state", self.state, env=self.hub.env, before=as_a_fork)
        assert command.exit_code() == 0, command.exit_report()
        command._reader.join()
        return command.lines

    def secret_from(self, *arguments):
        """The one line of a command's output that is a single word."""
        (secret,) = [line for line in self.on_hub(*arguments) if re.fullmatch(r"\S{30,}", line)]
        return secret

    def join(self, host, invite, *flags, before=None):
        # Namespaces share a host's name, and the folder of the locks that number its workers.
        options = ["--id", f"worker-{len(self.workers)}", "--threads", 1, "--device", "cpu", *flags]
        env = host.env | {"TOWLINE_INVITE": invite}
        self.workers.append(worker := self.start_command("worker", *options, env=env, before=before or as_a_fork))
        return worker

    def relay(self):
        """The process of the coordinator's own relay."""
        self._note_relays()
        return self._relays[-1]

    def request(self, method, path, headers=None, timeout=120, **options):
        return super().request(method, path, headers, timeout, verify=self.certificate, **options)

    def _note_relays(self):
        with suppress(psutil.NoSuchProcess):
            children = psutil.Process(self.coordinator.process.pid).children()
            self._relays += [child for child in children if child not in self._relays]
