"""Workers on hosts of their own, with several interfaces or behind firewalls."""

import pytest

from tests.support.cluster import Cluster, wait_for
from tests.support.models import Oracle
from tests.support.network import Network
from tests.support.scores import greedy_sequences, worst_error


class Site:
    """A coordinator that listens on both interfaces of its host. Each test serves the tiny model under its own name."""

    def __init__(self, network, cluster, model):
        self.network, self.cluster, self._model = network, cluster, model
        self.hub = self.add_host()
        cluster.url = f"http://{self.hub.address}:{cluster.port}"
        cluster.start_coordinator("--host", "0.0.0.0", "--insecure", "--no-relay", env=self.hub.env)
        self._oracle = Oracle(model)

    def add_host(self):
        host = self.network.add_host()
        self.network.add_interface(host)
        return host

    def start_worker(self, host, name, stages, *flags, via=None):
        url = f"http://{via or self.hub.address}:{self.cluster.port}"
        flags = ["--served-name", name, "--coordinator", url, *flags]
        return self.cluster.start_worker(self._model, stages, *flags, env=host.env)

    def shown(self, workers):
        by_pid = {each["pid"]: each for each in self.cluster.view()["workers"]}
        return [by_pid[worker.process.pid] for worker in workers if worker.process.pid in by_pid]

    def assert_serves(self, name, workers):
        self.cluster.ready(workers)
        sequences = greedy_sequences(self._oracle)
        reply = self.cluster.complete(model=name, prompt=sequences, max_tokens=0, echo=True, logprobs=5)
        assert worst_error(reply["choices"], self._oracle, sequences) < 1e-3

    def channels(self, name):
        return next(each["channels"] for each in self.cluster.view()["pipelines"] if each["model"] == name)


@pytest.fixture(scope="module")
def site(tmp_path_factory, tiny_model):
    with Network() as network, Cluster(tmp_path_factory.mktemp("state")) as cluster:
        yield Site(network, cluster, tiny_model)


def test_the_route_to_the_coordinator_picks_the_address_unless_a_flag_overrides_it(site):
    hosts = [site.add_host() for _ in range(3)]
    for host in hosts:
        host.block_inbound()  # so that only the second interfaces will do
    workers = [
        site.start_worker(hosts[0], "routed", 3, via=site.hub.addresses[1]),
        site.start_worker(hosts[1], "routed", 3, "--net-interface", "eth1"),
        site.start_worker(hosts[2], "routed", 3, "--advertise", hosts[2].addresses[1]),
    ]
    site.assert_serves("routed", workers)
    assert [each["address"] for each in site.shown(workers)] == [host.addresses[1] for host in hosts]
    assert site.channels("routed") == ["inline", "inline"]  # gloo stays within a host


def test_a_pair_that_cannot_meet_is_named_and_serves_once_a_single_port_is_opened(site):
    closed, opened = hosts = site.add_host(), site.add_host()
    for host in hosts:
        host.block_inbound()
    workers = [site.start_worker(closed, "walled", 2), site.start_worker(opened, "walled", 2, "--port", 7000)]

    def complaints():
        found = [each for each in site.shown(workers) if "dial the other" in each["detail"]]
        return len(found) == 2 and found

    shown = wait_for(complaints, "both workers to name the link")
    assert [each["address"] for each in shown] == [closed.address, opened.address] and shown[1]["port"] == 7000
    for complaint in shown:
        assert all(str(each[field]) in complaint["detail"] for each in shown for field in ("id", "address", "port"))

    opened.block_inbound(but=[7000])
    site.assert_serves("walled", workers)
    assert site.channels("walled") == ["inline"]


def test_a_worker_that_joined_over_loopback_is_dialled_by_one_behind_nat(site):
    # Nothing has the advertised address, so the remote worker can only dial out.
    nowhere = site.hub.address.rpartition(".")[0] + ".250"
    workers = [
        site.start_worker(site.hub, "mixed", 2, via="127.0.0.1"),
        site.start_worker(site.add_host(), "mixed", 2, "--advertise", f"{nowhere}:7001"),
    ]
    site.assert_serves("mixed", workers)
    assert [(each["address"], each["port"]) for each in site.shown(workers)][1] == (nowhere, 7001)
