"""Shard processes build the same text model, with the same context, as their worker."""

from contextlib import closing

from tests.pipeline.model.driver import CPU, worst_error
from tests.pipeline.tensor_parallel.test_stage import SEQUENCES
from tests.support.models import Oracle, save_tiny_model
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.stage import StageOptions
from towline.pipeline.tensor_parallel.executor import load_sharded_stage


def test_a_sharded_wrapper_with_a_shorter_context_matches_the_unsplit_model(tmp_path, warm_fork_server):
    save_tiny_model(tmp_path, "qwen3_vl_moe", num_hidden_layers=2)
    checkpoint, options = (
        Checkpoint(str(tmp_path), max_model_len=32),
        StageOptions(CPU, "float32", 1024, backend="reference"),
    )
    with closing(load_sharded_stage(checkpoint, (0, 2), options, lambda *_: None, 2)) as stage:
        assert worst_error([stage], Oracle(tmp_path), SEQUENCES) < 2e-3
