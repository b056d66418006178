"""A GPU that cannot be used, on invented machines. The driver's and torch's answers are stand-ins."""

import errno
import os
import sysconfig
from unittest import mock

import pytest
import torch

from towline.pipeline.backends.registry import create_platform
from towline.worker import devices
from towline.worker.devices import choose_device
from towline.worker.options import WorkerError, WorkerOptions

GPU, CPU = torch.device("cuda:0"), torch.device("cpu")
TOO_OLD = "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU driver"
LISTING = "echo 'GPU 0: NVIDIA A10 (UUID: GPU-5d5ba0d6)'"


def write_program(file, script):
    file.write_text(f"#!/bin/sh\n{script}\n")
    file.chmod(0o755)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Its /dev and its PATH, which start empty. Its torch is a build for CPUs."""
    monkeypatch.setattr(devices, "_DEVICE_FILES", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("CUDA_VISIBLE_DEVICES", "CC", "CPATH", "C_INCLUDE_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    return tmp_path


def refusal(name="auto"):
    with pytest.raises(WorkerError, match="pass --device cpu") as caught:
        choose_device(name, 0)
    return str(caught.value)


@pytest.mark.parametrize("name", ["auto", "cuda", "cuda:0"])
def test_a_cpu_build_of_torch_beside_a_gpu_is_named(machine, name):
    (machine / "nvidia0").touch()
    assert "is a build without CUDA" in refusal(name)
    assert choose_device("cpu", 0) == CPU


def test_a_driver_that_is_too_old_is_named(machine, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # this asks NVML, which any driver answers
    monkeypatch.setattr(torch.cuda, "init", mock.Mock(side_effect=RuntimeError(TOO_OLD)))
    assert "too old (found version 12040)). Update the driver" in refusal()


def test_a_visible_device_that_does_not_exist_is_named(machine, monkeypatch):
    write_program(machine / "nvidia-smi", LISTING)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", mock.Mock(side_effect=RuntimeError("No CUDA GPUs are available")))
    assert "(NVIDIA A10)" in refusal() and "CUDA_VISIBLE_DEVICES=7" in refusal()


@pytest.mark.parametrize("visible", ["", "-1", "NoDevFiles"])
def test_hiding_the_gpus_is_a_choice(machine, monkeypatch, visible):
    (machine / "nvidia0").touch()
    write_program(machine / "nvidia-smi", LISTING)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert choose_device("auto", 0) == CPU


def test_a_container_that_has_the_driver_and_no_gpu_serves_on_the_cpu(machine):
    (machine / "nvidiactl").touch()
    write_program(machine / "nvidia-smi", "echo 'No devices found.'; exit 6")
    assert choose_device("auto", 0) == CPU


def test_a_gpu_that_a_cgroup_withholds_is_a_choice_and_one_with_wrong_permissions_is_not(machine):
    (machine / "nvidia0").touch()
    with mock.patch.object(os, "open", side_effect=OSError(errno.EPERM, "Operation not permitted")):
        assert choose_device("auto", 0) == CPU
    with mock.patch.object(os, "open", side_effect=OSError(errno.EACCES, "Permission denied")):
        assert "nvidia0: Permission denied" in refusal()


def test_a_gpu_that_torch_has_no_code_for_is_named(monkeypatch):
    error = RuntimeError("CUDA error: no kernel image is available for execution on the device")
    monkeypatch.setattr(torch, "ones", mock.Mock(side_effect=error))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (6, 1))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90"])
    with pytest.raises(WorkerError, match=r"an sm_61 GPU, and torch .* built for sm_75, sm_90.*--device cpu"):
        devices.check_computes(create_platform(GPU))


def test_a_missing_compiler_and_missing_headers_stop_a_worker_unless_the_backend_is_reference(machine, monkeypatch):
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(machine))
    with pytest.raises(WorkerError, match=r"install gcc.*no Python\.h.*python3\.\d+-dev.*--backend reference"):
        devices.check_triton(create_platform(GPU), WorkerOptions(model="m"))
    devices.check_triton(create_platform(GPU), WorkerOptions(model="m", backend="reference"))
    assert devices.check_triton(create_platform(GPU), WorkerOptions(model="m", allow_slow_gpu=True))
    devices.check_triton(create_platform(CPU), WorkerOptions(model="m"))


def without_cuda():
    torch.cuda.is_available = torch.backends.cuda.is_built = lambda: False


def with_a_gpu():
    """One that computes, as far as a worker's start asks."""
    torch.cuda.is_available, torch.cuda.device_count, devices.check_computes = lambda: True, lambda: 1, lambda _: None


@pytest.mark.parametrize(("before", "cause"), [(without_cuda, "without CUDA"), (with_a_gpu, "no C compiler")])
def test_a_worker_exits_with_the_cause_before_it_joins(cluster, tiny_model, tmp_path, monkeypatch, before, cause):
    monkeypatch.delenv("CC", raising=False)
    write_program(tmp_path / "nvidia-smi", LISTING)
    env = {"PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "0"}
    worker = cluster.start_command(
        "worker", "--coordinator", cluster.url, "--model", tiny_model, env=env, before=before
    )
    assert cause in worker.says("Error: ")
    assert worker.exit_code() == 1
