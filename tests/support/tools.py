"""Programs that some tests need, and that a developer's machine may lack."""

import os

import pytest


def missing(reason):
    """Skips the test. In CI it fails, since a skip there would go unnoticed."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
