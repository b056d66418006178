"""GGUF files on the Hub, on mirrors and in buckets."""

import hashlib
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download

from tests.pipeline.gguf.test_files import assert_has_tensors_of
from tests.pipeline.model.driver import load
from tests.support.gguf import random_blocks
from tests.support.hub import REPOSITORY
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.checkpoint.fingerprint import fingerprint, identify
from towline.pipeline.errors import ModelError

MODEL = f"{REPOSITORY}:Q8_0"
FIRST_READ = 1 << 16


@pytest.fixture
def repository(tiny, tmp_path):
    """As publishers lay one out, with no config.json."""
    folder = tmp_path / "repository"
    for name in ("tiny-Q8_0.gguf", "mmproj-F16.gguf", "odd.gguf"):
        tiny.write(folder / name)
    tiny.write(folder / "Q6_K/tiny-Q6_K.gguf", split_max_tensors=11)
    return folder


def test_a_stage_downloads_the_header_and_its_own_tensors_once(hub, repository, tiny):
    commit = hub.publish(repository)
    checkpoint = Checkpoint(f"{REPOSITORY}:q8_0")
    assert (checkpoint.commit, hub.weights_sent) == (commit, FIRST_READ)
    load(checkpoint, (1, 2))
    own = sum(data.nbytes for name, (data, _) in tiny.tensors.items() if name.startswith(("blk.1.", "output")))
    load(MODEL, (1, 2))
    assert hub.weights_sent == FIRST_READ + own
    assert fingerprint(identify(checkpoint)) == fingerprint(identify(Checkpoint(str(repository / "odd.gguf"))))


def test_a_header_of_megabytes_takes_few_requests(hub, tiny, tmp_path):
    tiny.keys["general.tags"] = ["x" * 72] * 100_000
    hub.publish(tiny.write(tmp_path / "repository/tiny-Q8_0.gguf").parent)
    Checkpoint(MODEL)
    assert len(hub.ranges) == 5


@pytest.mark.parametrize("tag", ["Q6_K", "Q6_K/tiny-Q6_K-00002-of-00002.gguf", "odd.gguf"])
def test_a_tag_or_a_path_finds_all_parts(hub, repository, tiny, tag):
    hub.publish(repository)
    assert_has_tensors_of(Checkpoint(f"{REPOSITORY}:{tag}"), tiny)


def test_a_wrong_or_missing_tag_lists_what_exists(hub, repository):
    hub.publish(repository)
    with pytest.raises(ModelError, match=r"no GGUF model for F16\. .* one of: Q6_K, Q8_0, odd\.gguf\."):
        Checkpoint(f"{REPOSITORY}:F16")
    for _ in range(2):
        with pytest.raises(ModelError, match=rf"only GGUF weights, so name one, as in {REPOSITORY}:Q6_K"):
            Checkpoint(REPOSITORY)
        (repository / "config.json").write_text("{}")
        hub.publish(repository)
    with pytest.raises(ModelError, match="the Hugging Face Hub has no such model"):
        Checkpoint("someone/else:Q8_0")
    with pytest.raises(ModelError, match="has no revision 'v2'"):
        Checkpoint(MODEL, "v2")
    with pytest.raises(ModelError, match="no valid tag"):
        Checkpoint(f"{REPOSITORY}:../x.gguf")
    hub.token = "secret"
    with pytest.raises(ModelError, match="is gated"):
        Checkpoint(MODEL)
    assert not hub.weights_sent


def test_a_tag_on_a_safetensors_model_says_to_leave_it_out(hub, tiny_model):
    hub.publish(tiny_model)
    with pytest.raises(ModelError, match=r"has no GGUF model\. If it has safetensors weights, leave out :Q8_0"):
        Checkpoint(MODEL)


def test_an_unsupported_type_is_refused_after_the_header_alone(hub, tiny, tmp_path):
    tiny.tensors["output.weight"] = random_blocks("IQ3_S", (512, 256)), "IQ3_S"
    hub.publish(tiny.write(tmp_path / "repository/tiny-Q8_0.gguf").parent)
    with pytest.raises(ModelError, match=r"Cannot serve tiny-Q8_0\.gguf of .* stored as IQ3_S"):
        Checkpoint(MODEL)
    assert hub.weights_sent == FIRST_READ


@pytest.mark.parametrize("api", ["none", "stale"])
@pytest.mark.parametrize("missing", [404, 403])
def test_a_mirror_that_lists_nothing_is_asked_for_the_usual_names(hub, repository, tiny, api, missing):
    (repository / "tiny-Q8_0.gguf").rename(repository / "tiny.q8_0.gguf")
    commit = hub.publish(repository)
    hub.api, hub.missing, hub.knows_commits = api, (missing, {}), False
    assert_has_tensors_of(Checkpoint(MODEL, commit), tiny)
    with pytest.raises(ModelError, match=r"has no tiny-Q6_K\.gguf, and its server lists no files.*:FILE\.gguf"):
        Checkpoint(f"{REPOSITORY}:Q6_K")
    assert_has_tensors_of(Checkpoint(f"{REPOSITORY}:Q6_K/tiny-Q6_K-00001-of-00002.gguf"), tiny)


def test_a_cached_model_starts_without_the_hub_and_a_shard_reopens_its_commit(hub, repository, tiny, monkeypatch):
    model, commit = f"{REPOSITORY}:Q6_K", hub.publish(repository)
    assert_has_tensors_of(first := Checkpoint(model), tiny)
    hub.requests.clear()
    assert identify(Checkpoint(first.name, first.commit)) == identify(first)
    assert not hub.requests
    hub.intercept = lambda method, path: (503,)
    assert Checkpoint(model).commit == commit
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_has_tensors_of(Checkpoint(model), tiny)
    with pytest.raises(
        ModelError, match=r"Q8_0 of someone/tiny is not in the cache, and HF_HUB_OFFLINE is set\. [^.]*\.$"
    ):
        Checkpoint(MODEL)


def test_a_file_that_was_downloaded_whole_is_used_offline(hub, repository, tiny, monkeypatch):
    hub.publish(repository)
    hf_hub_download(REPOSITORY, "tiny-Q8_0.gguf")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_has_tensors_of(checkpoint := Checkpoint(MODEL), tiny)
    digest = hashlib.sha256((repository / "tiny-Q8_0.gguf").read_bytes()).hexdigest()
    assert checkpoint.weight_file("tiny-Q8_0.gguf").content == digest


def test_settings_from_a_damaged_whole_copy_are_never_served(hub, repository):
    hub.publish(repository)
    with Path(hf_hub_download(REPOSITORY, "tiny-Q8_0.gguf")).open("r+b") as copy:
        copy.seek(copy.read().index(b"llama.rope.freq_base") + len("llama.rope.freq_base") + 6)
        copy.write(b"\0")
    with pytest.raises(ModelError, match="is damaged in the Hugging Face cache"):
        identify(Checkpoint(MODEL))


def test_a_url_names_a_file_or_its_first_part(hub, repository, tiny):
    url = f"file://{repository}"
    for file in ("tiny-Q8_0.gguf", "Q6_K/tiny-Q6_K-00001-of-00002.gguf"):
        assert_has_tensors_of(checkpoint := Checkpoint(f"{url}/{file}"), tiny)
        assert identify(Checkpoint(checkpoint.name, checkpoint.commit)) == identify(checkpoint)
    with pytest.raises(ModelError, match=r"There is no file .*/typo\.gguf"):
        Checkpoint(f"{url}/typo.gguf")
    with pytest.raises(ModelError, match=r"only GGUF weights, so name one, as in .*/repository/odd\.gguf"):
        Checkpoint(url)
