"""The coordinator and the last stage are lost together, and the tokens that are computed again come out otherwise."""

from unittest import mock

import pytest

from tests.support.cluster import wait_for
from tests.support.replies import said
from tests.support.rig import DECODE, Reader, Rig, request
from towline.client import Client, StreamReset
from towline.client.routes import Routes, follow


def drift():
    """As 16-bit arithmetic may, when the batch or the device is another."""
    from towline.pipeline.sampling import sampler

    sample = sampler.sample
    mock.patch.object(sampler, "sample", lambda *arguments: sample(*arguments) ^ 1).start()


def tokens(events):
    return said(*(event.data for event in events if event.name == "tokens"))


def test_a_resumed_stream_says_that_its_tokens_no_longer_count(tmp_path, tiny_model):
    with Rig(tmp_path, tiny_model, calm=None, stages=1) as rig:
        rig.start_coordinator()
        (worker,) = rig.muster()
        worker.trap.hold(DECODE)
        job = rig.submit(**request(n=2))
        events, pieces = Reader(follow(Routes(rig.url), job)), Reader(Client(rig.url).stream(job))
        wait_for(lambda: tokens(list(events.items)) and pieces.items, "tokens to reach both readers")
        rig.coordinator.kill()
        worker.kill()
        rig.start_coordinator("--silence-timeout", 3)
        rig.start_worker(tiny_model, 1, "--served-name", "tiny", before=drift)

        *streamed, end = events.to_the_end()
        names = [event.name for event in streamed]
        assert names.count("reset") == 1
        assert tokens(streamed[names.index("reset") :]) == said(end.data["result"])
        with pytest.raises(StreamReset, match="Discard"):
            pieces.to_the_end()

        for event in (event for event in streamed[names.index("reset") :] if event.name == "tokens"):
            resumed = rig.get(f"/jobs/{job}/events", headers={"Last-Event-ID": event.id})
            assert "event: end" in resumed.text and "event: reset" not in resumed.text
