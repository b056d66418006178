import atexit
import gc
import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.cluster import Cluster

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["no_proxy"] = ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")]))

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
        gc.enable()
        atexit.register(gc.unfreeze)  # or Triton's bindings report a leak


def pytest_collection_modifyitems(items):
    """The long files first, so that no core is left to finish one alone."""
    items.sort(key=lambda item: item.path.parent.name != "end_to_end")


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
def served(tmp_path_factory, tiny_model):
    """The tiny model on two stages, as "tiny". Shared: leave it running, idle, and with no other model."""
    with Cluster(tmp_path_factory.mktemp("state")) as cluster:
        yield cluster.start(tiny_model, 2, "--served-name", "tiny", "--auto-batch-size", 16)


@pytest.fixture
def cluster(tmp_path):
    """A cluster of one test's own, with nothing started."""
    with Cluster(tmp_path / "state") as cluster:
        yield cluster
