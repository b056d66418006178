import pytest

from tests.support.models import save_tiny_model


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny checkpoint that no test may change."""
    return save_tiny_model(tmp_path_factory.mktemp("llama"))
