"""What a model that a coordinator named can make a worker read: only what the worker's owner has allowed."""

import json
import os
import shutil

import pytest
from huggingface_hub import constants

from tests.pipeline.model.editing import edit_json
from tests.support.hub import REPOSITORY
from towline.pipeline.checkpoint.allow_list import AllowList
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.checkpoint.origin import Origin, find_origin
from towline.pipeline.errors import ModelError


def requested(name, *globs, **options):
    return Checkpoint(str(name), allowed=AllowList.parse(map(str, globs)), **options)


def origin(name, *globs):
    try:
        return find_origin(str(name), AllowList.parse(map(str, globs)))
    except ModelError as error:
        assert str(error).startswith(f"This worker may not read {name}. ")
        return None


@pytest.fixture
def disk(tmp_path, monkeypatch):
    for file in "models/a/f", "models/deep/b/f", "models/split-00001-of-00002.gguf", "models-2/c/f", "secret/f":
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).touch()
    links = {
        "alias": "models",
        "models/twin": "models/a",
        "models/out": "secret",
        "models/nowhere": "absent",
        "models/out:Q4": "secret",
        "models/shared/f": "models/a/f",
        "models/leaky/sub/f": "secret/f",
        "models/indirect/sub": "models/leaky",
        "models/split-00002-of-00002.gguf": "secret/f",
    }
    for link, target in links.items():
        (tmp_path / link).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / link).symlink_to(tmp_path / target)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("glob", ["{}/models/*", "{}/models", "./models/*", "models/*", "~/models/**", "{}/alias/*"])
def test_a_path_is_allowed_only_if_it_and_all_its_links_stay_within_the_glob(disk, glob):
    inside = ["a", "a/", "deep/b", "twin", "shared", "absent", "a:Q4_K_M", "a/x.gguf"]
    outside = ["../secret", "a/../../secret", "..:Q4", "a:/../../secret", "../models-2/c", "out", "out/f", "out/absent"]
    outside += ["nowhere", "out:Q4", "out:Q8", "leaky", "leaky:Q4", "indirect", "split-00001-of-00002.gguf", "a\0"]
    found = {name: origin(f"{disk}/models/{name}", glob.format(disk)) for name in inside + outside}
    assert found == dict.fromkeys(inside, Origin.DISK) | dict.fromkeys(outside)
    others = [disk / "models-2/c", disk / "secret", disk / "absent", disk, "~/models/a", "./models/a", "models/deep/b"]
    assert {origin(name, glob.format(disk)) for name in [*others, "", f"file://{disk}/models/out"]} == {None}


def test_with_no_glob_only_ids_on_the_hub_are_allowed(disk):
    assert {origin(name) for name in ["org/model", "model", "org/model:Q4_K_M", "models/a"]} == {Origin.PUBLIC_HUB}
    assert {origin(name) for name in [disk / "models/a", "s3://bucket/m", f"file://{disk}/models/a", ".", ".."]} == {
        None
    }
    assert [origin(name, "org/*") for name in ["Org/m:Q4", "org-2/m"]] == [Origin.HUB, Origin.PUBLIC_HUB]


@pytest.mark.parametrize(
    "glob", ["https://h.example/models/*", "https://*.example/models", "https://h.example*/models/"]
)
def test_a_url_cannot_leave_its_glob(glob):
    assert origin("https://h.example/models/a/b.gguf", glob) is Origin.URL
    tricks = [
        *("https://h.example.evil.test/models/a", "https://h.example@evil.test/models/a", "http://h.example/models/a"),
        *(
            "https://evil.test/h.example/models/a",
            "https://evil.test#.example/models/a",
            "https://h.example:81/models/a",
        ),
        *(
            "https://evil.test\\.example/models/a",
            "https://evil.test?.example/models/a",
            "https://h.example/models-2/a",
        ),
        *("https://h.example/models/../a", "https://h.example/models/%2e%2e/a", "https://h.example/models/..;/a"),
        *("https://h.example/models/a::file:///etc", "zip::https://h.example/models/a", "https://h.example/models/*"),
        *("https://h.example/models/a\n", "https://h.example/models/.\t./a"),
    ]
    assert [trick for trick in tricks if origin(trick, glob)] == []


def test_an_id_on_the_hub_is_never_a_folder_and_neither_is_its_adapters(hub, llama, tmp_path, monkeypatch):
    shutil.copytree(llama, tmp_path / REPOSITORY)
    shutil.copytree(llama, tmp_path / "someone/lora")
    monkeypatch.chdir(tmp_path)
    hub.publish(llama)
    assert (Checkpoint(REPOSITORY).source, requested(REPOSITORY).source) == ("folder", "Hub")
    with pytest.raises(ModelError, match="someone/lora is not on the Hub"):
        requested(REPOSITORY, adapter="someone/lora")
    with pytest.raises(ModelError, match="may not read"):
        requested(REPOSITORY, adapter=str(tmp_path / "someone/lora"))
    with pytest.raises(ModelError, match="is not a revision"):
        requested(REPOSITORY, revision="../../x")


def test_the_owners_token_and_cache_open_only_the_repositories_that_a_glob_names(hub, llama, monkeypatch):
    commit, hub.token = hub.publish(llama), "hf_secret"
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert requested(REPOSITORY, "someone/*").commit == commit
    for revision in None, commit:
        with pytest.raises(ModelError, match=r"is gated.*--allow-model"):
            requested(REPOSITORY, "other/*", revision=revision)
    with monkeypatch.context() as offline, pytest.raises(ModelError, match="cannot tell that"):
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        requested(REPOSITORY)

    hub.token = None
    requested(REPOSITORY).header("model.safetensors")
    hub.intercept = lambda method, path: (500,)
    assert requested(REPOSITORY).commit == commit


def test_a_worker_with_no_token_offers_its_cache_offline_but_not_in_an_outage(hub, llama, monkeypatch):
    commit, hub.token = hub.publish(llama), "hf_secret"
    with monkeypatch.context() as logged_in:
        logged_in.setenv("HF_TOKEN", hub.token)
        Checkpoint(REPOSITORY).header("model.safetensors")
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert requested(REPOSITORY).commit == commit
    hub.intercept = lambda method, path: (500,)
    with pytest.raises(ModelError, match="500"):
        requested(REPOSITORY)


def test_a_requested_models_own_code_never_runs(folder, tmp_path):
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with edit_json(folder / "config.json") as config:
        config |= {"model_type": "homemade", "auto_map": {"AutoConfig": "own.Config"}}
    with pytest.raises(ModelError, match="brings its own code"):
        requested(folder, folder, trust_code=True)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("tokenizer_config.json", {"fast_tokenizer_files": ["../tokenizer.1.0.json"]}),
        ("tokenizer_config.json", {"init_inputs": ["../vocab.json"]}),
        ("tokenizer_config.json", {"tokenizer_class": "AutoModelForCausalLM"}),
        ("special_tokens_map.json", {"tokenizer_file": "../tokenizer.json"}),
        ("tokenizer_config.json", {"tokenizer_class": "AutoTokenizer", "auto_map": {"AutoTokenizer": ["own.T", None]}}),
        ("config.json", {"model_type": "llava", "vision_config": {"backbone": "someone/private"}}),
        ("config.json", {"model_type": "gemma3", "vision_config": {"architecture": "local-dir:/models"}}),
        ("config.json", {"model_type": "timm_wrapper", "model_args": {"checkpoint_path": "/models/x.bin"}}),
    ],
)
def test_settings_that_would_lead_transformers_out_of_the_model_are_refused(folder, file, settings):
    path = folder / file
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))
    with pytest.raises(ModelError, match=r"outside the model|no single tokenizer"):
        requested(folder, folder)


def test_a_trainers_notes_do_not_keep_a_text_model_from_loading(folder):
    with edit_json(folder / "tokenizer_config.json") as settings, edit_json(folder / "config.json") as config:
        settings["tokenizer_class"] = "AutoTokenizer"
        config |= {"model_type": "mistral", "backbone": "someone/base", "training": {"model_args": {"cache_dir": None}}}
    assert Checkpoint(str(folder)).tokenizer.encode("Hi")


def test_paths_and_kernels_that_a_models_settings_name_are_ignored(folder, tmp_path):
    own = json.loads((folder / "tokenizer.json").read_text())["model"]
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text(json.dumps(own["vocab"]))
    (folder / "merges.txt").write_text("".join(f"{first} {second}\n" for first, second in own["merges"]))
    (secret := tmp_path / "secret.json").write_text('{"secret": 0}')
    (tmp_path / "merges.txt").touch()
    with edit_json(folder / "tokenizer_config.json") as settings, edit_json(folder / "config.json") as config:
        settings |= dict.fromkeys(["vocab", "tokenizer_file", "vocab_file", "gguf_file"], os.fspath(secret))
        settings |= {"merges": str(tmp_path / "merges.txt"), "tokenizer_class": "GPT2Tokenizer"}
        config["inner"] = {"attn_implementation": "someone/kernel", "auto_map": {"AutoModel": "own.Model"}}
    checkpoint = requested(folder, folder)
    assert checkpoint.tokenizer.get_vocab() == own["vocab"]
    assert checkpoint.config.inner == {"attn_implementation": None}
