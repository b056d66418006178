from contextlib import ExitStack, closing

import pytest


@pytest.fixture
def auto_close():
    """Closes what it is given when the test ends."""
    with ExitStack() as stack:
        yield lambda thing: stack.enter_context(closing(thing))
