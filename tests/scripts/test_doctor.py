import shutil
import socket
from functools import partial
from importlib.metadata import version
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from tests.pipeline.model.editing import edit_tensors
from tests.support.cgroups import invent_cgroups
from tests.support.cluster import Cluster, free_port
from tests.support.command import towline
from tests.support.s3 import s3_server
from towline.pipeline.backends.cpu import linear
from towline.scripts.checks import cluster as cluster_checks
from towline.scripts.checks import machine
from towline.worker.options import WorkerOptions

TOKEN = "a-join-token"
CHECKS = [
    *("versions", "device", "kernel", "coordinator", "token", "protocol"),
    *("interface", "port", "nccl", "model", "disk"),
]


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("state"), env={"TOWLINE_JOIN_TOKEN": TOKEN}) as cluster:
        yield cluster.start_coordinator()


@pytest.fixture
def doctor(guarded, monkeypatch, tmp_path):
    monkeypatch.setenv("TOWLINE_JOIN_TOKEN", TOKEN)
    monkeypatch.setenv("TOWLINE_DEVICE", "cpu")
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("towline.scripts.commands.doctor.start_log", lambda: None)  # it would outlive the test

    def run(*arguments, at=guarded):
        outcome = towline(at, "doctor", *arguments)
        assert TOKEN not in outcome.out + outcome.err
        return read(outcome.out.splitlines(), outcome.code)

    return run


def read(lines, code):
    rows = [line.split(None, 2) for line in lines if line.startswith(("ok ", "warn ", "FAIL ", "skip "))]
    assert [name for _, name, _ in rows] == CHECKS, lines
    assert code == any(verdict == "FAIL" for verdict, _, _ in rows)
    trouble = {name: verdict for verdict, name, _ in rows if verdict != "ok"}
    return SimpleNamespace(trouble=trouble, **{name: text for _, name, text in rows})


def test_a_sound_node_passes_and_leaves_no_trace(doctor, guarded, tiny_model, tmp_path):
    port = free_port()
    found = doctor("--model", tiny_model, "--threads", 1, "--verbose")
    assert found.trouble == {}
    assert found.token == "The join token is accepted."
    assert f"torch {version('torch')}" in found.versions
    assert "llvmlite built a kernel" in found.kernel
    assert "gloo" in found.nccl
    assert "(llama, 4 layers) can be served" in found.model
    assert not list(tmp_path.rglob("digests"))  # hashing a large model would take minutes
    found = doctor("--port", port)
    assert f"127.0.0.1:{port}. A firewall between nodes cannot be seen" in found.port
    assert found.trouble == {"model": "skip"}
    assert (guarded.view()["workers"], guarded.get("/v1/models").json()["data"]) == ([], [])


@pytest.mark.gpu
def test_a_kernel_runs_and_nccl_starts_on_a_gpu(doctor):
    found = doctor("--device", "cuda")
    assert found.nccl.startswith("NCCL 2.")
    assert "its result on cuda:0 is right" in found.kernel


def test_a_cpu_kernel_that_computes_wrongly_fails(doctor, monkeypatch):
    cut = linear._whole_panels
    monkeypatch.setattr(linear, "_whole_panels", lambda rows, *rest: cut(rows.flip(1), *rest))
    found = doctor()
    assert found.trouble == {"kernel": "FAIL", "model": "skip"}
    assert "is off by" in found.kernel


def test_a_gpu_without_a_compiler_fails_unless_the_backend_is_reference(monkeypatch):
    monkeypatch.setattr("towline.worker.devices.choose_device", lambda *_: torch.device("cuda:0"))
    monkeypatch.setenv("CC", "/no/such/cc")
    refused, allowed = (machine.kernel(WorkerOptions(model="", backend=name)) for name in ("auto", "reference"))
    assert refused.verdict == "FAIL" != allowed.verdict
    assert "CC names '/no/such/cc'" in refused.text
    slow = [machine.kernel(WorkerOptions(model="", backend=name, allow_slow_gpu=True)) for name in ("auto", "cuda")]
    assert [each.verdict for each in slow] == ["warn", "FAIL"]


def test_a_dtype_that_the_cpu_kernels_lack_is_a_warning_and_fails_a_named_backend():
    options = [WorkerOptions(model="", device="cpu", dtype="bfloat16", backend=name) for name in ("auto", "cpu")]
    assert [machine.kernel(each).verdict for each in options] == ["warn", "FAIL"]


def test_the_limits_of_a_container_are_shown(doctor, monkeypatch, tmp_path):
    invent_cgroups(monkeypatch, tmp_path, "0::/", {"memory.max": 50_000_000, "cpu.max": "300000 100000"})
    assert "3 cores and 50.0 MB" in doctor().device


def test_without_a_coordinator_the_rest_of_the_node_is_still_checked(doctor, tiny_model):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        found = doctor("--model", tiny_model, at=SimpleNamespace(url=f"127.0.0.1:{closed.getsockname()[1]}"))
    assert found.trouble == {"coordinator": "FAIL", "token": "skip", "protocol": "skip"}
    assert "--host 0.0.0.0" in found.coordinator
    assert found.protocol == 'Not checked, because "coordinator" failed.'


@pytest.mark.parametrize(("token", "complaint"), [("wrong", "join token is wrong"), ("", "needs its join token")])
def test_a_refused_token_says_where_to_put_the_right_one(doctor, monkeypatch, token, complaint):
    monkeypatch.setenv("TOWLINE_JOIN_TOKEN", token)
    found = doctor()
    assert found.trouble == {"token": "FAIL", "protocol": "skip", "model": "skip"}
    assert complaint in found.token
    assert "--join-token-file" in found.token


def test_a_token_that_the_coordinator_never_looks_at_is_not_called_accepted(doctor, cluster):
    cluster.start_coordinator(env={"TOWLINE_JOIN_TOKEN": ""})
    assert doctor(at=cluster).token == "The coordinator asks for no join token."


def test_an_option_that_no_worker_takes_is_refused(guarded):
    outcome = towline(guarded, "doctor", "--stage", 2)
    assert (outcome.code, outcome.out) == (2, "")
    assert "No such option" in outcome.err


def test_another_kind_of_server_is_not_taken_for_a_coordinator(doctor, monkeypatch, tmp_path):
    with s3_server(monkeypatch, tmp_path / "cache") as s3:
        assert "is not a Towline coordinator" in doctor(at=SimpleNamespace(url=s3.endpoint)).coordinator


def test_another_protocol_fails(doctor, monkeypatch):
    theirs = cluster_checks.PROTOCOL
    monkeypatch.setattr(cluster_checks, "PROTOCOL", 0)
    assert f"protocol 0, and the coordinator speaks {theirs}. Install the same version" in doctor().protocol


def test_every_fault_is_found_in_one_run_each_with_its_remedy(doctor, monkeypatch, tmp_path):
    monkeypatch.setenv("TOWLINE_NET_INTERFACE", "absent0")
    found = doctor("--device", "cuda:99", "--model", tmp_path)
    failed, skipped = ["device", "interface", "model"], ["kernel", "port", "nccl", "disk"]
    assert found.trouble == dict.fromkeys(failed, "FAIL") | dict.fromkeys(skipped, "skip")
    assert "--device can be: auto, cpu" in found.device
    assert "Choose one of: lo (127.0.0.1)" in found.interface
    assert "has no config.json" in found.model


def test_a_taken_port_and_more_stages_than_layers_fail(doctor, guarded, tiny_model):
    found = doctor("--port", guarded.port, "--model", tiny_model, "--stages", 5)
    assert found.trouble == {"port": "FAIL", "nccl": "skip", "model": "FAIL", "disk": "skip"}
    assert f"Cannot use port {guarded.port}" in found.port
    assert "too few for --stages 5" in found.model


def test_a_model_that_a_worker_would_refuse_fails(doctor, tiny_model, tmp_path):
    assert "--tensor-parallel can be: 1, 2" in doctor("--model", tiny_model, "--tensor-parallel", 3).model
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    with edit_tensors(folder) as tensors:
        del tensors["model.layers.3.mlp.up_proj.weight"]
    found = doctor("--model", folder)
    assert found.trouble == {"model": "FAIL", "disk": "skip"}
    assert "it lacks the tensor model.layers.3.mlp.up_proj.weight" in found.model


def test_the_disk_must_hold_this_nodes_share_of_weights_that_stay_where_they_are(
    doctor, tiny_model, monkeypatch, tmp_path
):
    size = (tiny_model / "model.safetensors").stat().st_size
    usage = shutil.disk_usage(tmp_path)._replace(free=size // 3)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with s3_server(monkeypatch, tmp_path / "cache") as s3:
        model = "--model", s3.publish(tiny_model)
        assert doctor(*model).trouble == {"disk": "warn"}
        assert doctor(*model, "--layers", "1:2").trouble == {}
        assert "set HF_HOME" in (found := doctor(*model, "--layers", "0:2")).disk
        assert found.trouble == {"disk": "FAIL"}
        assert s3.weights_sent < size // 50


# As text, since to unpickle a function of this module a fork would import torch.
ENGINE = ["torch", "transformers", "zmq", "netifaces", "numpy", "huggingface_hub"]
hide_the_engine = partial(exec, f"import sys; sys.modules.update(dict.fromkeys({ENGINE}))")


def test_without_the_engine_it_says_what_to_install_and_still_tries_the_token(guarded):
    process = guarded.start_command("doctor", "--coordinator", guarded.url, before=hide_the_engine)
    process.says("This node is not ready. Failed: versions.")
    found = read(process.lines, process.exit_code())
    assert 'pip install --constraint constraints.txt ".[worker]"' in found.versions
    assert found.token == "The join token is accepted."


def test_a_stuck_check_fails_and_does_not_hold_the_command(guarded):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        flags = "--coordinator", f"127.0.0.1:{silent.getsockname()[1]}", "--timeout", 1
        process = guarded.start_command("doctor", *flags, before=hide_the_engine)
        process.says("This node is not ready. Failed: versions, coordinator.")
        assert "did not finish in 1 s" in read(process.lines, process.exit_code()).coordinator


def test_it_checks_that_an_adapter_fits_as_plan_does(doctor, guarded, tiny_model, tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2}')
    lora = "base_model.model.model.layers.3.self_attn.q_proj.lora_{}.weight".format
    save_file({lora("A"): torch.ones(2, 64), lora("B"): torch.ones(64, 2)}, tmp_path / "adapter_model.safetensors")
    plan = ["plan", tiny_model, "--adapter", tmp_path, "--memory", "1GB"]
    assert f"with the adapter {tmp_path}) is supported" in towline(guarded, *plan).err
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 3}')
    assert "would fit" in towline(guarded, *plan).err
    assert "would fit" in doctor("--model", tiny_model, "--adapter", tmp_path).model
