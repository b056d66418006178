"""What the tests of `towline launch` share."""

from dataclasses import dataclass
from itertools import dropwhile

import requests

from tests.support.cluster import Process, wait_for
from tests.support.warm_children import WarmChildren, borrow

KEY = "the-api-key"


@dataclass
class Launch:
    process: Process
    warm_children: WarmChildren

    def ready(self):
        self.url = self.process.says("Towline is ready at ").split()[4].rstrip(",")
        return self

    def call(self, path, body=None):
        headers = {"Authorization": f"Bearer {KEY}"}
        reply = requests.request("POST" if body else "GET", self.url + path, json=body, headers=headers, timeout=120)
        assert reply.ok, reply.text
        return reply.json()

    def text(self, model):
        body = {"model": str(model), "prompt": "Hi", "max_tokens": 4, "temperature": 0, "ignore_eos": True}
        return self.call("/v1/completions", body)["choices"][0]["text"]

    def workers(self):
        return [fork for fork in self.warm_children.forks if fork.arguments[0] == "worker"]

    def error(self):
        """All that it said as it failed."""
        assert self.process.exit_code() == 1
        wait_for(lambda: not self.process._reader.is_alive(), "its last lines")
        return "\n".join(dropwhile(lambda line: not line.startswith("Error: "), self.process.lines))

    def leaves_nothing(self):
        wait_for(lambda: not self.warm_children.running(), "what it started to stop")


def launch(cluster, warm_children, *arguments, env=None, own_coordinator=True, before=borrow):
    """What it starts on its own machine comes from `warm_children`."""
    own = ["--port", 0, "--state", cluster.state] if own_coordinator else []
    env = warm_children.env | (env or {})
    return Launch(cluster.start_command("launch", *own, *arguments, env=env, before=before), warm_children)
