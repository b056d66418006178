import pytest

from tests.pipeline.model.driver import CPU, random_sequences
from tests.support.models import Oracle, save_tiny_model
from towline.comm.frames import NewSequence
from towline.comm.messages import SamplingParams, SequenceState
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.model.metadata import load_metadata
from towline.pipeline.spec_decode.draft_model import load_draft_model
from towline.pipeline.stage import StageOptions


@pytest.mark.parametrize(("architecture", "config"), [("qwen3_5_text", {}), ("mistral", {"sliding_window": 9})])
def test_a_draft_model_goes_back_to_before_a_rejected_proposal(tmp_path, architecture, config):
    checkpoint, oracle = Checkpoint(str(save_tiny_model(tmp_path, architecture, **config))), Oracle(tmp_path)
    drafter = load_draft_model(checkpoint, load_metadata(checkpoint), StageOptions(CPU), lambda *_: None)()
    (known,) = random_sequences([20])
    state = SequenceState(index=0, choice=0, prompt=list(known), max_tokens=100)
    new = NewSequence(0, "job", SamplingParams(seed=0, temperature=0), state)
    for num_accepted in (0, 1, 4, 2):
        proposed = []
        for _ in range(6):
            proposed.append(drafter.propose([(new, known, proposed)])[0][0])
        assert proposed == oracle.greedy(known, 6)
        known += [*proposed[:num_accepted], proposed[num_accepted] ^ 1]
        drafter.truncate(0, len(known) - 1)
        assert drafter.num_uncomputed(0, len(known)) <= 3
