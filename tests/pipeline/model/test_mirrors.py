"""Whatever transformers loads from a mirror of the Hub is loaded, and from one commit."""

import hashlib
from contextlib import suppress
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.pipeline.model.driver import assert_has_weights_of
from tests.pipeline.model.editing import shard
from tests.support.hub import REPOSITORY
from tests.support.models import save_tiny_model
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.errors import ModelError
from towline.pipeline.model.metadata import read_metadata

BARE_404 = {"missing": (404, {})}
MIRRORS = {
    "a listing that is a 404 for the commit that the API names": {"api": "stale"},
    "no API": {"api": "none"},
    "no error codes": BARE_404,
    "only branches": {"api": "none", "knows_commits": False, **BARE_404},
    "403 for a missing file": {"api": "none", "missing": (403, {})},
    "no sizes": {"gives_sizes": False},
    "no ranges": {"serves_ranges": False},
    "a plain file server": {"api": "none", "large": (), "gives_sizes": False, **BARE_404},
}


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("mirror", MIRRORS)
def test_a_model_loads_from_a_mirror_with_an_empty_cache_and_later_without_it(hub, llama, folder, mirror, sharded):
    commit = hub.publish(shard(folder) if sharded else folder)
    vars(hub).update(MIRRORS[mirror])
    metadata = read_metadata(checkpoint := Checkpoint(REPOSITORY))
    assert (metadata.revision, metadata.chat_template) == (commit, AutoTokenizer.from_pretrained(llama).chat_template)
    assert_has_weights_of(checkpoint, llama)
    hub.close()
    checkpoint = Checkpoint(REPOSITORY)
    assert read_metadata(checkpoint) == metadata
    assert_has_weights_of(checkpoint, llama)


@pytest.mark.parametrize("mirror", ["no error codes", "only branches", "no sizes"])
def test_a_cache_that_transformers_filled_from_a_mirror_is_used(hub, llama, mirror):
    commit = hub.publish(llama)
    vars(hub).update(MIRRORS[mirror])
    AutoTokenizer.from_pretrained(REPOSITORY), AutoModelForCausalLM.from_pretrained(REPOSITORY)
    hub.close()
    checkpoint = Checkpoint(REPOSITORY)
    assert checkpoint.commit == commit
    assert_has_weights_of(checkpoint, llama)


def test_a_worker_takes_the_commit_of_the_others_from_a_mirror_that_knows_only_branches(hub, llama):
    commit = hub.publish(llama)
    vars(hub).update(MIRRORS["only branches"])
    assert_has_weights_of(Checkpoint(REPOSITORY, commit), llama)
    with pytest.raises(ModelError, match="no revision"):
        Checkpoint(REPOSITORY, "1" * 40)


@pytest.mark.parametrize("mirror", [MIRRORS["only branches"], {"ignores_revisions": True}])
def test_a_push_to_a_mirror_that_cannot_serve_the_earlier_commit_is_not_mixed_in(hub, llama, tmp_path, mirror):
    first = hub.publish(llama)
    vars(hub).update(mirror)
    read_metadata(checkpoint := Checkpoint(REPOSITORY))
    second = hub.publish(other := save_tiny_model(tmp_path / "other", seed=1))
    with pytest.raises(ModelError, match=f"commit {second} of {REPOSITORY} when asked for {first}"):
        assert_has_weights_of(checkpoint, llama)
    assert_has_weights_of(Checkpoint(REPOSITORY), other)


def test_a_file_that_changes_within_a_commit_is_not_mixed_in(hub, llama, tmp_path):
    commit = hub.publish(llama)
    read_metadata(checkpoint := Checkpoint(REPOSITORY))
    hub.commits[commit] = hub.commits[hub.publish(save_tiny_model(tmp_path / "other", seed=1), "other")]
    with pytest.raises(ModelError, match=r"model\.safetensors of someone/tiny has changed"):
        assert_has_weights_of(checkpoint, llama)


def test_a_push_during_the_start_leaves_the_commit_as_it_was(hub, llama, tmp_path):
    second, first = hub.publish(save_tiny_model(tmp_path / "other", seed=1)), hub.publish(llama)
    hub.intercept = lambda method, path: hub.refs.update(main=second) if "tokenizer" in path else None
    checkpoint = Checkpoint(REPOSITORY)
    assert checkpoint.commit == first
    assert_has_weights_of(checkpoint, llama)


def test_shards_of_one_size_stay_apart_on_a_server_whose_etags_are_not_hashes(hub, llama, folder):
    hub.publish(shard(folder))
    hub.etag = lambda data: f"6773a1b0-{len(data):x}"
    assert_has_weights_of(Checkpoint(REPOSITORY), llama)


@pytest.mark.parametrize("file", ["chat_template.jinja", "generation_config.json", "model.safetensors"])
def test_a_file_that_a_mirror_lacked_for_a_while_is_found_at_the_next_start(hub, llama, file):
    hub.publish(llama)
    hub.intercept = lambda method, path: (404,) if path.endswith(file) else None
    with suppress(ModelError):
        read_metadata(Checkpoint(REPOSITORY))
    hub.intercept = lambda method, path: None
    assert read_metadata(Checkpoint(REPOSITORY)).fingerprint == read_metadata(Checkpoint(str(llama))).fingerprint


def test_a_proxys_200_is_not_kept_as_a_file(hub, llama):
    hub.publish(llama)
    faults = [(200, {"Content-Type": "application/json"}, b'{"error": "busy"}')] * 2
    hub.intercept = lambda method, path: faults.pop() if faults and path.endswith("generation_config.json") else None
    assert read_metadata(Checkpoint(REPOSITORY)).fingerprint == read_metadata(Checkpoint(str(llama))).fingerprint
    assert not faults


def test_a_whole_file_from_a_mirror_that_states_no_hash_is_used_until_it_changes(hub, llama):
    hub.publish(llama)
    hub.etag = lambda data: hashlib.md5(data).hexdigest()
    weights = Path(snapshot_download(REPOSITORY, endpoint=hub.url), "model.safetensors").resolve()
    assert_has_weights_of(Checkpoint(REPOSITORY), llama)
    assert hub.weights_sent == 0
    weights.chmod(0o644)
    weights.write_bytes(weights.read_bytes()[:-1] + b"x")
    assert_has_weights_of(Checkpoint(REPOSITORY), llama)
    assert hub.weights_sent > 0


def test_a_server_that_names_no_commit_is_refused(hub):
    hub.intercept = lambda method, path: (200, {"ETag": '"page"'})
    with pytest.raises(ModelError, match=r"does not say which commit.*HF_ENDPOINT"):
        Checkpoint(REPOSITORY)


def test_a_later_start_asks_only_for_the_commit_and_a_pinned_one_asks_nothing(hub, llama):
    commit = hub.publish(llama)
    read_metadata(Checkpoint(REPOSITORY))
    hub.requests.clear()
    read_metadata(Checkpoint(REPOSITORY, commit))
    read_metadata(Checkpoint(REPOSITORY))
    assert hub.requests == [("HEAD", f"/{REPOSITORY}/resolve/main/config.json")]
