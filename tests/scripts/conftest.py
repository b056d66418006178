import pytest

from tests.support.warm_children import WarmChildren


@pytest.fixture
def warm_children():
    with WarmChildren() as warm_children:
        yield warm_children
