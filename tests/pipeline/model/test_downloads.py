"""Models from a Hub on loopback that counts its bytes."""

import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants
from loguru import logger
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.pipeline.model.driver import load, load_pipeline, worst_error
from tests.pipeline.model.editing import edit_json, shard
from tests.support.forking import CONTEXT
from tests.support.hub import REPOSITORY, use_hub
from tests.support.models import Oracle, save_tiny_model
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.errors import ModelError
from towline.pipeline.model.metadata import read_metadata

FILE = "model.safetensors"


@pytest.fixture
def checkpoint(hub, llama):
    """Open, with its header read and no tensor downloaded. The Hub's counts start from here."""
    hub.publish(llama)
    checkpoint = Checkpoint(REPOSITORY)
    checkpoint.header(FILE)
    hub.weights_sent, hub.ranges = 0, []
    return checkpoint


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """32 layers, in one file and in shards that end in mid-layer."""
    single = save_tiny_model(tmp_path_factory.mktemp("single"), num_hidden_layers=32, intermediate_size=256)
    sharded = shutil.copytree(single, tmp_path_factory.mktemp("sharded") / "model", ignore=lambda *_: [FILE])
    AutoModelForCausalLM.from_pretrained(single).save_pretrained(sharded, max_shard_size="2MB")
    return {"single": single, "sharded": sharded}


def tensors_of(folder, layers):
    prefixes = tuple(f"model.layers.{index}." for index in range(*layers))
    return {name: tensor for name, tensor in load_file(folder / FILE).items() if name.startswith(prefixes)}


def size(tensors):
    return sum(tensor.nbytes for tensor in tensors.values())


def download(checkpoint, names, report=lambda detail: None):
    checkpoint.download(names, report)


def assert_holds(checkpoint, tensors):
    assert checkpoint.missing_bytes(tensors) == 0
    torch.testing.assert_close({name: checkpoint.read_tensor(name) for name in tensors}, tensors, rtol=0, atol=0)


@pytest.mark.parametrize(("layout", "layers"), [("single", (8, 13)), ("sharded", (8, 13)), ("single", (11, 22))])
def test_a_middle_stage_downloads_little_more_than_its_own_tensors(hub, deep, layout, layers):
    hub.publish(deep[layout])
    checkpoint, own = Checkpoint(REPOSITORY), tensors_of(deep["single"], layers)
    load(checkpoint, layers, backend="reference")
    assert size(own) <= hub.sent <= 1.1 * size(own)
    assert_holds(checkpoint, own)


def test_the_metadata_and_the_shapes_take_only_headers(hub, llama):
    commit = hub.publish(llama)
    checkpoint = Checkpoint(REPOSITORY)
    assert read_metadata(checkpoint).revision == commit
    tensors = load_file(llama / FILE)
    described = {name: (stored.dtype, stored.shape) for name, stored in checkpoint.header(FILE).items()}
    assert described == {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
    assert hub.weights_sent == (llama / FILE).stat().st_size - size(tensors)


def test_stages_from_the_hub_match_the_unsplit_model_and_fetch_each_byte_once(hub, tmp_path):
    model = save_tiny_model(tmp_path / "model", "mixtral", tie_word_embeddings=True)
    hub.publish(model)
    assert worst_error(load_pipeline(REPOSITORY, backend="reference"), Oracle(model)) < 3e-4
    assert hub.weights_sent == (model / FILE).stat().st_size


def test_another_range_of_layers_fetches_only_what_is_new_in_one_request(hub, llama, checkpoint):
    download(checkpoint, tensors_of(llama, (0, 2)))
    download(Checkpoint(REPOSITORY), tensors_of(llama, (1, 4)))
    assert (hub.weights_sent, len(hub.ranges)) == (size(tensors_of(llama, (0, 4))), 2)


def test_a_commit_that_keeps_the_weights_costs_no_download_and_one_that_changes_them_does(hub, folder, checkpoint):
    tensors = tensors_of(folder, (1, 2))
    download(checkpoint, tensors)
    (folder / "README.md").write_text("News")
    hub.publish(folder)
    assert Checkpoint(REPOSITORY).missing_bytes(tensors) == 0
    other = save_tiny_model(folder.with_name("other"), seed=1)
    hub.publish(other)
    download(latest := Checkpoint(REPOSITORY), tensors)
    assert_holds(latest, tensors_of(other, (1, 2)))
    assert_holds(Checkpoint(REPOSITORY, checkpoint.commit), tensors)


def test_a_whole_file_in_the_hubs_cache_is_used_by_every_commit_that_has_it(hub, folder):
    hub.publish(folder)
    huggingface_hub.hf_hub_download(REPOSITORY, FILE)
    hub.ranges.clear()
    assert_holds(Checkpoint(REPOSITORY), tensors_of(folder, (0, 4)))
    (folder / "README.md").write_text("News")
    hub.publish(folder)
    assert_holds(Checkpoint(REPOSITORY), tensors_of(folder, (0, 4)))
    assert not hub.ranges


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("outage", ["offline", "down"])
def test_without_the_hub_the_cache_serves_what_it_holds_and_names_what_it_lacks(
    hub, llama, folder, monkeypatch, sharded, outage
):
    hub.publish(shard(folder) if sharded else folder)
    download(Checkpoint(REPOSITORY), tensors_of(llama, (1, 2)))
    if outage == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    else:
        hub.close()
    checkpoint = Checkpoint(REPOSITORY)
    assert load(checkpoint, (1, 2), backend="reference").layers == (1, 2)
    with pytest.raises(ModelError, match=r"\.safetensors of someone/tiny is not in the cache"):
        download(checkpoint, tensors_of(llama, (2, 3)))


def test_cuts_short_answers_and_busy_servers_cost_no_byte_twice(hub, llama, checkpoint):
    tensors, details = tensors_of(llama, (1, 3)), []
    hub.faults = [("cut", 1000), 503, 429, ("short", 70_001), ("cut", 0), 502, ("cut", 5), ("cut", 3)]
    download(checkpoint, tensors, details.append)
    assert_holds(checkpoint, tensors)
    assert hub.weights_sent == size(tensors)
    assert any("trying again after HTTP 503" in detail for detail in details)


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        (["shifted"], "does not serve byte ranges.*hf download"),
        ([("short", 100), *[("short", 0)] * 4], "4 attempts.*ended early"),
        ([500] * 4, "4 attempts.*HTTP 500"),
        ([403] * 4, "4 attempts.*HTTP 403"),
    ],
)
def test_a_bad_server_is_explained_and_leaves_nothing_wrong(hub, llama, checkpoint, faults, message):
    tensors, hub.faults = tensors_of(llama, (1, 2)), list(faults)
    with pytest.raises(ModelError, match=message) as refusal:
        download(checkpoint, tensors)
    assert "secret" not in str(refusal.value)
    download(checkpoint, tensors)
    assert_holds(checkpoint, tensors)


def cached_path(checkpoint, name):
    start, end = checkpoint.stored(name).byte_range
    return checkpoint.weight_file(FILE).cache.folder / f"{start}-{end}"


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_disk_that_fills_is_explained_and_leaves_nothing_wrong(llama, checkpoint):
    tensors = tensors_of(llama, (1, 2))
    part = cached_path(checkpoint, "model.layers.1.mlp.up_proj.weight").with_suffix(".part")
    part.symlink_to("/dev/full")
    with pytest.raises(ModelError, match=r"No space left on device.*HF_HOME"):
        download(checkpoint, tensors)
    assert 0 < checkpoint.missing_bytes(tensors) < size(tensors)
    part.unlink()
    download(checkpoint, tensors)
    assert_holds(checkpoint, tensors)


def test_a_disk_that_is_too_small_is_found_before_the_download(hub, llama, checkpoint, monkeypatch):
    usage = shutil.disk_usage(llama)._replace(free=50_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(ModelError, match=r"need 123\.4 kB more.*50\.0 kB free"):
        download(checkpoint, tensors_of(llama, (1, 2)))
    assert not hub.ranges


def test_a_cached_range_of_the_wrong_length_is_fetched_again(llama, checkpoint):
    tensors = tensors_of(llama, (1, 2))
    download(checkpoint, tensors)
    short, unnamed, long, *_ = (cached_path(checkpoint, name) for name in tensors)
    short.write_bytes(b"short")
    unnamed.rename(unnamed.with_suffix(".part"))  # as after a kill just before the rename
    long.with_suffix(".part").write_bytes(bytes(long.stat().st_size + 1))
    long.unlink()
    download(checkpoint, tensors)
    assert_holds(checkpoint, tensors)


def test_workers_on_one_host_fetch_each_byte_once(hub, llama, checkpoint):
    ranges = [(0, 3), (1, 4), (0, 4), (2, 3)]
    work = [(Checkpoint(REPOSITORY), tensors_of(llama, layers)) for layers in ranges]
    with ThreadPoolExecutor(len(work)) as pool:
        list(pool.map(lambda each: download(*each), work))
    assert_holds(checkpoint, tensors_of(llama, (0, 4)))
    assert hub.weights_sent == size(tensors_of(llama, (0, 4)))


def download_elsewhere(url, home, names):
    use_hub(url, home)
    download(Checkpoint(REPOSITORY), names)


def test_a_worker_waits_for_another_and_goes_on_from_where_that_one_is_killed(hub, llama, checkpoint, tmp_path):
    tensors, hub.faults = tensors_of(llama, (1, 3)), [("stall", 40_000)]
    other = CONTEXT.Process(target=download_elsewhere, args=(hub.url, tmp_path / "home", list(tensors)))
    other.start()

    def kill_when_waiting(detail):
        if "waiting for another worker" in detail:
            other.kill()

    try:
        while checkpoint.missing_bytes(tensors) > size(tensors) - 40_000:
            assert other.is_alive()
            time.sleep(0.01)
        download(checkpoint, tensors, kill_when_waiting)
    finally:
        other.kill()
        other.join()
    assert_holds(checkpoint, tensors)
    assert (hub.weights_sent, len(hub.ranges)) == (size(tensors), 2)


def test_progress_gives_bytes_and_may_abandon_the_download(llama, checkpoint):
    tensors, seen = tensors_of(llama, (1, 3)), []

    def progress(state, detail):
        seen.append((state, detail))
        if not detail.startswith("0 bytes"):
            raise InterruptedError

    with pytest.raises(InterruptedError):
        load(checkpoint, (1, 3), backend="reference", progress=progress)
    assert seen[0] == ("downloading", "0 bytes of 246.8 kB")
    assert 0 < checkpoint.missing_bytes(tensors) < size(tensors)
    download(checkpoint, tensors)
    assert_holds(checkpoint, tensors)


@pytest.mark.parametrize("terminal", [False, True])
def test_a_terminal_gets_a_bar_and_a_pipe_plain_lines(llama, checkpoint, monkeypatch, capsys, terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    monkeypatch.setenv("TERM", "xterm")
    lines = []
    sink = logger.add(lines.append, format="{message}")
    try:
        download(checkpoint, tensors_of(llama, (1, 2)))
    finally:
        logger.remove(sink)
    assert bool(re.search(r"Downloading 123\.4 kB of 123\.4 kB.*━", capsys.readouterr().err)) == terminal
    assert lines[-1:] == ([] if terminal else ["Downloading someone/tiny: 123.4 kB of 123.4 kB\n"])


def test_the_token_opens_a_gated_model_and_does_not_follow_to_the_cdn(hub, llama, monkeypatch):
    hub.publish(llama)
    hub.token, tensors = "hf_test", tensors_of(llama, (1, 2))
    with pytest.raises(ModelError, match=r"is gated.*HF_TOKEN"):
        Checkpoint(REPOSITORY)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    download(checkpoint := Checkpoint(REPOSITORY), tensors)
    assert_holds(checkpoint, tensors)
    assert hub.cdn_tokens == {None}
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(ModelError, match=r"is gated.*HF_TOKEN"):
        download(checkpoint, tensors_of(llama, (2, 3)))


def test_a_revision_is_a_branch_or_a_commit_and_is_never_replaced_by_another(hub, llama, folder):
    with edit_json(folder / "config.json") as config:
        config["max_position_embeddings"] = 100
    main, branch = hub.publish(llama), hub.publish(folder, "short")
    assert [Checkpoint(REPOSITORY, revision).commit for revision in (None, "short", branch)] == [main, branch, branch]
    with pytest.raises(ModelError, match=r"no revision 'long'.*--revision"):
        Checkpoint(REPOSITORY, "long")
    hub.close()
    assert Checkpoint(REPOSITORY, "short").config.max_position_embeddings == 100
    with pytest.raises(ModelError, match="at long is not in the cache"):
        Checkpoint(REPOSITORY, "long")


@pytest.mark.parametrize(
    ("name", "message"),
    [("nobody/none", "no such model.*HF_TOKEN"), ("/no/such/folder", "neither a folder"), ("", "neither a folder")],
)
def test_a_model_that_is_nowhere_is_refused(hub, name, message):
    with pytest.raises(ModelError, match=message):
        Checkpoint(name)


def test_a_model_is_not_served_without_a_small_file_that_failed_to_arrive(hub, llama):
    hub.publish(llama)
    hub.refused = {"chat_template.jinja"}
    with pytest.raises(ModelError, match=r"Cannot download chat_template\.jinja.*HTTP 403"):
        Checkpoint(REPOSITORY)


def test_a_hub_model_without_safetensors_is_refused_and_its_pickle_left_there(hub, folder):
    pickle = (folder / FILE).rename(folder / "pytorch_model.bin")
    hub.publish(folder)
    with pytest.raises(ModelError, match="no safetensors"):
        Checkpoint(REPOSITORY)
    assert hub.sent < pickle.stat().st_size / 10
