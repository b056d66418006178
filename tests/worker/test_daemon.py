import pytest

from tests.support.messages import make_worker
from towline.comm.messages import Instruction
from towline.coordinator.cluster.assignments import assign
from towline.worker.daemon import Action, decide

ASSIGNMENT = assign("p0", 7, [make_worker("a")], [(0, 12)], [], {}, 10)[0]


@pytest.mark.parametrize(
    ("instruction", "epoch", "action"),
    [
        (Instruction(action="break"), None, Action.EXIT),
        (Instruction(action="break"), 7, Action.EXIT),
        (Instruction(action="continue"), 7, Action.KEEP),
        (Instruction(action="run", assignment=ASSIGNMENT), None, Action.START),
        (Instruction(action="run", assignment=ASSIGNMENT), 6, Action.START),
        (Instruction(action="run", assignment=ASSIGNMENT), 7, Action.KEEP),
        (Instruction(action="run"), 7, Action.STAND_BY),
        (Instruction(action="run"), None, Action.KEEP),
    ],
)
def test_an_instruction_that_is_already_obeyed_changes_nothing(instruction, epoch, action):
    assert decide(instruction, epoch) is action
