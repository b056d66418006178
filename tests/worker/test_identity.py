import tempfile
from types import SimpleNamespace

from tests.support.network import Network
from towline.comm.http import Target
from towline.comm.local import Running, announce, connect
from towline.worker.identity import describe, lock_id
from towline.worker.options import WorkerOptions

REMOTE = Target("http://198.18.0.1")


def described(host, channel="auto", coordinator=REMOTE, gpu_id="x"):
    gpu = SimpleNamespace(device="cuda:0", gpu_id=gpu_id, nccl_version="1", free_memory=int)
    endpoint = SimpleNamespace(port=1, store_port=2, public_key="")
    with host.inside():
        return describe("a", WorkerOptions(model="m", channel=channel), coordinator, gpu, endpoint)


def test_two_homes_with_one_address_are_different_hosts():
    with Network() as network:
        homes = [network.add_host_behind_nat() for _ in range(2)]
        one, again, other = map(described, [homes[0], *homes])
    assert {(each.address, each.private_subnet) for each in (one, other)} == {("192.168.1.2", "192.168.1.0/24")}
    assert one.cpus.kernel == other.cpus.kernel
    assert again.host == one.host != other.host


def test_a_gpu_worker_that_finds_its_coordinator_joins_from_their_private_address(tmp_path):
    def address_given(host, url=None, **options):
        with announce(tmp_path, Running("http://127.0.0.1:1", ["127.0.0.1"], {}, False, host.address)):
            return described(host, coordinator=connect(url, state=tmp_path).target, **options).address

    with Network() as network:
        home, public = network.add_host_behind_nat(), network.add_host()
        assert address_given(home) == home.address
        assert address_given(home, gpu_id=None) == address_given(public) == "127.0.0.1"
        assert address_given(home, "http://127.0.0.1:1") == "127.0.0.1"


def test_a_gpu_worker_is_inline_if_its_environment_would_put_nccl_on_a_public_address(monkeypatch):
    with Network() as network:
        home = network.add_host_behind_nat()
        home.run("ip", "link add eth1 up type bridge", "address add 203.0.113.1/24 dev eth1")
        monkeypatch.setenv("NCCL_SOCKET_IFNAME", "eth0")
        assert described(home).channel == "auto"
        monkeypatch.setenv("NCCL_SOCKET_IFNAME", "eth")
        assert (described(home).channel, described(home, "distributed").channel) == ("inline", "distributed")


def test_an_ids_lock_has_one_holder_at_a_time_and_keeps_its_name(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with lock_id("rack/1") as first, lock_id("rack/1") as second, lock_id("rack/2") as other:
        assert second is None
        assert len({first, other} - {None}) == 2
    with lock_id("rack/1") as again:
        assert again == first


def test_a_worker_goes_without_the_lock_where_it_cannot_be_made(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with lock_id("a") as name:
        assert name is None
