import atexit
import gc
import os
from importlib.util import find_spec

import pytest

from tests.support.cluster import Cluster, wait_for

# The dearest first. What is not listed is short, and fills the gaps at the end.
LONG = [
    "end_to_end/test_accuracy",
    "end_to_end/faults/test_failover",
    "browser/",
    "scripts/test_launch_",
    "comm/test_ring",
    "pipeline/tensor_parallel/test_stage",
    "end_to_end/",
    "coordinator/test_batches",
    "pipeline/cuda/",
    "pipeline/cpu/",
    "pipeline/gguf/",
    "access/test_keys",
    "comm/test_reachability",
    "scripts/test_doctor",
    "scripts/test_chat",
    "scripts/test_launch",
    "scripts/test_serve",
    "pipeline/test_s",
    "pipeline/model/",
    "coordinator/test_st",
]

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["TOWLINE_STATE"] = os.devnull  # so that no command looks in the real home folder
os.environ["no_proxy"] = ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")]))

if find_spec("hypothesis"):  # scripts/gpu_check.sh does without it
    from hypothesis import HealthCheck, settings

    settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow])
    settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Spares the garbage collector its walks through torch and transformers, now and in every test."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(50_000)
        gc.enable()
        atexit.register(gc.unfreeze)  # or Triton's bindings report a leak


def pytest_collection_modifyitems(items):
    """The long files first, so that no core is left to finish one alone."""

    def place(item):
        return next((place for place, start in enumerate(LONG) if item.nodeid.startswith(f"tests/{start}")), len(LONG))

    items.sort(key=place)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny llama with a byte-level tokenizer and a context of 512."""
    from tests.support.models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory, tiny_model):
    yield from _two_stages(tmp_path_factory, tiny_model, "tiny")


@pytest.fixture(scope="module")
def served(shared_cluster):
    """The tiny model on two stages, as "tiny". Shared: leave it running, and with no other model.

    Each file finds it idle, whichever ran before.
    """
    yield shared_cluster
    _cancel_leftovers(shared_cluster)


@pytest.fixture(scope="session")
def wired_model(tmp_path_factory):
    """The folder of a tiny llama that thinks and calls tools, as the scripts in `tests.support.wired` say."""
    from tests.support.wired import save_wired_model

    return save_wired_model(tmp_path_factory.mktemp("wired"))


@pytest.fixture(scope="session")
def shared_wired_cluster(tmp_path_factory, wired_model):
    yield from _two_stages(tmp_path_factory, wired_model, "wired")


@pytest.fixture(scope="module")
def wired(shared_wired_cluster):
    """The wired model on two stages, as "wired". Shared, as `served` is."""
    yield shared_wired_cluster
    _cancel_leftovers(shared_wired_cluster)


def _two_stages(tmp_path_factory, model, name):
    with Cluster(tmp_path_factory.mktemp("state")) as cluster:
        cluster.start_coordinator("--silence-timeout", 120)  # a busy machine must not cost it a worker
        cluster.start_pipeline(model, 2, "--served-name", name, "--auto-batch-size", 16)
        yield cluster


def _cancel_leftovers(cluster):
    def cancel():
        pages = [cluster.get(f"/jobs?status={status}").json() for status in ("submitted", "running")]
        return [cluster.post(f"/jobs/{job['id']}/cancel") for page in pages for job in page["data"]]

    wait_for(lambda: not cancel(), "the shared cluster to be idle")


@pytest.fixture
def cluster(tmp_path):
    """A cluster of one test's own, with nothing started."""
    with Cluster(tmp_path / "state") as cluster:
        yield cluster
