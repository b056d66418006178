import os

import pytest
from hypothesis import HealthCheck, settings

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
