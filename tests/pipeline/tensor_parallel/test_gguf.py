"""Shard processes open a GGUF file anew by its name, and cut its packed weights."""

from tests.pipeline.model.driver import worst_error
from tests.pipeline.tensor_parallel.test_stage import SEQUENCES, sharded
from tests.support.gguf import tiny_gguf


def test_a_sharded_gguf_mixture_matches_the_unsplit_model(tmp_path, warm_fork_server):
    tiny = tiny_gguf("mixtral", lambda name: "Q8_0" if "0.ffn_up" in name else "Q4_0", intermediate_size=128)
    tiny.write(tmp_path / "m-Q4_0.gguf")
    with sharded(f"{tmp_path}:Q4_0") as stage:
        assert worst_error([stage], tiny.oracle, SEQUENCES) < 2e-3
