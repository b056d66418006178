from importlib.util import find_spec

import pytest
import torch


@pytest.fixture(autouse=True)
def probes_tie(request, monkeypatch):
    """A kernel that lost on time, with a tiny shape or beside another process, would go untested. So none does.

    A test that has the GPU to itself keeps the real times.
    """
    marker = request.node.get_closest_marker("gpu")
    if torch.cuda.is_available() and find_spec("triton") and not (marker and marker.kwargs.get("alone")):
        from towline.pipeline.backends.cuda import timing

        measure = timing.device_seconds
        monkeypatch.setattr(timing, "device_seconds", lambda *arguments: [0.0 for _ in measure(*arguments)])
