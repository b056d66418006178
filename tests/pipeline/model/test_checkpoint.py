import shutil
from fnmatch import fnmatch
from unittest.mock import Mock

import huggingface_hub
import pytest
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from tests.pipeline.model.driver import load
from tests.pipeline.model.editing import edit_json, shard
from towline.pipeline.model.card import read_card
from towline.pipeline.model.checkpoint import Checkpoint
from towline.pipeline.model.errors import ModelError

REPOSITORY = "someone/tiny"
COMMIT = "c0ffee" * 6 + "c0de"


@pytest.fixture
def folder(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "model")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty Hub cache, with the network off."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "cache" / "models--someone--tiny"


@pytest.fixture
def downloads(folder, cache, monkeypatch):
    """Serves `folder` in place of the Hub, and lists the weight files that are fetched."""
    snapshot, fetched = cache / "snapshots" / COMMIT, []

    def snapshot_download(repository, revision, allow_patterns, tqdm_class):
        snapshot.mkdir(parents=True, exist_ok=True)
        for path in folder.iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, snapshot)
        return str(snapshot)

    def hf_hub_download(repository, file, revision):
        assert revision == COMMIT
        fetched.append(file)
        return shutil.copy(folder / file, snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hf_hub_download)
    monkeypatch.setattr(huggingface_hub, "file_exists", lambda repository, file, revision: (folder / file).exists())
    return fetched


def test_the_card_needs_no_weights_and_a_stage_downloads_only_its_shards(folder, downloads):
    shard(folder)
    checkpoint = Checkpoint(REPOSITORY)
    read_card(checkpoint)
    assert (checkpoint.commit, downloads) == (COMMIT, [])
    assert not list(checkpoint.folder.glob("*.safetensors"))
    states = []
    load(checkpoint, (1, 3), progress=lambda state, detail: states.append(state))
    assert downloads == ["layer1.safetensors", "layer2.safetensors"]
    assert states == ["downloading", "downloading", "loading", "loading"]


def test_a_single_file_is_downloaded_once_and_only_for_a_stage(downloads):
    checkpoint = Checkpoint(REPOSITORY)
    read_card(checkpoint)
    assert downloads == []
    states = []
    for layers in (1, 2), (2, 3):
        load(checkpoint, layers, progress=lambda state, detail: states.append(state))
    assert (downloads, states) == (["model.safetensors"], ["downloading", "loading", "loading"])


def test_a_hub_model_without_safetensors_is_refused(folder, downloads):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(ModelError, match="no safetensors"):
        Checkpoint(REPOSITORY)


def test_offline_the_cache_serves_what_it_holds_and_names_what_it_lacks(folder, cache):
    shutil.copytree(shard(folder), cache / "snapshots" / COMMIT, ignore=shutil.ignore_patterns("layer3*"))
    (cache / "refs").mkdir()
    (cache / "refs" / "main").write_text(COMMIT)
    checkpoint = Checkpoint(REPOSITORY)
    assert read_card(checkpoint).layer_count == 4
    load(checkpoint, (0, 2))
    with pytest.raises(ModelError, match=r"layer3\.safetensors of someone/tiny is not in the cache"):
        load(checkpoint, (2, 4))


@pytest.mark.parametrize(
    ("name", "message"),
    [(REPOSITORY, "is not in the cache"), ("/no/such/folder", "neither a folder nor"), ("", "neither a folder nor")],
)
def test_a_model_that_is_nowhere_is_refused(cache, name, message):
    with pytest.raises(ModelError, match=message):
        Checkpoint(name)


@pytest.mark.parametrize(("error", "message"), [(GatedRepoError, "gated"), (RepositoryNotFoundError, "no such model")])
def test_the_hubs_refusal_is_explained(cache, monkeypatch, error, message):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", Mock(side_effect=error("no", response=Mock(headers={}))))
    with pytest.raises(ModelError, match=f"{message}.*HF_TOKEN"):
        Checkpoint(REPOSITORY)


@pytest.mark.parametrize(
    ("file", "message"),
    [("config.json", r"no config\.json"), ("tokenizer.json", "no tokenizer"), ("model.safetensors", "no safetensors")],
)
def test_a_missing_file_is_named(folder, file, message):
    (folder / file).unlink()
    with pytest.raises(ModelError, match=message):
        Checkpoint(str(folder))


@pytest.mark.parametrize(
    "file",
    ["config.json", "generation_config.json", "tokenizer.json", "model.safetensors.index.json", "layer2.safetensors"],
)
def test_a_truncated_file_is_named(folder, file):
    path = shard(folder) / file
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ModelError, match=f"Cannot read.*{file.split('.')[0]}"):
        read_card(Checkpoint(str(folder)))


def test_a_pre_quantized_checkpoint_is_refused(folder):
    with edit_json(folder / "config.json") as config:
        config["quantization_config"] = {"quant_method": "gptq", "bits": 4}
    with pytest.raises(ModelError, match="pre-quantized"):
        Checkpoint(str(folder))


def test_a_models_own_code_never_runs(folder):
    (folder / "custom.py").write_text("raise SystemExit('it ran')")
    with edit_json(folder / "config.json") as config:
        config["auto_map"] = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    load(folder, (0, 1))
    with edit_json(folder / "config.json") as config:
        config["model_type"] = "homemade"
    with pytest.raises(ModelError, match="homemade, and a model's own code is never run"):
        Checkpoint(str(folder))
