import copy
from dataclasses import replace

import pytest

from tests.pipeline.model.conftest import hub as plain_hub  # noqa: F401
from tests.support.gguf import tiny_gguf


@pytest.fixture(scope="session")
def _q8():
    return tiny_gguf(types="Q8_0", num_hidden_layers=2)


@pytest.fixture
def tiny(_q8):
    """A llama of two layers in Q8_0, whose keys and set of tensors a test may change."""
    return replace(_q8, keys=copy.deepcopy(_q8.keys), tensors=dict(_q8.tensors))


@pytest.fixture
def hub(plain_hub):  # noqa: F811
    plain_hub.large = (".gguf",)
    return plain_hub
