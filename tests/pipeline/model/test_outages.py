"""Failures of the Hub: rate limits, silence, errors from its CDN, and a cache that a cut download left incomplete."""

import email.utils
import time
from itertools import pairwise
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.pipeline.model.driver import assert_has_weights_of
from tests.support.hub import REPOSITORY
from towline.pipeline.checkpoint import source
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.errors import ModelError
from towline.pipeline.model.metadata import read_metadata

WAITS = {
    "RateLimit": lambda seconds: {"RateLimit": f'"resolvers";r=0;t={seconds}'},
    "Retry-After": lambda seconds: {"Retry-After": seconds},
    "a date": lambda seconds: {"Retry-After": email.utils.formatdate(time.time() + seconds + 1, usegmt=True)},
}


@pytest.fixture
def clock(hub, monkeypatch):
    """Invented time, which passes only while a download waits. `beats` are the times of its heartbeats."""
    clock = SimpleNamespace(now=0.0, beats=[])
    monkeypatch.setattr(source, "sleep", lambda seconds: vars(clock).update(now=clock.now + seconds))
    monkeypatch.setattr(source, "PAUSES", (1, 2, 4, 8, 15, 30))
    token = source.heartbeat.set(lambda: clock.beats.append(clock.now))
    yield clock
    source.heartbeat.reset(token)


def limit_rate(hub, clock, request, seconds, headers):
    """From the first such request on, the Hub answers 429 for that long. Returns the list of refused requests."""
    refused = []

    def intercept(method, path):
        if (refused or request in f"{method} {path.rpartition('/')[2]}") and clock.now < seconds - 0.01:
            refused.append(path)
            return 429, headers
        return None

    hub.intercept = intercept
    return refused


@pytest.mark.parametrize(
    ("request_", "header"),
    [
        ("config.json", "RateLimit"),
        ("chat_template.jinja", "Retry-After"),
        ("HEAD model.safetensors", "a date"),
        ("GET model.safetensors", "RateLimit"),
    ],
)
def test_a_rate_limit_of_300_s_is_waited_out_as_told_with_heartbeats(hub, llama, clock, request_, header):
    hub.publish(llama)
    refused = limit_rate(hub, clock, request_, 300, WAITS[header](300))
    checkpoint = Checkpoint(REPOSITORY)
    assert_has_weights_of(checkpoint, llama)
    assert checkpoint.tokenizer.chat_template
    assert len(refused) == 1 or header == "a date"  # a date also goes by the real clock
    assert 299 < clock.now < 700
    assert max(later - earlier for earlier, later in pairwise(clock.beats)) < 1


def test_a_rate_limit_that_names_no_time_is_waited_out_with_growing_pauses(hub, llama, clock):
    hub.publish(llama)
    refused = limit_rate(hub, clock, "GET model.safetensors", 300, {})
    assert_has_weights_of(Checkpoint(REPOSITORY), llama)
    assert len(refused) == 14


def test_a_rate_limit_of_a_day_is_reported_at_once(hub, llama, clock):
    hub.publish(llama)
    limit_rate(hub, clock, "config.json", 86_400, {"Retry-After": 86_400})
    with pytest.raises(ModelError, match=r"over an hour.*HTTP 429.*HF_TOKEN"):
        Checkpoint(REPOSITORY)
    assert clock.now == 0


@pytest.mark.timeout(60)
@pytest.mark.parametrize("answer", ["silence", (429, {"Retry-After": 300}), (500,), (404,), (403,)], ids=str)
def test_a_cached_model_starts_at_once_whatever_the_hub_does(hub, llama, clock, monkeypatch, answer):
    hub.publish(llama)
    metadata = read_metadata(checkpoint := Checkpoint(REPOSITORY))
    assert_has_weights_of(checkpoint, llama)
    hub.intercept = lambda method, path: answer
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1000)
    monkeypatch.setattr("towline.pipeline.checkpoint.hub._CACHED_TIMEOUT", 0.1)
    checkpoint = Checkpoint(REPOSITORY)
    assert_has_weights_of(checkpoint, llama)
    assert (read_metadata(checkpoint), clock.now) == (metadata, 0)


def test_silence_with_an_empty_cache_is_named(hub, monkeypatch):
    hub.intercept = lambda method, path: "silence"
    for setting in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        monkeypatch.setattr(constants, setting, 0.05)
    with pytest.raises(ModelError, match=r"not in the cache.*no answer from 127\.0\.0\.1"):
        Checkpoint(REPOSITORY)


@pytest.mark.parametrize("status", [403, 404, 520, 524])
def test_one_error_from_the_cdn_is_retried(hub, llama, status):
    hub.publish(llama)
    hub.large = (".safetensors", ".jinja")
    hub.faults = [status, None, status]  # the template, and then the header
    checkpoint = Checkpoint(REPOSITORY)
    assert read_metadata(checkpoint).chat_template
    hub.faults.append(status)
    assert_has_weights_of(checkpoint, llama)
    assert not hub.faults


@pytest.mark.parametrize("status", [403, 404, 502])
def test_one_error_from_a_mirror_does_not_pass_for_a_missing_template(hub, llama, status):
    hub.publish(llama)
    hub.missing, faults = (404, {}), [(status,)]
    hub.intercept = lambda method, path: faults.pop() if faults and path.endswith("/chat_template.jinja") else None
    assert Checkpoint(REPOSITORY).tokenizer.chat_template
    assert not faults


@pytest.mark.parametrize(("outage", "cause"), [("errors", "HTTP 500"), ("offline", "HF_HUB_OFFLINE")])
@pytest.mark.parametrize("lacking", ["tokenizer", "chat_template", "generation_config"])
def test_an_incomplete_cache_is_not_served_and_the_outage_is_named(hub, llama, monkeypatch, lacking, outage, cause):
    hub.publish(llama)
    cached = [path.name for path in llama.iterdir() if not path.name.startswith(lacking)]
    for file in ["config.json"] if lacking == "tokenizer" else cached:
        huggingface_hub.hf_hub_download(REPOSITORY, file)
    with monkeypatch.context() as during:
        during.setattr(hub, "intercept", lambda method, path: (500,))
        during.setattr(constants, "HF_HUB_OFFLINE", outage == "offline")
        with pytest.raises(ModelError, match=f"{lacking}.* of {REPOSITORY} is not in the cache.*{cause}"):
            Checkpoint(REPOSITORY)
    assert Checkpoint(REPOSITORY).tokenizer.chat_template


def test_a_model_that_has_no_template_starts_offline_from_the_cache_of_transformers(hub, folder, monkeypatch):
    (folder / "chat_template.jinja").unlink()
    hub.publish(folder)
    AutoTokenizer.from_pretrained(REPOSITORY), AutoModelForCausalLM.from_pretrained(REPOSITORY)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read_metadata(Checkpoint(REPOSITORY)).chat_template is None


def test_a_new_commit_that_fails_to_arrive_leaves_the_cached_one_in_use(hub, llama, folder):
    first = hub.publish(llama)
    metadata = read_metadata(Checkpoint(REPOSITORY))
    (folder / "chat_template.jinja").write_text("New")
    hub.publish(folder)
    hub.intercept = lambda method, path: (500,) if path.endswith(".jinja") else None
    assert (read_metadata(Checkpoint(REPOSITORY)), metadata.revision) == (metadata, first)
    hub.intercept = lambda method, path: None
    assert read_metadata(Checkpoint(REPOSITORY)).chat_template == "New"
