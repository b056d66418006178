"""The kernel that a worker builds before it joins."""

from unittest import mock

from towline.pipeline.backends.cuda import pointwise
from towline.pipeline.backends.cuda.toolchain import triton_fault


def test_a_sound_machine_has_no_fault(device):
    assert triton_fault(device) is None


def test_a_wrong_result_is_a_fault(device, monkeypatch):
    kernel = pointwise.rms_norm
    monkeypatch.setattr(pointwise, "rms_norm", lambda *arguments: kernel(*arguments) * 1.001)
    assert "is off by" in triton_fault(device)


def test_a_build_that_fails_is_a_fault_with_its_cause(device, monkeypatch):
    monkeypatch.setattr(pointwise, "rms_norm", mock.Mock(side_effect=PermissionError("/home/towline/.triton")))
    assert "PermissionError: /home/towline/.triton" in triton_fault(device)
