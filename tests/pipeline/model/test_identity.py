"""What a fingerprint covers, and how a stage proves that it holds those weights, wherever they come from."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import psutil
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file

from tests.pipeline.model.driver import CPU, load, worst_error
from tests.pipeline.model.editing import edit_json, edit_tensors, flip_byte, overwrite, shard, swap_embedding_rows
from tests.support.hub import REPOSITORY
from tests.support.models import Oracle, save_tiny_model
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.errors import ModelError
from towline.pipeline.model.metadata import read_metadata
from towline.pipeline.stage import StageOptions
from towline.pipeline.tensor_parallel.executor import load_sharded_stage

FILE = "model.safetensors"
UP = "model.layers.1.mlp.up_proj.weight"
ALL = (0, 4)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "home" / "assets"))


@pytest.fixture(scope="module")
def oracle(llama):
    return Oracle(llama)


@pytest.fixture(scope="module")
def fine_tune(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("fine_tune"), seed=1)


def fingerprint_of(model):
    return read_metadata(Checkpoint(str(model))).fingerprint


def announced(model):
    """Open, as in a worker that has told the coordinator its fingerprint."""
    read_metadata(checkpoint := Checkpoint(str(model)))
    return checkpoint


def assert_loads_right(checkpoint, oracle):
    assert worst_error([load(checkpoint, ALL, backend="reference")], oracle) < 3e-4


def middle_of(checkpoint, name):
    return checkpoint.stored(name).byte_range.start + 1003  # the byte of a float32 that holds its sign and exponent


def cached_range(checkpoint, name):
    start, end = checkpoint.stored(name).byte_range
    return checkpoint.weight_file(FILE).cache.folder / f"{start}-{end}"


def test_two_swapped_embedding_rows_change_the_fingerprint(llama, folder):
    assert fingerprint_of(folder) == fingerprint_of(llama)
    swap_embedding_rows(folder)
    assert fingerprint_of(folder) != fingerprint_of(llama)
    assert fingerprint_of(folder).startswith("fp_")


def test_a_byte_changed_in_place_changes_the_fingerprint_though_size_and_mtime_are_kept(folder):
    seen = {fingerprint_of(folder)}
    for name in (UP, "lm_head.weight"):
        flip_byte(folder / FILE, middle_of(Checkpoint(str(folder)), name))
        seen.add(fingerprint_of(folder))
    assert len(seen) == 3


def test_a_hub_model_is_known_by_its_files_and_not_by_its_commit_or_by_what_is_cached(hub, folder):
    hub.publish(folder)
    first = fingerprint_of(REPOSITORY)
    (folder / "README.md").write_text("News")
    hub.publish(folder)
    assert fingerprint_of(REPOSITORY) == first
    huggingface_hub.hf_hub_download(REPOSITORY, FILE)
    assert fingerprint_of(REPOSITORY) == first
    swap_embedding_rows(folder)
    hub.publish(folder)
    second = fingerprint_of(REPOSITORY)
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    hub.publish(folder)
    assert len({first, second, fingerprint_of(REPOSITORY)}) == 3


@pytest.mark.parametrize("sharded", [False, True])
def test_a_folder_has_the_fingerprint_of_the_same_files_on_the_hub_and_in_its_cache(hub, folder, sharded, monkeypatch):
    hub.publish(shard(folder) if sharded else folder)
    expected = fingerprint_of(folder)
    assert fingerprint_of(REPOSITORY) == expected
    for file in folder.glob("*.safetensors"):
        snapshot = Path(huggingface_hub.hf_hub_download(REPOSITORY, file.name)).parent
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fingerprint_of(REPOSITORY) == fingerprint_of(snapshot) == expected


def test_a_bucket_gives_the_config_and_templates_that_its_folder_does(folder):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "default.jinja").write_text("{{ messages }}")
    (folder / "chat_template.jinja").unlink()
    local, remote = (read_metadata(Checkpoint(model)) for model in (str(folder), folder.as_uri()))
    assert remote.chat_template == local.chat_template == "{{ messages }}"
    assert (remote.identity.config, remote.identity.tokenizer) == (local.identity.config, local.identity.tokenizer)


def test_mounted_files_of_one_size_and_mtime_are_told_apart(llama, folder, fine_tune, tmp_path):
    twin = shutil.copytree(folder, tmp_path / "twin")
    overwrite(twin / FILE, (fine_tune / FILE).read_bytes())
    before = fingerprint_of(folder.as_uri())
    assert fingerprint_of(twin.as_uri()) != before
    load(folder.as_uri(), ALL, backend="reference")
    overwrite(folder / FILE, (fine_tune / FILE).read_bytes())
    assert fingerprint_of(folder.as_uri()) != before
    assert_loads_right(Checkpoint(folder.as_uri()), Oracle(fine_tune))


def test_a_folder_that_is_overwritten_after_its_fingerprint_was_taken_does_not_load(folder, fine_tune):
    checkpoint = announced(folder)
    overwrite(folder / FILE, (fine_tune / FILE).read_bytes())
    with pytest.raises(
        ModelError, match=rf"model\.layers\.1\..* in {FILE} of .* has changed since this worker started"
    ):
        load(checkpoint, (1, 2))


def test_a_folder_that_is_overwritten_in_mid_load_gives_no_stage(folder, fine_tune):
    def progress(state, detail):
        if detail == "layer 3 of 4":
            overwrite(folder / FILE, (fine_tune / FILE).read_bytes())

    with pytest.raises(ModelError, match=f"{FILE} of .* has changed"):
        load(announced(folder), ALL, backend="reference", progress=progress)


def test_a_worker_keeps_the_config_that_it_announced(folder, oracle):
    checkpoint = announced(folder)
    with edit_json(folder / "config.json") as config:
        config["hidden_act"] = "gelu"
    assert_loads_right(checkpoint, oracle)


def test_a_template_that_changes_while_the_model_is_opened_gets_no_fingerprint(folder):
    checkpoint = Checkpoint(str(folder))
    flip_byte(folder / "chat_template.jinja", 30)
    with pytest.raises(ModelError, match=r"chat_template\.jinja of .* has changed"):
        read_metadata(checkpoint)


def test_a_folder_that_is_copied_anew_with_the_same_content_still_loads(llama, folder, oracle):
    checkpoint = announced(folder)
    shutil.rmtree(folder)
    shutil.copytree(llama, folder, copy_function=shutil.copy)
    assert_loads_right(checkpoint, oracle)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_running_stage_keeps_its_weights_when_its_file_is_overwritten(folder, fine_tune, oracle, backend):
    stage = load(announced(folder), ALL, backend=backend)
    overwrite(folder / FILE, (fine_tune / FILE).read_bytes())
    assert worst_error([stage], oracle) < 3e-4


def test_a_shard_process_does_not_load_other_files_than_its_workers(folder):
    """Shard 0 reads nothing of the last layer, so only shard 1, which opens the folder anew, can notice."""
    checkpoint = announced(shard(folder))
    flip_byte(folder / "layer3.safetensors", 5003)
    options = StageOptions(CPU, cache_tokens=1024, backend="reference")
    with pytest.raises(ModelError, match="has changed since this worker started"):
        load_sharded_stage(checkpoint, (1, 2), options, lambda *_: None, 2).close()


def bytes_read(work):
    before = psutil.Process().io_counters().read_chars
    work()
    return psutil.Process().io_counters().read_chars - before


@pytest.fixture
def large(llama, folder):
    """A folder with 40 MB of weights, beside which other reads are nothing."""
    fingerprint_of(llama)  # imports read files too
    with edit_tensors(folder) as tensors:
        tensors["ballast"] = torch.zeros(10_000_000)
    return folder


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs /proc")
def test_a_file_is_hashed_once_however_many_workers_start_and_nothing_is_written_beside_it(large):
    from towline.pipeline.checkpoint.fingerprint import identify

    files, checkpoints, found = sorted(large.iterdir()), [Checkpoint(str(large)) for _ in range(4)], []
    with ThreadPoolExecutor(3) as pool:
        assert 40e6 < bytes_read(lambda: found.extend(pool.map(identify, checkpoints[:3]))) < 50e6
    assert bytes_read(lambda: found.append(identify(checkpoints[3]))) < 1e6
    assert (len(set(found)), sorted(large.iterdir())) == (1, files)


def test_hashing_shows_its_progress_and_needs_no_cache_that_can_be_written(large, tmp_path, monkeypatch):
    from towline.pipeline.checkpoint.fingerprint import identify

    expected, said = identify(Checkpoint(str(large))), []
    (tmp_path / "file").touch()
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "file" / "cache"))
    assert identify(Checkpoint(str(large)), said.append) == expected
    assert (said[0], said[-1]) == tuple(f"hashing the weights: {done} of 40.8 MB" for done in ("0 bytes", "40.8 MB"))
    assert len(said) >= 5


def test_a_file_that_is_written_to_while_it_is_hashed_gets_no_fingerprint(large):
    from towline.pipeline.checkpoint.fingerprint import identify

    with pytest.raises(ModelError, match=f"{FILE} of .* is being written to"):
        identify(Checkpoint(str(large)), lambda detail: flip_byte(large / FILE, 1_000_000))


def test_a_change_that_leaves_no_trace_in_the_files_status_fails_one_load_and_is_then_announced(folder, monkeypatch):
    from towline.pipeline.checkpoint import weight_file

    monkeypatch.setattr(weight_file, "_signature", lambda path: (0,))
    before = fingerprint_of(folder)
    flip_byte(folder / FILE, middle_of(Checkpoint(str(folder)), UP))
    with pytest.raises(ModelError, match=f"{UP} in {FILE}"):
        load(announced(folder), (1, 2))
    assert fingerprint_of(folder) != before


@pytest.mark.parametrize("restarted", [False, True])
def test_a_changed_byte_in_the_download_cache_is_noticed_and_only_its_tensor_fetched_again(
    hub, llama, oracle, restarted
):
    hub.publish(llama)
    load(checkpoint := announced(REPOSITORY), ALL, backend="reference")
    flip_byte(cached_range(checkpoint, UP), 1003)
    hub.weights_sent = 0
    assert_loads_right(announced(REPOSITORY) if restarted else checkpoint, oracle)
    assert hub.weights_sent == checkpoint.stored(UP).nbytes


def test_any_file_of_a_buckets_cache_may_be_damaged(llama, oracle, tmp_path):
    load(announced(llama.as_uri()), ALL, backend="reference")
    expected = fingerprint_of(llama.as_uri())
    for path in (tmp_path / "home").rglob("*"):
        if path.is_file() and (size := path.stat().st_size):
            flip_byte(path, size // 2)
    assert fingerprint_of(llama.as_uri()) == expected
    assert_loads_right(Checkpoint(llama.as_uri()), oracle)


def test_a_damaged_config_in_the_cache_is_fetched_again(hub, llama, oracle):
    hub.publish(llama)
    config = announced(REPOSITORY).folder / "config.json"
    overwrite(config, config.read_bytes().replace(b"silu", b"gelu"))
    assert_loads_right(announced(REPOSITORY), oracle)


def test_a_damaged_cache_with_no_hub_gives_an_error_and_no_stage(hub, llama, monkeypatch):
    hub.publish(llama)
    load(checkpoint := announced(REPOSITORY), (1, 2), backend="reference")
    flip_byte(cached_range(checkpoint, UP), 1003)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="is not in the cache"):
        load(checkpoint, (1, 2), backend="reference")


def test_a_download_does_not_resume_from_a_damaged_part(hub, llama):
    hub.publish(llama)
    (checkpoint := announced(REPOSITORY)).header(FILE)
    hub.faults = [("short", 2000), *[("short", 0)] * 20]
    with pytest.raises(ModelError, match="What has arrived is kept"):
        checkpoint.download([UP], lambda detail: None)
    hub.faults = []
    flip_byte(cached_range(checkpoint, UP).with_suffix(".part"), 1003)
    assert torch.equal(checkpoint.read_tensor(UP), load_file(llama / FILE)[UP])


def test_a_range_that_was_cached_without_a_checksum_is_not_trusted(hub, llama):
    hub.publish(llama)
    checkpoint = announced(REPOSITORY)
    cached_range(checkpoint, UP).write_bytes(bytes(checkpoint.stored(UP).nbytes))
    assert torch.equal(checkpoint.read_tensor(UP), load_file(llama / FILE)[UP])


@pytest.mark.parametrize("when", ["before the start", "after the start"])
@pytest.mark.parametrize("where", ["tensor", "name", "end"])
def test_a_changed_byte_in_a_whole_cached_file_is_noticed_and_fetched_again(hub, llama, oracle, when, where):
    hub.publish(llama)
    blob = Path(os.path.realpath(huggingface_hub.hf_hub_download(REPOSITORY, FILE)))
    checkpoint = announced(REPOSITORY)
    if where == "end":
        overwrite(blob, blob.read_bytes()[:-1000])
    else:
        flip_byte(blob, middle_of(checkpoint, UP) if where == "tensor" else blob.read_bytes().index(UP.encode()))
    assert_loads_right(announced(REPOSITORY) if when == "before the start" else checkpoint, oracle)


def test_the_fingerprint_of_a_sharded_hub_model_takes_no_weights(hub, folder):
    hub.publish(shard(folder))
    first = fingerprint_of(REPOSITORY)
    assert hub.weights_sent < 10_000  # a header or two
    with edit_json(folder / "generation_config.json") as config:
        config["eos_token_id"] = 7
    hub.publish(folder)
    assert fingerprint_of(REPOSITORY) != first
