import shutil

import pytest
from huggingface_hub import constants

from tests.support.hub import Hub, settings
from tests.support.models import save_tiny_model
from towline.pipeline.checkpoint import source


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny checkpoint that no test may change."""
    return save_tiny_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def folder(llama, tmp_path):
    """A copy of it to change."""
    return shutil.copytree(llama, tmp_path / "model")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A Hub with nothing published, and an empty cache in `tmp_path / "home"`. Retries do not pause."""
    hub = Hub()
    for name, value in settings(hub.url, tmp_path / "home").items():
        monkeypatch.setattr(constants, name, value)
    # These two clients keep the endpoint that they were made with.
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", hub.url)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setattr(source, "PAUSES", (0, 0, 0))
    yield hub
    hub.close()
