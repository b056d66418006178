"""What a worker keeps of the models that are not on its device."""

from unittest import mock

import pytest
import torch

from towline.pipeline.model.errors import NoRoom
from towline.pipeline.model.stage import Stage
from towline.worker.options import WorkerOptions
from towline.worker.shelf import Shelf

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
    with mock.patch("towline.worker.shelf.free_host_memory", return_value=0):
        hold("b", (1, 2))
    assert hold("a") is not first


@pytest.mark.parametrize("move", ["offload", "restore"])
def test_a_stage_that_finds_no_room_as_it_moves_is_loaded_again(hold, move):
    first = hold("a")
    with mock.patch.object(Stage, move, side_effect=NoRoom("It does not fit.")):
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
    monkeypatch.setattr("towline.worker.shelf.free_host_memory", lambda: 0)
    assert (hold("b"), hold("a")) == (second, first)
    other = hold("a", (1, 2))
    hold("b")
    assert hold("a", (1, 2)) is not other
