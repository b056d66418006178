"""`towline launch --ray`, on a real Ray."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest

from tests.scripts.launching import KEY, launch
from tests.support.ray import Ray
from tests.support.warm_children import WarmChildren


@pytest.fixture(scope="module")
def ray_cluster():
    with Ray() as ray:
        yield ray


@pytest.fixture
def on_ray(cluster, ray_cluster):
    ray_cluster.wait_until_idle()
    with WarmChildren({"CUDA_VISIBLE_DEVICES": ""}) as warm_children:
        actors = {"worker_process_setup_hook": "tests.support.warm_children.borrow", "env_vars": warm_children.env}
        env = ray_cluster.env | {"TOWLINE_API_KEY": KEY}
        env["RAY_JOB_CONFIG_JSON_ENV_VAR"] = json.dumps({"runtime_env": actors})
        yield lambda *options: launch(cluster, warm_children, "--ray", *options, env=env)


def test_a_sharded_worker_gets_several_gpus_and_its_failure_ends_the_launch(on_ray, tmp_path):
    (tmp_path / "empty").mkdir()
    run = on_ray("--model", tmp_path / "empty", "--tensor-parallel", 2)
    assert f"worker 0 on {socket.gethostname()} exited with code 1: " in run.error()
    assert [sorted(worker.env["CUDA_VISIBLE_DEVICES"].split(",")) for worker in run.workers()] == [["0", "1"]]
    assert not run.warm_children.running()


def test_each_gpu_gets_a_worker_and_a_lost_actor_is_only_a_pause(on_ray, tiny_model):
    run = on_ray("--model", tiny_model, "--stages", 2, "--threads", 1).ready()
    assert sorted(worker.env["CUDA_VISIBLE_DEVICES"] for worker in run.workers()) == ["0", "1"]
    assert all(worker.env["TOWLINE_JOIN_TOKEN"] and not worker.env["TOWLINE_API_KEY"] for worker in run.workers())
    text = run.text(tiny_model)

    os.kill(run.workers()[0].parent, signal.SIGKILL)
    run.process.says(f"on {socket.gethostname()} was lost")
    assert run.text(tiny_model) == text

    run.process.process.kill()
    run.leaves_nothing()


def test_workers_on_cpus_reserve_their_threads_and_stop_with_the_launcher(on_ray, tiny_model):
    options = ["--model", tiny_model, "--device", "cpu", "--threads", 3]
    refused = on_ray(*options, "--workers", 2)
    assert "too few CPUs: 2 workers need 3 each" in refused.error()
    assert not refused.warm_children.forks

    run = on_ray(*options).ready()
    assert len(run.workers()) == 1
    run.process.process.send_signal(signal.SIGTERM)
    assert run.process.exit_code() == 0
    assert not run.warm_children.running()


def test_ray_data_gets_one_schema_from_the_predictor_whether_no_row_fails_or_all(ray_cluster, served):
    greedy = {"model": "tiny", "temperature": 0, "max_tokens": 5, "ignore_eos": True}
    blocks = [["Tea", "The river"], [None, ""], ["word " * 2000, "Tea"]]
    tea, river = (choice["text"] for choice in served.complete(prompt=blocks[0], **greedy)["choices"])
    driver, task = [sys.executable, "-P", "-m", "tests.client.ray_data"], json.dumps([served.url, greedy, blocks])
    said = subprocess.check_output(driver, input=task, env=os.environ | ray_cluster.env, text=True)
    found = json.loads(said.splitlines()[-1])
    assert found["numpy"] == found["pandas"]
    assert found["numpy"]["answer"] == [tea, river, None, None, None, tea]
    assert [error is None for error in found["numpy"]["answer_error"]] == [True, True, False, False, False, True]
