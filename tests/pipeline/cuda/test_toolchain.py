"""The kernel that a worker builds before it joins."""

from unittest import mock

from towline.pipeline.backends.cuda import fused_layer
from towline.pipeline.backends.cuda.toolchain import why_no_triton


def test_a_sound_machine_has_no_fault(device):
    assert why_no_triton(device) is None


def test_a_wrong_result_is_a_fault(device, monkeypatch):
    kernel = fused_layer.rms_norm
    monkeypatch.setattr(fused_layer, "rms_norm", lambda *arguments: kernel(*arguments) * 1.001)
    assert "is off by" in why_no_triton(device)


def test_a_build_that_fails_is_a_fault_with_its_cause(device, monkeypatch):
    monkeypatch.setattr(fused_layer, "rms_norm", mock.Mock(side_effect=PermissionError("/home/towline/.triton")))
    assert "PermissionError: /home/towline/.triton" in why_no_triton(device)
