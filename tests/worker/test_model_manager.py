"""What a worker keeps of the models that are not on its device."""

from unittest import mock

import pytest
import torch

from tests.support.messages import make_profile
from towline.pipeline.backends.cpu.jit.target import host_target
from towline.pipeline.errors import ModelTooLarge
from towline.pipeline.stage import Stage
from towline.worker.model_manager import Shelf
from towline.worker.options import WorkerOptions

LAYERS = (0, 1)


@pytest.fixture(scope="module")
def shelf(tiny_model):
    options = [WorkerOptions(model=str(tiny_model), served_name=name, dtype="float32") for name in "ab"]
    return Shelf(options, torch.device("cpu"), lambda event: None)


@pytest.fixture
def hold(shelf):
    return lambda name, layers=LAYERS: shelf.hold(name, layers, 1, lambda *_: None)


def test_only_one_model_has_a_cache_and_the_other_comes_back_without_loading(hold):
    first, second = hold("a"), hold("b")
    assert (first.cache_bytes, second.cache_bytes > 0) == (0, True)
    assert hold("a") is first
    assert (first.cache_bytes > 0, second.cache_bytes) == (True, 0)


def test_a_model_is_dropped_rather_than_kept_when_host_memory_is_short(hold):
    first = hold("a")
    with mock.patch("towline.worker.model_manager.free_host_memory", return_value=0):
        hold("b", (1, 2))
    assert hold("a") is not first


@pytest.mark.parametrize("move", ["offload", "restore"])
def test_a_stage_that_finds_no_room_as_it_moves_is_loaded_again(hold, move):
    first = hold("a")
    with mock.patch.object(Stage, move, side_effect=ModelTooLarge("It does not fit.")):
        hold("b")
        again = hold("a")
    assert (again is first, again.cache_bytes > 0) == (False, True)


def test_a_stage_whose_helper_ran_out_of_memory_is_dropped_when_its_turn_ends(shelf, hold):
    hold("a")._crew = mock.Mock(**{"watch.failure": MemoryError(), "alongside.side_effect": MemoryError})
    hold("b")
    assert shelf["a"].keeper.layers is None


def test_leaving_a_gpu_needs_host_memory_only_the_first_time(shelf, hold, monkeypatch):
    monkeypatch.setattr(shelf, "_device", torch.device("cuda"))
    first, second = hold("a"), hold("b")
    hold("a")
    monkeypatch.setattr("towline.worker.model_manager.free_host_memory", lambda: 0)
    assert (hold("b"), hold("a")) == (second, first)
    other = hold("a", (1, 2))
    hold("b")
    assert hold("a", (1, 2)) is not other


@pytest.mark.skipif(host_target() is None, reason="needs a processor that the int8 kernels run on")
def test_precision_that_was_asked_for_is_in_the_fingerprint_unless_it_is_the_default(tiny_model, monkeypatch):
    monkeypatch.setattr("towline.worker.model_manager.measure", lambda *_: make_profile())
    asked = {
        "default": {},
        "float32": {"dtype": "float32", "threads": 1, "speculation": False, "batch_size": 3},
        "bfloat16": {"dtype": "bfloat16"},
        "float16": {"dtype": "float16"},
        "int8": {"quantize": "int8"},
        "8 bits": {"activation_bits": 8},
        "16 bits": {"activation_bits": 16},
    }
    options = [WorkerOptions(model=str(tiny_model), served_name=name, **each) for name, each in asked.items()]
    model_statuses = Shelf(options, torch.device("cpu"), lambda event: None).measured().model_statuses
    assert model_statuses["default"].fingerprint == model_statuses["float32"].fingerprint
    assert len({model_status.fingerprint for model_status in model_statuses.values()}) == len(asked) - 1
    assert [(model_statuses[name].dtype, model_statuses[name].quantize) for name in ("bfloat16", "int8")] == [
        ("bfloat16", None),
        ("float32", "int8"),
    ]


def test_a_worker_keeps_its_own_revision_if_it_cannot_take_that_of_the_others(tiny_model, tmp_path, monkeypatch):
    """Theirs may be the commit of a fork with the same files. Whether it is, the fingerprint says."""
    monkeypatch.setattr("towline.worker.model_manager.measure", lambda *_: make_profile())
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path))
    options = WorkerOptions(model=tiny_model.as_uri(), served_name="m")
    shelf = Shelf([options], torch.device("cpu"), lambda event: None)
    before = shelf.measured()
    shelf.follow({"m": "0" * 40})
    assert shelf.measured() == before
