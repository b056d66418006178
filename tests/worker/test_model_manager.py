"""What a worker keeps of the models that are not on its device."""

import weakref
from shutil import rmtree
from unittest import mock

import psutil
import pytest
import torch

from tests.support.adapters import merged_oracle, save_adapter
from tests.support.messages import make_profile
from towline.comm.messages import RequestedModel
from towline.pipeline.backends.cpu.jit.target import host_target
from towline.pipeline.backends.registry import create_platform
from towline.pipeline.checkpoint.allow_list import AllowList
from towline.pipeline.errors import ModelTooLarge
from towline.pipeline.stage import LocalStage
from towline.worker.fetching import Open
from towline.worker.model_manager import ModelManager
from towline.worker.options import WorkerOptions

LAYERS = (0, 1)
CPU = create_platform(torch.device("cpu"))


@pytest.fixture(scope="module")
def manager(tiny_model):
    options = [WorkerOptions(model=str(tiny_model), served_name=name, backend="reference") for name in "ab"]
    return ModelManager(options, CPU, lambda event: None)


@pytest.fixture
def activate(manager):
    return lambda name, layers=LAYERS: manager.activate(name, layers, 1, lambda *_: None)


def test_only_one_model_has_a_cache_and_the_other_comes_back_without_loading(activate):
    first, second = activate("a"), activate("b")
    assert (first.cache_bytes, second.cache_bytes > 0) == (0, True)
    assert activate("a") is first
    assert (first.cache_bytes > 0, second.cache_bytes) == (True, 0)


def test_a_model_is_dropped_rather_than_kept_when_host_memory_is_short(activate):
    first = activate("a")
    with mock.patch("towline.worker.model_manager.free_host_memory", return_value=0):
        activate("b", (1, 2))
    assert activate("a") is not first


@pytest.mark.parametrize("move", ["offload", "restore"])
def test_a_stage_that_finds_no_room_as_it_moves_is_loaded_again(activate, move):
    first = activate("a")
    with mock.patch.object(LocalStage, move, side_effect=ModelTooLarge("It does not fit.")):
        activate("b")
        again = activate("a")
    assert (again is first, again.cache_bytes > 0) == (False, True)


def test_a_stage_that_has_lost_a_shard_is_dropped_when_its_turn_ends(manager, activate):
    activate("a").broken = True
    activate("b")
    assert manager["a"].status.held is None


def test_leaving_a_gpu_needs_host_memory_only_the_first_time(manager, activate, monkeypatch):
    monkeypatch.setattr(CPU, "uses_host_memory", False)
    first, second = activate("a"), activate("b")
    activate("a")
    monkeypatch.setattr("towline.worker.model_manager.free_host_memory", lambda: 0)
    assert (activate("b"), activate("a")) == (second, first)
    other = activate("a", (1, 2))
    activate("b")
    assert activate("a", (1, 2)) is not other


@pytest.mark.skipif(host_target() is None, reason="needs a processor that the int8 kernels run on")
def test_precision_that_was_asked_for_is_in_the_fingerprint_unless_it_is_the_default(tiny_model, monkeypatch):
    monkeypatch.setattr("towline.worker.model_manager.measure", lambda *_: make_profile())
    asked = {
        "default": {},
        "float32": {"dtype": "float32", "threads": 1, "batch_size": 3, "tool_parser": "hermes", "speculation": False},
        "bfloat16": {"dtype": "bfloat16"},
        "float16": {"dtype": "float16"},
        "int8": {"quantize": "int8"},
        "8 bits": {"activation_bits": 8},
        "16 bits": {"activation_bits": 16},
    }
    options = [WorkerOptions(model=str(tiny_model), served_name=name, **each) for name, each in asked.items()]
    statuses = ModelManager(options, CPU, lambda event: None).measured().model_statuses
    assert statuses["default"].fingerprint == statuses["float32"].fingerprint
    assert statuses["default"].settings == statuses["int8"].settings != statuses["float32"].settings
    assert len({status.fingerprint for status in statuses.values()}) == len(asked) - 1
    assert [(statuses[name].dtype, statuses[name].quantization) for name in ("bfloat16", "int8")] == [
        ("bfloat16", None),
        ("float32", "int8"),
    ]
    assert [statuses[name].backend for name in ("default", "float32", "int8", "bfloat16")] == [
        *["cpu"] * 3,
        "reference",
    ]
    assert not statuses["float32"].slow_paths and "only in float32" in statuses["bfloat16"].slow_paths[0]


def test_a_worker_keeps_its_own_revision_if_it_cannot_take_that_of_the_others(tiny_model, tmp_path, monkeypatch):
    """Theirs may be the commit of a fork with the same files. Whether it is, the fingerprint says."""
    monkeypatch.setattr("towline.worker.model_manager.measure", lambda *_: make_profile())
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path))
    options = WorkerOptions(model=tiny_model.as_uri(), served_name="m")
    manager = ModelManager([options], CPU, lambda event: None)
    before = manager.measured()
    manager.adopt_revisions({"m": "0" * 40})
    assert manager.measured() == before


def test_an_adapter_still_loads_after_its_trainer_has_overwritten_or_deleted_it(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("towline.worker.model_manager.measure", lambda *_: make_profile())
    adapter = save_adapter(tiny_model, tmp_path / "adapter")
    expected = merged_oracle(tiny_model, adapter).model.model.layers
    options = WorkerOptions(model=str(tiny_model), adapter=str(adapter), backend="reference", cache_tokens=16)
    model = ModelManager([options], CPU, lambda event: None)[options.name]
    for index, change in enumerate([(adapter / "adapter_model.safetensors").write_bytes, lambda _: rmtree(adapter)]):
        change(b"")
        stage = model.load((index, index + 1), 1, lambda *_: None)
        torch.testing.assert_close(stage.model.layers[index].state_dict(), expected[index].state_dict())


def test_a_requested_model_counts_held_memory_as_free_and_gives_its_own_back(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("towline.worker.model_manager.measure", lambda *given: make_profile(memory=given[2]))
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "cache"))
    adapter = save_adapter(tiny_model, tmp_path / "adapter")
    own = WorkerOptions(model="", backend="reference", cache_tokens=16, allowed=AllowList.parse(["/*"]))
    requests = (RequestedModel(key=key, source=str(tiny_model), adapter=str(adapter)) for key in "ab")
    first, second = (Open(own.for_request(each), CPU.device, 1 << 30).run(lambda _: None) for each in requests)
    manager, num_open = ModelManager([], CPU, lambda event: None), psutil.Process().num_fds()

    free = manager.time(first, lambda *_: None).status.profile.memory
    stage = weakref.ref(manager.activate("a", LAYERS, 1, lambda *_: None))
    monkeypatch.setattr(CPU, "free_memory", lambda: 1)
    assert manager.time(second, lambda *_: None).status.profile.memory == free

    manager.close_others({}, in_use="a")
    assert stage() is not None
    manager.close_others({})
    assert stage() is None and psutil.Process().num_fds() <= num_open
