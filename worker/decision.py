"""From the coordinator's instruction and the worker's own state to its next action."""

from enum import Enum, auto

from ..comm.messages import Instruction


class Action(Enum):
    KEEP = auto()
    START = auto()  # leave the current epoch, if any, for the assigned one
    STAND_BY = auto()
    EXIT = auto()


def decide(instruction: Instruction, epoch: int | None) -> Action:
    if instruction.action == "break":
        return Action.EXIT
    if instruction.action == "continue":
        return Action.KEEP
    if instruction.assignment is None:
        return Action.KEEP if epoch is None else Action.STAND_BY
    return Action.KEEP if instruction.assignment.epoch == epoch else Action.START
