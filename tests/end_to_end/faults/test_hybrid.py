"""A hybrid inside a multimodal wrapper, on real workers, one of which is killed in the middle of a reply."""

from tests.support.models import Oracle, save_tiny_model
from tests.support.rig import DECODE, NEW_TOKENS, Rig, request
from tests.support.scores import worst_error


def test_a_hybrids_state_is_computed_again_after_a_stage_is_killed(tmp_path):
    model = save_tiny_model(tmp_path / "model", "qwen3_5")
    oracle, body = Oracle(model), request(n=2, echo=True, logprobs=5, temperature=0)
    with Rig(tmp_path, model, None, stages=2) as rig:
        _, last, spare = rig.start_coordinator().muster(spares=1)
        last.trap.hold(DECODE)
        job = rig.submit(**body)
        last.trap.wait_until_sprung()
        last.kill()
        choices = rig.result(job)["choices"]
        assert spare.id in rig.pipeline(2)["workers"]
    ids = body["prompt"] + oracle.greedy(body["prompt"], NEW_TOKENS)
    assert [choice["text"] for choice in choices] == [oracle.tokenizer.decode(ids)] * 2
    assert worst_error(choices, oracle, [ids, ids]) < 2e-3
