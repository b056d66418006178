"""A stage's block tables: how many it has, for how long a sequence, and when they are freed."""

import weakref

import pytest
import torch

from tests.support.configs import tiny_config
from tests.support.stand_in.serving import stand_in_worker
from towline.comm.frames import Span
from towline.pipeline.backends.base import Offloader
from towline.pipeline.backends.cuda import attention_metadata, runner


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs the stand-in")
def test_a_large_batch_has_tables_that_go_with_the_cache_and_a_limit_on_their_length(monkeypatch):
    monkeypatch.setattr(runner, "TABLE_ROWS", 1)
    monkeypatch.setattr(attention_metadata, "_MAX_TABLE_ENTRIES", 1 << 18)
    config = tiny_config("llama", num_hidden_layers=1, max_position_embeddings=1 << 21)
    with stand_in_worker(config, batch_size=2, chunk_size=1, cache_tokens=64) as worker:
        stage = worker.stage
        assert stage.slow_paths == ["Steps that hold a sequence of over 1,048,576 tokens run eagerly."]
        (writer,) = stage.runner.eager.writers(stage.cache).values()
        assert writer.fits([Span(sequence, 0, 1, [0]) for sequence in range(4)])
        writer = weakref.ref(writer)
        monkeypatch.setattr(stage.platform, "offloader", lambda _: Offloader())  # these weights have no values
        stage.offload()
        assert writer() is None
