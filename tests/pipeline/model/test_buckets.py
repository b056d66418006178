"""Models from moto's S3 server on loopback, and from other fsspec URLs."""

import json
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from tests.pipeline.model.editing import edit_json, edit_tensors, shard
from tests.pipeline.model.test_downloads import FILE, assert_holds, download, size, tensors_of
from tests.support.command import towline
from tests.support.models import Oracle
from tests.support.s3 import SECRET, cache_in, s3_server
from towline.pipeline.checkpoint import bucket, source
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.checkpoint.fingerprint import identify
from towline.pipeline.errors import ModelError


@pytest.fixture
def s3(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "PAUSES", (0, 0))
    with s3_server(monkeypatch, tmp_path / "cache") as server:
        yield server


@pytest.fixture
def folder(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "model")


def opened(s3, url):
    """With its header read. The server's count starts from here."""
    checkpoint = Checkpoint(url)
    checkpoint.header(FILE)
    s3.ranges.clear()
    return checkpoint


def negate(folder):
    with edit_tensors(folder) as tensors:
        tensors.update({name: -tensor for name, tensor in tensors.items()})


def test_workers_serve_a_model_from_a_bucket_and_fetch_each_byte_once(s3, llama, cluster, tmp_path):
    url, draft = s3.publish(llama), s3.publish(llama, "draft")
    cluster.start_coordinator()
    cluster.start_pipeline(url, 2, "--draft-model", draft, before=partial(cache_in, tmp_path / "host"))
    oracle, prompt = Oracle(llama), [5, 17, 99, 4]
    reply = cluster.complete(model=url, prompt=prompt, max_tokens=1, temperature=0, echo=True, logprobs=0)
    expected = oracle.logprobs(prompt)[range(4), [*prompt[1:], *oracle.greedy(prompt, 1)]]
    assert reply["choices"][0]["logprobs"]["token_logprobs"][1:] == pytest.approx(expected.tolist(), abs=1e-3)
    assert s3.weights_sent == 2 * (llama / FILE).stat().st_size  # the model and its draft
    assert cluster.get(f"/v1/models/{url}").json()["id"] == url


def test_plan_takes_only_the_header(s3, llama):
    outcome = towline(SimpleNamespace(url=s3.endpoint), "plan", s3.publish(llama), "--memory", "1GB", "--json")
    assert json.loads(outcome.out)["pipelines"][0][0]["layers"] == [0, 4]
    assert s3.weights_sent == 8 + int.from_bytes((llama / FILE).read_bytes()[:8], "little")


def test_two_readers_fetch_only_their_tensors_and_each_once(s3, llama, monkeypatch):
    url, own, said = s3.publish(llama), tensors_of(llama, (1, 3)), []
    readers = [opened(s3, url), opened(s3, f"{url}/")]
    monkeypatch.setattr(bucket, "_REQUEST_BYTES", size(own) // 9)
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda reader: download(reader, own, said.append), readers))
    assert s3.weights_sent == size(own)
    assert said
    assert_holds(readers[1], own)


def test_a_download_that_gives_up_goes_on_from_there_at_the_next_start(s3, llama, monkeypatch):
    url, own = s3.publish(llama), tensors_of(llama, (1, 2))
    checkpoint = opened(s3, url)
    monkeypatch.setattr(bucket, "_REQUEST_BYTES", size(own) // 3)
    s3.before_weights = lambda: setattr(s3, "down", bool(s3.ranges))
    with pytest.raises(ModelError, match=r"3 attempts to download it failed.*What has arrived is kept"):
        download(checkpoint, own)
    assert checkpoint.missing_bytes(own) == size(own) - size(own) // 3
    s3.before_weights, s3.down = lambda: None, False
    download(checkpoint := Checkpoint(url), own)
    assert s3.weights_sent == size(own)
    assert_holds(checkpoint, own)


def test_a_file_that_is_replaced_in_mid_download_is_never_mixed_with_the_old(s3, llama, folder, monkeypatch):
    url, old = s3.publish(llama), tensors_of(llama, (1, 2))
    before = opened(s3, url)
    negate(folder)
    monkeypatch.setattr(bucket, "_REQUEST_BYTES", size(old) // 2)
    s3.before_weights = lambda: s3.ranges and s3.publish(folder)
    with pytest.raises(ModelError, match=f"{FILE} of {url} has been replaced or deleted"):
        download(before, old)
    s3.before_weights = lambda: None
    after = Checkpoint(url)
    assert identify(after).weights != identify(before).weights
    download(after, old)
    assert_holds(after, tensors_of(folder, (1, 2)))
    s3.publish(llama)  # the part that was kept of the old file must be all its own
    download(before, old)
    assert_holds(before, old)


def test_a_changed_config_is_read_anew_and_costs_no_weights(s3, llama, folder):
    url, own = s3.publish(llama), tensors_of(llama, (0, 1))
    download(first := Checkpoint(url), own)
    with edit_json(folder / "config.json") as config:
        config["max_position_embeddings"] = 99
    s3.publish(folder)
    second = Checkpoint(url)
    assert (second.config.max_position_embeddings, second.missing_bytes(own)) == (99, 0)
    assert Checkpoint(url, first.commit).config.max_position_embeddings != 99
    with pytest.raises(ModelError, match="not those of revision main, and a bucket has only its latest"):
        Checkpoint(url, "main")


def test_what_is_cached_loads_while_the_bucket_is_down(s3, llama):
    url, own = s3.publish(llama), tensors_of(llama, (0, 1))
    download(Checkpoint(url), own)
    s3.down = True
    assert_holds(checkpoint := Checkpoint(url), own)
    with pytest.raises(ModelError, match=f"Cannot download {FILE} of {url}"):
        checkpoint.check_access(tensors_of(llama, (1, 2)))
    with pytest.raises(ModelError, match=r"is not in the cache, and could not be listed.*AWS_ENDPOINT_URL"):
        Checkpoint(f"{s3.url}/other")


def test_a_missing_bucket_folder_or_file_is_named(s3, folder):
    url = s3.publish(shard(folder))
    for absent in ("s3://no-such-bucket/tiny", f"{s3.url}/absent"):
        with pytest.raises(ModelError, match=f"There is no bucket or folder at {absent}"):
            Checkpoint(absent)
    for wrong in (s3.url, f"{url}/config.json"):
        with pytest.raises(ModelError, match=r"has no config\.json\. Give the URL of the folder"):
            Checkpoint(wrong)
    checkpoint = Checkpoint(url)
    s3.delete("tiny/layer2.safetensors")
    with pytest.raises(ModelError, match="has been replaced or deleted"):
        checkpoint.header("layer2.safetensors")
    with pytest.raises(ModelError, match=r"lacks layer2\.safetensors"):
        Checkpoint(url).header("layer2.safetensors")


def test_wrong_or_missing_credentials_are_told_at_once(s3, llama, monkeypatch):
    url = s3.publish(llama)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "another-key")
    with pytest.raises(ModelError, match=r"was refused \(.*InvalidAccessKeyId\)\. Set AWS_ACCESS_KEY_ID"):
        Checkpoint(url)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(ModelError, match=r"Unable to locate credentials\)\. Set AWS_ACCESS_KEY_ID"):
        Checkpoint(url)


def test_a_missing_driver_names_the_extra(s3, monkeypatch):
    import fsspec  # noqa: F401

    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3", raising=False)
    with pytest.raises(ModelError, match=r'pip install "\.\[s3\]"'):
        Checkpoint(s3.url)
    with pytest.raises(ModelError, match="fsspec knows no s4://"):
        Checkpoint("s4://bucket/model")


@pytest.mark.parametrize("url", [f"s3://key:a/{SECRET}@bucket/m", f"s3://bucket/m?sig={SECRET}", f"s3://{SECRET}@b/m"])
def test_a_url_with_a_secret_is_refused_without_being_shown(s3, url, monkeypatch):
    nowhere = SimpleNamespace(url=s3.endpoint)
    commands = [("plan", url), ("doctor", "--model", url), ("worker", "--model", url)]
    for command in (*commands, ("worker", "--model", s3.url, "--draft-model", url)):
        outcome = towline(nowhere, *command)
        assert (outcome.code, outcome.out) == (1, "")
        assert "cannot hold a password" in outcome.err
        assert SECRET not in outcome.err


def test_shards_come_from_any_file_system_of_fsspec(llama, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "cache"))
    checkpoint, own = Checkpoint(shard(folder).as_uri()), tensors_of(llama, (1, 3))
    download(checkpoint, own)
    assert_holds(checkpoint, own)
    assert checkpoint.missing_bytes(tensors_of(llama, (0, 1))) == size(tensors_of(llama, (0, 1)))


def test_a_web_server_that_ignores_ranges_is_refused(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "cache"))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=llama)) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            checkpoint = Checkpoint(f"http://127.0.0.1:{server.server_port}")
            with pytest.raises(ModelError, match="does not serve byte ranges"):
                checkpoint.header(FILE)
        finally:
            server.shutdown()
