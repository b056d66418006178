import pytest

from tests.support.nursery import Nursery


@pytest.fixture
def nursery():
    with Nursery() as nursery:
        yield nursery
